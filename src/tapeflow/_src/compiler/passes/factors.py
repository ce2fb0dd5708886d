"""Tensors with labelled axes, in which products can be rearranged. Axes of size 1 have no label."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.passes.matching import made_by
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.layout import broadcast, permute, reshape
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.templates.buckets import typical

ELEMENT_COST = 8  # Of reading or writing one element, in multiply-adds of a large matmul.

Label = int


class Factor(NamedTuple):
    tensor: Tensor
    axes: tuple[Label | None, ...]  # The label of each axis, or None if its size is 1.

    @property
    def labels(self) -> tuple[Label, ...]:
        return tuple(label for label in self.axes if label is not None)

    @property
    def sizes(self) -> dict[Label, int]:
        pairs = zip(self.axes, self.tensor.dims, strict=True)
        return {label: size for label, size in pairs if label is not None}

    def rebuilt(self, values: Mapping[Symbol, Tensor]) -> "Factor":
        """The same factor in the graph that a rewrite is building."""
        assert isinstance(self.tensor, Symbol)
        return Factor(values[self.tensor], self.axes)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Factor":
        """The factor after an elementwise function."""
        return Factor(function(self.tensor), self.axes)


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that its sums accumulate in, where partial results have room."""
    return cast(x, dtypes.float32) if x.dtype in (dtypes.float16, dtypes.bfloat16) else x


def labelled(tensor: Tensor, labels: Sequence[Label | None]) -> Factor:
    """Labels the axes of `tensor` with the last of `labels`, as broadcasting aligns them."""
    pairs = zip(labels[len(labels) - len(tensor.dims) :], tensor.dims, strict=True)
    return Factor(tensor, tuple(None if size == 1 else label for label, size in pairs))


def _long_axes(x: Tensor) -> list[int]:
    return [size for size in x.dims if size != 1]


def underlying(factor: Factor) -> Factor:
    """Looks through permutations, broadcasts, and reshapes that only move axes of size 1."""
    while node := made_by(factor.tensor, permute, broadcast, reshape):
        source = node.inputs[0]
        if node.primitive is permute:
            order = node.params.order
            factor = Factor(source, tuple(factor.axes[order.index(i)] for i in range(len(order))))
        elif node.primitive is broadcast:
            factor = labelled(source, factor.axes)
        elif _long_axes(source) == _long_axes(factor.tensor):
            labels = iter(factor.labels)
            factor = Factor(source, tuple(None if n == 1 else next(labels) for n in source.dims))
        else:
            break
    return factor


def squeezed(factor: Factor) -> Tensor:
    return reshape(factor.tensor, _long_axes(factor.tensor))


def reduced(
    reduction: Callable[[Tensor, Sequence[int]], Tensor], factor: Factor, kept: Iterable[Label]
) -> Factor:
    """Reduces over the labels that are not in `kept`."""
    kept, labels = set(kept), factor.labels
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return Factor(reduction(squeezed(factor), axes), tuple(a for a in labels if a in kept))


def summed(factor: Factor, kept: Iterable[Label]) -> Factor:
    return reduced(reduce_sum, factor, kept)


def aligned(factor: Factor, labels: Sequence[Label]) -> Tensor:
    """The tensor with one axis for each of `labels`, of size 1 where the factor lacks it."""
    own, sizes = factor.labels, factor.sizes
    ordered = permute(squeezed(factor), [own.index(label) for label in labels if label in own])
    return reshape(ordered, [sizes.get(label, 1) for label in labels])


def combined(function: Callable[..., Tensor], *factors: Factor) -> Factor:
    """An elementwise function of factors, which has all their labels."""
    by_rank = sorted(factors, key=lambda factor: -len(factor.labels))
    labels = tuple(dict.fromkeys(label for factor in by_rank for label in factor.labels))
    return Factor(function(*(aligned(factor, labels) for factor in factors)), labels)


def operands_of(
    x: Tensor, y: Tensor, left: Sequence[Label | None], right: Sequence[Label | None]
) -> tuple[Factor, Factor]:
    return labelled(x, left), labelled(y, right)


def contracted(a: Factor, b: Factor, out: Sequence[Label]) -> Factor:
    """Contracts two factors down to those of the labels in `out` that they have."""
    a, b = summed(a, {*out, *b.labels}), summed(b, {*out, *a.labels})
    labels = tuple(label for label in out if label in a.labels or label in b.labels)
    return Factor(contract(a.tensor, b.tensor, a.labels, b.labels, labels), labels)


def _is_plain(x: Tensor) -> bool:
    if made_by(x, permute, broadcast) or 1 in x.dims or not x.type.size:
        return False
    reshaped = made_by(x, reshape)
    return not reshaped or _long_axes(reshaped.inputs[0]) != list(x.dims)


def contraction_of_plain_operands(
    _: Primitive, params: ContractParams, x: Symbol, y: Symbol
) -> Tensor | None:
    """Drops axes of size 1, and takes permutations and broadcasts into the labels."""
    if _is_plain(x) and _is_plain(y):
        return None
    result = contract.infer([x.type, y.type], params)
    if not x.type.size or not y.type.size:
        return layout.zeros(result)
    given = operands_of(x, y, params.left, params.right)
    a, b = map(underlying, given)
    plain = (a.labels, b.labels) == (params.left, params.right)
    sizes = given[0].sizes | given[1].sizes
    if plain or any(label not in (*a.labels, *b.labels, *params.out) for label in sizes):
        return None
    if not set(a.labels) ^ set(b.labels) <= set(params.out):
        # One operand is summed before the other scales it, and that sum needs room.
        a, b = a.map(widened), b.map(widened)
    product = aligned(contracted(a, b, params.out), params.out)
    return broadcast(cast(product, result.dtype), result.dims)


def count_of(labels: Iterable[Label], sizes: dict[Label, int]) -> int:
    """The number of positions along all of `labels`."""
    return math.prod(sizes[label] for label in set(labels))


def volume(labels: Iterable[Label], sizes: dict[Label, int]) -> int:
    """Like `count_of`, as cost models take it."""
    return math.prod(typical(sizes[label]) for label in set(labels))
