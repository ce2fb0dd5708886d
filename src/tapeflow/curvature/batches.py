"""A user's batches: their kinds, and fingerprints that tell whether two passes were alike."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow import distribute
from tapeflow._src._native import VariableBase, current_recorders, current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.util import nest
from tapeflow.curvature.host import is_watched

_ARRAYS = (Tensor, VariableBase, np.ndarray, np.generic)
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_MODULUS = 1 << 48  # Of a fingerprint, so that those of all the ranks add up within an int64.
_EXHAUSTED = (
    "the batches are one-shot: a later pass found none, so their iterator is exhausted; each "
    "product must pass over the same data, so pass a list, or make __iter__ start afresh"
)


def example_count(batch: TensorNest) -> int:
    """The first size that all arrays of a batch have."""
    shapes = [x.shape for x in nest.flatten(batch) if hasattr(x, "shape")]
    sizes: set[int | None] = {shape[0] if len(shape) else None for shape in shapes}
    count = sizes.pop() if len(sizes) == 1 else None
    if count is None:
        raise ValueError(f"a batch must be a nest of arrays of one first size, not of {shapes}")
    return count


@dataclasses.dataclass(frozen=True)
class Signature:
    """What the batches that can share a trace have in common."""

    structure: nest.Structure
    keys: tuple[Hashable, ...]  # For each leaf: a tensor's type, or what identifies a constant.
    constants: tuple[object, ...] = dataclasses.field(compare=False)
    count: int

    @property
    def types(self) -> list[TensorType]:
        return [key for key in self.keys if isinstance(key, TensorType)]

    @property
    def is_dense(self) -> bool:
        """Whether its tensors hold all the examples' data. A sparse tensor counts as a constant."""
        return not any(hasattr(x, "shape") for x in self.constants)

    def resized(self, count: int) -> Signature:
        """The signature of such batches with another number of examples."""
        if not self.is_dense:
            kinds = sorted({type(x).__name__ for x in self.constants if hasattr(x, "shape")})
            raise TypeError(f"the batches must hold dense tensors or NumPy arrays, not {kinds}")
        keys = tuple(
            TensorType(key.dtype, (count, *key.dims[1:])) if isinstance(key, TensorType) else key
            for key in self.keys
        )
        return dataclasses.replace(self, keys=keys, count=count)

    def pack(self, tensors: Sequence[Tensor]) -> TensorNest:
        """The batch that has these tensors."""
        given, constants = iter(tensors), iter(self.constants)
        leaves = [next(given if isinstance(key, TensorType) else constants) for key in self.keys]
        batch: TensorNest = self.structure.unflatten(leaves)
        return batch


def unpack(batch: TensorNest) -> tuple[Signature, list[Tensor]]:
    """The signature of a batch, and its arrays as tensors."""
    leaves, structure = nest.split(batch)
    keys: list[Hashable] = []
    tensors, constants = [], []
    for leaf in leaves:
        if isinstance(leaf, _ARRAYS):
            tensors.append(to_tensor(leaf))
            keys.append(tensors[-1].type)
        else:
            constants.append(leaf)
            keys.append(repr(leaf) if isinstance(leaf, _PLAIN) else id(leaf))
    return Signature(structure, tuple(keys), tuple(constants), example_count(batch)), tensors


class Fingerprint(NamedTuple):
    """Hashes of one pass. Neither depends on the order of the batches."""

    batches: int = 0
    examples: int = 0  # Nor does this one on how the examples are grouped.

    @classmethod
    def of(cls, batches: Iterable[TensorNest]) -> Fingerprint:
        return functools.reduce(cls.including, batches, cls())

    def including(self, batch: TensorNest) -> Fingerprint:
        rows = _example_hashes(batch)
        placed = _mixed(rows + np.arange(len(rows), dtype=np.uint64))
        whole = _mixed(placed.sum(keepdims=True))
        return Fingerprint(
            (self.batches + int(whole[0])) % _MODULUS, (self.examples + int(rows.sum())) % _MODULUS
        )


def _example_hashes(batch: TensorNest) -> np.ndarray:
    rows = np.zeros(example_count(batch), np.uint64)
    for leaf in nest.flatten(batch):
        rows = _mixed(rows + _row_hashes(leaf))
    return rows


def distinct_examples(batch: TensorNest) -> np.ndarray:
    """The positions of the examples that repeat no earlier one."""
    return np.sort(np.unique(_example_hashes(batch), return_index=True)[1])


def _mixed(words: np.ndarray) -> np.ndarray:
    """Scrambles 64-bit words, so that sums of them hardly ever agree by chance."""
    for _ in range(2):
        words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio.
        words ^= words >> np.uint64(32)
    return words


