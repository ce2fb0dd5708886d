"""A matrix that a loop adds up, as the backward loop does with a cotangent.

What is made of that sum is linear in it, so each step can reduce its own term, and only the small
results need adding up.
"""

from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.compiler.blocking.untangling.matrices import Matrices
from tapeflow._src.compiler.passes.matching import users_of
from tapeflow._src.compiler.pipeline import simplify
from tapeflow._src.control_flow.bodies import flagged, pick
from tapeflow._src.control_flow.branch import branch
from tapeflow._src.control_flow.loop import LoopParams, loop
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.primitive import given
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import div, mul, mul_no_nan, neg, sub
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.cumulative import cumsum
from tapeflow._src.primitives.elementwise import accumulate, add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import Layout
from tapeflow._src.primitives.reductions import reduce_sum


def _after_adding(node: Node, place: int) -> int | None:
    """Which result of a node is one of its operands plus something else."""
    if node.primitive is loop:
        is_carry = 0 < place < node.params.signature.carries
        return place if is_carry and is_running_sum(node.params, place) else None
    if node.primitive is branch and place:
        first, *others = (_end_of_sum(arm, place - 1) for arm in node.graphs)
        return first if all(other == first for other in others) else None
    scatters = node.primitive is scatter and node.params.how == "add" and not place
    return 0 if scatters or node.primitive in (add, accumulate) else None


def _end_of_sum(graph: Graph, start: int) -> int | None:
    """The output that is an input plus something else, if that input has no other use."""
    graph = simplify(graph)  # Inner loops lose the sums that nothing reads.
    x, users = graph.inputs[start], users_of(graph)
    while len(users[x]) == 1 and (node := users[x][0]):
        place, *others = flagged(operand is x for operand in node.inputs)
        if others or (result := _after_adding(node, place)) is None:
            return None
        x = node.outputs[result]
    ends = flagged(y is x for y in graph.outputs)
    alone = users[x] == [None] and len(ends) == 1 and x.type is graph.inputs[start].type
    return ends[0] if alone else None


def is_running_sum(params: LoopParams, carry: int) -> bool:
    """Whether the steps add to a carry, and read it for nothing else."""
    return _end_of_sum(params.body, carry) == carry


def is_affine(node: Node, moving: Container[Symbol]) -> bool:
    """In the `moving` values, all at once."""
    primitive, places = node.primitive, [i for i, x in enumerate(node.inputs) if x in moving]
    if primitive in (mul, mul_no_nan, contract):
        return len(places) == 1
    if primitive is div:
        return places == [0]
    if primitive is scatter:
        return node.params.how == "add"
    affine = primitive in (add, sub, neg, cast, select, gather, reduce_sum, cumsum)
    return (affine or isinstance(primitive, Layout)) and node.output.dtype.is_floating


def _following(graph: Graph, sources: Sequence[Symbol]) -> set[Symbol]:
    """The values that cannot exist before the sources do. Effects keep their order."""
    found, waits = set(sources), False
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs) or (waits and node.effectful):
            found.update(node.outputs)
            waits |= node.effectful
    return found


def _linear_part(recipe: Graph, sums: Container[Symbol]) -> Graph:
    """What a term of each sum adds to the results. It takes the recipe's inputs."""

    def linear(*inputs: Tensor) -> list[Tensor]:
        terms = [x if leaf in sums else None for leaf, x in zip(recipe.inputs, inputs, strict=True)]
        return given(push_forward(recipe, inputs, None, terms))

    return build(linear, recipe.input_types)


class Exits(NamedTuple):
    """Small results of a loop's sums."""

    values: list[Symbol]
    terms: Graph  # What one step adds to each.
    leaves: list[Symbol]  # Its inputs. A sum among them stands for its term in that step.


def early_exits(matrices: Matrices, node: Node, sums: Collection[Symbol]) -> Exits:
    """Those whose terms need no result of the loop, as those of a gradient penalty would."""
    moving, readers = matrices.following(sums)
    exits = [reader.output for reader in readers if reader.output not in moving]
    recipe = matrices.recipe(exits)
    linear = _linear_part(recipe, sums)
    later = _following(matrices.graph, node.outputs).difference(sums)
    waiting = {x for x, leaf in zip(linear.inputs, recipe.inputs, strict=True) if leaf in later}
    reads = (linear.pruned([y]).used() for y in linear.outputs)
    early = flagged(map(waiting.isdisjoint, reads))
    terms, read = linear.pruned(pick(linear.outputs, early)).without_unused_inputs()
    return Exits(pick(exits, early), terms, pick(recipe.inputs, read))
