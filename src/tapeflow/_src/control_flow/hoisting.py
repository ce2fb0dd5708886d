"""Moving the work of matrix products out of a loop.

A constant that each step would have to transpose is transposed once.

The gradient of a weight adds a product at every step, and reads and writes the whole sum to do so.
Where the factors are smaller than the sum, it is quicker to stack them and multiply once.
"""

import collections
import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence

from tapeflow._src.batching.vectorize import dependents
from tapeflow._src.control_flow.signature import LoopSignature
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import attributed_to, build, replay, replay_node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import accumulate, add
from tapeflow._src.primitives.layout import move_axis, permute, reshape

_STACK_LIMIT = 256 << 20  # Bytes that the stacked factors of one product may take.


def _axis_to_turn(node: Node, side: int) -> int | None:
    """The axis of a factor that the result's rows run along, if the factor's own rows do not."""
    left, right, out = node.params.left, node.params.right, node.params.out
    own, other = (right, left) if side else (left, right)
    if not out or out[-1] in other or own[-1] in out:
        return None
    rows = node.output.type.size // max(node.output.dims[-1], 1)
    return own.index(out[-1]) if rows > 1 else None


def hoist_transposes(
    body: Graph, signature: LoopSignature, inputs: Sequence[Tensor]
) -> tuple[Graph, Sequence[Tensor]]:
    """A body whose products read their constants along rows, and its inputs, with those last."""
    constants = dict(
        zip(body.inputs[signature.varying :], inputs[signature.varying :], strict=True)
    )
    turns = {
        node: (side, axis)
        for node in body.nodes
        if node.primitive is contract
        for side, x in enumerate(node.inputs)
        if x in constants and (axis := _axis_to_turn(node, side)) is not None
    }
    if not turns:
        return body, inputs
    sources = [(constants[node.inputs[side]], axis) for node, (side, axis) in turns.items()]
    turned = [move_axis(x, axis, len(x.dims) - 1) for x, axis in sources]

    def product(node: Node, factors: list[Tensor], extra: Sequence[Tensor]) -> Tensor:
        (side, axis), labels = (
            turns[node],
            [list(one) for one in (node.params.left, node.params.right)],
        )
        factors[side] = extra[list(turns).index(node)]
        labels[side].append(labels[side].pop(axis))
        return contract(factors[0], factors[1], labels[0], labels[1], node.params.out)

    return rebuilt(body, turns, product, body.outputs, turned), [*inputs, *turned]


def rebuilt(
    body: Graph,
    nodes: Container[Node],
    replace: Callable[[Node, list[Tensor], Sequence[Tensor]], Tensor],
    outputs: Sequence[Symbol],
    extra: Sequence[Tensor] = (),
) -> Graph:
    """The body with replace(node, operands, extra inputs) as the result of each of `nodes`."""

    def step(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(body.inputs, inputs, strict=False))
        for node in body.nodes:
            if node in nodes:
                with attributed_to(node):
                    operands = [values[x] for x in node.inputs]
                    values[node.output] = replace(node, operands, inputs[len(body.inputs) :])
            else:
                replay_node(node, values)
        return [values[x] for x in outputs]

    return build(step, body.input_types + [x.type for x in extra])


@dataclasses.dataclass
class SummedProduct:
    """A product that `addition` adds to the running sum `total` of a carry, through `views`."""

    carry: int
    addition: Node
    total: Symbol
    product: Node
    views: list[Node]

    def summed(self, left: Tensor, right: Tensor) -> Tensor:
        """The sum over all steps, from the stacks of the factors."""
        labels = self.product.params
        value = contract(left, right, ("step", *labels.left), ("step", *labels.right), labels.out)
        last = (self.views or [self.product])[-1].output
        return replay(Graph([self.product.output], self.views, [last]), [value])[0]


class _Search:
    def __init__(self, body: Graph, signature: LoopSignature) -> None:
        self.body, self.signature = body, signature
        self.maker = {x: node for node in body.nodes for x in node.outputs}
        self.uses = collections.Counter(x for node in body.nodes for x in node.inputs)
        self.uses.update(body.outputs)
        self.varying = dependents(body, body.inputs[: signature.varying])

    def _sole_maker(self, x: Symbol, *primitives: object) -> Node | None:
        node = self.maker.get(x)
        return node if node and node.primitive in primitives and self.uses[x] == 1 else None

    def terms_of(self, carry: int) -> list[SummedProduct]:
        """The terms of a carry that is nothing but a running sum."""
        start, x = self.body.inputs[carry], self.body.outputs[carry]
        if not self._sole_maker(x, add, accumulate) or self.uses[start] != 1:
            return []
        running, terms = dependents(self.body, [start]), []
        while x is not start:
            node = self._sole_maker(x, add, accumulate)
            if node is None or any(y.type is not start.type for y in node.inputs):
                return []
            x, term = node.inputs if node.inputs[0] in running else node.inputs[::-1]
            terms += [SummedProduct(carry, node, x, *found) for found in self._product_behind(term)]
        return terms

    def _product_behind(self, term: Symbol) -> Iterator[tuple[Node, list[Node]]]:
        views: list[Node] = []
        while view := self._sole_maker(term, permute, reshape):
            views.insert(0, view)
            term = view.inputs[0]
        product = self._sole_maker(term, contract)
        length = self.signature.length
        if product and length is not None and self.varying.issuperset(product.inputs):
            factors = sum(x.type.bytes for x in product.inputs)
            if factors < term.type.bytes and factors * length <= _STACK_LIMIT:
                yield product, views


def movable_terms(body: Graph, signature: LoopSignature) -> list[SummedProduct]:
    if (signature.length or 0) < 2:
        return []
    search = _Search(body, signature)
    return [term for carry in range(1, signature.carries) for term in search.terms_of(carry)]


def stacking_factors(body: Graph, terms: Sequence[SummedProduct]) -> Graph:
    """The body that returns the two factors of each term last, instead of adding their product."""
    totals = {term.addition: term.addition.inputs.index(term.total) for term in terms}
    outputs = body.outputs + [x for term in terms for x in term.product.inputs]
    return rebuilt(body, totals, lambda node, operands, _: operands[totals[node]], outputs)
