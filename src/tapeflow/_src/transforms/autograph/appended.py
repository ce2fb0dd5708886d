"""The items that a traced loop or branch has appended to a list, and computing with them.

The functions here take what such a list holds: ordinary items, and runs of appended ones.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.sizes import to_axis
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.shapes import concat, shape, stack
from tapeflow._src.ops.control_flow.carries import StructureError
from tapeflow._src.ops.control_flow.loops import while_loop
from tapeflow._src.ops.control_flow.tensor_array import TensorArray
from tapeflow._src.ops.math.arithmetic import cast
from tapeflow._src.ops.math.reductions import reduce_sum
from tapeflow._src.primitives.arithmetic import less
from tapeflow._src.primitives.elementwise import add, select
from tapeflow._src.primitives.layout import flatten_axes, move_axis
from tapeflow._src.util import nest
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError

Item = Any  # What a user's list holds, which can be anything.
_IN_THE_LIST = object()


def refuse(action: str) -> NoReturn:
    raise OperatorNotAllowedInGraphError(
        f"cannot {action} a list to which a traced loop or branch has appended; "
        "make a tensor of it first, with tf.stack, tf.concat or tf.add_n"
    )


@dataclasses.dataclass(eq=False)
class Appended(nest.Composite):
    """A run of items that only the graph has. It includes the `covered` ones just before it."""

    structure: nest.Structure  # That of each item.
    arrays: tuple[TensorArray, ...]  # One for each leaf of an item.
    covered: tuple[Item, ...]
    # Containers that were read from it, with their leaves. They are copies, so a change is lost.
    lent: list[tuple[Item, list[object]]] = dataclasses.field(default_factory=list, init=False)

    @classmethod
    def empty(cls, structure: nest.Structure, elements: Sequence[TensorType]) -> "Appended":
        return cls(structure, tuple(map(TensorArray._for_appending, elements)), ())

    @property
    def elements(self) -> list[TensorType]:
        return [array._element for array in self.arrays]

    @property
    def count(self) -> Tensor:
        return self.arrays[0]._count()

    def extended(self, items: Iterable[Item]) -> "Appended":
        arrays = self.arrays
        for item in items:
            if isinstance(item, Appended):
                arrays = dataclasses.replace(self, arrays=arrays)._followed_by(item)
                continue
            leaves, structure = nest.split(item)
            if structure != self.structure:
                raise StructureError(
                    "the items that a traced loop or branch appends to a list must have one "
                    f"structure, not {self.structure} and {structure}"
                )
            arrays = tuple(map(TensorArray._appended, arrays, leaves))
        return self if arrays is self.arrays else dataclasses.replace(self, arrays=arrays)

    def _followed_by(self, other: "Appended") -> tuple[TensorArray, ...]:
        def step(position: Tensor, arrays: tuple[TensorArray, ...]) -> tuple[Tensor, object]:
            run = dataclasses.replace(self, arrays=arrays)
            return position + 1, run.extended([other.read(position)]).arrays

        start = to_tensor(0, dtypes.int64), self.arrays
        return while_loop(lambda position, _: position < other.count, step, start)[1]

    def read(self, position: int | Tensor) -> Item:
        return self.structure.unflatten([array.read(position) for array in self.arrays])

    def lend(self, item: Item) -> Item:
        if not self.structure.is_leaf():
            self.lent.append((item, nest.flatten(item)))
        return item

    def check_lent(self) -> None:
        for item, leaves in self.lent:
            if list(map(id, nest.flatten(item))) != list(map(id, leaves)):
                refuse("change what is inside an item of")

    def stacked(self) -> Tensor:
        table = self.structure.unflatten([array.stack() for array in self.arrays])
        return _stacked_along(table, 1)

    def _take_apart(self) -> tuple[Sequence[TensorArray], tuple[nest.Structure, int]]:
        self.check_lent()
        return self.arrays, (self.structure, len(self.covered))

    @classmethod
    def _put_together(
        cls, static: tuple[nest.Structure, int], parts: Sequence[TensorArray]
    ) -> "Appended":
        """The list around it has the items that it covers: see `rebuilt`."""
        return cls(static[0], tuple(parts), (_IN_THE_LIST,) * static[1])

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        refuse("convert")

    def __repr__(self) -> str:
        return f"<the items that a traced loop or branch appended: {self.elements}>"


def _stacked_along(tables: Item, axis: int) -> Tensor:
    """A table of nested sequences, from nested sequences of tables."""
    if isinstance(tables, Tensor):
        return tables
    if not isinstance(tables, list | tuple):
        raise TypeError(f"cannot stack items that are of type {type(tables).__name__}")
    return stack([_stacked_along(one, axis) for one in tables], axis)


def pieces(items: Sequence[Item]) -> list[Item]:
    """The items of a list, without those that an `Appended` among them covers."""
    found: list[Item] = []
    for item in items:
        if isinstance(item, Appended):
            item.check_lent()
        if isinstance(item, Appended) and item.covered:
            count = len(item.covered)
            if len(found) < count or not all(map(operator.is_, found[-count:], item.covered)):
                refuse("change the earlier items of")
            del found[-count:]
        found.append(item)
    return found


def length(items: Sequence[Item]) -> int | Tensor:
    counts = [x.count if isinstance(x, Appended) else 1 for x in pieces(items)]
    total = to_tensor(sum(counts))
    known = static_value(total)
    return cast(total, dtypes.int32) if known is None else int(known)


def unrolled(items: Sequence[Item]) -> list[Item]:
    """Each item by itself, which needs their number to be known."""
    found: list[Item] = []
    for piece in pieces(items):
        if not isinstance(piece, Appended):
            found.append(piece)
        elif (count := static_value(piece.count)) is None:
            refuse("unroll")
        else:
            later = map(piece.read, range(len(piece.covered), int(count)))
            found += [*piece.covered, *map(piece.lend, later)]
    return found


def rebuilt(items: Sequence[Item]) -> list[Item]:
    """The items of a list that has been through a call. Once that has run, they are all real."""
    found = list(items)
    for position, item in enumerate(found):
        if isinstance(item, Appended) and item.covered and item.covered[0] is _IN_THE_LIST:
            item.covered = tuple(found[position - len(item.covered) : position])
    arrays = (array for x in found if isinstance(x, Appended) for array in x.arrays)
    has_values = all(type(x) is Tensor for array in arrays for x in array._tensors())
    return unrolled(found) if has_values and current_trace() is None else found


def zipped(count: Tensor, readers: Sequence[Callable[[Tensor], Item]]) -> Appended:
    """The run of tuples that hold what each reader gives for a position."""
    return _collected(count, lambda position: tuple(read(position) for read in readers))


def _hinted(items: Sequence[Item]) -> Iterator[Item]:
    """The pieces, with Python's numbers in the dtype of what the graph appended."""
    dtype = next(x for x in items if isinstance(x, Appended)).elements[0].dtype
    return (x if isinstance(x, Appended) else to_tensor(x, hint=dtype) for x in pieces(items))


