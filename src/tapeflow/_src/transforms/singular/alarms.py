"""Adding the cheap test to a program as it is compiled, and what happens when it fires.

A program that holds whole derivatives tests their markers, and then examines itself. An eager call
under a recorder tests its ops instead, so that the recorder is alerted before any derivative runs.
What examines a point is slow to import, and is imported when a test first fires.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src._native import Executable, Tape, VariableBase, current_recorders
from tapeflow._src.autodiff import vjp
from tapeflow._src.control_flow.bodies import without_effects
from tapeflow._src.ir.graph import Graph, Node, Options, Origin
from tapeflow._src.ir.host_lists import from_host
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.substitution import HoldsSizes, Substitution
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import invert
from tapeflow._src.primitives.layout import concat, reshape
from tapeflow._src.primitives.numerics import AlarmParams, alarm
from tapeflow._src.runtime.backend import Compiler, Program, present_value
from tapeflow._src.runtime.devices import Accelerator
from tapeflow._src.transforms.singular.flags import Flagger, Test, calls_back, marker_test, op_test
from tapeflow._src.transforms.singular.recorders import Trail
from tapeflow._src.transforms.singular.sites import Place, site_at


@dataclasses.dataclass(eq=False)
class _Recorded(Graph):
    """The graph of an eager call that recorders see."""

    whole: bool = True  # False if it is itself a piece of an eager derivative.


def prepare_recording(executable: Executable) -> tuple[Executable | None, bytes, int]:
    """Like the function in autodiff/vjp.py. A call that may meet a singular point tests for it."""
    variant, keep, count = vjp.prepare_recording(executable)
    graph = (variant or executable).graph
    if not Flagger(op_test).tests(graph):
        return variant, keep, count
    options, whole = dataclasses.replace(graph.options, piecewise=True), not graph.options.piecewise
    return (
        Executable(_Recorded(graph.inputs, graph.nodes, graph.outputs, options, whole)),
        keep,
        count,
    )


def _alert(test: Test) -> None:
    """Tells the open recorders that the call which they are about to see met a singular point."""
    recorders = [r for r in current_recorders() if isinstance(r, Tape | Trail)]
    if len(recorders) < test.order:
        return
    from tapeflow._src.transforms.singular.inquiry import Inquiry

    site = site_at(test.place)
    running = (inquiry for r in recorders for inquiry in r.inquiries() if inquiry.site is site)
    inquiry = next(running, None) or Inquiry(site)
    for recorder in recorders:
        recorder.alert(inquiry, Origin(test.op, site.place.file, site.place.line))


class _Watch:
    """The tests of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.recorded = isinstance(graph, _Recorded)
        self.whole = graph.whole if isinstance(graph, _Recorded) else not graph.options.piecewise
        self.flagger = Flagger(self._choose)
        self.saved = [y for node in graph.nodes if calls_back(node) for y in node.outputs]
        self._examinations: dict[Place, Executable] = {}

    def _choose(self, node: Node) -> Test | None:
        found = marker_test(node) if self.whole else None
        return found or (op_test(node) if self.recorded else None)

    def staged(
        self, sound: Callable[[dict[Test, Tensor], list[Tensor]], list[Tensor]]
    ) -> Graph | None:
        """The graph with its tests, or None if it needs none.

        `sound` takes each test's flag and the evidence for `respond`, and returns more outputs.
        """
        flags: dict[Test, Tensor] = {}

        def flagged(*inputs: Tensor) -> list[Tensor]:
            values = self.flagger.run(self.graph, inputs, flags)
            outputs = [values[y] for y in self.graph.outputs]
            if flags:
                outputs += sound(flags, [*inputs, *(values[y] for y in self.saved)])
            return outputs

        if not self.flagger.tests(self.graph):
            return None
        graph = build(flagged, self.graph.input_types, self.graph.options)
        return graph if flags else None

    def respond(
        self, test: Test, evidence: Sequence[Tensor], holds: Callable[[], bool] = lambda: True
    ) -> None:
        """`holds` says whether the evidence meets the point. If not, nothing can clear the call."""
        if test.order:
            _alert(test)
            return
        site = site_at(test.place)
        if site.is_due():
            with eagerly():
                spoiled = not holds() or self._examine(test.place, evidence)
            if spoiled:
                site.warn()

    def _examine(self, place: Place, evidence: Sequence[Tensor]) -> bool:
        from tapeflow._src.transforms.singular.shadows import doubts_of

        if place not in self._examinations:
            self._examinations[place] = Executable(doubts_of(self.graph, self.saved, place))
        return any(doubt.numpy().any() for doubt in self._examinations[place](*evidence))


