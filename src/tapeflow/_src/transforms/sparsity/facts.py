"""What is known of a value without running the program that computes it.

Each element of a tensor has the set of those elements of the seed that it may depend on, where the
seed is the tangent or cotangent that a derivative starts from. A set is a number in a pool, so a
tensor's sets are an array of integers of its shape, and whatever moves elements can move those.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src.ir.types import TensorType, is_list

# Two sets are empty: that of an element which is surely zero, and that of any other.
ZERO, FREE = 0, 1
ENTRY_LIMIT = 1 << 28  # The most indices that a pattern, or the work towards it, may hold.
_COLLECT_FROM = 1 << 24  # Indices. With fewer in the pool, unused sets are not worth freeing.


def indices(array: np.ndarray) -> np.ndarray:
    """An array as native code reads it."""
    return np.ascontiguousarray(array, np.int32)


def compact(array: np.ndarray) -> np.ndarray:
    """The array with size 1 along the axes that it only repeats along."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


class Pool:
    """The sets of one analysis, whose seed has `count` elements."""

    def __init__(self, count: int) -> None:
        self._sets = _native.new_sets(count, ENTRY_LIMIT)
        self._collect_at = _COLLECT_FROM
        self.holders: weakref.WeakSet[TensorFacts] = weakref.WeakSet()

    @staticmethod
    def singletons(start: int, dims: Sequence[int]) -> np.ndarray:
        """The sets of a part of the seed, whose first element has the index `start`."""
        first = FREE + 1 + start
        return np.arange(first, first + math.prod(dims), dtype=np.int32).reshape(dims)

    def route(
        self, table: np.ndarray, sources: np.ndarray, targets: np.ndarray, count: int
    ) -> np.ndarray:
        """Makes `count` columns, of which that at `targets[i]` includes `table[:, sources[i]]`."""
        arguments = indices(table), len(table), indices(sources), indices(targets), count
        united = _native.unite_sets(self._sets, *arguments)
        return np.frombuffer(united, np.int32).reshape(len(table), count)

    def reduce(self, sets: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """The unions along `axes`, which keep size 1."""
        sets = compact(sets)
        kept = [axis for axis in range(sets.ndim) if axis not in axes]
        dims = [1 if axis in axes else size for axis, size in enumerate(sets.shape)]
        width = math.prod(sets.shape[axis] for axis in axes)
        table = sets.transpose([*kept, *axes]).reshape(math.prod(dims), width)
        return self.route(table, np.arange(width), np.zeros(width, np.int32), 1).reshape(dims)

    def unite(self, *operands: np.ndarray | int) -> np.ndarray:
        """The elementwise union, which broadcasts. It is the first operand where that holds all."""
        arrays = [compact(np.asarray(x, np.int32)) for x in operands]
        if sum(x.max(initial=ZERO) > FREE for x in arrays) <= 1:
            return np.asarray(functools.reduce(np.maximum, arrays))
        table = np.stack(np.broadcast_arrays(*arrays), -1)
        return self.reduce(table, [table.ndim - 1])[..., 0]

    def members(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The size of each set, and the ascending members of one after another."""
        sizes, members = _native.set_members(self._sets, indices(sets))
        return np.frombuffer(sizes, np.int32), np.frombuffer(members, np.int32)

    def collect(self) -> None:
        """Now and then frees the sets that no `TensorFacts` holds. No others may be in use."""
        if _native.stored_members(self._sets) > self._collect_at:
            _native.keep_sets(self._sets, [indices(compact(x.sets)) for x in self.holders])
            self._collect_at = max(_COLLECT_FROM, 2 * _native.stored_members(self._sets))


class TensorFacts:
    """The sets of a tensor's elements, and its value if constants decide that.

    If its shape is not known, `dims` is None and one set serves all elements.
    """

    def __init__(
        self,
        pool: Pool,
        sets: np.ndarray | int,
        dims: Sequence[int] | None,
        value: np.ndarray | None = None,
    ) -> None:
        self.pool, self.value = pool, value
        self.dims = None if dims is None else tuple(dims)
        self.sets = np.asarray(sets, np.int32)
        if self.sets.shape != (self.dims or ()):
            self.sets = np.broadcast_to(self.sets, self.dims or ())
        self.moves = value is None and compact(self.sets).max(initial=ZERO) > FREE
        if self.moves:
            pool.holders.add(self)

    @classmethod
    def of(cls, pool: Pool, value: np.ndarray) -> TensorFacts:
        """The facts of a known value."""
        return cls(pool, compact(value).astype(bool), value.shape, value)

    @property
    def is_blank(self) -> bool:
        """Whether nothing is known but that the seed has no part in it."""
        return self.value is None and not self.moves and bool(compact(self.sets).all())

    def whole(self) -> int:
        """The union of all the sets."""
        return int(self.pool.reduce(self.sets, range(self.sets.ndim)).item())

    def vague(self) -> TensorFacts:
        """The facts that still hold if any elements become zero."""
        return self if self.value is None else TensorFacts(self.pool, self.sets, self.dims)

    def including(self, extra: int) -> TensorFacts:
        """The facts of a tensor whose every element also depends on the set `extra`."""
        return TensorFacts(self.pool, self.pool.unite(self.sets, extra), self.dims)


@dataclasses.dataclass(frozen=True, eq=False)
class ListFacts:
    """The facts of a list's items. A position that has none holds zeros."""

    pool: Pool
    items: Mapping[int, Facts] = dataclasses.field(default_factory=dict)
    anywhere: Facts | None = None  # What may have been written at any position. It has no value.
    length: int | None = None

    @property
    def moves(self) -> bool:
        return any(x.moves for x in self.parts())

    def parts(self) -> list[Facts]:
        return [*self.items.values(), *([] if self.anywhere is None else [self.anywhere])]

    def whole(self) -> int:
        return int(self.pool.unite(ZERO, *(x.whole() for x in self.parts())))

    def vague(self) -> ListFacts:
        items = {i: x.vague() for i, x in self.items.items()}
        return ListFacts(self.pool, items, self.anywhere)

    def including(self, extra: int) -> ListFacts:
        anywhere = either(self.anywhere, TensorFacts(self.pool, extra, None))
        return ListFacts(self.pool, self.items, anywhere)

    def at(self, position: int | None, item: TensorType) -> Facts:
        """The item at a position, which None leaves open."""
        if position is None:
            found = functools.reduce(either, self.parts(), None)
        elif self.anywhere is None:
            found = self.items.get(position)
        else:
            found = either(self.anywhere, self.items.get(position))
        return uniform(self.pool, ZERO, item) if found is None else conformed(found, item)


Facts = TensorFacts | ListFacts


def known_dims(value_type: TensorType) -> tuple[int, ...] | None:
    return tuple(map(int, value_type.dims)) if value_type.concrete else None


def uniform(pool: Pool, one_set: int, value_type: TensorType) -> Facts:
    """The facts of a value whose elements all have the same set."""
    if is_list(value_type):
        return ListFacts(pool, anywhere=TensorFacts(pool, one_set, None))
    return TensorFacts(pool, one_set, known_dims(value_type))


def conformed(facts: Facts, value_type: TensorType) -> Facts:
    """The facts in the form that a type calls for."""
    if isinstance(facts, ListFacts):
        fits = is_list(value_type)
    else:
        fits = not is_list(value_type) and (
            not value_type.concrete or facts.dims == value_type.dims
        )
    return facts if fits else uniform(facts.pool, facts.whole(), value_type)


def join(a: Facts, b: Facts) -> Facts:
    """The facts of a value that may be either. It is `a` itself if that covers `b`."""
    if a is b:
        return a
    if isinstance(a, ListFacts) and isinstance(b, ListFacts):
        return _join_lists(a, b)
    if isinstance(a, TensorFacts) and isinstance(b, TensorFacts) and a.dims == b.dims:
        if a.value is not None and b.value is not None and np.array_equal(a.value, b.value):
            return a
        sets = a.pool.unite(a.sets, b.sets)
        return a.vague() if (sets == a.sets).all() else TensorFacts(a.pool, sets, a.dims)
    if isinstance(a, ListFacts):
        return join(a, ListFacts(a.pool, anywhere=b))
    return join(a if a.dims is None else _shapeless(a), _shapeless(b))


def _shapeless(facts: Facts) -> TensorFacts:
    return TensorFacts(facts.pool, facts.whole(), None)


def either(a: Facts | None, b: Facts | None) -> Facts | None:
    """Like `join`, where None stands for zeros."""
    if a is not None and b is not None:
        return join(a, b)
    found = a or b
    if isinstance(found, ListFacts):
        return join(found, ListFacts(found.pool, length=0))
    return found and found.vague()


def _join_lists(a: ListFacts, b: ListFacts) -> ListFacts:
    merged = {i: either(a.items.get(i), b.items.get(i)) for i in {*a.items, *b.items}}
    items = {i: x for i, x in merged.items() if x is not None}
    anywhere, length = either(a.anywhere, b.anywhere), a.length if a.length == b.length else None
    same = all(x is a.items.get(i) for i, x in items.items())
    if same and anywhere is a.anywhere and length == a.length:
        return a
    return ListFacts(a.pool, items, anywhere, length)
