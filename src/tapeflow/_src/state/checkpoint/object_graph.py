"""The graph of objects that leads to a model's variables, and matching a model to a saved one."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state import tracking
from tapeflow._src.state.tracking import Trackable, WatchedDict, WatchedList
from tapeflow._src.state.variables import Variable

# From the path of each holder of variables to its members: the name of each, and its path.
Edges = dict[str, dict[str, str]]

Holder: TypeAlias = Variable | Trackable | Mapping[Any, Any] | list[Any] | tuple[Any, ...]
HOLDERS = Variable | Trackable | Mapping | list | tuple  # The same, for isinstance.
_WATCHED: dict[type, type] = {list: WatchedList, dict: WatchedDict}


def _members(holder: Holder) -> list[tuple[Any, Holder]]:
    """The key and value of each member that is a variable or may hold one."""
    items: Iterable[tuple[Any, object]]
    if isinstance(holder, Trackable):
        items = sorted(vars(holder).items())
    elif isinstance(holder, Mapping):
        items = holder.items()
    else:
        items = () if isinstance(holder, Variable) else enumerate(holder)
    return [(key, value) for key, value in items if isinstance(value, HOLDERS)]


def _leading_to(edges: Edges, targets: Collection[str]) -> set[str]:
    """The `targets`, and every path from which one can be reached."""
    parents: dict[str, list[str]] = {}
    for path, children in edges.items():
        for child in children.values():
            parents.setdefault(child, []).append(path)
    found, pending = set(targets), list(targets)
    while pending:
        new = set(parents.get(pending.pop(), ())) - found
        found |= new
        pending.extend(new)
    return found


def describe(root: Holder) -> tuple[dict[str, Variable], Edges]:
    """The variables that `root` leads to, each under its shortest path, and every way there."""
    paths, queue = {id(root): ""}, [root]
    edges: Edges = {}
    unnamed = []
    for holder in queue:
        path = paths[id(holder)]
        edges[path] = {}
        for key, value in _members(holder):
            if id(value) not in paths:
                step = str(key).replace("%", "%25").replace("/", "%2F") or "%"
                paths[id(value)] = f"{path}/{step}" if path else step
                queue.append(value)
            if not isinstance(key, str | int) or str(key) in edges[path]:
                unnamed.append(paths[id(value)])
            edges[path][str(key)] = paths[id(value)]
    variables = {paths[id(x)]: x for x in queue if isinstance(x, Variable)}
    useful = _leading_to(edges, variables)
    if bad := useful.intersection(unnamed):
        raise ValueError(f"cannot save {min(bad)!r}: keys must be distinct strings or integers")
    return variables, {
        path: {name: child for name, child in children.items() if child in useful}
        for path, children in edges.items()
        if path in useful and path not in variables
    }


def variables_by_path(root: Holder) -> dict[str, Variable]:
    """The variables that `root` leads to, under names such as "layers/0/kernel"."""
    return describe(root)[0]


class Restoration:
    """Hands saved arrays to the variables at their places, now and as those places are filled."""

    def __init__(self, arrays: dict[str, np.ndarray], edges: Edges) -> None:
        self.unused, self.edges = arrays, edges
        self.restored: set[int] = set()  # The serial numbers of the variables.

    def apply(self, roots: list[Holder], path: str) -> list[Holder]:
        """Restores all that is below the `roots`, or nothing. Returns what takes their places."""
        pairs = self._pairs(roots, path)
        variables = [(x, at) for x, at in pairs if isinstance(x, Variable) and at in self.unused]
        for variable, at in variables:
            _check_fit(variable, self.unused[at], at)
        with eagerly():
            values = [from_numpy(self.unused[at]) for _, at in variables]
            for (variable, at), value in zip(variables, values, strict=True):
                variable.assign(value)
                self.unused.pop(at, None)
                self.restored.add(variable.serial)
        stand_ins = self._wait_for_the_rest([(x, at) for x, at in pairs if at in self.edges])
        return [stand_ins.get(id(root), root) for root in roots]

    def _pairs(self, roots: list[Holder], path: str) -> list[tuple[Holder, str]]:
        """Each object that was saved, and its path in the file. Parents come first."""
        pairs, seen = [(root, path) for root in roots], set(map(id, roots))
        for holder, at in pairs:
            for key, value in _members(holder):
                if (child := self.edges.get(at, {}).get(str(key))) and id(value) not in seen:
                    seen.add(id(value))
                    pairs.append((value, child))
        return pairs

    def _wait_for_the_rest(self, holders: list[tuple[Holder, str]]) -> dict[int, Holder]:
        """Watches the holders that lack a variable. Returns the stand-ins of lists and dicts."""
        waiting = _leading_to(self.edges, self.unused)
        stand_ins: dict[int, Any] = {}
        for holder, at in reversed(holders):
            if at in waiting and type(holder) in _WATCHED:
                holder = stand_ins.setdefault(id(holder), _WATCHED[type(holder)](holder))
            if isinstance(holder, Trackable | WatchedList | WatchedDict):
                tracking.watch(holder, None)
                store = vars(holder) if isinstance(holder, Trackable) else holder
                for key, value in _members(holder):
                    store[key] = stand_ins.get(id(value), value)
                if at in waiting:
                    tracking.watch(holder, functools.partial(self._arrive, at))
        return stand_ins

    def _arrive(self, at: str, name: str, value: object) -> object:
        """Restores a member that is being added to the holder at `at`. Returns what to store."""
        child = self.edges[at].get(name)
        return self.apply([value], child)[0] if child and isinstance(value, HOLDERS) else value


def _check_fit(variable: Variable, array: np.ndarray, path: str) -> None:
    dtype = dtypes.as_dtype(array.dtype)
    if dtype is not variable.dtype or not variable.shape.is_compatible_with(array.shape):
        raise ValueError(
            f"the checkpoint has {dtype.name}{list(array.shape)} for {path!r}, "
            f"but the variable is {variable.type}"
        )
