"""Following shadows through eager code, where a derivative is a series of small programs."""

import enum
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence

from tapeflow._src._native import Executable, Tape, backward_origin
from tapeflow._src.dispatch.state import read_if_variable
from tapeflow._src.ir.graph import Graph, Options, Origin, Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives.arithmetic import invert
from tapeflow._src.primitives.numerics import AlarmParams, alarm
from tapeflow._src.transforms.aliases import Source, Target
from tapeflow._src.transforms.rules import Backward
from tapeflow._src.transforms.singular.flags import calls_back
from tapeflow._src.transforms.singular.shadow_rules import (
    Shadow,
    given_shadow,
    has_shadow,
    in_doubt,
)
from tapeflow._src.transforms.singular.shadows import Examination
from tapeflow._src.transforms.singular.sites import Place, Site


class _Past(enum.Enum):
    """What is known of an input of a call."""

    SHADOW = enum.auto()
    COORDINATE = enum.auto()  # Nothing, but it is being differentiated: its zeros are ordinary.
    FIXED = enum.auto()  # Nothing, and it is a seed or data: its zeros are masks.


def _shadow_graph(graph: Graph, examination: Examination, pasts: Sequence[_Past]) -> Graph:
    """From a graph's inputs and then the shadows that are known, to those of its outputs."""
    count = len(graph.inputs)

    def shadowed(*values: Tensor) -> list[Tensor]:
        known = iter(values[count:])
        shadows: list[Shadow | None] = []
        for x, past in zip(values, pasts, strict=False):
            if past is _Past.SHADOW:
                shadows.append(Shadow(next(known), True))
            else:
                shadows.append(given_shadow(x, past is _Past.FIXED) if has_shadow(x) else None)
        return [s.tensor for s in examination.run(graph, values[:count], shadows)[1] if s]

    extra = [x.type for x, past in zip(graph.inputs, pasts, strict=True) if past is _Past.SHADOW]
    return build(shadowed, graph.input_types + extra, Options(piecewise=True))


class Inquiry:
    """What the recorders that were open when a site met a singular point have found out since."""

    def __init__(self, site: Site) -> None:
        self.site, self.active = site, site.is_due()
        self._shadows: dict[int, Tensor] = {}  # By the serial of the value, while that lives.
        self._watchers: dict[int, weakref.ref[Tensor]] = {}

    def follow(
        self,
        executable: Executable,
        inputs: Sequence[Source],
        outputs: Sequence[Tensor | None],
        origin: Origin | None,
        moves: Callable[[Source], bool],
    ) -> None:
        """Finds the shadows of a call's outputs. `moves` tells what is being differentiated."""
        graph, place = executable.graph, self.site.place
        if graph.dynamic or any(map(calls_back, graph.nodes)):
            return
        places = {place}
        if origin and (origin.file, origin.line) == place[:2]:
            places.add(Place("", 0, place.spectral))
        pasts = tuple(self._past(x, moves) for x in inputs)
        key = Examination(frozenset(places), place.spectral), pasts
        known = [self._shadows[x.serial] for x in inputs if x.serial in self._shadows]
        with recording(()):
            if key not in executable.derived:
                executable.derived[key] = Executable(_shadow_graph(graph, *key))
            found = executable.derived[key](*map(read_if_variable, inputs), *known)
        shadowed = itertools.compress(outputs, map(has_shadow, graph.outputs))
        for y, shadow in zip(shadowed, found, strict=True):
            if y is not None:
                self._keep(y, shadow)

    def _past(self, x: Source, moves: Callable[[Source], bool]) -> _Past:
        if x.serial in self._shadows:
            return _Past.SHADOW
        return _Past.COORDINATE if moves(x) else _Past.FIXED

    def _keep(self, value: Tensor, shadow: Tensor) -> None:
        serial, shadows = value.serial, self._shadows
        shadows[serial] = shadow
        if type(value) is not Symbol:
            self._watchers[serial] = weakref.ref(value, lambda _: shadows.pop(serial, None))

    def report(self, results: Iterable[Target | None]) -> None:
        """Warns, now or when the current trace runs, if one of these derivatives is in doubt."""
        for result in results:
            value = result.values if isinstance(result, IndexedSlices) else result
            shadow = self._shadows.get(value.serial) if isinstance(value, Tensor) else None
            if isinstance(value, Tensor) and shadow is not None and not is_list(value.type):
                with recording(()):
                    sound = invert(in_doubt(value, shadow))
                    alarm.bind(sound, params=AlarmParams(self.site.warn))

    def recorder(self, tape: Tape) -> "_Follower":
        return _Follower(self, tape)


class _Follower:
    """A recorder that shows an inquiry every call of a tape's backward pass."""

    def __init__(self, inquiry: Inquiry, tape: Tape) -> None:
        self.inquiry, self.tape = inquiry, tape

    def watches(self, inputs: Sequence[Source]) -> bool:
        return True

    def record(
        self,
        executable: Executable,
        inputs: Sequence[Source],
        outputs: Sequence[Tensor],
        origin: Origin | None,
    ) -> None:
        self.inquiry.follow(executable, inputs, outputs, backward_origin(), self.tape.tracks)

    def record_rule(
        self, backward: Backward, inputs: Sequence[Source], outputs: Sequence[Tensor]
    ) -> None:
        """The calls that make up the function have been seen already."""
