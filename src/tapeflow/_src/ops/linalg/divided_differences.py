"""Divided differences of a scalar function at eigenvalues, accurate however close those are.

The quotient f[a, ..., z] = (f[b, ..., z] - f[a, ..., y]) / (z - a) loses its digits as z nears a.
The same number is the mean of the k-th derivative of f over a simplex, divided by k!, and a short
rule for that mean gains digits there. Nothing says how near is near for a user's function, which
may also have a kink or a jump between a and z. So both are computed, and the mean is taken only
where rounding in the quotient explains the gap between them.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    bitwise_or,
    div,
    equal,
    invert,
    is_finite,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
    mul_no_nan,
    sub,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import add, cast, select, stop_gradient
from tapeflow._src.primitives.indexing import gather

_ROUNDINGS = 4  # How many of them one evaluation of a function is taken to cost.


def at_each(graph: Graph, points: Tensor, closure: Sequence[Tensor]) -> Tensor:
    """A scalar function, whose graph takes the point and then `closure`, at every element."""
    count, batched = points.type.size, [True, *[False] * len(closure)]
    (y,), (varies,) = vectorize(graph, [layout.reshape(points, [count]), *closure], batched, count)
    return layout.reshape(layout.as_batch(y, varies, count), points.dims)


def _derivative(graph: Graph) -> Graph:
    def slope(point: Tensor, *closure: Tensor) -> list[Tensor]:
        tangents = [constant(1, point.dtype), *[None] * len(closure)]
        (found,) = push_forward(graph, [point, *closure], None, tangents)
        return [layout.or_zeros(found, graph.outputs[0])]

    return build(slope, graph.input_types)


class _Tuples:
    """All tuples of `order + 1` ascending values, with one axis for each place in the tuple."""

    def __init__(self, values: Tensor, order: int) -> None:
        self.order, self.leading, n = order, len(values.dims) - 1, values.dims[-1]
        dtype = dtypes.int32 if order < 3 else dtypes.int64
        index = [layout.reshape(iota(n, dtype), (n, *[1] * (order - i))) for i in range(order + 1)]
        for stop in range(order, 0, -1):  # A bubble sort.
            for i in range(stop):
                index[i : i + 2] = minimum(*index[i : i + 2]), maximum(*index[i : i + 2])
        self._without_last, self._without_first = (
            functools.reduce(lambda flat, i: add(mul(flat, n), i), part)
            for part in (index[:-1], index[1:])
        )
        self.width = sub(*(gather(values, i, self.leading) for i in (index[-1], index[0])))
        self.tied = equal(self.width, 0)
        self.center = mul(self.total(values), 1 / (order + 1))

    def total(self, at_values: Tensor) -> Tensor:
        """The sum over each tuple, of something that is given for each value."""
        *leading, n = at_values.dims
        shapes = [(*leading, *[1] * i, n, *[1] * (self.order - i)) for i in range(self.order + 1)]
        return functools.reduce(add, [layout.reshape(at_values, shape) for shape in shapes])

    def shorter(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """A table of the order below, at each tuple without its least and its greatest value."""
        flat = layout.flatten_axes(table, self.leading, len(table.dims))
        upper, lower = self._without_first, self._without_last
        return gather(flat, upper, self.leading), gather(flat, lower, self.leading)

    def over_width(self, x: Tensor) -> Tensor:
        return div(x, cast(select(self.tied, 1, self.width), x.dtype))


class _Estimates(NamedTuple):
    """The two ways to one table."""

    quotient: Tensor
    quotient_error: Tensor  # A bound on its rounding.
    mean: Tensor
    mean_error: Tensor
    mean_fits: Tensor


class _Tables:
    """The divided differences of one function, order by order."""

    def __init__(self, graph: Graph, values: Tensor, closure: Sequence[Tensor]) -> None:
        self.values, self.closure = values, closure
        self.noise = _ROUNDINGS * float(values.dtype.info.eps)
        self.derivative = _derivative(graph)
        self.tables = [at_each(graph, values, closure)]
        slopes = absolute(at_each(self.derivative, values, closure))
        moved = mul_no_nan(absolute(values), select(is_finite(slopes), slopes, 0))
        self.error = mul(add(absolute(self.tables[0]), moved), self.noise)

    def estimates(self, tuples: _Tuples) -> _Estimates:
        k = tuples.order
        if k > 1:
            self.derivative = _derivative(self.derivative)
        quotient = tuples.over_width(sub(*tuples.shorter(self.tables[-1])))
        error = tuples.over_width(add(*tuples.shorter(self.error)))
        # The corners and the centre integrate quadratics exactly. For k = 1 it is Simpson's rule.
        central = mul(at_each(self.derivative, tuples.center, self.closure), 1 / math.factorial(k))
        corners = tuples.total(at_each(self.derivative, self.values, self.closure))
        mean = add(mul(central, (k + 1) / (k + 2)), mul(corners, 1 / math.factorial(k + 2)))
        gap, rounding = absolute(sub(mean, quotient)), mul(absolute(mean), self.noise)
        # A function such as exp(x) - 1 rounds at the scale of 1, which its own values do not show.
        hidden = bitwise_and(
            less_equal(functools.reduce(mul, [tuples.width] * k, gap), mul(rounding, 4**k)),
            less_equal(mul(absolute(sub(mean, central)), 8), gap),
        )
        fits = bitwise_and(bitwise_or(less_equal(gap, error), hidden), is_finite(mean))
        return _Estimates(quotient, error, mean, rounding, fits)

    def extend(self, found: _Estimates, use_mean: Tensor) -> None:
        self.tables.append(select(use_mean, found.mean, found.quotient))
        self.error = select(use_mean, found.mean_error, found.quotient_error)


def _nudged(x: Tensor) -> Tensor:
    """A value near `x` that is special in no way."""
    if not x.dtype.differentiable:
        return x
    shift = constant(np.random.default_rng(0).uniform(0.02, 0.04, tuple(map(int, x.dims))), x.dtype)
    x = stop_gradient(x)
    return select(equal(x, 0), shift, add(x, mul(x, shift)))


def divided_differences(
    graph: Graph, values: Tensor, closure: Sequence[Tensor], order: int
) -> list[Tensor]:
    """Tables 0 to `order` of a scalar function, at `values` that ascend along their last axis.

    Table k has k + 1 such axes. They can all be differentiated in `closure`.
    """
    if not order:
        return [at_each(graph, values, closure)]
    own = _Tables(graph, values, closure)
    # Each choice has to suit the derivatives in the closure too. At t = 0 the mean fits t * g(x)
    # for every g, so a nearby function has a veto.
    moves = any(x.dtype.differentiable for x in closure)
    nearby = _Tables(graph, values, list(map(_nudged, closure))) if moves else None
    for k in range(1, order + 1):
        tuples = _Tuples(values, k)
        found = own.estimates(tuples)
        fits = found.mean_fits
        if nearby is not None:
            other = nearby.estimates(tuples)
            undefined = invert(less(absolute(other.quotient), math.inf))
            fits = bitwise_and(fits, bitwise_or(other.mean_fits, undefined))
            nearby.extend(other, bitwise_or(tuples.tied, other.mean_fits))
        own.extend(found, bitwise_or(tuples.tied, fits))
    return own.tables
