"""XLA's devices, whatever their platform."""

import atexit
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import tapeflow._src._native as _native
from tapeflow._src.backends.xla import plugins, tables
from tapeflow._src.backends.xla.backlog import Backlog, Buffer
from tapeflow._src.backends.xla.lowering import Part, Target, is_storable, lower, prepared, split
from tapeflow._src.backends.xla.modules import EngineDevice
from tapeflow._src.backends.xla.programs import XlaProgram
from tapeflow._src.backends.xla.rule_table import rules_for
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.runtime.backend import Program
from tapeflow._src.runtime.devices import CPU, CallPlan, accelerators_in_use

if TYPE_CHECKING:  # Only pjrt.py needs jaxlib, so it is imported when a device is first used.
    from tapeflow._src.backends.xla.pjrt import Array, Engine

_starting = threading.RLock()


class XlaDevice(EngineDevice):
    """It starts when it is first given a program or a tensor."""

    def __init__(self, kind: str, index: int, start: Callable[[], "Engine"]) -> None:
        super().__init__(kind, index)
        self._start, self._process = start, 0

    def started(self) -> "XlaDevice":
        if not self._process:
            with _starting:
                if not self._process:
                    self.engine = self._start()
                    self.backlog, self._process = Backlog(self.engine), os.getpid()
                    accelerators_in_use.append(self)
                    atexit.register(self._settle)
        return self

    @property
    def dlpack_location(self) -> tuple[int, int]:
        return self.started().engine.dlpack_location

    def compile(self, graph: Graph, plan: CallPlan) -> Program:
        return XlaProgram(graph, self.started(), self, plan)

    def upload(self, tensor: Tensor) -> Tensor:
        if not is_storable(tensor.type):
            return tensor
        engine = self.started().engine
        buffer = Buffer(engine.put(tensor), is_exposed=engine.is_in_host_memory)
        return _native.on_device(tensor.type, self, buffer)

    def download(self, tensor: Tensor) -> Tensor:
        copy = self.engine.get(self._confirmed(tensor, self.engine.is_in_host_memory))
        self.backlog.poll()
        return copy

    def export(self, tensor: Tensor, stream: int | None) -> object:
        return self.engine.export(self._confirmed(tensor, True), stream)

    def _confirmed(self, tensor: Tensor, exposes: bool) -> "Array":
        buffer: Buffer = tensor._owner
        array = buffer.final_array()
        self.backlog.confirm(buffer)
        buffer.is_exposed |= exposes
        return array

    def confirm(self, tensor: Tensor) -> None:
        self.backlog.confirm(tensor._owner)

    def when_ready(self, tensor: Tensor, respond: Callable[[Tensor], None]) -> None:
        self.backlog.watch(tensor, respond)

    def _settle(self) -> None:
        if os.getpid() == self._process:  # A forked child has no part in its parent's calls.
            self.backlog.settle()

    def wait(self) -> None:
        self._settle()
        self.engine.wait()


def _cpu_engine() -> "Engine":
    from tapeflow._src.backends.xla import pjrt

    return pjrt.cpu_engine()


_XLA_CPU = XlaDevice("XLA_CPU", 0, _cpu_engine)


def _gpu_engines() -> "list[Engine]":
    """Those of the first plugin that works. If none does, a warning says what each lacks."""
    reasons = []
    for plugin in plugins.installed():
        try:
            plugins.check_versions(plugin)
            from tapeflow._src.backends.xla import pjrt

            return pjrt.gpu_engines(plugin)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            reasons.append(f"{plugin.name} gives no GPU: {error}")
    for reason in reasons:
        warnings.warn(reason, RuntimeWarning, stacklevel=2)
    return []


def discover(kind: str) -> list[XlaDevice]:
    """The devices of one kind. Looking does not load jaxlib unless a GPU plugin is installed."""
    if not importlib.util.find_spec("jaxlib"):
        return []
    if kind == "XLA_CPU":
        return [_XLA_CPU]
    engines = _gpu_engines()
    return [
        XlaDevice(kind, i, functools.partial(engines.__getitem__, i)) for i in range(len(engines))
    ]


def compile_for_host(graph: Graph) -> Program:
    """A program that runs on XLA's CPU device, for tensors that stay in host memory."""
    return XlaProgram(graph, _XLA_CPU.started(), CPU, CallPlan())


def _describe_part(part: Part, target: Target, stage: str) -> str:
    graph = part.graph
    if part.on_host:
        return f"// On the host: {', '.join(node.primitive.name for node in graph.nodes)}\n"
    if capacities := tables.first_capacities(graph):
        graph = tables.tabulated(graph, capacities)
    module = lower(graph, target).text
    if stage == "stablehlo":
        return module
    from tapeflow._src.backends.xla import pjrt

    if stage == "hlo":
        return pjrt.to_hlo(module)
    return _XLA_CPU.started().engine.optimized_hlo(module)


def describe(graph: Graph, stage: str) -> str:
    """The text of a graph's modules for XLA's CPU device, and a comment for each host part."""
    graph = prepared(graph)
    target = Target(graph, rules_for("lapack"))
    storable = all(map(is_storable, graph.input_types))
    whole = storable and all(map(target.can_run, graph.nodes))
    parts = [Part(graph, False)] if whole else split(graph, target)
    return "".join(_describe_part(part, target, stage) for part in parts)
