"""Compiling and calling one module: its checks, the variables that it updates, and its lists."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import tapeflow._src._native as _native
from tapeflow._src._native import VariableBase
from tapeflow._src.backends.xla import tables
from tapeflow._src.backends.xla.backlog import Backlog, Buffer, Check, is_main_thread
from tapeflow._src.backends.xla.builder import FLAG
from tapeflow._src.backends.xla.lowering import Target, loops_in, lower
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.graph import Graph, all_nodes
from tapeflow._src.ir.host_lists import from_host, to_host
from tapeflow._src.ir.trace import user_line
from tapeflow._src.ir.types import ListType, Tensor, is_list
from tapeflow._src.primitives.numerics import alarm
from tapeflow._src.runtime.backend import Program, compile_with, present_value
from tapeflow._src.runtime.devices import Accelerator
from tapeflow._src.util.errors import InvalidArgumentError, OpError

if TYPE_CHECKING:
    from tapeflow._src.backends.xla.pjrt import Array, Engine

Inputs = Sequence[Tensor | VariableBase]

# XLA frees the buffers that it was given even if it then runs out of memory. So a module that
# allocates this many bytes has its variables saved on the host until it has run once.
_RISKY_BYTES = 1 << 26


class EngineDevice(Accelerator):
    """What a module needs of its device."""

    engine: Engine
    backlog: Backlog


class Runner(Protocol):
    def __call__(self, *inputs: Tensor | VariableBase) -> Sequence[Tensor]: ...


class _Repetition:
    """Repeats on the host a call that has failed on a device, to raise the very error.

    A module has no other effect, and its variables have kept their values.
    """

    def __init__(self, graph: Graph, device: EngineDevice) -> None:
        self._graph, self._device = graph, device
        # An alarm fails the module too. If it only warns, the host's results are the call's.
        self.may_succeed = any(node.primitive is alarm for node in all_nodes(graph))

    @functools.cached_property
    def _on_host(self) -> Program:
        return compile_with("cpu", self._graph)

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        results = self._on_host(*map(self._fetched, inputs))
        if self.may_succeed:
            return list(results)
        raise InvalidArgumentError(
            f"a check fails on {self._device}, though it holds on the CPU: the two round "
            "differently, so look for a matrix that is nearly singular, or for an assertion "
            "on a value that is at its limit or is subnormal"
        )

    def _fetched(self, x: Tensor | VariableBase) -> Tensor:
        """Unlike a download, this does not wait for the check that is being resolved."""
        value = present_value(x)
        if value._device is not self._device:
            return value
        value._owner.is_exposed = True
        return self._device.engine.get(value._owner.final_array())


class _Loaded:
    """The module of a graph without lists. The `updated` inputs are given as variables."""

    def __init__(
        self, graph: Graph, target: Target, device: EngineDevice, updated: Sequence[int]
    ) -> None:
        module = lower(graph, target, updated, follows=True)
        self.device, self.updated, self.can_fail = device, updated, module.can_fail
        # Whether it must know of earlier failures. On their results, a loop might never end.
        is_unbounded = any(loop.length is None for loop in loops_in(graph))
        self.heeds_failures = module.can_fail or bool(updated) or is_unbounded
        self._types, self._count = graph.output_types, len(graph.outputs) - len(updated)
        flags = [FLAG] if module.can_fail else []
        self._launch = device.engine.compile(module.text, self._types + flags)
        self._is_risky = bool(updated) and self._launch.allocated_bytes() >= _RISKY_BYTES

    def placed(self, inputs: Inputs) -> Inputs:
        """The inputs on the device. Holding these keeps other calls from writing over them."""
        device = self.device
        return [
            x if type(x) is not Tensor or x._device is device else _native.transfer(x, device)
            for x in inputs
        ]

    def __call__(self, inputs: Inputs, failed: Array) -> tuple[list[Tensor], Array]:
        """The outputs for placed inputs, and the flag, which is `failed` if there are no checks."""
        arrays = [*(buffer.final_array() for buffer in buffers_of(inputs)), failed]
        results = [Buffer(failed) for _ in range(len(self._types) + self.can_fail)]
        pairs = zip(self._types, results, strict=False)
        outputs = [_native.on_device(t, self.device, buffer) for t, buffer in pairs]
        if self.updated:
            variables = [x for i in self.updated if isinstance(x := inputs[i], VariableBase)]
            update = self._update_first_time if self._is_risky else self._update
            update(variables, arrays, results, outputs[self._count :])
            outputs[self._count :] = map(present_value, variables)
        else:
            with self.device.engine.calling:
                for buffer, array in zip(results, self._launch(arrays), strict=True):
                    buffer.array = array
        return outputs, results[-1].array if self.can_fail else failed

    def _update_first_time(
        self,
        variables: list[VariableBase],
        arrays: list[Array],
        results: list[Buffer],
        values: list[Tensor],
    ) -> None:
        engine = self.device.engine
        saved = [engine.get(arrays[i]) for i in self.updated]
        for buffer in buffers_of(variables):
            buffer.is_exposed |= engine.is_in_host_memory
        try:
            self._update(variables, arrays, results, values)
            engine.wait_for([buffer.array for buffer in results])
        except OpError:
            for buffer, value in zip(results[self._count :], saved, strict=False):
                buffer.array, buffer.is_exposed = engine.put(value), True
            raise
        self._is_risky = False

    def _update(
        self,
        variables: list[VariableBase],
        arrays: list[Array],
        results: list[Buffer],
        values: list[Tensor],
    ) -> None:
        """Runs the module over the variables' buffers, or over copies of those that others see.

        The variables get their new `values` first, and whoever reads one waits for the launch. No
        Python runs from then until the arrays are stored, so Ctrl-C cannot lose a variable.
        """
        engine, writer = self.device.engine, threading.RLock()
        buffers = results[self._count : len(self._types)]
        for buffer, i in zip(buffers, self.updated, strict=True):
            buffer.array, buffer.writer = arrays[i], writer  # In case nothing is launched.
            buffer.survives = buffer.is_exposed = True
        owned = list(map(_may_be_overwritten, variables))
        with writer, engine.calling:
            while True:
                given = list(arrays)
                for i, is_own in zip(self.updated, owned, strict=True):
                    given[i] = arrays[i] if is_own else engine.copy(arrays[i])
                steps = map(setattr, results, itertools.repeat("array"), self._launch(given))
                owners = list(itertools.compress(variables, owned))
                if _native.hand_over(owners, variables, values, steps):
                    break
                owned = [False] * len(owned)  # Another thread has just read one.
            for buffer in buffers:
                buffer.is_exposed = False


def _may_be_overwritten(variable: VariableBase) -> bool:
    return _native.owns_value(variable) and not present_value(variable)._owner.is_exposed


def buffers_of(inputs: Inputs) -> list[Buffer]:
    return [present_value(x)._owner for x in inputs]


def _rest_on(check: Check | None, outputs: list[Tensor]) -> list[Tensor]:
    if check:
        for y in outputs:
            y._owner.check = check
    return outputs


def _run_now(module: _Loaded, inputs: Inputs) -> tuple[list[Tensor], bool]:
    """Runs a module after the checks before it, and waits for its own. Says whether one failed."""
    backlog, engine = module.device.backlog, module.device.engine
    if module.updated or is_main_thread():
        backlog.settle()
    for buffer in buffers_of(inputs):
        backlog.confirm(buffer)
    outputs, flag = module(inputs, engine.false)
    return outputs, module.can_fail and bool(engine.get(flag))


class PlainModule:
    """Runs a graph that has no lists."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        device: EngineDevice,
        updated: Sequence[int] = (),
        runs_ahead: bool = False,
    ) -> None:
        self._module, self._device = _Loaded(graph, target, device, updated), device
        self._repeat = _Repetition(graph, device)
        self._runs_ahead = runs_ahead and bool(graph.outputs) and not self._repeat.may_succeed

    def __call__(self, *given: Tensor | VariableBase) -> list[Tensor]:
        module, backlog = self._module, self._device.backlog
        inputs = module.placed(given)
        backlog.poll()
        if not module.heeds_failures:
            check = backlog.latest_among(buffers_of(inputs))
            return _rest_on(check, module(inputs, self._device.engine.false)[0])
        if self._runs_ahead and is_main_thread():
            return self._run_ahead(inputs)
        outputs, failed = _run_now(module, inputs)
        return self._repeat(inputs) if failed else outputs

    def _run_ahead(self, inputs: Inputs) -> list[Tensor]:
        module, backlog = self._module, self._device.backlog
        with backlog.lock:
            backlog.report()
            backlog.latest_among(buffers_of(inputs))
            earlier = backlog.last
            outputs, flag = module(inputs, earlier.flag if earlier else self._device.engine.false)
            if module.can_fail:
                backlog.add(Check(flag, functools.partial(self._repeat, inputs), user_line()))
            _rest_on(backlog.last, outputs)
        backlog.poll()
        return outputs


