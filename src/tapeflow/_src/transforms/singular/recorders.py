"""How tapes and accumulators take part in an inquiry. None of the rest loads until one begins."""

import collections
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tapeflow._src._native import Executable, Tape, backward_origin, current_recorders
from tapeflow._src.ir.graph import Origin
from tapeflow._src.ir.trace import recording, user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.aliases import Source

if TYPE_CHECKING:
    from tapeflow._src.transforms.singular.inquiry import Inquiry

# How far back an accumulator can trace a zero. One that is older counts as a mask.
_TRAIL_CALLS, _TRAIL_BYTES = 12, 1 << 26
_BYTES = operator.attrgetter("type.bytes")


def examined_gradient(
    tape: Tape, targets: Sequence[Source], cotangents: Sequence[Tensor], sources: Sequence[Source]
) -> Sequence[Tensor | None]:
    """`tape.gradient`, with a warning if a singular point on the tape puts a result in doubt."""
    inquiries = [inquiry for inquiry in tape.inquiries() if inquiry.active]
    with recording((*(inquiry.recorder(tape) for inquiry in inquiries), *current_recorders())):
        found = tape.gradient(targets, cotangents, sources)
    for inquiry in inquiries:
        inquiry.report(found)
    return found


class _Step(NamedTuple):
    """One call that made tangents."""

    executable: Executable
    arguments: Sequence[Source]
    results: Sequence[weakref.ref[Tensor]]  # They only matter while something else holds them.
    bytes: int


class Trail:
    """The base of forward mode's recorder, which has no tape to look back on.

    A zero tangent may be a few calls old when it meets an infinite slope, so the last are kept.
    """

    def __init__(self) -> None:
        self._inquiries: list[Inquiry] = []
        self._steps: collections.deque[_Step] = collections.deque()
        self._bytes = 0

    def knows(self, x: Source) -> bool:
        """Whether `x` is being differentiated."""
        raise NotImplementedError

    def inquiries(self) -> Sequence["Inquiry"]:
        return self._inquiries

    def alert(self, inquiry: "Inquiry", origin: Origin) -> None:
        """Joins an inquiry, just before it is shown the call that met the singular point."""
        if inquiry not in self._inquiries:
            self._inquiries.append(inquiry)
            for step in self._steps if inquiry.active else ():
                results = [result() for result in step.results]
                inquiry.follow(step.executable, step.arguments, results, None, self.knows)

    def note(
        self, executable: Executable, arguments: Sequence[Source], results: Sequence[Tensor]
    ) -> None:
        """Takes note of an eager call that made tangents."""
        for inquiry in self._inquiries:
            if inquiry.active:
                origin = backward_origin() or Origin("", *user_line())
                inquiry.follow(executable, arguments, results, origin, self.knows)
        size = sum(map(_BYTES, arguments))
        self._steps.append(_Step(executable, arguments, list(map(weakref.ref, results)), size))
        self._bytes += size
        while len(self._steps) > _TRAIL_CALLS or self._bytes > _TRAIL_BYTES:
            self._bytes -= self._steps.popleft().bytes

    def forget(self) -> None:
        self._steps.clear()
        self._bytes = 0

    def report(self, tangent: Tensor) -> None:
        """Warns if a tangent that the user asks for is in doubt."""
        for inquiry in self._inquiries:
            inquiry.report([tangent])
