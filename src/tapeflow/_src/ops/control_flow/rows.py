"""Maps whose rows are sparse or ragged, and so may differ in shape from one to the next.

A loop runs over the numbers of the rows. Each result is cut into dense pieces, which are gathered
in TensorArrays and joined at the end: see `CompositeSpec`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.tracing import compiled, trace_function
from tapeflow._src.ir.composites import CompositeSpec, CompositeTensor, holds_composite
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array import runs
from tapeflow._src.ops.array.creation import zeros
from tapeflow._src.ops.array.runs import INDEX, Extent
from tapeflow._src.ops.array.shapes import ensure_shape
from tapeflow._src.ops.control_flow.loops import while_loop
from tapeflow._src.ops.control_flow.tensor_array import TensorArray
from tapeflow._src.util import nest


@dataclasses.dataclass
class Pieces:
    """A nest of the dense pieces of one row, which stands in for it in a map."""

    spec: CompositeSpec
    tensors: Sequence[Tensor]

    def __tf_flatten__(self) -> tuple[CompositeSpec, tuple[Tensor, ...]]:
        return self.spec, tuple(self.tensors)

    @classmethod
    def __tf_unflatten__(cls, spec: CompositeSpec, tensors: Sequence[Tensor]) -> Pieces:
        return cls(spec, tensors)


def in_pieces(result: object) -> Any:
    """A nest with `Pieces` in place of each composite tensor."""
    if not holds_composite(result):
        return result
    leaves, structure = nest.split(result)
    return structure.unflatten(
        Pieces(x._type_spec, x._type_spec._pieces(x)) if isinstance(x, CompositeTensor) else x
        for x in leaves
    )


def from_pieces(batch: object) -> Any:
    """Undoes `in_pieces` for a batch of results, each of whose tensors has been stacked."""
    if isinstance(batch, Pieces):
        return batch.spec._from_pieces([runs.refolded(x, 0, 2) for x in batch.tensors])
    if not any(isinstance(x, Pieces) for x in _outermost_pieces(batch)):
        return batch
    items = nest.children(batch) or {}
    return nest.like(batch, {key: from_pieces(item) for key, item in items.items()}, False)


def _outermost_pieces(node: object) -> list[Pieces]:
    if isinstance(node, Pieces):
        return [node]
    return [x for item in (nest.children(node) or {}).values() for x in _outermost_pieces(item)]


def through_components(run: Callable[[Callable[[], Any]], Any], function: Callable[[], Any]) -> Any:
    """Returns run(function), where `run` can only hand on nests of dense tensors."""
    structures: list[nest.Structure | None] = []

    def dense() -> Any:
        result = function()
        leaves, structure = nest.split(result, expand_composites=True)
        structures.append(structure if holds_composite(result) else None)
        return result if structures[-1] is None else leaves

    result = run(dense)
    return result if structures[-1] is None else structures[-1].unflatten(result)


def map_rows(
    function: Callable[[Any], object],
    elems: object,
    spec_of: Callable[[int, Tensor], CompositeSpec | None],
) -> Any:
    """Applies `function` to each row of a nest, and stacks the results.

    `spec_of(i, x)` says how to stack leaf i of a result if it is a dense tensor: by a ragged spec,
    or for None as a dense tensor again.
    """
    leaves, structure = nest.split(elems)
    sources = [x if isinstance(x, CompositeTensor) else to_tensor(x) for x in leaves]
    counts = [
        x._row_count() if isinstance(x, CompositeTensor) else runs.size_of(x) for x in sources
    ]
    for other in counts[1:]:
        runs.check_equal_sizes(counts[0], other, "the first sizes of elems")
    found: list[tuple[nest.Structure, list[_Column]]] = []

    def step(index: Extent) -> list[Tensor]:
        rows = [x._row(index) if isinstance(x, CompositeTensor) else x[index] for x in sources]
        result = function(structure.unflatten(rows))
        values, outer = nest.split(result)
        columns = [_Column.of(x, functools.partial(spec_of, i)) for i, x in enumerate(values)]
        found[:] = [(outer, _widened(columns, found[0][1]) if found else columns)]
        return [piece for column in columns for piece in column.pieces]

    joined = iter(_joined(step, counts[0]))
    outer, columns = found[0]
    return outer.unflatten(
        [column.whole([next(joined) for _ in column.pieces]) for column in columns]
    )


def map_composites(function: Callable[[Any], object], elems: object) -> Any:
    """A map in one compiled loop. A dense result is ragged if its first size is not known."""
    composites = [x for x in nest.flatten(elems) if isinstance(x, CompositeTensor)]

    def spec_of(_: int, x: Tensor) -> CompositeSpec | None:
        specs = (one._spec_for_rows(x) for one in composites if x.dims and x.dims[0] is UNKNOWN)
        return next(filter(None, specs), None)

    return through_components(compiled, lambda: map_rows(function, elems, spec_of))


@dataclasses.dataclass
class _Column:
    """One leaf of a row's result."""

    spec: CompositeSpec | None
    pieces: list[Tensor]

    @classmethod
    def of(
        cls,
        value: TensorLike | CompositeTensor | None,
        spec_of: Callable[[Tensor], CompositeSpec | None],
    ) -> _Column:
        if value is None:
            return cls(None, [])
        if isinstance(value, CompositeTensor):
            return cls(value._type_spec, value._type_spec._pieces(value))
        dense = to_tensor(value)
        spec = spec_of(dense)
        return cls(spec, [dense[None]] if spec is None else spec._pieces(dense))

    def whole(self, joined: Sequence[Tensor]) -> Tensor | CompositeTensor | None:
        if self.spec is not None:
            return self.spec._from_pieces(joined)
        return joined[0] if joined else None


def _widened(columns: Sequence[_Column], before: Sequence[_Column]) -> list[_Column]:
    """The columns of a row, with specs that cover those of the earlier rows too."""
    widened = []
    for new, old in zip(columns, before, strict=True):
        spec = new.spec and old.spec and new.spec.most_specific_common_supertype([old.spec])
        if spec is None and (new.spec or old.spec):
            raise TypeError(f"the rows of a result cannot be both {old.spec} and {new.spec}")
        widened.append(_Column(spec, new.pieces))
    return widened


def _joined(step: Callable[[Extent], list[Tensor]], count: Extent) -> list[Tensor]:
    """Each piece that `step` gives, for all rows, joined along its first axis."""
    if current_trace() is None and not isinstance(count, Tensor) and count:
        return list(map(runs.end_to_end, zip(*map(step, range(count)), strict=True)))
    traced = trace_function(step, [TensorType(INDEX, ())])
    types = traced.graph.output_types[: len(traced.present)]
    shapes = [None if t.dims is None else (UNKNOWN, *t.dims[1:]) for t in types]
    if not isinstance(count, Tensor) and not count:
        return [
            zeros([0 if n is UNKNOWN else n for n in dims or (0,)], t.dtype)
            for t, dims in zip(types, shapes, strict=True)
        ]
    arrays = [
        TensorArray(t.dtype, count, infer_shape=False, element_shape=dims)
        for t, dims in zip(types, shapes, strict=True)
    ]

    def body(index: Tensor, arrays: list[TensorArray]) -> tuple[Tensor, list[TensorArray]]:
        pairs = zip(arrays, traced(index), strict=True)
        return index + 1, [array.write(index, piece) for array, piece in pairs]

    _, arrays = while_loop(lambda index, _: index < count, body, (zeros([], INDEX), arrays))
    return [ensure_shape(array.concat(), dims) for array, dims in zip(arrays, shapes, strict=True)]
