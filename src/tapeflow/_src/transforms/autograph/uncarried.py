"""Changes that a traced statement makes and no graph can repeat, such as advancing an iterator.

Each happens once, while tracing. That is right for a cache or a source of names, and wrong for what
the program computes with. So it is silent if nothing can see it, refused if it makes the second
step of a loop differ from the first, and otherwise gets a warning.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

from tapeflow._src.ir.trace import user_line
from tapeflow._src.transforms.autograph import calls
from tapeflow._src.transforms.autograph.heap import Change
from tapeflow._src.transforms.autograph.places import Address
from tapeflow._src.transforms.autograph.unread import put_back
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError

ADVICE = "keep what changes in tensors, or append only tensors to a list"


class UncarriedChangeError(OperatorNotAllowedInGraphError, ValueError):
    """A traced statement changes an object in a way that no graph can repeat."""


def refuse(label: str, advice: str = ADVICE) -> NoReturn:
    raise UncarriedChangeError(
        f"{label} is changed in place by a loop or branch that a tensor controls, which would "
        f"happen once, while tracing, whatever that tensor holds; {advice}"
    )


def warn(change: Change, advice: str) -> None:
    """Warns of each place once in a call, however many statements are around the change."""
    if calls.current.roots:
        if change.address in calls.current.reported:
            return
        calls.current.reported[change.address] = change.owner
    message = (
        f"a loop or branch that a tensor controls changes {change.label} while it is traced, and "
        "not each time that it runs. That does no harm to a cache, a name or a log, but what is "
        f"computed from it may be wrong; {advice}"
    )
    warnings.warn_explicit(message, RuntimeWarning, *user_line())


def is_spent(change: Change) -> bool:
    """Whether a change has advanced an iterator, which nothing can undo."""
    return change.place is None and isinstance(change.owner, Iterator)


class Uncarried:
    """The changes of one statement. Where they can be, they are undone after each trace."""

    def __init__(self, is_loop: bool) -> None:
        self._is_loop = is_loop
        self._undone: dict[Address, Change] = {}
        self._lasting: dict[Address, Change] = {}
        self._doubtful: set[Address] = set()  # Those that other code may see.

    def add(self, change: Change, is_seen: bool) -> bool:
        """Takes a change, and returns whether to trace again so that steps can be compared."""
        could_compare = self.can_compare_steps
        is_undone = put_back(change)
        (self._undone if is_undone else self._lasting)[change.address] = change
        if is_seen or (self._is_loop and not is_undone):
            self._doubtful.add(change.address)
        return self.can_compare_steps and not could_compare

    @property
    def can_trace_again(self) -> bool:
        """Whether another trace would be as good. Any step of a loop is, until items run out."""
        if self._is_loop:
            return not any(is_spent(x) and not x.new for x in self._lasting.values())
        return not self._lasting

    def check_can_trace_again(self) -> None:
        if not self.can_trace_again:
            refuse(next(iter(self._lasting.values())).label)

    @property
    def can_compare_steps(self) -> bool:
        """Whether there is a reason to trace more steps, and no iterator that may run out."""
        endless = all(type(x.owner) is itertools.count for x in self._lasting.values())
        return self._is_loop and endless and bool(self._undone or self._lasting)

    def compare_steps(self, agree: Callable[[Callable[[], None]], bool]) -> None:
        """`agree(between)` traces two steps, calls `between` between them, and compares them."""
        first: dict[Address, Change] = {}

        def between() -> None:
            first.update(self._undone)
            for change in first.values():
                _redo(change)

        if not agree(between):
            refuse(next(iter((self._undone | self._lasting).values())).label)
        for address, change in first.items():
            again = self._undone[address]
            is_settled = again.new is change.new or (not change.place and _same_set(again, change))
            if again is change or not is_settled:  # A later step may yet differ.
                self._doubtful.add(address)
            self._undone[address] = change

    def doubt_all(self) -> None:
        self._doubtful.update(self._undone)

    def finish(self, advice: str) -> None:
        """Leaves what other code may see as tracing changed it, with a warning."""
        for address, change in (self._undone | self._lasting).items():
            if address in self._doubtful:
                _redo(change)
                warn(change, advice)


def _same_set(a: Change, b: Change) -> bool:
    return isinstance(a.new, frozenset) and a.new == b.new


def _redo(change: Change) -> None:
    put_back(change._replace(old=change.new))
