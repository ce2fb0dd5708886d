"""The check that a loader whose passes differ still gives one matrix.

Shuffling the terms of a sum changes nothing, and neither does padding that the loss masks. Only
products can tell these from batch statistics and augmentation, so the fingerprints of the passes
decide when to compare products, and name the cause.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir.types import Tensor
from tapeflow.curvature.batches import Fingerprint
from tapeflow.curvature.vectors import norm

_ATTEMPTS = 8  # A shuffle of a few examples may well repeat itself.
_REGROUPED = (
    "the loader reshuffles the examples into other batches at each pass, and the loss depends on "
    "which of them share a batch, as it does with batch statistics or if it is not a mean"
)
CHANGED = (
    "the loader gives other examples from pass to pass, as it does with random augmentation, "
    "sampling, or a shuffle that drops the last batch"
)


class Probe(NamedTuple):
    """One pass's product with a fixed random vector."""

    fingerprint: Fingerprint
    product: np.ndarray
    magnitude: float  # The summed norms of the batches' terms, which rounding errors scale with.


def another_matrix(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, so each product would be with another matrix; every pass must give the same "
        "data, so pass list(batches)"
    )


def _checksums(operands: Sequence[Tensor]) -> list[int]:
    numbers = (np.ascontiguousarray(x) for x in operands if x.dtype.name != "string")
    return [zlib.crc32(x.reshape(-1).view(np.uint8).data) for x in numbers]


class LoaderCheck:
    """Remembers the last pass, and the operands at which the loader has been tried."""

    def __init__(self, first: Fingerprint) -> None:
        self._last = first
        self._operands: list[int] | None = None
        self._reference: Probe | None = None

    def after_pass(
        self,
        seen: Fingerprint,
        operands: Sequence[Tensor],
        probe: Callable[[], Probe],
        precision: float,
    ) -> bool:
        """Raises if passes give different matrices.

        Returns False if the examples have changed once and for all, so that it cannot tell.
        """
        if seen.batches == self._last.batches:
            return True
        same_examples, checksums = seen.examples == self._last.examples, _checksums(operands)
        reference = self._reference if checksums == self._operands else None
        if reference is None or not same_examples:
            reference = reference or probe()
            others = (probe() for _ in range(_ATTEMPTS))
            other = next((p for p in others if p.fingerprint != reference.fingerprint), None)
            if other is None:
                self._last = reference.fingerprint
                return same_examples
            _compare(reference, other, precision)
        self._last, self._operands, self._reference = seen, checksums, reference
        return True


def _compare(first: Probe, second: Probe, precision: float) -> None:
    # A quarter of the solvers' default tolerance, which is far above the rounding of a sum.
    allowed = math.sqrt(precision) / 4 * max(first.magnitude, second.magnitude)
    with np.errstate(invalid="ignore"):  # Products that are not finite are reported elsewhere.
        difference = norm(first.product - second.product)
    if difference > allowed:
        regrouped = first.fingerprint.examples == second.fingerprint.examples
        raise another_matrix(_REGROUPED if regrouped else CHANGED)
