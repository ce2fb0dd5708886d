"""Gradients and products with the Jacobian, as functions of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.constants import constant
from tapeflow._src.transforms.accumulator import ForwardAccumulator
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError
from tapeflow.func.parameters import Argnums, Parameters, matching, select, split_aux

_ZERO = tf.UnconnectedGradients.ZERO


def taped(chosen: Parameters, call: Callable[[], Any], has_aux: bool) -> tuple[Any, Any, Any]:
    """A persistent tape of the call, its result, and its auxiliary result."""
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(chosen.leaves)
        return tape, *split_aux(call(), has_aux)


def _pulled(tape: Any, result: Any, chosen: Parameters, cotangents: Any) -> Any:
    found = tape.gradient(result, chosen.leaves, cotangents, _ZERO)
    return chosen.pack([to_tensor(g) for g in found])


@op("result")
def _grad(result: Any) -> Tensor:
    """The cotangent that a gradient starts from."""
    y = to_tensor(result)
    if y.dims or not y.dtype.is_floating:
        error = ShapeError if y.dims else DTypeError
        raise error("the function must return a real scalar; for other results use jacrev or vjp")
    return constant(1, y.dtype)


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """Returns a function that gives the scalar `f(*args)` and its gradient in `args[argnums]`.

    With `has_aux`, `f` returns a pair, and the result is `((value, aux), gradient)`.
    """

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        chosen, call = select(f, argnums, args, kwargs)
        tape, value, aux = taped(chosen, call, has_aux)
        if not isinstance(value, Tensor):
            raise TypeError("the function must return one scalar; with more, pass has_aux=True")
        return (value, aux) if has_aux else value, _pulled(tape, value, chosen, _grad(value))

    return value_and_gradient


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """Returns a function that gives the gradient of the scalar `f(*args)` in `args[argnums]`.

    A tuple of `argnums` gives a tuple of gradients. What `f` does not depend on gets zeros. With
    `has_aux`, `f` returns a pair, and the result is `(gradient, aux)`.

    >>> float(tf.func.grad(lambda x: x * x)(3.0))
    6.0
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `f(*primals)` and a function from its cotangent to a tuple of those of `primals`.

    That function may be called many times. With `has_aux`, the auxiliary result comes third.
    """
    chosen = Parameters(primals)
    tape, result, aux = taped(chosen, lambda: with_autograph(f)(*chosen.value), has_aux)

    def pull_back(cotangent: Any) -> Any:
        seeds = matching(result, cotangent, "the cotangents")
        return _pulled(tape, nest.flatten(result), chosen, seeds)

    return (result, pull_back, aux) if has_aux else (result, pull_back)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Returns `f(*primals)` and its derivative along `tangents`, a tuple like `primals`.

    With `has_aux`, the auxiliary result comes third.
    """
    if not isinstance(primals, list | tuple) or not isinstance(tangents, list | tuple):
        raise TypeError("primals and tangents must be tuples, with an item for each argument")
    chosen = Parameters(tuple(primals))
    directions = chosen.matching(tangents, "the tangents")
    with ForwardAccumulator(chosen.leaves, directions) as accumulator:
        result, aux = split_aux(with_autograph(f)(*chosen.value), has_aux)
    tangent = accumulator.jvp(result, _ZERO)
    return (result, tangent, aux) if has_aux else (result, tangent)


def hvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Returns the Hessian of the scalar `f` at the tuple `primals`, times the tuple `tangents`.

    The product is nested like the one argument, or like the tuple of them if there are several.
    """
    several = isinstance(primals, list | tuple) and len(primals) > 1
    return jvp(grad(f, tuple(range(len(primals))) if several else 0), primals, tangents)[1]