def _row_hashes(leaf: object) -> np.ndarray:
    """A hash for each example of an array, or one for all of them from a constant."""
    if not hasattr(leaf, "shape"):
        return np.array([zlib.crc32(repr(leaf).encode()) if isinstance(leaf, _PLAIN) else 0], "u8")
    array = np.asarray(leaf)
    if not array.ndim:  # An object that NumPy cannot look into.
        return np.zeros(1, np.uint64)
    if array.dtype.kind in "OSTU":
        return np.array([zlib.crc32(repr(row).encode()) for row in array.tolist()], np.uint64)
    words = np.ascontiguousarray(array).reshape(len(array), -1).view(f"u{min(array.itemsize, 4)}")
    hashes: np.ndarray = words @ _mixed(np.arange(words.shape[1], dtype=np.uint64))
    return hashes


def _holds(batch: TensorNest, kind: type | tuple[type, ...]) -> bool:
    return any(isinstance(leaf, kind) for leaf in nest.flatten(batch))


class Batches:
    """Data that is passed over many times. MPI ranks divide each pass.

    A list or a tuple is taken to stay as it is during a computation. Anything else is a loader,
    whose passes are fingerprinted.
    """

    def __init__(self, batches: Iterable[TensorNest]) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(
                "batches is a one-shot iterator, but each product passes over the same data; "
                "pass a list, or an object whose __iter__ starts afresh"
            )
        if current_trace() and any(_holds(batch, Symbol) for batch in batches):
            batches = list(batches)  # Only this trace can make them.
        self._batches, self.is_loader = batches, type(batches) not in (list, tuple)
        self.signatures: dict[Signature, None] = {}  # An ordered set.
        self.examples, self._has_tensors = 0, False
        self.first_pass = Fingerprint()
        for batch in batches:
            if count := example_count(batch):
                self.examples += count
                self.signatures[unpack(batch)[0]] = None
                self._has_tensors |= _holds(batch, (Tensor, VariableBase))
                if self.is_loader:
                    self.first_pass = self.first_pass.including(batch)
        if not self.examples:
            raise ValueError("there are no examples in the batches")

    def __iter__(self) -> Iterator[TensorNest]:
        """All the batches that are not empty."""
        seen = 0
        for batch in self._batches:
            if count := example_count(batch):
                seen += count
                yield batch
        if not seen and self.is_loader:
            raise ValueError(_EXHAUSTED)
        if seen != self.examples:
            raise ValueError(
                f"the batches held {self.examples} examples, and now {seen}, but each product "
                "must pass over the same data; a loader must not sample, or share an iterator"
            )

    def frozen(self) -> list[TensorNest] | None:
        """A pass that may stand for all of them, or None if this one differs from the first."""
        batches = list(self)
        if not self.is_loader or any(_holds(batch, Symbol) for batch in batches):
            return batches
        with eagerly():
            return batches if Fingerprint.of(batches) == self.first_pass else None

    def require_fixed_order(self) -> None:
        """For results by example, whose positions would otherwise mean nothing."""
        if self.is_loader:
            first, second = (np.concatenate(list(map(_example_hashes, self))) for _ in range(2))
            if not np.array_equal(first, second):
                raise ValueError(
                    "the loader gives other examples, or another order, from pass to pass, so the "
                    "results could not be matched with them; pass list(batches)"
                )

    def may_have_derivatives(self) -> bool:
        """Whether a derivative in the data themselves could be asked for."""
        if not self._has_tensors:
            return False
        if current_trace():  # It hides the tapes outside it.
            return True
        return any(
            is_watched([x for x in nest.flatten(batch) if isinstance(x, Tensor | VariableBase)])
            for batch in (self if current_recorders() else ())
        )

    def visit(self, visitor: Callable[[Signature, Sequence[Tensor]], None]) -> Fingerprint | None:
        """Shows this rank's share of a pass to `visitor`. A loader's pass has a fingerprint."""
        return self.visit_at(lambda _, signature, batch: visitor(signature, batch))

    def visit_at(
        self, visitor: Callable[[int, Signature, Sequence[Tensor]], None]
    ) -> Fingerprint | None:
        """Like `visit`, and first gives the position in the pass of a batch's first example."""
        whole = own = Fingerprint()
        start = 0
        rank, ranks = distribute.rank(), distribute.size()
        for number, batch in enumerate(self):
            if self.is_loader:
                whole = whole.including(batch)
            if number % ranks == rank:
                visitor(start, *unpack(batch))
                if self.is_loader and ranks > 1:
                    own = own.including(batch)
            start += example_count(batch)
        if self.is_loader and ranks > 1:
            _refuse_disagreement(whole, own)
        return whole if self.is_loader else None


def _refuse_disagreement(whole: Fingerprint, own: Fingerprint) -> None:
    """Checks, with one verdict for all ranks, that their shares make up the pass that each saw."""
    table = np.asarray(distribute.all_gather(np.array([[whole.batches, own.batches]], np.int64)))
    if (table[:, 0] != sum(table[:, 1].tolist()) % _MODULUS).any():
        raise ValueError(
            "the ranks' loaders give different batches, or give them in different orders, so their "
            "shares do not add up to the data; give every rank's loader the same seed"
        )
