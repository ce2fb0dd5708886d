"""The graph of objects that leads to a model's variables, and how a file records it."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tapeflow._src.state.checkpoint.resumable import Resumable
from tapeflow._src.state.foreign import ForeignModule, ForeignVariable, own, saved_attributes
from tapeflow._src.state.tracking import SlotOwner, Trackable
from tapeflow._src.state.variables import Variable
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DataLossError

# From the path of each holder of variables to its members: the name of each, and its path.
Edges = dict[str, dict[str, str]]

Owner: TypeAlias = Trackable | ForeignModule  # It holds variables in its attributes.
Holder: TypeAlias = Variable | Owner | Mapping[Any, Any] | list[Any] | tuple[Any, ...]
_COMMON_HOLDERS = Variable | Trackable | Mapping | list | tuple
_EDGES_KEY, _TIES_KEY = "tapeflow.objects", "tapeflow.slots"


class Tie(NamedTuple):
    """Says which variable an optimizer kept some slots for."""

    slots: str  # The path of the dict of slots.
    variable: str | None = None  # The variable's path, if it is saved with them.
    name: str | None = None  # The variable's name.


Ties = dict[str, list[Tie]]  # By the path of the optimizer.


class ObjectGraph(NamedTuple):
    variables: dict[str, Variable]
    edges: Edges
    ties: Ties


def is_holder(value: object) -> bool:
    """Whether a value is a variable, or may hold one."""
    is_known = isinstance(value, _COMMON_HOLDERS | ForeignVariable | ForeignModule | Resumable)
    return is_known or nest.children(value) is not None


def saved_form(holder: Holder | Resumable) -> Holder:
    """The variable that stands for something in a checkpoint. Any other holder stays as it is."""
    return holder._as_variable() if isinstance(holder, Resumable) else own(holder)


def attributes(owner: Owner) -> Mapping[str, Any]:
    return vars(owner) if isinstance(owner, Trackable) else saved_attributes(owner)


def members(holder: Holder) -> list[tuple[Any, Holder]]:
    """The key and value of each member that is a variable or may hold one."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(holder, Owner):
        items = sorted(attributes(holder).items())
    elif isinstance(holder, Mapping):
        items = holder.items()
    elif isinstance(holder, list | tuple):
        items = enumerate(holder)
    else:
        items = (nest.children(holder) or {}).items()
    return [(key, saved_form(value)) for key, value in items if is_holder(own(value))]


def parents_of(edges: Edges) -> dict[str, list[tuple[str, str]]]:
    """For each path, the paths of the holders that it is a member of, and its names there."""
    parents: dict[str, list[tuple[str, str]]] = {}
    for path, children in edges.items():
        for name, child in children.items():
            parents.setdefault(child, []).append((path, name))
    return parents


def leading_to(parents: Mapping[str, list[tuple[str, str]]], targets: Collection[str]) -> set[str]:
    """The `targets`, and every path from which one can be reached."""
    found, pending = set(targets), list(targets)
    while pending:
        for parent, _ in parents.get(pending.pop(), ()):
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


def joined(path: str, key: object) -> str:
    step = str(key).replace("%", "%25").replace("/", "%2F") or "%"
    return f"{path}/{step}" if path else step


def describe(root: Holder, merged: Trackable | None = None, version: int = 2) -> ObjectGraph:
    """The variables that `root` leads to, each under its shortest path, and every way there.

    `merged` is an object whose attributes are among the members of `root`. Version 1 of the format
    did not look into the rarer nests, such as deques.
    """
    paths, queue = {id(root): ""}, [root]
    edges: Edges = {}
    unnamed = []
    for holder in queue:
        path = paths[id(holder)]
        edges[path] = {}
        for key, value in members(holder):
            if version == 1 and not isinstance(value, _COMMON_HOLDERS):
                continue
            if id(value) not in paths:
                paths[id(value)] = joined(path, key)
                queue.append(value)
            if not isinstance(key, str | int) or str(key) in edges[path]:
                unnamed.append(paths[id(value)])
            edges[path][str(key)] = paths[id(value)]
    variables = {paths[id(x)]: x for x in queue if isinstance(x, Variable)}
    useful = leading_to(parents_of(edges), variables)
    if bad := useful.intersection(unnamed):
        raise ValueError(f"cannot save {min(bad)!r}: keys must be distinct strings or integers")
    edges = {
        path: {name: child for name, child in children.items() if child in useful}
        for path, children in edges.items()
        if path in useful and path not in variables
    }
    placed = [("", merged), *((paths[id(x)], x) for x in queue)]
    ties = {path: _ties(x, paths) for path, x in placed if isinstance(x, SlotOwner)}
    return ObjectGraph(variables, edges, ties)


def _ties(owner: SlotOwner, paths: Mapping[int, str]) -> list[Tie]:
    return [
        Tie(paths[id(slots)], paths.get(id(variable)), variable.name)
        for variable, slots in owner._slots_by_variable()
        if slots
    ]


def variables_by_path(root: Holder) -> dict[str, Variable]:
    """The variables that `root` leads to, under names such as "layers/0/kernel"."""
    return describe(root).variables


def encode_edges(edges: Edges) -> dict[str, str]:
    """The entry for a file's metadata."""
    return {_EDGES_KEY: json.dumps(edges)}


def encode_ties(ties: Ties) -> dict[str, str]:
    """The entry for a file's metadata."""
    return {_TIES_KEY: json.dumps(ties)}


def has_edges(metadata: Mapping[str, str]) -> bool:
    """Whether a file is a checkpoint, and not just arrays."""
    return _EDGES_KEY in metadata


def decode_edges(metadata: Mapping[str, str], arrays: Collection[str]) -> Edges:
    """The edges in a file's metadata. Raises ValueError if they are missing or make no sense."""
    try:
        stored = json.loads(metadata[_EDGES_KEY])
        edges = {at: {name: str(child) for name, child in stored[at].items()} for at in stored}
    except (LookupError, ValueError, TypeError, AttributeError):
        raise ValueError("is not a checkpoint: it does not list its objects") from None
    # Version 1 has no checksum of the edges. But each path spells out an edge, which must be there.
    parents, paths = parents_of(edges), {"", *edges, *arrays}
    spelled = {at for at in parents if any(joined(*edge) == at for edge in parents[at])}
    if wrong := (paths - spelled - {""}) | (parents.keys() - paths):
        raise ValueError(f"is damaged: its list of objects is wrong about {min(wrong)!r}")
    return edges


def edges_in(path: str, metadata: Mapping[str, str], arrays: Collection[str]) -> Edges:
    """Like `decode_edges`, with an error that names the file."""
    try:
        return decode_edges(metadata, arrays)
    except ValueError as error:
        raise DataLossError(f"{path} {error}") from None


def decode_ties(metadata: Mapping[str, str]) -> Ties:
    """The ties in a file's metadata. Version 1 has none."""
    stored = json.loads(metadata.get(_TIES_KEY, "{}"))
    return {path: [Tie(*tie) for tie in ties] for path, ties in stored.items()}
