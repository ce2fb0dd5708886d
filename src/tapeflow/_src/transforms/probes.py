"""Trying a rule on fixed pseudorandom cotangents, to learn whether it is linear.

A rule that iterates to a tolerance is linear as a map, but not as a program. At zero it takes no
step, and at an eigenvector too few, so its ops have the wrong derivative there. Probes have no such
structure. No measure here has a derivative.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.primitive import Tangents, given
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.shapes import stack
from tapeflow._src.ops.random.stateless import stateless_uniform
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute, conj, div, equal, less, mul, neg, sub
from tapeflow._src.primitives.complex import make_complex
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import add, cast, select, stop_gradient
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import sqrt
from tapeflow._src.transforms.vectorized import map_in_turn

# From a cotangent for each result to a cotangent, or None, for each source.
Backward = Callable[[Tangents], Tangents]

# A rule that departs from a line by more than this share is not an inexact solver, but a rule that
# is meant to bend, as one that clips is.
LINEAR_WITHIN = 0.02


@op("like")
def _probe(like: TensorLike, number: int, negative: bool) -> Tensor:
    """Values of either sign, from 1/2 to 1 in size. The sign of the first is as asked."""
    x = to_tensor(like)
    if not x.dtype.differentiable:
        return layout.zeros(x.type)
    count = math.prod(x.dims)

    def part(index: int) -> Tensor:
        draw = stateless_uniform([count], [number, 2 * index + negative], -0.5, 0.5)
        size = add(absolute(draw), 0.5)
        flipped = select(equal(iota(count, dtypes.int64), 0), constant(negative), less(draw, 0))
        return cast(select(flipped, neg(size), size), x.dtype.real_dtype)

    return layout.reshape(make_complex(part(0), part(1)) if x.dtype.is_complex else part(0), x.dims)


def probes_like(values: Sequence[Tensor], negative: bool = False) -> list[Tensor]:
    """A probe for each value. Those that are `negative` are unrelated to the others."""
    return [_probe(x, number, negative) for number, x in enumerate(values)]


@op("a", "b")
def _combination(a: TensorLike, weight_a: float, b: TensorLike, weight_b: float) -> Tensor:
    x, y = to_tensor(a), to_tensor(b)
    return add(mul(x, weight_a), mul(y, weight_b)) if x.dtype.differentiable else x


def combined(
    xs: Sequence[Tensor], weight_x: float, ys: Sequence[Tensor], weight_y: float
) -> list[Tensor]:
    return [_combination(x, weight_x, y, weight_y) for x, y in zip(xs, ys, strict=True)]


def _widened(value: TensorLike) -> Tensor:
    x = to_tensor(value)
    return cast(x, dtypes.complex128 if x.dtype.is_complex else dtypes.float64)


def _total(terms: Sequence[Tensor]) -> Tensor:
    sums = [reduce_sum(cast(x, dtypes.float64), range(len(x.dims))) for x in terms]
    return functools.reduce(add, sums, constant(0, dtypes.float64))


@op("*xs", "*ys")
def inner(xs: Sequence[TensorLike], ys: Sequence[TensorLike]) -> Tensor:
    """The real inner product of two lists of tensors, in float64. This one has derivatives."""
    return _total([mul(conj(_widened(x)), _widened(y)) for x, y in zip(xs, ys, strict=True)])


def norm(xs: Sequence[Tensor]) -> Tensor:
    return stop_gradient(_root(inner(xs, xs)))


@op("x")
def _root(x: TensorLike) -> Tensor:
    return sqrt(stop_gradient(to_tensor(x)))


@op("*tangents", "*cotangents", "*directions", "*gradients")
def mismatch(
    tangents: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    directions: Sequence[Tensor],
    gradients: Sequence[Tensor],
) -> Tensor:
    """The relative error in ⟨J v, c⟩ = ⟨v, Jᵀ c⟩, given J v, c, v and Jᵀ c. It is 0 for 0 = 0."""
    terms = [mul(_widened(v), _widened(g)) for v, g in zip(directions, gradients, strict=True)]
    error = absolute(sub(inner(tangents, cotangents), inner(directions, gradients)))
    return stop_gradient(_ratio(error, add(norm(tangents), norm(terms))))


@op("error", "scale")
def _ratio(error: TensorLike, scale: TensorLike) -> Tensor:
    error = to_tensor(error)
    return select(equal(error, 0), 0, div(error, to_tensor(scale)))


def precision(values: Sequence[Tensor]) -> float:
    """The largest relative rounding error among the values' dtypes."""
    kinds = [x.dtype.real_dtype for x in values if x.dtype.differentiable]
    return max((float(dtype.info.eps) for dtype in kinds), default=0.0)


@dataclasses.dataclass
class Response:
    """What a rule does between two probes. Gradients that are None are left out of the lists."""

    start: list[Tensor]  # The first probe.
    step: list[Tensor]  # From there to the second.
    at_start: list[Tensor]  # The gradients at the first probe.
    change: list[Tensor]  # What the step adds to them.
    change_near_zero: list[Tensor] | None  # The same for far smaller probes, scaled up again.
    bend: Tensor  # How much a second such step differs from the first, relative to it.

    @classmethod
    def of(cls, backward: Backward, like: Sequence[Tensor], near_zero: bool) -> "Response":
        first, second = probes_like(like), probes_like(like, negative=True)
        points = [first, second, combined(second, 2, first, -1)]
        small = 2.0**-10 if any(x.dtype is dtypes.float16 for x in like) else 2.0**-20
        if near_zero:
            points += [combined(p, small, p, 0) for p in (first, second)]
        start, middle, end, *rest = at_each(backward, points)
        change = combined(middle, 1, start, -1)
        bend = _ratio(norm(combined(combined(end, 1, middle, -1), 1, change, -1)), norm(change))
        scaled = combined(rest[1], 1 / small, rest[0], -1 / small) if near_zero else None
        return cls(first, combined(second, 1, first, -1), start, change, scaled, bend)

    @property
    def is_linear(self) -> Tensor:
        return self.bend <= LINEAR_WITHIN


def at_each(backward: Backward, points: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """The gradients at each of several points, with no derivatives."""

    def gradients(*cotangents: Tensor) -> list[Tensor]:
        return list(map(stop_gradient, given(backward(cotangents))))

    if current_trace() is None:
        return [gradients(*point) for point in points]
    # In a loop, the rule is compiled only once.
    stacks = map_in_turn(gradients, [stack(column) for column in zip(*points, strict=True)])
    return [[column[i] for column in stacks] for i in range(len(points))]
