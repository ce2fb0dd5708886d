"""Proves from its graph that a derivative is linear over the complex numbers."""

from collections.abc import Iterable

from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import arithmetic, layout
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import Select, accumulate
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.reductions import reduce_sum


def _is_analytic(node: Node) -> bool:
    """Whether `node` is known to treat the two parts of a complex number alike."""
    sums = arithmetic.add, arithmetic.sub, arithmetic.neg, accumulate, reduce_sum
    products = arithmetic.mul, arithmetic.mul_no_nan, arithmetic.div, contract
    views = layout.reshape, layout.broadcast, layout.permute
    copies = layout.concat, layout.slice, layout.pad, gather
    known = *sums, *products, *views, *copies
    return node.primitive in known or isinstance(node.primitive, Select)


def is_complex_linear(seed: Tensor, nodes: Iterable[Node]) -> bool:
    """Whether `nodes`, which are linear in `seed` over the reals, are sure to commute with i."""
    reached = {seed}
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            if not _is_analytic(node):
                return False
            reached.update(node.outputs)
    return True
