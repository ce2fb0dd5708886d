"""What a private `fit` does that is not Keras's business. The Keras back end has the rest."""

from __future__ import annotations

import dataclasses
import math
import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import tapeflow as tf
from tapeflow._src.ir.types import Tensor
from tapeflow.func.clipping import Clipping, check_options, clipped_gradient
from tapeflow.func.noise import SecureNoise
from tapeflow.privacy.accounting import Accountant, Phase, least_noise
from tapeflow.privacy.arguments import (
    checked_count,
    checked_delta,
    checked_multiplier,
    checked_positive,
)
from tapeflow.privacy.sampling import PoissonSampler


@dataclasses.dataclass(frozen=True)
class Policy:
    """The arguments of `make_private`."""

    max_norm: float
    noise_multiplier: float | None
    epsilon: float | None
    delta: float
    clipping: Clipping
    chunk_size: int | None
    seed: int | None
    across_ranks: bool
    accountant: Accountant


def _require_one_count(accountant: Accountant) -> None:
    """All ranks go on from the first one's weights, so each must know what those have spent."""
    counts = tf.distribute.all_gather(np.array([accountant.steps])).numpy().tolist()
    if len(set(counts)) > 1:
        raise ValueError(
            f"the ranks' accountants know of {counts} steps; load the checkpoint on every rank"
        )


class Run:
    """The batches, the noise and the accounting of one call of `fit`."""

    def __init__(
        self, policy: Policy, examples: int, batch_size: int, steps_per_epoch: int, epochs: int
    ) -> None:
        self.policy, accountant = policy, policy.accountant
        if policy.across_ranks:
            _require_one_count(accountant)
        rate = min(1.0, batch_size / examples)
        # A resumed run has spent more steps, and so repeats neither batches nor noise.
        self._seeds = np.random.default_rng(
            secrets.randbits(256) if policy.seed is None else [accountant.steps, policy.seed]
        )
        # Sizes spread by the root of their mean, so about four of them get compiled.
        multiple = policy.chunk_size or 8 * math.ceil(math.sqrt(examples * rate) / 5)
        self._sampler = PoissonSampler(
            examples,
            rate,
            steps_per_epoch,
            pad_to=min(multiple, examples) if rate < 1 else None,
            seed=None if policy.seed is None else self._new_seed(),
            across_ranks=policy.across_ranks,
        )
        self._noise: SecureNoise | tf.random.Generator = SecureNoise()
        if policy.seed is not None:
            self._noise = tf.random.Generator.from_seed(self._new_seed())
        self.noise_multiplier = policy.noise_multiplier or 0.0
        if policy.epsilon is not None and (steps := epochs * steps_per_epoch) > 0:
            before = [Phase(*row) for row in accountant.history]
            self.noise_multiplier = least_noise(policy.epsilon, rate, steps, policy.delta, before)

    def _new_seed(self) -> int:
        return int.from_bytes(self._seeds.bytes(24))

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows and masks of an epoch. A step is counted before it is taken, lest it be lost."""
        for batch in self._sampler:
            self.policy.accountant.step(self.noise_multiplier, self._sampler.sampling_rate)
            yield batch

    def gradient(
        self,
        loss: Callable[[Sequence[tf.Variable], list[Tensor]], Tensor],
        weights: Sequence[tf.Variable],
        batch: list[Tensor],
        mask: Tensor,
    ) -> list[Tensor]:
        policy = self.policy
        return clipped_gradient(
            loss,
            list(weights),
            batch,
            policy.max_norm,
            self.noise_multiplier,
            self._noise,
            self._sampler.batch_size,
            mask=mask,
            chunk_size=policy.chunk_size,
            clipping=policy.clipping,
            across_ranks=policy.across_ranks,
        )


class PrivateTrainer:
    """A model whose `fit` can follow a policy. The Keras back end's models derive from it."""

    def _follow_privacy_policy(self, policy: Policy) -> None:
        raise NotImplementedError

    def _privacy_accountant(self) -> Accountant | None:
        """What its weights have spent, if it is private or was loaded from a model that was."""
        raise NotImplementedError


def make_private(
    model: PrivateTrainer,
    max_norm: float,
    *,
    delta: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    clipping: Clipping = "flat",
    chunk_size: int | None = None,
    seed: int | None = None,
    across_ranks: bool = False,
    accountant: Accountant | None = None,
) -> Accountant:
    """Makes a Keras model's `fit` run DP-SGD, and report epsilon after each epoch.

    `fit` then takes arrays only, from which it draws Poisson samples of the expected size
    `batch_size`. It reports no training loss or metric, since those are not private. The number
    of examples, and any validation data, are not protected. The accountant is saved with the
    model's weights. Give either `epsilon` or `noise_multiplier`.

    Args:
        model: A Keras model on the tapeflow back end.
        max_norm: The limit of the norm of each example's gradient.
        delta: The delta of the guarantee.
        epsilon: A budget. `fit` chooses the noise that spends what is left of it by its last epoch.
        noise_multiplier: The deviation of the noise, over `max_norm`.
        clipping: "flat", "per_layer" or "automatic", as for `tf.func.clipped_gradient`.
        chunk_size: How many examples to take at a time, which bounds the memory. By default, all.
        seed: By default, batches and noise come from the operating system's cryptographic
            generator. A seed makes them repeatable, and voids the guarantee against whoever knows
            it.
        across_ranks: Whether the ranks of an MPI job train one model. All pass the same data.
        accountant: One that has counted earlier steps on the same data. By default it is a new
            one, or the model's own if it is private already or has loaded a private model's file.
            It gains any of the model's steps that it lacks.

    Returns:
        The accountant, whose `epsilon` covers all the calls of `fit`.
    """
    if not isinstance(model, PrivateTrainer):
        raise TypeError(
            f"model must be a Keras model on the tapeflow back end, not a {type(model).__name__};"
            " train others with tf.func.clipped_gradient"
        )
    if (epsilon is None) == (noise_multiplier is None):
        raise ValueError("give either epsilon or noise_multiplier")
    if not isinstance(accountant, Accountant | None):
        raise TypeError(f"accountant must be an Accountant, not a {type(accountant).__name__}")
    check_options(clipping, chunk_size)
    policy = Policy(
        checked_positive(max_norm, "max_norm"),
        None if noise_multiplier is None else checked_multiplier(noise_multiplier),
        None if epsilon is None else checked_positive(epsilon, "epsilon"),
        checked_delta(delta),
        clipping,
        chunk_size,
        None if seed is None else checked_count(seed, "seed"),
        across_ranks,
        accountant or model._privacy_accountant() or Accountant(),
    )
    model._follow_privacy_policy(policy)
    return policy.accountant
