"""A matrix that goes into a branch, or comes out of one.

The rest of the graph moves into each arm, where the matrix is made again. The branches of its
derivatives have the same index, so they go too, and each arm is left with plain chains.
"""

import functools

from tapeflow._src.compiler.blocking.untangling.matrices import Finish, Matrices
from tapeflow._src.compiler.pipeline import optimize, simplify
from tapeflow._src.control_flow.branch import bind_branch, branch
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import build, replay, replay_node
from tapeflow._src.ir.types import Tensor

_MOST_INDICES = 2  # Each multiplies the code that is compiled.


def _rest(matrices: Matrices, first: Node) -> Graph:
    """The graph from a node on, which makes for itself the large values that it reads."""
    graph = matrices.graph
    nodes = graph.nodes[graph.nodes.index(first) :]
    made = {x for node in nodes for x in node.outputs}
    read = [x for x in dict.fromkeys(x for node in nodes for x in node.inputs) if x not in made]
    recipe = matrices.recipe(list(filter(matrices.is_large, read)))
    inputs = dict.fromkeys([*recipe.inputs, *(x for x in read if not matrices.is_large(x))])
    outputs = [x for x in dict.fromkeys(graph.outputs) if x in made]
    return Graph(list(inputs), recipe.nodes + nodes, outputs, graph.options)


def _taking(graph: Graph, index: Symbol, number: int, *inputs: Tensor) -> list[Tensor]:
    """Replays a graph in which `index` is known to be `number`."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if node.primitive is branch and node.inputs[0] is index:
            results = replay(node.graphs[number], [values[x] for x in node.inputs[1:]])
            values.update(zip(node.outputs, results, strict=True))
        else:
            replay_node(node, values)
    return [values[x] for x in graph.outputs]


def split_at_branch(matrices: Matrices, finish: Finish) -> Graph | None:
    """None if some arm would store the matrices after all."""
    graph = matrices.graph
    branches = [node for node in matrices.readers if node.primitive is branch]
    if len({node.inputs[0] for node in branches}) > _MOST_INDICES:
        return None
    first = branches[0]
    index, rest, arms = first.inputs[0], _rest(matrices, first), []
    if not matrices.values.isdisjoint(rest.inputs):
        return None
    for number in range(len(first.graphs)):
        arm = build(
            functools.partial(_taking, rest, index, number), rest.input_types, graph.options
        )
        arms.append(finish(optimize(arm)))
        if matrices.among(arms[-1]).seeds:
            return None

    def split(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes[: graph.nodes.index(first)]:
            replay_node(node, values)
        results = bind_branch(values[index], arms, [values[x] for x in rest.inputs])
        values.update(zip(rest.outputs, results, strict=True))
        return [values[x] for x in graph.outputs]

    return finish(simplify(build(split, graph.input_types, graph.options)))