def stacked(items: Sequence[Item]) -> Tensor:
    found = list(_hinted(items))
    run = next(x for x in found if isinstance(x, Appended))
    if run.structure.is_leaf() and not run.elements[0].concrete:
        # An empty run cannot tell the shape of its items, so it has to be one with the others.
        return _as_one_run(items).stacked()
    tables = [x.stacked() if isinstance(x, Appended) else x[None] for x in found]
    return concat(tables, 0) if len(tables) > 1 else tables[0]


@op("table")
def _joined_rows(table: Tensor, axis: int) -> Tensor:
    table = to_tensor(table)
    axis = to_axis(axis, len(table.dims) - 1)
    return flatten_axes(move_axis(table, 0, axis), axis, axis + 2)


@op("x")
def moved(x: Tensor, source: int, destination: int) -> Tensor:
    x = to_tensor(x)
    return move_axis(x, to_axis(source, len(x.dims)), to_axis(destination, len(x.dims)))


def concatenated(items: Sequence[Item], axis: int) -> Tensor:
    def joined(run: Appended) -> Tensor:
        if not run.structure.is_leaf() or run.elements[0].concrete:
            return _joined_rows(run.stacked(), axis)
        if isinstance(axis, int) and axis == 0:
            return run.arrays[0].concat()
        # The items may differ in size along the axis, which an array allows for its first.
        turned = _collected(run.count, lambda position: moved(run.read(position), axis, 0))
        return moved(turned.arrays[0].concat(), 0, axis)

    return concat([joined(x) if isinstance(x, Appended) else x for x in _hinted(items)], axis)


def _collected(count: Tensor, item_at: Callable[[Tensor], Item]) -> Appended:
    """The run of item_at(0), item_at(1) and so on."""
    traced = trace_function(item_at, [count.type])
    empty = Appended.empty(traced.structure, traced.graph.output_types)

    def step(position: Tensor, arrays: tuple[TensorArray, ...]) -> tuple[Tensor, object]:
        run = dataclasses.replace(empty, arrays=arrays)
        return position + 1, run.extended([item_at(position)]).arrays

    start = to_tensor(0, count.dtype), empty.arrays
    arrays = while_loop(lambda position, _: position < count, step, start)[1]
    return dataclasses.replace(empty, arrays=arrays)


def _as_one_run(items: Sequence[Item]) -> Appended:
    found = pieces(items)
    run = next(x for x in found if isinstance(x, Appended))
    if found[0] is run:
        return run.extended(found[1:])
    return Appended.empty(run.structure, run.elements).extended(found)


def picked(items: Sequence[Item], positions: Tensor) -> Appended:
    """The run of the items at a vector of positions."""
    run = _as_one_run(items)
    return _collected(shape(positions)[0], lambda i: run.read(positions[i]))


def summed(items: Sequence[Item]) -> Tensor:
    terms = (reduce_sum(x.stacked(), 0) if isinstance(x, Appended) else x for x in _hinted(items))
    return functools.reduce(operator.add, terms)


def read(items: Sequence[Item], index: int | Tensor) -> Item:
    found = pieces(items)
    if isinstance(index, int):
        edge = found[: index + 1] if index >= 0 else found[index:]
        if Appended not in map(type, edge):
            return found[index]
    run, position = _as_one_run(items), cast(to_tensor(index), dtypes.int64)
    item = run.read(select(less(position, 0), add(position, run.count), position))
    return next(x for x in found if isinstance(x, Appended)).lend(item)
