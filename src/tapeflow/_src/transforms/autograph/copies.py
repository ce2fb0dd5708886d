"""Lists and dicts that may or may not be one object, as a tensor decides.

After `c = a if test else b`, `c` is a new container with the chosen items. Python would see a later
change to `c` through `a` or through `b` too, so that item can no longer be used in either.
"""

from collections.abc import Hashable, Iterable

from tapeflow._src.ir.trace import active_trace
from tapeflow._src.transforms.autograph import calls, lists
from tapeflow._src.transforms.autograph.appended import Appended
from tapeflow._src.transforms.autograph.places import MISSING, Item
from tapeflow._src.transforms.autograph.values import is_stale, out_of_scope
from tapeflow._src.util import nest

_LIMIT = 32  # The latest pairs are kept: every call in converted code looks at them all.


def _known_items(items: list[object]) -> int:
    """How many items come before any that a traced loop or branch has appended."""
    kinds = list(map(type, list.copy(items)))
    return kinds.index(Appended) if Appended in kinds else len(kinds)


class Copy:
    """A container, and another that it may be."""

    def __init__(self, name: str, pair: tuple[object, object]) -> None:
        self.name, self.pair, self.trace = name, pair, active_trace()
        # What is appended to a list later is that list's own.
        self._length = min((_known_items(x) for x in pair if isinstance(x, list)), default=0)
        self._seen = self._read()

    def _read(self) -> list[dict[Hashable, object]]:
        return [
            dict(enumerate(list.copy(x)[: self._length])) if isinstance(x, list) else dict(x)
            for x in self.pair
            if isinstance(x, list | dict)
        ]

    def spread_changes(self) -> None:
        now = self._read()
        for side, other in enumerate(self.pair[::-1]):
            for key, value in now[side].items():
                is_new = value is not self._seen[side].get(key, MISSING) and not is_stale(value)
                if is_new and (isinstance(other, dict) or key in now[1 - side]):
                    reason = f"after which {self.name} may be one of two names for a container"
                    Item(other, key).set(out_of_scope(reason))
        self._seen = self._read()


def note_copy(name: str, copy: object, originals: Iterable[object]) -> None:
    """Notes that the lists and dicts in a nest stand for those in one of the `originals`."""
    children = nest.children(copy)
    if children is None or lists.is_open(copy) or not calls.current.roots:
        return
    others = [
        x for x in originals if x is not copy and type(x) is type(copy) and not lists.is_open(x)
    ]
    if isinstance(copy, list | dict):
        copies = calls.current.copies
        earlier = [c.pair[1] for c in copies if any(c.pair[0] is x for x in others)]
        distinct = {id(x): x for x in (*earlier, *others) if x is not copy}
        copies += [Copy(name, (copy, x)) for x in distinct.values()]
        del copies[:-_LIMIT]
    inner = [nest.children(x) or {} for x in others]
    for key, child in children.items():
        note_copy(name, child, [x[key] for x in inner if key in x])
