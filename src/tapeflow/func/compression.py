"""Computing the entries of a coloured pattern, from one product with a vector for each colour."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow._src.control_flow.bodies import Closure
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import equal, is_finite
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.transforms.jacobians import MEMORY_BUDGET, jacobian
from tapeflow._src.transforms.sparsity.assembly import Assembly, plan_assembly
from tapeflow._src.transforms.sparsity.coloring import Coloring, Entries
from tapeflow._src.transforms.sparsity.detection import Function
from tapeflow._src.transforms.sparsity.folding import Folding
from tapeflow._src.transforms.vectorized import Plan, map_at_once
from tapeflow._src.util.cache import remember
from tapeflow.func.parameters import joined
from tapeflow.func.patterns import SparsityPattern

_Product = Callable[[Tensor], Tensor]
_OTHER_SCALE = math.cos(1)  # A seed of this length rounds unlike the first.


class Block(NamedTuple):
    """The tensors of one sparse result."""

    indices: Tensor
    values: Tensor
    dense_shape: Tensor


def _table(array: np.ndarray) -> Tensor:
    small = array.max(initial=0) < 2**31
    return from_numpy(np.ascontiguousarray(array, np.int32 if small else np.int64))


def _coordinates(flat: np.ndarray, dims: Dims) -> Sequence[np.ndarray]:
    if len(dims) < 2:
        return [flat] if dims else []
    return np.unravel_index(flat, [max(size, 1) for size in dims])


class _Folded(NamedTuple):
    """A product whose constant tangents have been computed."""

    folding: Folding
    tables: Sequence[Tensor]


_Prepared = Assembly | _Folded  # The work on a product's graph that serves every call.


class _Side:
    """The products of one mode."""

    def __init__(self, colors: np.ndarray, count: int, places: np.ndarray | None) -> None:
        self.colors, self.count = _table(colors), count
        self.places = places  # Those of all entries, if this mode gives them all.
        self._prepared: dict[Hashable, _Prepared] = {}

    def prepared(self, graph: Graph, fixed: Mapping[Symbol, np.ndarray], linear: bool) -> _Prepared:
        key = graph.structure, tuple(x in fixed for x in graph.inputs)
        if (known := self._prepared.get(key)) is not None:
            return known
        colors, assembly = to_numpy(self.colors), None
        if linear and self.places is not None:
            assembly = plan_assembly(Folding(graph, fixed, self.count, True), colors, self.places)
        if assembly is not None:
            return remember(self._prepared, key, assembly, 1)
        folding = Folding(graph, fixed, self.count, False)
        return remember(self._prepared, key, _Folded(folding, folding.tables(colors)), 1)


class _Layout(NamedTuple):
    """Where the entries of a block are."""

    indices: Tensor
    picks: Tensor | None  # Their numbers among all entries, unless they are all.
    dense_shape: Tensor


class _Tables:
    """What programs read of a pattern. They are tensors, so that no graph holds a copy."""

    def __init__(self, entries: Entries, coloring: Coloring) -> None:
        self.entries, self.places = entries, _table(coloring.places)
        whole = None if coloring.forward and coloring.reverse else coloring.places
        self.forward = _Side(coloring.column_colors, coloring.forward, whole)
        self.reverse = _Side(coloring.row_colors, coloring.reverse, whole)
        self._blocks: dict[tuple[int, Dims, int, Dims], _Layout] = {}

    def block(self, top: int, result: Dims, left: int, source: Dims) -> _Layout:
        """The block that has its corner at a row and a column."""
        key = top, result, left, source
        if key not in self._blocks:
            (rows, columns, shape), picks = self.entries, None
            bottom, right = top + math.prod(result), left + math.prod(source)
            if (top, left, bottom, right) != (0, 0, *shape):
                inside = (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)
                rows, columns = rows[inside] - top, columns[inside] - left
                picks = _table(np.flatnonzero(inside))
            indices = np.empty((len(rows), len(result) + len(source)), np.int64)
            coordinates = [*_coordinates(rows, result), *_coordinates(columns, source)]
            for axis, part in enumerate(coordinates):
                indices[:, axis] = part
            dense_shape = from_numpy(np.array([*result, *source], np.int64))
            self._blocks[key] = _Layout(from_numpy(indices), picks, dense_shape)
        return self._blocks[key]

    @functools.cached_property
    def for_checks(self) -> list[Tensor]:
        """The row and column of each entry, and a random vector as long as either side."""
        rng, size = np.random.default_rng(0), max(self.entries.shape)
        probe = rng.uniform(0.5, 1.5, size) * rng.choice([-1, 1], size)
        arrays = self.entries.rows, self.entries.columns
        return [*map(_table, arrays), from_numpy(probe)]


_tables: weakref.WeakKeyDictionary[SparsityPattern, _Tables] = weakref.WeakKeyDictionary()


def _parts(vector: Tensor, types: Sequence[TensorType]) -> list[Tensor]:
    starts = itertools.accumulate((t.size for t in types), initial=0)
    return [
        cast(layout.reshape(layout.narrow(vector, 0, start, t.size), t.dims), t.dtype)
        for start, t in zip(starts, types, strict=False)
    ]


def _vector(parts: Tangents, types: Sequence[TensorType]) -> Tensor:
    """The derivatives end to end. Those of integers are zeros that widen no other."""
    filled = [
        layout.full(t.dims, 0, t.dtype if t.dtype.differentiable else dtypes.float16)
        if part is None
        else tf.ensure_shape(part, t.dims)
        for part, t in zip(parts, types, strict=True)
    ]
    return joined(filled)


def entry_dtype(results: Sequence[DType], sources: Sequence[DType]) -> DType:
    """The dtype of a block: that of its results, as in `jacfwd`, and complex if a source is."""
    found = {d for d in results if d.differentiable} or set(sources)
    found |= {d for d in sources if d.is_complex}
    return (
        found.pop() if len(found) == 1 else tf.as_dtype(np.result_type(*(d.numpy for d in found)))
    )


class Compressed:
    """The products of one call of a function, from which its sparse Jacobian is read.

    With `embed`, the pattern's tables become constants, for a graph that may capture nothing.
    """

    def __init__(
        self,
        function: Function,
        pattern: SparsityPattern,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        chunk: int | None,
        embed: bool,
    ) -> None:
        if pattern not in _tables:
            _tables[pattern] = _Tables(pattern._entries, pattern._coloring)
        self.function, self.tables = function, _tables[pattern]
        self.inputs, self.outputs, self.chunk, self.embed = inputs, outputs, chunk, embed
        self.values = self._entries()

    def _entries(self) -> Tensor:
        modes = [
            (self._forward, self.tables.forward, self.function.sources),
            (self._reverse, self.tables.reverse, self.function.results),
        ]
        parts = []
        for product, side, seeded in modes:
            if not side.count:
                continue
            if self.embed or any(t.dtype.is_complex for t in (*self.function.results, *seeded)):
                parts.append(self._by_color(product, side, seeded))
                continue
            prepared, inputs = self._prepare(product, side)
            if isinstance(prepared, Assembly):
                return prepared([tf.zeros(side.colors.dims, tf.bool), *inputs])
            parts.append(self._from_tables(prepared, side, inputs))
        if not parts:
            return tf.zeros([0])
        return gather(joined(parts), self._read(self.tables.places))

    def _read(self, table: Tensor) -> Tensor:
        return constant(to_numpy(table)) if self.embed else table

    def _forward(self, seed: Tensor) -> Tensor:
        found = self.function.jvp(self.inputs, self.outputs, _parts(seed, self.function.sources))
        return _vector(found, self.function.results)

    def _reverse(self, seed: Tensor) -> Tensor:
        found = self.function.vjp(self.inputs, self.outputs, _parts(seed, self.function.results))
        return _vector(found, self.function.sources)

    def _by_color(self, product: _Product, side: _Side, seeded: Sequence[TensorType]) -> Tensor:
        """The product for each colour."""
        colors = self._read(side.colors)
        if not any(t.dtype.is_complex for t in seeded):
            plan = Plan(self.chunk, MEMORY_BUDGET)
            return map_at_once(lambda k: product(equal(colors, k)), [iota(side.count)], plan)
        # The dense Jacobian in one complex number for each colour, which checks for holomorphy.
        weights = tf.zeros([side.count], entry_dtype([], [t.dtype for t in seeded]))
        return jacobian(lambda unit: product(gather(unit, colors)), weights, True, self.chunk)

    def _prepare(self, product: _Product, side: _Side) -> tuple[_Prepared, list[Tensor]]:
        """What can be done ahead for a product, and the tensors that it reads beside its seed."""
        one = Closure.of(lambda seed: [product(seed)], [TensorType(dtypes.bool, side.colors.dims)])
        known = {id(self.inputs[i]): value.array for i, value in self.function.fixed.items()}
        pairs = zip(one.graph.inputs[1:], one.captures, strict=True)
        fixed = {x: known[id(outside)] for x, outside in pairs if id(outside) in known}
        return side.prepared(one.graph, fixed, not self.function.may_have_rules), one.captures

    def _from_tables(self, prepared: _Folded, side: _Side, inputs: Sequence[Tensor]) -> Tensor:
        """Like `_by_color`, from the tangents that were computed ahead."""
        folding = prepared.folding

        def rest(number: Tensor, *rows: Tensor) -> Tensor:
            stored = [cast(row, x.dtype) for row, x in zip(rows, folding.stored, strict=True)]
            return replay(folding.rest, [equal(side.colors, number), *inputs, *stored])[0]

        batches = [iota(side.count), *prepared.tables]
        return map_at_once(rest, batches, Plan(self.chunk, MEMORY_BUDGET))

    def blocks(self, flat: bool) -> list[Block]:
        """A block for each result and in it each source, or else the whole matrix."""
        results, sources = self.function.results, self.function.sources
        if flat:
            (height, width), dtype = self.function.shape, self._dtype(results, sources)
            return [self._block(self.tables.block(0, (height,), 0, (width,)), dtype)]
        tops, lefts = (
            list(itertools.accumulate((t.size for t in side), initial=0))
            for side in (results, sources)
        )
        return [
            self._block(self.tables.block(top, y.dims, left, x.dims), self._dtype([y], [x]))
            for top, y in zip(tops, results, strict=False)
            for left, x in zip(lefts, sources, strict=False)
        ]

    @staticmethod
    def _dtype(results: Sequence[TensorType], sources: Sequence[TensorType]) -> DType:
        return entry_dtype([t.dtype for t in results], [t.dtype for t in sources])

    def _block(self, block: _Layout, dtype: DType) -> Block:
        values = (
            self.values if block.picks is None else gather(self.values, self._read(block.picks))
        )
        return Block(self._read(block.indices), cast(values, dtype), self._read(block.dense_shape))

    def check_pattern(self) -> None:
        """Stages a comparison of the entries with the function, on a random vector."""
        with recording(()):
            rows, columns, probe = map(self._read, self.tables.for_checks)
            values = tf.stop_gradient(self.values)
            height, width = self.function.shape
            types = (*self.function.sources, *self.function.results)
            eps = max(float(t.dtype.real_dtype.info.eps) for t in types if t.dtype.differentiable)
            is_reverse = self.tables.reverse.count and not self.tables.forward.count
            if is_reverse:
                seed = layout.narrow(probe, 0, 0, height)
                _compare(self._reverse, seed, values, rows, columns, "column", eps)
            # In the sum of a column, an equation on a large scale hides what a small one lacks.
            if not (is_reverse and self.function.may_have_rules):
                seed = layout.narrow(probe, 0, 0, width)
                _compare(self._forward, seed, values, columns, rows, "row", eps)

    def check_rules(self) -> None:
        """Stages a test for a term that no seed has a part in, and that a pattern cannot show."""
        with recording(()):
            offset = self._reverse(tf.zeros([self.function.shape[0]], tf.bool))
            check(
                ~(abs(offset) > 0),
                "a custom gradient is not zero where its upstream gradient is zero, so it has no "
                "sparse derivative; multiply each of its terms by the upstream gradient",
            )


def _compare(
    product: _Product,
    probe: Tensor,
    values: Tensor,
    read: Tensor,
    written: Tensor,
    what: str,
    eps: float,
) -> None:
    exact = product(probe)
    if not exact.type.size:
        return
    terms = cast(values, exact.dtype) * cast(gather(probe, read), exact.dtype)
    total, size = (
        scatter(tf.zeros(exact.dims, x.dtype), written, x, "add") for x in (terms, abs(terms))
    )
    # Terms that cancel inside the function leave rounding that its entries do not show. A second
    # product measures that. In one element it may agree with the first by chance, so each is
    # allowed the worst rounding of any, though only in proportion to its own size.
    noise = abs(product(probe * _OTHER_SCALE) / _OTHER_SCALE - exact)
    noise = select(is_finite(noise), noise, 0)
    relative = tf.reduce_max(select(size > 0, noise / size, 0))
    rounding = tf.minimum(tf.reduce_max(noise), relative * size + 1e3 * noise)
    allowed = size * eps ** (2 / 3) + 16 * rounding
    missed = abs(total - exact) > allowed
    check(
        ~missed,
        f"the pattern lacks an entry of the derivative in {what} ",
        tf.argmax(cast(missed, dtypes.int32)),
        ", so the values would be wrong; add it, or leave `pattern` out to have it detected",
    )
