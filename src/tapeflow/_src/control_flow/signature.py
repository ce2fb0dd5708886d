"""The layout of a loop's operands, and the analyses of its body that follow from it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from tapeflow._src.control_flow.bodies import Item, pick
from tapeflow._src.deferred.pending import dependencies
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.substitution import HoldsSizes, Substitution
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import quotient, remainder
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.primitives.layout import Layout
from tapeflow._src.primitives.reductions import Reduction

# What a loop does at each step: from the carries and the slices, to the carries and then items.
Step = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]


@dataclasses.dataclass(frozen=True)
class LoopSignature(HoldsSizes):
    """A loop takes carries, then stacks to slice, then constants, and so does its body.

    The body returns the carries and then items, and the loop the carries and then stacks. The
    first carry is the control. If it is a bool, the loop runs while it is true, and slices nothing.
    Otherwise it is the int64 number of steps. The loop returns the number of steps in its place.
    """

    carries: int
    sliced: int = 0
    length: int | None = None  # The number of steps, if it is known while tracing.
    reverse: bool = False  # Read and fill the stacks from the last position to the first.

    def with_sizes(self, substitute: Substitution) -> Self:
        return dataclasses.replace(self, length=substitute(self.length))

    @property
    def varying(self) -> int:
        return self.carries + self.sliced

    def split(self, values: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        items = list(values)
        return items[: self.carries], items[self.carries : self.varying], items[self.varying :]


def loop_dependencies(body: Graph, signature: LoopSignature) -> list[frozenset[int]]:
    """For each output of a loop, the inputs that it has derivatives in."""
    found = dependencies(body)
    for i in range(signature.carries):
        found[i] |= {i} if body.inputs[i].dtype.differentiable else set()
    while True:
        wider = [one.union(*(found[i] for i in one if i < signature.carries)) for one in found]
        if wider == found:
            return found
        found = wider


def live_outputs(body: Graph, signature: LoopSignature, used: Sequence[bool]) -> list[int]:
    """The outputs that the `used` ones and the effects need, at one step or another."""
    live = {0, *(i for i, flag in enumerate(used) if flag)}
    while True:
        read = body.pruned(pick(body.outputs, live)).used()
        more = {i for i in range(signature.carries) if body.inputs[i] in read} - live
        if not more:
            return sorted(live)
        live |= more


def cannot_fail(node: Node) -> bool:
    """Whether a node may be run on any values, needed or not."""
    primitive = node.primitive
    if node.effectful or primitive in (quotient, remainder):
        return False
    harmless = isinstance(primitive, Elementwise | Layout | Reduction) or primitive is contract
    return harmless or (primitive.cheap and not node.inputs)


def hoist(body: Graph, fixed: dict[Symbol, Tensor]) -> tuple[list[Node], dict[Symbol, Tensor]]:
    """Stages what a body would compute from its `fixed` inputs alone at every step.

    Returns the other nodes, and every value that they can now take from outside. Layouts and
    constants stay, since they cost nothing once they are fused into what reads them.
    """
    invariant, from_inputs = set(fixed), set(fixed)
    outside, inside = [], []
    results: list[Symbol] = []
    for node in body.nodes:
        moves = False
        if invariant.issuperset(node.inputs) and cannot_fail(node):
            invariant.update(node.outputs)
            outside.append(node)
            if not from_inputs.isdisjoint(node.inputs):
                from_inputs.update(node.outputs)
                moves = not isinstance(node.primitive, Layout)
        if moves:
            results += node.outputs
        else:
            inside.append(node)
    values = replay(Graph(list(fixed), outside, results).pruned(), list(fixed.values()))
    return inside, fixed | dict(zip(results, values, strict=True))
