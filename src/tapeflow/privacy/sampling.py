"""Poisson sampling, on which the accountant's amplification of privacy rests."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

import tapeflow as tf
from tapeflow._src.ir.trace import current_trace
from tapeflow._src.state.module import Module
from tapeflow.func.noise import secret_words
from tapeflow.privacy.arguments import checked_count, checked_rate


def _secret_fractions(count: int) -> np.ndarray:
    return (secret_words(count).view(np.uint64) >> 11) * 2.0**-53


def _chosen(examples: int, rate: float, fractions: Callable[[int], np.ndarray]) -> np.ndarray:
    """Takes each example with probability `rate`. The gaps are geometric, so few draws do."""
    if rate == 1:
        return np.arange(examples)
    places = np.array([-1.0])
    while places[-1] < examples:
        draws = fractions(int(examples * rate) + 16)
        gaps = np.floor(np.log1p(-draws) / math.log1p(-rate)) + 1
        places = np.append(places, places[-1] + np.cumsum(gaps))
    return places[1:][places[1:] < examples].astype(np.int64)


def _of_first_rank(rows: np.ndarray) -> np.ndarray:
    count = int(tf.distribute.broadcast(np.int64(len(rows))))
    return np.array(tf.distribute.broadcast(np.resize(rows, count)))


class PoissonSampler(Module):
    """Draws batches that take each example independently, so their sizes vary and may be 0.

    A pass over it gives `steps` new pairs `(rows, mask)` of NumPy vectors. Index the data with
    `rows`, and pass `mask` to `tf.func.clipped_gradient`. Take a step for every batch, even an
    empty one, and keep the rows and their number secret.

    Args:
        examples: The number of examples in the data set.
        sampling_rate: The probability that a batch takes a given example.
        steps: The number of batches in a pass. By default it is `1 / sampling_rate`, rounded.
        pad_to: Batches are filled up to a positive multiple of this, with rows whose mask is false,
            so that a compiled step sees few sizes. By default they are not padded.
        seed: By default, the draws come from the operating system's cryptographic generator. A
            seed makes them repeatable, and voids the guarantee against whoever knows it. Save a
            seeded sampler in your checkpoints, or a resumed run repeats its batches.
        across_ranks: Whether all the ranks of an MPI job get the batches of rank 0.

    Examples:
        >>> sampler = tf.privacy.PoissonSampler(1000, 0.1, pad_to=64)
        >>> len(sampler), sampler.batch_size
        (10, 100.0)
        >>> all(len(rows) % 64 == 0 and len(mask) == len(rows) for rows, mask in sampler)
        True
    """

    def __init__(
        self,
        examples: int,
        sampling_rate: float,
        steps: int | None = None,
        *,
        pad_to: int | None = None,
        seed: int | None = None,
        across_ranks: bool = False,
    ) -> None:
        super().__init__()
        self._examples = checked_count(examples, "examples", 1)
        self._rate = checked_rate(sampling_rate)
        self._steps = round(1 / self._rate) if steps is None else checked_count(steps, "steps")
        self._pad_to = None if pad_to is None else checked_count(pad_to, "pad_to", 1)
        self._seed = None if seed is None else checked_count(seed, "seed")
        self._across_ranks = across_ranks
        self._drawn = tf.Variable(0, dtype=tf.int64, trainable=False, name="drawn")

    @property
    def sampling_rate(self) -> float:
        """The probability that a batch takes a given example."""
        return self._rate

    @property
    def batch_size(self) -> float:
        """The expected number of examples in a batch, which is what to divide its sum by."""
        return self._examples * self._rate

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(self._steps):
            yield self._batch()

    def _batch(self) -> tuple[np.ndarray, np.ndarray]:
        if current_trace():
            raise RuntimeError(
                "draw batches outside tf.function: a trace would keep them, and every call would"
                " repeat them"
            )
        number = int(self._drawn.assign_add(1))
        seeded = None if self._seed is None else np.random.default_rng([number, self._seed])
        rows = _chosen(self._examples, self._rate, seeded.random if seeded else _secret_fractions)
        if self._across_ranks:
            rows = _of_first_rank(rows)
        size = len(rows)
        if self._pad_to:
            size = max(1, math.ceil(size / self._pad_to)) * self._pad_to
        return np.pad(rows, (0, size - len(rows))), np.arange(size) < len(rows)
