"""Sums and products of complex numbers, rewritten as those of their real and imaginary parts."""

from collections.abc import Sequence

from tapeflow._src.compiler.passes.factors import Factor, Label, aligned, operands_of
from tapeflow._src.compiler.passes.matching import made_by
from tapeflow._src.compiler.passes.rewriting import Values
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import conjugate, sub
from tapeflow._src.primitives.complex import imag, make_complex, real
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.cumulative import cumsum
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.reductions import reduce_sum


def is_complex_sum(node: Node) -> bool:
    return node.primitive in (reduce_sum, cumsum) and node.output.dtype.is_complex


def sum_by_parts(node: Node, values: Values) -> Tensor:
    z = values[node.inputs[0]]
    return make_complex(*(node.primitive.bind(p(z), params=node.params) for p in (real, imag)))


def is_complex_product(node: Node) -> bool:
    return node.primitive is contract and node.output.dtype.is_complex


def _is_real(z: Tensor) -> bool:
    node = made_by(z, cast)
    return node is not None and not node.inputs[0].dtype.is_complex


def _parts(z: Factor, batch: Sequence[Label]) -> tuple[list[Tensor], list[Label], bool]:
    """The parts that may not be 0, their labels, and whether they are those of the conjugate.

    Taking them apart is a copy, which also moves the batch first, so that each matrix is dense.
    """
    if conjugated := made_by(z.tensor, conjugate):
        z = Factor(conjugated.inputs[0], z.axes)
    labels = list(dict.fromkeys([*batch, *z.labels]))
    moved = aligned(z, labels)
    return (
        [real(moved)] if _is_real(z.tensor) else [real(moved), imag(moved)],
        labels,
        bool(conjugated),
    )


def product_by_parts(node: Node[ContractParams], values: Values) -> Tensor:
    """Four real products, or fewer if an operand was cast from a real one."""
    left, right, out = node.params
    a, b = operands_of(values[node.inputs[0]], values[node.inputs[1]], left, right)
    batch = [label for label in out if label in a.labels and label in b.labels]
    labels = tuple(dict.fromkeys([*batch, *(x for x in out if x in a.labels or x in b.labels)]))
    (xs, x_labels, x_conjugated), (ys, y_labels, y_conjugated) = _parts(a, batch), _parts(b, batch)
    totals: list[Tensor | float] = [0, 0]
    for j, x in enumerate(xs):
        for k, y in enumerate(ys):
            turns = (-j if x_conjugated else j) + (-k if y_conjugated else k)  # The power of i.
            combine = add if turns % 4 < 2 else sub
            totals[turns % 2] = combine(
                totals[turns % 2], contract(x, y, x_labels, y_labels, labels)
            )
    return aligned(Factor(make_complex(*totals), labels), out)
