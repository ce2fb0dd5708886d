"""A graph as modules on one device, and host programs between them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tapeflow._src._native as _native
from tapeflow._src._native import VariableBase
from tapeflow._src.backends.xla.lowering import Target, prepared, split
from tapeflow._src.backends.xla.modules import EngineDevice, compile_module
from tapeflow._src.backends.xla.rule_table import rules_for
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.runtime.backend import compile_with, present_value
from tapeflow._src.runtime.devices import CallPlan, Device


class _Step(NamedTuple):
    graph: Graph
    run: Callable[..., Sequence[Tensor]]
    finished: Sequence[Symbol]  # The inputs that nothing reads later.


class XlaProgram:
    """Only the last part may update variables or run ahead, since nothing can fail after it."""

    def __init__(
        self, graph: Graph, device: EngineDevice, destination: Device, plan: CallPlan
    ) -> None:
        self.graph, self.device, self.destination = prepared(graph), device, destination
        target = Target(self.graph, rules_for(device.engine.library))
        parts = split(self.graph, target)
        self.has_host_effects = any(on_host and part.effectful for part, on_host in parts)
        self.updates = plan.updates if parts and not parts[-1].on_host else ()
        self.steps: list[_Step] = []
        assigned = {j for _, j in self.updates}
        read_later = {y for j, y in enumerate(self.graph.outputs) if j not in assigned}
        self.returned = frozenset(read_later)
        run: Callable[..., Sequence[Tensor]]
        for part, on_host in reversed(parts):
            if on_host:
                run = compile_with("cpu", part)
            elif self.steps:
                run = compile_module(part, target, device)
            else:
                part = self._with_updates(part)
                places = {x: i for i, x in enumerate(part.inputs)}
                updated = [places[x] for x in self._old_values()]
                run = compile_module(part, target, device, updated, plan.runs_ahead)
            self.steps.insert(0, _Step(part, run, [x for x in part.inputs if x not in read_later]))
            read_later.update(part.inputs)

    def _old_values(self) -> list[Symbol]:
        return [self.graph.inputs[i] for i, _ in self.updates]

    def _with_updates(self, part: Graph) -> Graph:
        """The last part, with the variables among its inputs and their values as last outputs."""
        new = [self.graph.outputs[j] for _, j in self.updates]
        made = {y for node in part.nodes for y in node.outputs}
        inputs = dict.fromkeys([*part.inputs, *self._old_values(), *new])
        outputs = [y for y in part.outputs if y in self.returned] + new
        return Graph([x for x in inputs if x not in made], part.nodes, outputs, part.options)

    def __call__(self, *inputs: Tensor | VariableBase) -> list[Tensor]:
        if self.has_host_effects:  # None follows an error.
            self.device.backlog.settle()
        values = dict(zip(self.graph.inputs, map(present_value, inputs), strict=True))
        for step in self.steps[:-1] if self.updates else self.steps:
            results = step.run(*map(values.__getitem__, step.graph.inputs))
            values.update(zip(step.graph.outputs, results, strict=True))
            del results
            for x in step.finished:
                del values[x]
        new = self._update(inputs, values) if self.updates else {}
        return [
            new[j] if j in new else _native.transfer(values[y], self.destination)
            for j, y in enumerate(self.graph.outputs)
        ]

    def _update(
        self, inputs: Sequence[Tensor | VariableBase], values: dict[Symbol, Tensor]
    ) -> dict[int, Tensor]:
        """Runs the last step, and gives the variables' values by their numbers as outputs."""
        graph, run, finished = self.steps[-1]
        variables = {self.graph.inputs[i]: inputs[i] for i, _ in self.updates}
        operands = [variables[x] if x in variables else values[x] for x in graph.inputs]
        for x in finished:  # A variable's buffer is only reused if nothing else refers to it.
            del values[x]
        results = run(*operands)
        count = len(results) - len(self.updates)
        values.update(zip(graph.outputs[:count], results[:count], strict=True))
        return {j: y for (_, j), y in zip(self.updates, results[count:], strict=True)}
