"""Changes that a traced function makes to the containers among its arguments.

The function is traced on copies of those containers. What it does to them is noted, and repeated on
the caller's own after each call, so that `log["loss"] = loss` means what it means eagerly.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest

Path = tuple[Hashable, ...]  # The keys that lead from the arguments, by name, to a value in them.


@dataclasses.dataclass(frozen=True)
class _Given:
    """A value that came with the arguments."""

    path: Path


@dataclasses.dataclass(frozen=True)
class _Computed:
    """A tensor that the graph returns."""

    index: int


class _Value(NamedTuple):
    """A nest whose leaves are `_Given`, `_Computed` or Python values."""

    structure: nest.Structure
    leaves: list[object]


class _Edit(NamedTuple):
    """The change to one container. A sequence has all of its items in `assigned`."""

    path: Path
    removed: list[Any]
    assigned: dict[Any, _Value]


def _walk(node: object, path: Path = ()) -> Iterator[tuple[Path, object, bool]]:
    """Each container and leaf, with whether it is a container."""
    items = nest.children(node)
    yield path, node, items is not None
    for key, item in (items or {}).items():
        yield from _walk(item, (*path, key))


def _contents(container: object) -> dict[Any, object]:
    """What can be changed in a container: its items, or else its attributes."""
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, Sequence):
        return dict(enumerate(container))
    state = object.__getstate__(container)  # For a class with slots, a pair of dicts.
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if part for name, value in part.items()}


def _change(container: object, removed: list[Any], assigned: dict[Any, object]) -> None:
    if isinstance(container, MutableMapping):
        for key in removed:
            container.pop(key, None)
        container.update(assigned)
    elif isinstance(container, MutableSequence):
        container.clear()
        container.extend(assigned.values())
    elif not isinstance(container, Mapping | Sequence):  # A tuple may be given for a list of specs.
        for name in removed:
            object.__delattr__(container, name)
        for name, value in assigned.items():
            object.__setattr__(container, name, value)


@dataclasses.dataclass(frozen=True, eq=False)
class _Edits:
    all: list[_Edit]


class Edited(nest.Composite):
    """What a function that changed its arguments gives: its result, and what the changes need."""

    def __init__(self, result: object, tensors: Sequence[Tensor], edits: _Edits) -> None:
        self.result, self.tensors, self._edits = result, tensors, edits

    def _take_apart(self) -> tuple[Sequence[Any], _Edits]:
        return (self.result, list(self.tensors)), self._edits

    @classmethod
    def _put_together(cls, static: _Edits, parts: Sequence[Any]) -> "Edited":
        return cls(parts[0], parts[1], static)

    def apply(self, named: Mapping[str, object]) -> object:
        """Makes the changes to a call's own arguments, and returns the function's result."""
        places = {path: node for path, node, _ in _walk(named)}

        def resolve(leaf: object) -> object:
            if isinstance(leaf, _Given):
                return places[leaf.path]
            return self.tensors[leaf.index] if isinstance(leaf, _Computed) else leaf

        for path, removed, assigned in self._edits.all:
            values = {k: v.structure.unflatten(map(resolve, v.leaves)) for k, v in assigned.items()}
            _change(places[path], removed, values)
        return self.result


class Snapshot:
    """The containers among the arguments of a function, as they are before it is traced."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self._nodes = list(_walk(named))  # Which keeps them alive, so that their ids stay theirs.
        self._paths = {id(node): path for path, node, _ in self._nodes}
        self._before = [(path, x, _contents(x)) for path, x, nested in self._nodes if nested]
        self._tensors: list[Tensor] = []

    def with_edits(self, result: object) -> object:
        """The function's result, inside an `Edited` if a container has changed."""
        found = [self._edit(*one) for one in self._before]
        edits = [edit for edit in found if edit is not None]
        return Edited(result, self._tensors, _Edits(edits)) if edits else result

    def _edit(self, path: Path, container: object, before: dict[Any, object]) -> _Edit | None:
        after = _contents(container)
        removed = [key for key in before if key not in after]
        changed = {key: x for key, x in after.items() if key not in before or before[key] is not x}
        if not removed and not changed:
            return None
        assigned = after if isinstance(container, Sequence) else changed
        return _Edit(path, removed, {key: self._value(x) for key, x in assigned.items()})

    def _value(self, item: object) -> _Value:
        leaves, structure = nest.split(self._given(item), expand_composites=True)
        return _Value(structure, [self._computed(self._given(leaf)) for leaf in leaves])

    def _given(self, value: object) -> object:
        return _Given(self._paths[id(value)]) if id(value) in self._paths else value

    def _computed(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        self._tensors.append(leaf)
        return _Computed(len(self._tensors) - 1)
