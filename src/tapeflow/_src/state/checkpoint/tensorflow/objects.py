"""Turns the graph of objects in a checkpoint of TensorFlow's into that of one of ours."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapeflow._src.state.checkpoint.object_graph import Edges, Tie, Ties, joined
from tapeflow._src.state.checkpoint.restoration import Restoration
from tapeflow._src.state.checkpoint.tensorflow import messages
from tapeflow._src.state.checkpoint.tensorflow.bundle import Bundle
from tapeflow._src.util.errors import DataLossError

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "VARIABLE_VALUE"
_NO_STATE = VALUE, "OBJECT_CONFIG_JSON"  # Any other attribute is state that only TensorFlow reads.

# What members are called here. They keep TensorFlow's names too, which Keras's optimizers have.
_GENERATOR_NAMES = {"_state_var": "_state"}
_OPTIMIZER_NAMES = {
    "_iterations": "iterations",
    "iter": "iterations",
    "learning_rate": "_learning_rate",
}
# Keras keeps a list for each kind of slot. Its older optimizers tie each slot to its variable.
_SLOT_LISTS = {
    "_momentums": "m",
    "_velocities": "v",
    "_velocity_hats": "peak",
    "momentums": "velocity",
}
_SLOT_NAMES = {"m": "m", "v": "v", "vhat": "peak", "momentum": "velocity"}
_UPDATED = "_trainable_variables"  # An optimizer's list of the variables that it has slots for.


class _Slot(NamedTuple):
    variable: int
    name: str
    node: int


class _Object(NamedTuple):
    children: dict[str, int]
    key: str | None  # That of its value, if it is a variable.
    has_other_state: bool
    slots: list[_Slot]


def _objects(bundle: Bundle) -> list[_Object]:
    try:
        nodes = messages.parse("ObjectGraph", bundle.read(GRAPH_KEY).item()).nodes
    except (TypeError, ValueError) as error:
        raise DataLossError(f"the list of objects in {bundle.prefix} is damaged: {error}") from None
    objects = [
        _Object(
            {child.local_name: child.node_id for child in node.children},
            next((x.checkpoint_key for x in node.attributes if x.name == VALUE), None),
            any(x.name not in _NO_STATE for x in node.attributes),
            [
                _Slot(x.original_variable_node_id, x.slot_name, x.slot_variable_node_id)
                for x in node.slot_variables
            ],
        )
        for node in nodes
    ]
    named = {0, *(i for x in objects for i in x.children.values())}
    named.update(i for x in objects for slot in x.slots for i in (slot.variable, slot.node))
    if not named.issubset(range(len(objects))):
        raise DataLossError(f"the list of objects in {bundle.prefix} names one that it lacks")
    return objects


def _paths(objects: Sequence[_Object]) -> dict[int, str]:
    """The shortest path to each object. One through an optimizer is the last resort."""
    paths, pending, late = {0: ""}, collections.deque([0]), collections.deque[int]()
    while pending or late:
        parent = (pending or late).popleft()
        for name, child in objects[parent].children.items():
            if child not in paths:
                paths[child] = joined(paths[parent], name)
                (late if name == _UPDATED else pending).append(child)
    for owner in list(paths):
        for i, slot in enumerate(objects[owner].slots):
            paths.setdefault(slot.node, joined(paths[owner], f"{slot.name} of slot {i}"))
    return paths


def _slots(
    optimizer: _Object, objects: Sequence[_Object]
) -> list[tuple[int | None, dict[str, int]]]:
    """Each variable, if the file says which it is, with its slots under our names."""
    found: dict[int, dict[str, int]] = {}
    if optimizer.slots:
        for slot in optimizer.slots:
            found.setdefault(slot.variable, {})[_SLOT_NAMES.get(slot.name, slot.name)] = slot.node
        return list(found.items())
    lists = {name: objects[i].children for name, i in optimizer.children.items()}
    for name in _SLOT_LISTS.keys() & lists.keys():
        for position, node in lists[name].items():
            if position.isdecimal():
                found.setdefault(int(position), {})[_SLOT_LISTS[name]] = node
    variables = lists.get(_UPDATED, {})
    return [(variables.get(str(position)), slots) for position, slots in sorted(found.items())]


def _add_names(members: dict[str, str], names: Mapping[str, str]) -> None:
    for theirs, ours in names.items():
        if theirs in members:
            members.setdefault(ours, members[theirs])


def restoration(bundle: Bundle) -> Restoration:
    """Reads and checks every variable."""
    objects = _objects(bundle)
    paths = _paths(objects)
    arrays = {at: bundle.read(key) for i, at in paths.items() if (key := objects[i].key)}
    edges: Edges = {}
    ties: Ties = {}
    # Keras's counters are int64 on TensorFlow alone.
    castable = {at for at, array in arrays.items() if array.dtype.name == "int64"}
    for i, at in paths.items():
        if at in arrays:
            continue
        members = edges[at] = {name: paths[child] for name, child in objects[i].children.items()}
        _add_names(members, _GENERATOR_NAMES)
        # Those of TensorFlow 1 count no steps, so Adam could not go on from their slots.
        if not members.keys() & {"_iterations", "iter"} or "slots" in members:
            continue
        _add_names(members, _OPTIMIZER_NAMES)
        listed = members["slots"] = joined(at, "slots")
        edges[listed], ties[at] = {}, []
        for position, (variable, slots) in enumerate(_slots(objects[i], objects)):
            own = edges[listed][str(position)] = joined(listed, position)
            edges[own] = {name: paths[node] for name, node in slots.items()}
            ties[at].append(Tie(own, None if variable is None else paths.get(variable)))
            castable.update(edges[own].values())
        if not any(tie.variable for tie in ties[at]) and edges[listed]:
            del ties[at]  # Keras 2 does not say whose a slot is, so that has to be guessed.
        castable.update(members[name] for name in members.keys() & {"_learning_rate", "iterations"})
    unreadable = {at for i, at in paths.items() if objects[i].has_other_state}
    return Restoration(arrays, edges, ties, castable, unreadable)