@dataclasses.dataclass(eq=False)
class _Response(HoldsSizes):
    """What an alarm calls."""

    watch: _Watch
    test: Test

    def with_sizes(self, substitute: Substitution) -> "_Response":
        return _Response(_Watch(substitute(self.watch.graph)), self.test)

    def __call__(self, *arrays: np.ndarray) -> None:
        types = self.watch.graph.input_types + [y.type for y in self.watch.saved]
        self.watch.respond(self.test, list(map(from_host, arrays, types)))


def _with_alarms(watch: _Watch, compiler: Compiler) -> Program:
    """A native program calls Python only when an alarm fires."""

    def sound(flags: dict[Test, Tensor], evidence: list[Tensor]) -> list[Tensor]:
        for test, flag in flags.items():
            shown = [] if test.order else evidence
            alarm.bind(invert(flag), *shown, params=AlarmParams(_Response(watch, test)))
        return []

    return compiler(watch.staged(sound) or watch.graph)


class _FlaggedProgram:
    """A program that also returns a vector with a flag for each test, and its saved results."""

    def __init__(self, watch: _Watch, tests: list[Test], graph: Graph, compiler: Compiler) -> None:
        self.watch, self.tests, self.graph = watch, tests, graph
        self.program, self.count = compiler(graph), len(watch.graph.outputs)
        # A recorder has to be alerted before it sees the call, and a place without a line takes
        # that of the caller.
        self.is_urgent = any(test.order or not test.place.line for test in tests)

    def __call__(self, *inputs: Tensor | VariableBase) -> Sequence[Tensor]:
        results = self.program(*inputs)
        flags, *saved = results[self.count :]
        respond = functools.partial(self._respond, inputs, saved)
        if isinstance(device := flags._device, Accelerator) and not self.is_urgent:
            device.when_ready(flags, respond)
        else:
            respond(flags)
        return results[: self.count]

    def _respond(
        self, inputs: Sequence[Tensor | VariableBase], saved: list[Tensor], flags: Tensor
    ) -> None:
        for i in np.flatnonzero(flags.numpy()).tolist():
            values = list(map(present_value, inputs))
            holds = functools.partial(self._still_meets, i, inputs, values)
            self.watch.respond(self.tests[i], values + saved, holds)

    def _still_meets(
        self, test: int, inputs: Sequence[Tensor | VariableBase], values: list[Tensor]
    ) -> bool:
        """A variable among the inputs was updated in place, so only its new value is left."""
        if not any(isinstance(x, VariableBase) for x in inputs):
            return True
        return bool(self._flags_alone(*values)[0].numpy()[test])

    @functools.cached_property
    def _flags_alone(self) -> Executable:
        graph = without_effects(self.graph)
        graph = graph.pruned([graph.outputs[self.count]])
        return Executable(dataclasses.replace(graph, options=Options(piecewise=True)))


def _with_flag_outputs(watch: _Watch, compiler: Compiler) -> Program:
    """On a device an alarm would copy its evidence to the host each time. Only flags are read."""
    tests: list[Test] = []

    def sound(flags: dict[Test, Tensor], evidence: list[Tensor]) -> list[Tensor]:
        tests.extend(flags)
        saved = [] if all(test.order for test in tests) else evidence[len(watch.graph.inputs) :]
        return [concat([reshape(flag, (1,)) for flag in flags.values()], 0), *saved]

    graph = watch.staged(sound)
    return _FlaggedProgram(watch, tests, graph, compiler) if graph else compiler(watch.graph)


def compile_watched(graph: Graph, compiler: Compiler, native: bool) -> Program:
    """Compiles a graph with the tests that it needs, which for most graphs are none."""
    return (_with_alarms if native else _with_flag_outputs)(_Watch(graph), compiler)
