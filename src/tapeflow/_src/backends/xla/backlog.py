"""Calls that have returned before the device could say whether their checks hold.

Only the main thread leaves such calls. Each takes the flag of the one before it, so once one has
failed, those behind it change no variable. Their results, and all that is computed from those,
carry a `Check`, and reading one raises its error. Nobody has to read a result: the error is also
raised by the next call that finds it, by `sync_devices`, or at the latest when Python exits.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tapeflow._src.ir.types import Tensor

if TYPE_CHECKING:
    from tapeflow._src.backends.xla.pjrt import Array, Engine

DEPTH = 4  # Calls. Each keeps its arguments alive, and one is enough to keep a device busy.
_numbers = itertools.count()


@dataclasses.dataclass(eq=False, slots=True)
class Check:
    """The checks of one call."""

    flag: Array  # True if this call has failed, or one before it.
    repeat: Callable[[], object] | None  # Raises the call's error. None once the outcome is known.
    place: tuple[str, int]
    number: int = dataclasses.field(default_factory=_numbers.__next__)
    error: Exception | None = None


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """The data of a tensor on a device."""

    array: Array
    check: Check | None = None  # The last that it rests on.
    # Set for a variable's value, which is its old one if the check fails, and so stays good.
    survives: bool = False
    # Set if the host or another library may share the memory, so that no call can write over it.
    is_exposed: bool = False
    writer: contextlib.AbstractContextManager[object] | None = None  # Held until `array` is final.

    def final_array(self) -> Array:
        if self.writer:
            with self.writer:
                pass
        return self.array


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Backlog:
    """The calls of one device whose outcome is not known yet, and what waits for their results."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.lock = threading.RLock()  # Any thread may resolve checks.
        self._checks: collections.deque[Check] = collections.deque()
        self._watches: collections.deque[tuple[Tensor, Callable[[Tensor], None]]]
        self._watches = collections.deque()
        self._unreported: Exception | None = None  # An error that the main thread has yet to see.

    @property
    def last(self) -> Check | None:
        return self._checks[-1] if self._checks else None

    def add(self, check: Check) -> None:
        self._checks.append(check)

    def watch(self, tensor: Tensor, respond: Callable[[Tensor], None]) -> None:
        if not is_main_thread():
            respond(tensor)
            return
        self._watches.append((tensor, respond))
        self.poll()

    def poll(self) -> None:
        """Deals with what the device has finished. It waits only where the backlog is too long."""
        if (self._checks or self._watches or self._unreported) and is_main_thread():
            is_ready = self._engine.is_ready
            self._resolve_while(lambda check: len(self._checks) > DEPTH or is_ready(check.flag))
            self.report()
            self._respond_while(lambda array: len(self._watches) > DEPTH or is_ready(array))

    def settle(self) -> None:
        """Waits for every check. The main thread also gets its error, and its warnings."""
        self._resolve_while(lambda check: True)
        if is_main_thread():
            self.report()
            self._respond_while(lambda array: True)

    def confirm(self, buffer: Buffer) -> None:
        """Waits for the check that a buffer rests on, and raises if its data is not to be used."""
        if (own := buffer.check) is None:
            return
        if own.repeat:
            with contextlib.suppress(Exception):  # Resolving finds the same error.
                self._engine.get(own.flag)  # Waits without the lock, which the main thread needs.
            self._resolve_while(lambda check: check.number <= own.number)
        self._refuse_failed(buffer, own)

    def latest_among(self, buffers: Iterable[Buffer]) -> Check | None:
        """The check that a result of these operands rests on. Raises if one has already failed."""
        latest = None
        for buffer in buffers:
            if (check := buffer.check) is None:
                continue
            if not check.repeat:
                self._refuse_failed(buffer, check)
            elif latest is None or check.number > latest.number:
                latest = check
        return latest

    def _refuse_failed(self, buffer: Buffer, check: Check) -> None:
        if (error := check.error) is None:
            return
        if error is self._unreported and is_main_thread():
            self.report()
        if not buffer.survives:
            raise error

    def _resolve_while(self, is_due: Callable[[Check], bool]) -> None:
        with self.lock:
            while self._checks and is_due(first := self._checks[0]):
                error = self._outcome(first)
                for _ in range(len(self._checks) if error else 1):
                    self._checks[0].error, self._checks[0].repeat = error, None
                    self._checks.popleft()
                self._unreported = self._unreported or error

    def _outcome(self, check: Check) -> Exception | None:
        try:
            if check.repeat and self._engine.get(check.flag):
                check.repeat()
        except Exception as error:
            file, line = check.place
            error.add_note(f"The call that failed was made at {file}:{line}.")
            return error
        return check.error

    def report(self) -> None:
        if error := self._unreported:
            self._unreported = None
            raise error

    def _respond_while(self, is_due: Callable[[Array], bool]) -> None:
        while self._watches and is_due(self._watches[0][0]._owner.array):
            tensor, respond = self._watches.popleft()
            check = tensor._owner.check
            if check is None or check.error is None:
                respond(tensor)
