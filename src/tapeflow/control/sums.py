"""Moving a sum of products out of a loop.

The gradient of a weight adds a product at every step, and reads and writes the whole sum to do so.
Where the factors are smaller than the sum, it is quicker to stack them and multiply once.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from tapeflow.control.form import Form
from tapeflow.core.graph import Graph, Node, Symbol
from tapeflow.core.replay import build, replay, replay_node
from tapeflow.core.tensor import Tensor
from tapeflow.derive.batch import dependents
from tapeflow.primitives.contraction import contract
from tapeflow.primitives.elementwise import accumulate, add
from tapeflow.primitives.layout import permute, reshape

_STACK_LIMIT = 256 << 20  # Bytes that the stacked factors of one product may take.


@dataclasses.dataclass
class Term:
    """A product that `addition` adds to the running sum `total` of a carry, through `views`."""

    carry: int
    addition: Node
    total: Symbol
    product: Node
    views: list[Node]

    def summed(self, left: Tensor, right: Tensor) -> Tensor:
        """The sum over all steps, from the stacks of the factors."""
        labels = self.product.params
        value = contract(
            left, right, ("step", *labels["left"]), ("step", *labels["right"]), labels["out"]
        )
        last = (self.views or [self.product])[-1].output
        return replay(Graph([self.product.output], self.views, [last]), [value])[0]


class _Search:
    def __init__(self, body: Graph, form: Form) -> None:
        self.body, self.form = body, form
        self.maker = {x: node for node in body.nodes for x in node.outputs}
        self.uses = collections.Counter(x for node in body.nodes for x in node.inputs)
        self.uses.update(body.outputs)
        self.varying = dependents(body, body.inputs[: form.varying])

    def _sole_maker(self, x: Symbol, *primitives: object) -> Node | None:
        node = self.maker.get(x)
        return node if node and node.primitive in primitives and self.uses[x] == 1 else None

    def terms_of(self, carry: int) -> list[Term]:
        """The terms of a carry that is nothing but a running sum."""
        start, x = self.body.inputs[carry], self.body.outputs[carry]
        if not self._sole_maker(x, add, accumulate) or self.uses[start] != 1:
            return []
        running, terms = dependents(self.body, [start]), []
        while x is not start:
            node = self._sole_maker(x, add, accumulate)
            if node is None or any(y.type is not start.type for y in node.inputs):
                return []
            x, share = node.inputs if node.inputs[0] in running else node.inputs[::-1]
            terms += [Term(carry, node, x, *found) for found in self._product_behind(share)]
        return terms

    def _product_behind(self, share: Symbol) -> Iterator[tuple[Node, list[Node]]]:
        views: list[Node] = []
        while view := self._sole_maker(share, permute, reshape):
            views.insert(0, view)
            share = view.inputs[0]
        product = self._sole_maker(share, contract)
        if product and self.varying.issuperset(product.inputs):
            factors = sum(x.type.bytes for x in product.inputs)
            if factors < share.type.bytes and factors * self.form.length <= _STACK_LIMIT:
                yield product, views


def movable_terms(body: Graph, form: Form) -> list[Term]:
    if (form.length or 0) < 2:
        return []
    search = _Search(body, form)
    return [term for carry in range(1, form.carries) for term in search.terms_of(carry)]


def stacking_factors(body: Graph, terms: Sequence[Term]) -> Graph:
    """The body that returns the two factors of each term last, instead of adding their product."""
    skipped = {term.addition: term.total for term in terms}

    def step(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(body.inputs, inputs, strict=True))
        for node in body.nodes:
            if node in skipped:
                values[node.output] = values[skipped[node]]
            else:
                replay_node(node, values)
        return [values[x] for x in (*body.outputs, *(x for t in terms for x in t.product.inputs))]

    return build(step, body.input_types)
