"""Choosing a back end for an executable. The back ends are listed in wiring/backends.py."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tapeflow._src._native as _native
from tapeflow._src._native import Executable, VariableBase, current_hooks
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.runtime.devices import CPU, Accelerator, CallPlan, Device, placing
from tapeflow._src.runtime.progress import noted_if_slow
from tapeflow._src.templates.guards import GuardedScope
from tapeflow._src.templates.instances import derive
from tapeflow._src.util.collector import fewer_collections

Program = Callable[..., Sequence[Tensor]]
# Turns a graph of known shapes into a native Program, or any function from tensors to tensors.
Compiler = Callable[[Graph], Program]

# Applied in order to each graph, before any back end sees it. See `forget_programs`.
rewrites: list[Callable[[Graph], Graph]] = []
watches_singular_points = True  # Off under `enable_check_numerics`, whose checks report them all.
_SHORT = 12  # Nodes, in a program that may have many templates.
_generation = 0
_PLAIN_CALL = CallPlan()
_DEFAULT = os.environ.get("TAPEFLOW_BACKEND") or "cpu"


def forget_programs() -> None:
    """Makes every executable compile again when it next runs."""
    global _generation
    _generation += 1
    _native.forget_programs()


def check_backend(name: str | None) -> None:
    backends = current_hooks().backends
    if name is not None and name not in backends:
        raise ValueError(f"there is no back end {name!r}; the choices are {sorted(backends)}")


def compiler_ir(graph: Graph, stage: str) -> str:
    """The text that a graph of known shapes has at one stage of compilation."""
    stages = current_hooks().stages
    if stage not in stages:
        raise ValueError(f"there is no stage {stage!r}; the choices are {sorted(stages)}")
    with eagerly(), placing(None):
        return stages[stage](_rewritten(graph))


def _rewritten(graph: Graph) -> Graph:
    for rewrite in rewrites:
        graph = rewrite(graph)
    return graph


class PlacementParams(NamedTuple):
    device: Device | None
    source: Device | None = None  # Where the gradient of a copy goes.


class Placement(Primitive[PlacementParams]):
    """A primitive whose `device` parameter says where its results are to be.

    One without operands stands for a `tf.device` block, and places its whole graph.
    """


def compile_with(name: str, graph: Graph) -> Program:
    """Compiles a graph as it is, which lets one back end hand work to another."""
    check_backend(name)
    with eagerly(), placing(None):
        return current_hooks().backends[name](graph)


def _compile_for(device: Device, graph: Graph, plan: CallPlan = _PLAIN_CALL) -> Program:
    name, on_host = graph.options.backend or _DEFAULT, not isinstance(device, Accelerator)

    def compiler(final: Graph) -> Program:
        if isinstance(device, Accelerator):
            return device.compile(_rewritten(final), plan)
        return compile_with(name, _rewritten(final))

    with eagerly(), placing(None), fewer_collections(), noted_if_slow(graph):
        if not watches_singular_points:
            return compiler(graph)
        return current_hooks().compile_watched(graph, compiler, on_host and name == "cpu")


def present_value(x: Tensor | VariableBase) -> Tensor:
    """A tensor as it is, or what a variable holds now."""
    value = x._value if isinstance(x, VariableBase) else x
    assert value is not None
    return value


class _Placed:
    """Runs a graph on one device, which each call chooses, and delivers the copies it asks for."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.generation = graph, _generation
        self.programs: dict[tuple[Device, CallPlan], Program] = {}
        nodes = [node for node in graph.nodes if isinstance(node.primitive, Placement)]
        copied = {x: node.params.device for node in nodes for x in node.outputs}
        self.destinations = [copied.get(x) for x in graph.outputs]
        read = {x for node in graph.nodes for x in node.inputs}
        named = [n.params.device for n in nodes if not n.outputs or n.output in read]
        self.named = next((d for d in named if isinstance(d, Accelerator)), None)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self._run(self._device_for(inputs), _PLAIN_CALL, inputs)

    def transact(
        self, inputs: Sequence[Tensor | VariableBase], targets: Sequence[VariableBase | None]
    ) -> list[Tensor]:
        """A call whose last outputs are for `targets`, which an accelerator updates itself."""
        device, updated = self._device_for(inputs), {}
        if not isinstance(device, Accelerator):
            return self(*map(present_value, inputs))
        if all(variable is not None for variable in targets):  # Writing rows may fail afterwards.
            updated = self._updatable(device, targets)
        # A variable that is only written becomes an input too, which it stays if the call fails.
        places = {id(x): i for i, x in enumerate(inputs)}
        given = [*inputs, *(x for x in updated.values() if id(x) not in places)]
        places = {id(x): i for i, x in enumerate(given)}
        updates = tuple((places[id(x)], output) for output, x in updated.items())
        # An eager op raises at its own line. So does a call whose variables are assigned later.
        runs_ahead = self.graph.options.specialize and len(updates) == len(targets)
        kept = {i for i, _ in updates}
        values = [x if i in kept else present_value(x) for i, x in enumerate(given)]
        return self._run(device, CallPlan(updates, runs_ahead), values)

    def _device_for(self, inputs: Sequence[Tensor | VariableBase]) -> Device:
        holders = (device for x in inputs if (device := present_value(x)._device) is not CPU)
        return self.named or _native.current_device() or next(holders, CPU)

    def _updatable(
        self, device: Device, targets: Sequence[VariableBase | None]
    ) -> dict[int, VariableBase]:
        """The variables that are on the device and keep their type, by the number of an output."""
        outputs, found = self.graph.outputs, {}
        for i, variable in enumerate(targets, len(outputs) - len(targets)):
            if variable is None or (value := variable._value) is None or self.destinations[i]:
                continue
            if value._device is device and value.type is outputs[i].type and value.type.size:
                found[i] = variable
        return found

    def _run(
        self, device: Device, plan: CallPlan, inputs: Sequence[Tensor | VariableBase]
    ) -> list[Tensor]:
        if (program := self.programs.get((device, plan))) is None:
            graph = self.graph
            if unread := [Symbol(present_value(x).type, None) for x in inputs[len(graph.inputs) :]]:
                graph = dataclasses.replace(graph, inputs=graph.inputs + unread)
            program = self.programs[device, plan] = _compile_for(device, graph, plan)
        pairs = zip(program(*inputs), self.destinations, strict=True)
        return [y if target is None else _native.transfer(y, target) for y, target in pairs]


