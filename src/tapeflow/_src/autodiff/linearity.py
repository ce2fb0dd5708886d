"""Proving from its ops that a computation is linear in some of its inputs, up to a constant."""

import enum
from collections.abc import Sequence

from tapeflow._src._native import Executable, Tape
from tapeflow._src.autodiff.jvp import forward_executable
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.primitive import executable_for
from tapeflow._src.primitives.elementwise import identity
from tapeflow._src.primitives.ties import tie


class Degree(enum.IntEnum):
    """How a value follows the inputs that move."""

    CONSTANT = 0
    LINEAR = 1
    UNKNOWN = 2


def _is_linear(node: Node, moving: tuple[bool, ...]) -> bool:
    """Whether a node's jvp gives every output a tangent, and reads nothing that moves."""
    if node.dynamic or not node.primitive.cacheable:
        return False
    try:
        jvp = forward_executable(executable_for(node.primitive, node.inputs, node.params), moving)
    except LookupError:
        return False
    moves = [*moving, *[True] * len(node.outputs)]
    reads = any(moves[i] for i in jvp.picks if i < len(moves))
    return len(jvp.targets) == len(node.outputs) and not reads


def output_degrees(graph: Graph, moving: Sequence[bool]) -> list[Degree]:
    """The degree of each output of a graph in the inputs that are `moving`."""
    found = {x: Degree.LINEAR for x, moves in zip(graph.inputs, moving, strict=True) if moves}
    for node in graph.nodes:
        degrees = [found.get(x, Degree.CONSTANT) for x in node.inputs]
        degree = max(degrees, default=Degree.CONSTANT)
        if node.primitive in (identity, tie):
            degree = degrees[0]
        elif degree is Degree.LINEAR and not _is_linear(node, tuple(map(bool, degrees))):
            degree = Degree.UNKNOWN
        found.update(dict.fromkeys(node.outputs, degree))
    return [found.get(y, Degree.CONSTANT) for y in graph.outputs]


def graph_is_linear(graph: Graph, moving: Sequence[bool]) -> bool:
    return Degree.UNKNOWN not in output_degrees(graph, moving)


def tape_is_linear(tape: Tape) -> bool:
    """Whether every call on a tape is linear in what it watches.

    A result that leads nowhere counts too, since Python may have branched on it.
    """
    for executable, count, serials, _ in tape.entries():
        if not isinstance(executable, Executable):
            return False
        key = "linear", tuple(map(bool, serials[:count]))
        if key not in executable.derived:
            executable.derived[key] = graph_is_linear(executable.graph, key[1])
        if not executable.derived[key]:
            return False
    return True
