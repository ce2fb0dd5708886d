"""Running graphs on XLA's devices, whatever their platform."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import tapeflow._src._native as _native
from tapeflow._src.backends.xla.builder import FLAG
from tapeflow._src.backends.xla.lowering import (
    Part,
    is_lowerable,
    is_storable,
    lower,
    prepared,
    split,
)
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.runtime.backend import Program, compile_with
from tapeflow._src.runtime.devices import CPU, Accelerator, Device, accelerators_in_use
from tapeflow._src.util.errors import InvalidArgumentError

if TYPE_CHECKING:  # Only pjrt.py needs jaxlib, so it is imported when a device is first used.
    from tapeflow._src.backends.xla.pjrt import Engine


class XlaDevice(Accelerator):
    def __init__(self, kind: str, index: int, start: Callable[[], "Engine"]) -> None:
        super().__init__(kind, index)
        self._start = start

    @functools.cached_property
    def engine(self) -> "Engine":
        engine = self._start()
        accelerators_in_use.append(self)
        return engine

    @property
    def dlpack_location(self) -> tuple[int, int]:
        return self.engine.dlpack_location

    def compile(self, graph: Graph) -> Program:
        return _Parts(graph, self, self)

    def upload(self, tensor: Tensor) -> Tensor:
        if not is_storable(tensor.type):
            return tensor
        return _native.on_device(tensor.type, self, self.engine.put(tensor))

    def download(self, tensor: Tensor) -> Tensor:
        return self.engine.get(tensor._owner)

    def export(self, tensor: Tensor, stream: int | None) -> object:
        return self.engine.export(tensor._owner, stream)

    def wait(self) -> None:
        self.engine.wait()


def _cpu_engine() -> "Engine":
    from tapeflow._src.backends.xla import pjrt

    return pjrt.cpu_engine()


_XLA_CPU = XlaDevice("XLA_CPU", 0, _cpu_engine)


def discover(kind: str) -> list[XlaDevice]:
    """The devices of one kind. Looking does not load jaxlib unless a GPU plugin is installed."""
    if not importlib.util.find_spec("jaxlib"):
        return []
    if kind == "XLA_CPU":
        return [_XLA_CPU]
    if not importlib.util.find_spec("jax_plugins"):
        return []
    from tapeflow._src.backends.xla import pjrt

    engines = pjrt.gpu_engines()
    return [
        XlaDevice(kind, i, functools.partial(engines.__getitem__, i)) for i in range(len(engines))
    ]


class _Executable:
    """One module, compiled for a device."""

    def __init__(self, graph: Graph, device: XlaDevice) -> None:
        module = lower(graph)
        self.graph, self.device, self.can_fail = graph, device, module.can_fail
        self.types = graph.output_types
        self.run = device.engine.compile(module.text, self.types + [FLAG] * module.can_fail)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        device = self.device
        arrays = self.run([_native.transfer(x, device)._owner for x in inputs])
        if self.can_fail and device.engine.get(arrays.pop()):
            # The module has no other effect, so the host can repeat it to raise the very error.
            self._on_host(*inputs)
            raise InvalidArgumentError(f"a check fails on {device}, though it holds on the CPU")
        return [_native.on_device(t, device, x) for t, x in zip(self.types, arrays, strict=True)]

    @functools.cached_property
    def _on_host(self) -> Program:
        return compile_with("cpu", self.graph)


class _Parts:
    """A graph as modules on one device and host programs between them."""

    def __init__(self, graph: Graph, device: XlaDevice, destination: Device) -> None:
        self.graph, self.destination = prepared(graph), destination
        self.steps: list[tuple[Graph, Program, Sequence[Symbol]]] = []
        read_later = set(self.graph.outputs)
        for part, on_host in reversed(split(self.graph)):
            program = compile_with("cpu", part) if on_host else _Executable(part, device)
            self.steps.insert(0, (part, program, [x for x in part.inputs if x not in read_later]))
            read_later.update(part.inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for part, program, finished in self.steps:
            results = program(*map(values.__getitem__, part.inputs))
            values.update(zip(part.outputs, results, strict=True))
            for x in finished:
                del values[x]
        return [_native.transfer(values[x], self.destination) for x in self.graph.outputs]


def compile_for_host(graph: Graph) -> Program:
    """A program that runs on XLA's CPU device, for tensors that stay in host memory."""
    return _Parts(graph, _XLA_CPU, CPU)


def _describe_part(part: Part, stage: str) -> str:
    if part.on_host:
        return f"// On the host: {', '.join(node.primitive.name for node in part.graph.nodes)}\n"
    module = lower(part.graph).text
    if stage == "stablehlo":
        return module
    from tapeflow._src.backends.xla import pjrt

    return pjrt.to_hlo(module) if stage == "hlo" else _XLA_CPU.engine.optimized_hlo(module)


def describe(graph: Graph, stage: str) -> str:
    """The text of a graph's modules, with a comment for each part that runs on the host."""
    graph = prepared(graph)
    storable = all(map(is_storable, graph.input_types))
    whole = storable and all(map(is_lowerable, graph.nodes))
    parts = [Part(graph, False)] if whole else split(graph)
    return "".join(_describe_part(part, stage) for part in parts)
