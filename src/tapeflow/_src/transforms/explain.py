"""Saying why a gradient is None."""

from collections.abc import Sequence

from tapeflow._src._native import Executable, Tape, VariableBase
from tapeflow._src.ir.graph import Node, Origin
from tapeflow._src.primitives.elementwise import stop_gradient
from tapeflow._src.transforms.aliases import Source

# Each value has a state: None if it does not depend on the source, `_LIVE` if a gradient can flow
# from it to the source, and otherwise a text that names what stops that gradient.
_LIVE = "live"


def _merged(states: Sequence[str | None]) -> str | None:
    """The state of a value with these inputs. One live path is enough."""
    return _LIVE if _LIVE in states else next((state for state in states if state), None)


def _obstacle(node: Node, index: int, origin: Origin | None) -> str | None:
    """Why an output of a node has no derivative in the node's inputs, if it has none."""
    origin, dtype = node.origin or origin, node.outputs[index].dtype
    name = node.primitive.name
    if origin is not None:
        name = str(origin) if origin.line else origin.op
    if node.primitive is stop_gradient:
        return name if "stop_gradient" in name else f"a stop_gradient in {name}"
    if not dtype.differentiable:
        kind = "the integer dtype" if dtype.is_integer else "dtype"
        return f"{name}, whose result has {kind} {dtype.name}"
    if not node.primitive.depends(node)[index]:
        return f"{name}, which has no derivative"
    return None


def _through(
    executable: Executable, states: Sequence[str | None], origin: Origin | None
) -> list[str | None]:
    """The state of each output of a recorded call, from those of its inputs."""
    graph = executable.graph
    known = dict(zip(graph.inputs, states, strict=True))
    for node in graph.nodes:
        for i, (y, used) in enumerate(zip(node.outputs, node.primitive.depends(node), strict=True)):
            # With no derivative at all the node is the obstacle, whichever input is live.
            state = _merged([known[node.inputs[k]] for k in used or range(len(node.inputs))])
            known[y] = _obstacle(node, i, origin) or state if state == _LIVE else state
    return [known[y] for y in graph.outputs]


def _not_watched(source: Source) -> str:
    if isinstance(source, VariableBase) and source._trainable:
        return (
            "the source is not watched, or was not read while the tape was recording, so there is "
            "no recorded path; read it inside the `with` block, after tape.watch(source) if "
            "watch_accessed_variables is off"
        )
    what = (
        "a variable that is not trainable" if isinstance(source, VariableBase) else "a plain tensor"
    )
    return f"the source is not watched: it is {what}, so call tape.watch(source) before using it"


def explain(tape: Tape, target: Source, source: Source) -> str:
    """Follows the source forward through the tape, and says what keeps it from the target."""
    for what, dtype in (("source", source.type.dtype), ("target", target.type.dtype)):
        if not dtype.differentiable:
            kind = "the integer dtype" if dtype.is_integer else "dtype"
            return f"the {what} has {kind} {dtype.name}; only float and complex ones have gradients"
    if not tape.tracks(source):
        return _not_watched(source)
    known: dict[int, str | None] = {source.serial: _LIVE}
    dead_ends: list[str | None] = []
    for executable, count, serials, origin in tape.entries():
        states = [known.get(serial) for serial in serials[:count]]
        if not any(states):
            continue
        if isinstance(executable, Executable):
            found = _through(executable, states, origin)
            types = executable.graph.output_types
            # A tape does not follow such values, so they may well be where the path was lost.
            dead_ends += [
                s for s, t in zip(found, types, strict=True) if not t.dtype.differentiable
            ]
        else:
            found = [_merged(states)] * (len(serials) - count)
        known.update(zip(serials[count:], found, strict=True))
    state = known.get(target.serial)
    if state == _LIVE:
        return "the target is connected to the source; only a custom gradient can make it None"
    if tape.tied([target], [source])[0]:
        return "the target is connected to the source, but only where the derivative is zero"
    if state:
        return f"every path from the source to the target is cut, for one by {state}"
    ends = [end for end in dead_ends if end]
    return "there is no recorded path from the source to the target: " + (
        f"it may be lost at {ends[0]}"
        if ends
        else "the target may not depend on it, or a step ran outside the `with` block, "
        "before tape.watch, through NumPy, or through a variable's assignment"
    )
