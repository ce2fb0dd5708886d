"""Derivatives of high order along a curve, by Taylor mode."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow._src.deferred.closures import check_closures
from tapeflow._src.deferred.pending import Pending, defer
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.transforms.taylor import flattened, grouped, propagate
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError
from tapeflow.func.jacobians import trace_with
from tapeflow.func.parameters import Parameters, arrays_as_tensors, split_aux


def _expansion(
    graph: Graph, results: int, lengths: Sequence[int], order: int
) -> Callable[..., list[Tensor]]:
    """From the graph's inputs and their series, to its outputs and the series of its results."""

    def expand(*operands: Tensor) -> list[Tensor]:
        inputs, exact = operands[: len(graph.inputs)], graph
        series = grouped(operands[len(inputs) :], lengths)
        for x, terms in zip(inputs, series, strict=True):
            if wrong := [term.type for term in terms if term.dims != x.dims]:
                raise ShapeError(f"a term of a series is {wrong[0]}, but its primal is {x.type}")
        if graph.dynamic:
            exact = build(lambda *values: replay(graph, values), [x.type for x in inputs])
        outputs, found = propagate(exact, inputs, series, order)
        pairs = zip(outputs[:results], found, strict=False)
        return outputs + flattened([*s, *[tf.zeros_like(y)] * (order - len(s))] for y, s in pairs)

    return expand


def _staged(
    chosen: Parameters, call: Callable[[], TensorNest], by_order: Sequence[Sequence[Tensor]]
) -> tuple[Any, list[Sequence[Tensor]]]:
    """The result of the call, and the derivatives of each of its leaves."""
    traced, positions = trace_with(chosen, lambda: split_aux(call(), False)[0])
    graph, count, order = traced.graph, sum(traced.present), len(by_order)
    moving = dict(zip(positions, zip(*by_order, strict=True), strict=True))
    series = [moving.get(i, ()) for i in range(len(graph.inputs))]
    operands, own = [*traced.captured_values(), *flattened(series)], graph.output_types
    types = [*own, *(t for t in own[:count] for _ in range(order))]
    sources = frozenset(i for i, x in enumerate(operands) if x.dtype.differentiable)
    pending = Pending(
        _expansion(graph, count, list(map(len, series)), order),
        types,
        [sources if t.dtype.differentiable else frozenset() for t in types],
        effectful=graph.effectful,
        barrier=graph.has_barrier,
        name="jet",
    )
    found = defer(pending, operands)
    check_closures(found[:count], chosen.leaves)
    return traced.finish(found[: len(own)]), grouped(found[len(own) :], [order] * count)


def _order(primals: Sequence[ParameterNest], series: Sequence[Sequence[TensorNest]]) -> int:
    if not isinstance(primals, list | tuple) or not isinstance(series, list | tuple):
        raise TypeError("primals and series must be tuples, with an item for each argument")
    if len(primals) != len(series):
        raise ValueError(f"there are {len(primals)} primals but {len(series)} series")
    for terms in series:
        is_stacked = isinstance(terms, np.ndarray | Tensor) and bool(terms.shape[:1])
        if not is_stacked and not isinstance(terms, list | tuple):
            raise TypeError("the series of an argument must be a sequence, of its derivatives")
    lengths = [len(terms) for terms in series]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ValueError(f"the series must have one length, of at least 1, not {lengths}")
    return lengths[0]


def jet(
    f: Callable[..., TensorNest],
    primals: Sequence[ParameterNest],
    series: Sequence[Sequence[TensorNest]],
    factorial_scaled: bool = True,
) -> tuple[Any, Any]:
    """Calls a function, and computes its first few derivatives along a curve, by Taylor mode.

    Given `x(0)` and the derivatives `x'(0)`, `x''(0)` and so on of a curve, it gives those of
    `f(x(t))` at 0, as `jax.experimental.jet` does. The cost is polynomial in the order, where that
    of nested `jvp` calls doubles with each one. `f` is traced at every call, so put the call inside
    `tf.function` where speed matters.

    Args:
        f: A function of tensors, or of nests of them.
        primals: A tuple of the arguments. Each is a nest of tensors, arrays and variables, or a
            module.
        series: A tuple with a sequence for each argument: its first derivative, its second, and so
            on, each a nest like the argument. All have one length, which is the order. For a
            straight line, give a direction and then zeros.
        factorial_scaled: Whether the terms, given and returned, are derivatives. If not, they are
            Taylor coefficients: the k-th derivative over k factorial.

    Returns:
        `(result, series)`. The series is nested like the result, with a list of terms in the place
        of each tensor.

    Examples:
        >>> y, terms = tf.func.jet(lambda x: x**4, (1.0,), ([1.0, 0.0, 0.0],))
        >>> float(y), [float(term) for term in terms]
        (1.0, [4.0, 12.0, 24.0])
    """
    order = _order(primals, series)
    primals, series = arrays_as_tensors((tuple(primals), series))
    chosen = Parameters(primals)
    by_order = [
        chosen.matching(tuple(terms[k] for terms in series), f"the terms of order {k + 1}")
        for k in range(order)
    ]

    # A slower curve keeps k! times a coefficient in range, and a power of two rounds nothing.
    slowdown = 1 << max(int(math.log2(order / math.e)), 0)

    def scaled(term: Tensor, k: int, power: int) -> Tensor:
        is_plain = factorial_scaled or not term.dtype.differentiable
        return term if is_plain else term * (math.factorial(k) / slowdown**k) ** power

    def staged() -> tuple[Any, Any]:
        given = [[scaled(x, k, 1) for x in terms] for k, terms in enumerate(by_order, 1)]
        result, found = _staged(chosen, lambda: with_autograph(f)(*chosen.value), given)
        lists = [[scaled(x, k, -1) for k, x in enumerate(terms, 1)] for terms in found]
        return result, nest.split(result)[1].unflatten(lists)

    both: tuple[Any, Any] = compiled(staged)
    return both