def compile_executable(executable: Executable, generation: int) -> Program:
    """What runs an executable on host tensors, outside any scope."""
    graph = (executable.generic or executable).graph
    if any(isinstance(node.primitive, Placement) for node in graph.nodes):
        return _placed(executable)
    if rewrites or (graph.options.backend or _DEFAULT) != "cpu":  # These need numbers for sizes.
        return _compile_for(CPU, executable.graph)

    def prepare(scope: GuardedScope) -> None:
        scope.structural, scope.takes_chances = True, len(graph.nodes) <= _SHORT

    if executable.generic:
        stale = [k for k in executable.generic.derived if type(k) is int and k < generation]
        for key in stale:
            executable.generic.derived.pop(key, None)
    return derive(executable, generation, lambda x: _compile_for(CPU, x.graph), "program", prepare)


def _placed(executable: Executable) -> _Placed:
    placed: _Placed | None = executable.derived.get(_Placed)
    if placed is None or placed.generation != _generation:
        placed = executable.derived[_Placed] = _Placed(executable.graph)
    return placed


def run_on_device(executable: Executable, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Runs an executable inside a device scope, or on inputs that are not all on the host."""
    return _placed(executable)(*inputs)


def transact_on_device(
    executable: Executable,
    inputs: Sequence[Tensor | VariableBase],
    targets: Sequence[VariableBase | None],
) -> Sequence[Tensor]:
    """Like `run_on_device`, for the whole of a call that no recorder sees."""
    return _placed(executable).transact(inputs, targets)
