"""Running a graph with unknown sizes on inputs that have them."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np

from tapeflow._src._native import Executable, VariableBase
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives.constants import Frozen
from tapeflow._src.primitives.layout import constant_of_sizes
from tapeflow._src.templates.guards import GuardedScope
from tapeflow._src.templates.instances import family_in, instantiate
from tapeflow._src.templates.log import ops_in
from tapeflow._src.util.cache import remember

_LIMIT = 256  # Of the exact executables of one graph, and of their families.
_MOST_SIZES = 128  # More integers than this are data.


def value_of(source: Tensor | VariableBase) -> Tensor | VariableBase:
    """A variable's own type may leave sizes open, which its present value does not."""
    present = source._value if isinstance(source, VariableBase) else None
    return source if present is None else present


class _Call:
    """The sizes that a call adds to a graph: those of its types, and its static integers."""

    def __init__(
        self, graph: Graph, types: Sequence[TensorType], fixed: Mapping[int, Frozen]
    ) -> None:
        self.graph, self.types, self.fixed = graph, types, fixed
        self.sizes: list[int] = []
        self.family: Hashable = tuple(map(self._outline, range(len(types))))

    def _numbers(self, i: int) -> Sequence[int | None] | None:
        """The integers that decide the work for an input, with None for those that were known."""
        if i in self.fixed:
            array = self.fixed[i].array
            small = array.dtype.kind == "i" and array.size <= _MOST_SIZES
            return array.ravel().tolist() if small else None
        exact, traced = self.types[i], self.graph.inputs[i].dims
        if is_list(exact) or not exact.concrete:
            return None
        pairs = zip(exact.dims, traced or [UNKNOWN] * len(exact.dims), strict=True)
        return [n if before is UNKNOWN else None for n, before in pairs]

    def _outline(self, i: int) -> Hashable:
        numbers, exact = self._numbers(i), self.types[i]
        if numbers is None:
            return exact, self.fixed.get(i)
        self.sizes += [n for n in numbers if n is not None and n > 1]
        return exact if i in self.fixed else None, *(n and min(n, 2) for n in numbers)

    def _with(self, i: int, numbers: Sequence[int], sizes: Iterator[int]) -> list[int]:
        pairs = zip(numbers, self._numbers(i) or [None] * len(numbers), strict=True)
        return [n if free is None or free < 2 else next(sizes) for n, free in pairs]

    def executable(self, sizes: Sequence[int]) -> Executable:
        """The graph with `sizes` in the places of the call's own."""
        rest, types, arrays = iter(sizes), list(self.types), {}
        for i, exact in enumerate(self.types):
            if i in self.fixed:
                arrays[i] = self.fixed[i].array
                if self._numbers(i) is not None:
                    items = self._with(i, arrays[i].ravel().tolist(), rest)
                    arrays[i] = np.array(items, object).reshape(exact.dims)
            elif self._numbers(i) is not None:
                types[i] = TensorType(exact.dtype, tuple(self._with(i, exact.dims, rest)))

        def call(*values: Tensor) -> list[Tensor]:
            pairs = enumerate(values)
            inputs = [constant_of_sizes(arrays[i], x.dtype) if i in arrays else x for i, x in pairs]
            return replay(self.graph, inputs)

        return Executable(build(call, types, self.graph.options))


def call_specialized(
    executable: Executable, inputs: Sequence[Tensor | VariableBase], static: Collection[int] = ()
) -> Sequence[Tensor]:
    """Calls an executable eagerly, on inputs whose types may be more exact than its graph's.

    The values of the `static` inputs are built in, since they decide shapes.
    """
    values, graph = list(map(value_of, inputs)), executable.graph
    types = tuple(x.type for x in values)
    if not static and types == tuple(graph.input_types):
        return executable(*inputs)
    fixed = {i: Frozen(to_numpy(x)) for i in static if isinstance(x := values[i], Tensor)}
    known = executable.derived.setdefault("exact", {})
    key = *types, *fixed.values()
    if (exact := known.get(key)) is None:
        call = _Call(graph, types, fixed)
        templates = family_in(executable.derived.setdefault("families", {}), call.family, _LIMIT)
        if call.sizes:
            scope = GuardedScope(call.sizes)
            exact = instantiate(
                templates, scope, call.executable, lambda: f"trace of {ops_in(graph)}"
            )
        exact = remember(known, key, exact or call.executable(call.sizes), _LIMIT)
    return exact(*inputs)