class ModuleWithLists:
    """Runs a graph with its lists in tables, which are made longer until a call fits.

    A loop of unknown length keeps the host waiting in any case, so nothing runs ahead here. Lists
    that enter or leave are in host memory.
    """

    def __init__(
        self, graph: Graph, target: Target, device: EngineDevice, updated: Sequence[int] = ()
    ) -> None:
        self._graph, self._target, self._device, self._updated = graph, target, device, updated
        self._repeat = _Repetition(graph, device)
        self._latest: tuple[dict[ListType, int], _Loaded | None]
        self._latest = tables.first_capacities(graph), None

    def __call__(self, *inputs: Tensor | VariableBase) -> list[Tensor]:
        types = self._graph.input_types
        lists = {i: to_host(present_value(x)) for i, x in enumerate(inputs) if is_list(types[i])}
        needs = [need for i, x in lists.items() for need in tables.lengths_in(x, types[i])]
        capacities, module = self._latest
        while True:
            if (enough := tables.grown(capacities, needs)) != capacities or module is None:
                capacities, module = enough, self._compile(enough)
            parts: list[Tensor | VariableBase] = []
            for i, x in enumerate(inputs):
                if i in lists:
                    parts += map(from_numpy, tables.parts_of(lists[i], types[i], capacities))
                else:
                    parts.append(x)
            (lacking, *outputs), failed = _run_now(module, module.placed(parts))
            if not failed:
                self._latest = capacities, module
                return self._gathered(outputs, capacities)
            del outputs
            needs = list(zip(capacities, lacking.numpy().tolist(), strict=True))
            if tables.grown(capacities, needs) == capacities:
                return self._repeat(inputs)

    def _compile(self, capacities: tables.Capacities) -> _Loaded:
        counts = [len(tables.part_types(t, capacities)) for t in self._graph.input_types]
        updated = [sum(counts[:i]) for i in self._updated]
        graph = tables.tabulated(self._graph, capacities)
        return _Loaded(graph, self._target, self._device, updated)

    def _gathered(self, parts: list[Tensor], capacities: tables.Capacities) -> list[Tensor]:
        rest, outputs = iter(parts), []
        for t in self._graph.output_types:
            if is_list(t):
                arrays = [to_host(next(rest)) for _ in tables.part_types(t, capacities)]
                outputs.append(from_host(tables.from_parts(arrays, t), t))
            else:
                outputs.append(next(rest))
        return outputs


def compile_module(
    graph: Graph,
    target: Target,
    device: EngineDevice,
    updated: Sequence[int] = (),
    runs_ahead: bool = False,
) -> Runner:
    if tables.first_capacities(graph):
        return ModuleWithLists(graph, target, device, updated)
    return PlainModule(graph, target, device, updated, runs_ahead)
