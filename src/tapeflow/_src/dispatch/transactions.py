"""Calls that write state. Each is atomic, and one that fails changes no variable.

Native code holds the variables that a call writes (native/dispatch/cache_entries.cpp). This module
plans what it does with them, and runs the calls that have barriers.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tapeflow._src._native import Executable, Hold, VariableBase, current_queue, run_entry
from tapeflow._src.deferred.barriers import Running, run_as
from tapeflow._src.dispatch.state import StreamBase
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import cast, identity, redirect_gradient
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.runtime.devices import CPU
from tapeflow._src.templates.generalizing import executable_for_any_size


class Transaction(NamedTuple):
    """A program, and what becomes of the variables that it writes, which it knows by position."""

    executable: Executable
    # The last outputs, in order: None for a value, or whether to add for indices and rows.
    writes: tuple[tuple[int, bool | None], ...]
    # A stream moves past the call's draws before the call starts, so a failure cannot repeat them.
    # Each has the program that moves it, and whether that is exact. If so, other threads may draw
    # at once. If not, it goes far ahead, and is among the `writes` too.
    reservations: tuple[tuple[int, Executable, bool], ...]
    has_barrier: bool

    def run(
        self,
        inputs: Sequence[Tensor | VariableBase],
        written: Sequence[VariableBase],
        cells: Mapping[int, VariableBase],
    ) -> Sequence[Tensor]:
        """Makes the call. `cells` are as for `Running`, and are already among the `inputs`."""
        if self.has_barrier:
            return run_with_barriers(self.executable, inputs, written, cells)
        targets = tuple(cells.get(variable.serial, variable) for variable in written)
        return run_entry((self, (), targets, tuple, {}), inputs)


def _updates_rows(node: Node) -> bool:
    """Whether native/tensor/rows.cpp can do what a node does."""
    if node.primitive is not scatter or node.params.axis or not node.inputs[2].type.size:
        return False
    dtype, how = node.output.dtype, node.params.how
    adds = how == "add" and dtype in (dtypes.float32, dtypes.float64)
    return adds or (how == "set" and dtype is not dtypes.string)


def _row_updates(value: Symbol, on_entry: Symbol | None) -> list[Node]:
    """The scatters that lead from a variable's old value to its new one, if nothing else does."""
    found = []
    while node := value.node:
        if _updates_rows(node):
            found.append(node)
        elif node.primitive not in (identity, redirect_gradient, reshape):
            return []
        value = node.inputs[0]
    return found[::-1] if value is on_entry else []


def _is_on_host(variable: VariableBase) -> bool:
    return variable._value is not None and variable._value._device is CPU


def _exact_reservation(graph: Graph, on_entry: Symbol, value: Symbol) -> Executable | None:
    """The program for a stream's last state, if nothing but its first state decides that."""
    needed, nodes = {value}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            if node.effectful or node.dynamic or node.graphs:
                return None
            needed = needed.difference(node.outputs).union(node.inputs)
            nodes.append(node)
    return Executable(Graph([on_entry], nodes[::-1], [value])) if needed == {on_entry} else None


def _far_reservation(stream: StreamBase) -> Executable:
    return Executable(build(lambda state: [stream.far_ahead(state)], [stream.type]))


def _with_wide_indices(graph: Graph, positions: set[int]) -> Graph:
    def widened(*inputs: Tensor) -> list[Tensor]:
        results = replay(graph, inputs)
        return [cast(y, dtypes.int64) if i in positions else y for i, y in enumerate(results)]

    return build(widened, graph.input_types, graph.options) if positions else graph


def plan_transaction(
    graph: Graph,
    captures: Sequence[Tensor | VariableBase],
    written: Sequence[VariableBase],
    in_place: bool = False,
    varying: Collection[int] = (),
) -> Transaction:
    """Plans the call of a graph whose last inputs are `captures`, and last outputs are `written`.

    With `in_place`, a write that changes some rows outputs only those. That plan is for these very
    variables, and any other serves all that have their classes. The sizes of the `varying`
    inputs are likely to differ in the graphs of other calls.
    """
    if graph.has_barrier or not written:
        return Transaction(executable_for_any_size(graph, varying), (), (), graph.has_barrier)
    count = len(graph.outputs) - len(written)
    inputs = dict(zip(map(id, captures[::-1]), graph.inputs[::-1], strict=False))
    outputs, indices, reservations = graph.outputs[:count], set(), []
    writes: list[tuple[int, bool | None]] = []
    for i, variable, value in zip(itertools.count(), written, graph.outputs[count:]):
        on_entry = inputs.get(id(variable))
        if isinstance(variable, StreamBase) and on_entry is not None:
            exact = _exact_reservation(graph, on_entry, value)
            reservations.append((i, exact or _far_reservation(variable), exact is not None))
            if exact:
                continue
        by_rows = in_place and not isinstance(variable, StreamBase) and _is_on_host(variable)
        nodes = _row_updates(value, on_entry) if by_rows and not graph.dynamic else []
        for node in nodes:
            indices.add(len(outputs))
            outputs += node.inputs[1:]
            writes.append((i, node.params.how == "add"))
        if not nodes:
            outputs.append(value)
            writes.append((i, None))
    executable = executable_for_any_size(
        _with_wide_indices(graph.pruned(outputs), indices), varying
    )
    return Transaction(executable, tuple(writes), tuple(reservations), False)


def run_with_barriers(
    executable: Executable,
    inputs: Sequence[Tensor | VariableBase],
    written: Sequence[VariableBase],
    cells: Mapping[int, VariableBase] | None = None,
) -> Sequence[Tensor]:
    """Makes a call that lets go of its variables during each callback."""
    call = Running(written, cells or {})
    with call.hold:
        before = [cell._value for cell in call.written.values()]
        try:
            outputs = run_as(call, executable, *inputs)
            if queue := current_queue():
                queue.synchronize()
        except BaseException:
            _abandon(call, written, before)
            raise
        count = len(outputs) - len(written)
        for cell, value in zip(call.written.values(), outputs[count:], strict=True):
            cell._value = value
    return outputs


def _abandon(
    call: Running, written: Sequence[VariableBase], before: Sequence[Tensor | None]
) -> None:
    """Puts back the variables of a call that has failed, and moves its streams past its draws."""
    restored: list[tuple[VariableBase, Tensor]] = []
    for variable, value in zip(written, before, strict=True):
        cell = call.cell(variable)
        if not isinstance(variable, StreamBase):
            # What another thread wrote during a callback is built on this call's value, and stays.
            if value is not None and not call.hold.was_taken(cell):
                restored.append((cell, value))
        elif call.hold.active and cell._value is not None:  # A callback finds all draws published.
            cell._value = variable.far_ahead(cell._value)
    # If it was a callback that failed, the call holds nothing, and another thread may still come.
    with Hold(*(cell for cell, _ in restored)):
        for cell, value in restored:
            if not call.hold.was_taken(cell):
                cell._value = value
