"""Gradients and products with the Jacobian, as functions of functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tapeflow as tf
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.constants import constant
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.transforms.accumulator import ForwardAccumulator
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError
from tapeflow.func.parameters import Argnums, Parameters, matching, select, split_aux

_ZERO = tf.UnconnectedGradients.ZERO


class Taped(NamedTuple):
    """A call that a persistent tape has recorded."""

    tape: tf.GradientTape
    result: Any  # A nest of tensors.
    aux: Any  # What the function returned beside its result, if it has `has_aux`.


def taped(chosen: Parameters, call: Callable[[], Any], has_aux: bool) -> Taped:
    """Makes the call under a persistent tape that watches the chosen parameters."""
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(chosen.leaves)
        return Taped(tape, *split_aux(call(), has_aux))


def _pull_back(
    tape: tf.GradientTape,
    result: Nest[Tensor],
    chosen: Parameters,
    cotangents: Tensor | list[Tensor],
) -> Any:
    found = tape.gradient(result, chosen.leaves, cotangents, _ZERO)
    return chosen.pack_gradient([to_tensor(g) for g in found])


@op("result")
def _grad(result: TensorLike) -> Tensor:
    """The cotangent that a gradient starts from."""
    y = to_tensor(result)
    if y.dims or not y.dtype.is_floating:
        error = ShapeError if y.dims else DTypeError
        raise error("the function must return a real scalar; for other results use jacrev or vjp")
    return constant(1, y.dtype)


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Makes a function that gives both the value of a scalar function and its gradient.

    Args:
        f: A function that returns a real scalar.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of tensors, arrays and variables, or a module, which stands for the
            list of its trainable variables.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.

    Returns:
        A function of the arguments of `f`, which returns `(value, gradient)`, or with `has_aux`
        `((value, aux), gradient)`. The gradient is as `grad` gives it.

    Examples:
        >>> value, gradient = tf.func.value_and_grad(lambda x: x * x)(3.0)
        >>> float(value), float(gradient)
        (9.0, 6.0)
    """

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: object, **kwargs: object) -> tuple[Any, Any]:
        chosen, call = select(f, argnums, args, kwargs)
        tape, value, aux = taped(chosen, call, has_aux)
        if not isinstance(value, Tensor):
            raise TypeError("the function must return one scalar; with more, pass has_aux=True")
        gradient = _pull_back(tape, value, chosen, _grad(value))
        return ((value, aux) if has_aux else value), gradient

    return value_and_gradient


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Makes a function that gives the gradient of a scalar function.

    Args:
        f: A function that returns a real scalar.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of tensors, arrays and variables, or a module, which stands for the
            list of its trainable variables.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.

    Returns:
        A function of the arguments of `f`, which returns the gradient, or with `has_aux`
        `(gradient, aux)`. The gradient is nested like the argument, and is a tuple for a tuple of
        `argnums`. It is always dense, and is zero for what `f` does not depend on.

    Examples:
        >>> float(tf.func.grad(lambda x: x * x)(3.0))
        6.0
        >>> float(tf.func.grad(tf.func.grad(lambda x: x**3))(2.0))
        12.0
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: object, **kwargs: object) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Callable[..., Any], *primals: ParameterNest, has_aux: bool = False) -> tuple[Any, ...]:
    """Calls a function, and makes the product of a vector with its Jacobian, by reverse mode.

    Args:
        f: A function of tensors, or of nests of them.
        *primals: The arguments. Each is a nest of tensors, arrays and variables, or a module.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.

    Returns:
        `(result, pull_back)`, and with `has_aux` the auxiliary result third. `pull_back` takes a
        cotangent like the result, and returns a tuple with one for each argument. It may be called
        many times.

    Examples:
        >>> y, pull_back = tf.func.vjp(lambda x: x * x, tf.constant([1.0, 2.0]))
        >>> pull_back(tf.constant([1.0, 10.0]))[0].numpy()
        array([ 2., 40.], dtype=float32)
    """
    chosen = Parameters(primals)
    tape, result, aux = taped(chosen, lambda: with_autograph(f)(*chosen.value), has_aux)

    def pull_back(cotangent: TensorNest) -> Any:
        seeds = matching(result, cotangent, "the cotangents")
        return _pull_back(tape, nest.flatten(result), chosen, seeds)

    return (result, pull_back, aux) if has_aux else (result, pull_back)


def jvp(
    f: Callable[..., Any],
    primals: Sequence[ParameterNest],
    tangents: Sequence[TensorNest],
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Calls a function, and computes its derivative along one direction, by forward mode.

    Args:
        f: A function of tensors, or of nests of them.
        primals: A tuple of the arguments. Each is a nest of tensors, arrays and variables, or a
            module.
        tangents: A tuple like `primals`, with a list in the place of each module: the direction.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.

    Returns:
        `(result, tangent)`, and with `has_aux` the auxiliary result third. The tangent is nested
        like the result.

    Examples:
        >>> y, tangent = tf.func.jvp(lambda a, b: a * b, (2.0, 3.0), (1.0, 0.0))
        >>> float(y), float(tangent)
        (6.0, 3.0)
    """
    if not isinstance(primals, list | tuple) or not isinstance(tangents, list | tuple):
        raise TypeError("primals and tangents must be tuples, with an item for each argument")
    chosen = Parameters(tuple(primals))
    directions = chosen.matching(tangents, "the tangents")
    with ForwardAccumulator(chosen.leaves, directions) as accumulator:
        result, aux = split_aux(with_autograph(f)(*chosen.value), has_aux)
    tangent = accumulator.jvp(result, _ZERO)
    return (result, tangent, aux) if has_aux else (result, tangent)


def hvp(
    f: Callable[..., Any], primals: Sequence[ParameterNest], tangents: Sequence[TensorNest]
) -> Any:
    """Multiplies the Hessian of a scalar function by a vector, without forming the Hessian.

    Args:
        f: A function that returns a real scalar.
        primals: A tuple of the arguments. Each is a nest of tensors, arrays and variables, or a
            module.
        tangents: A tuple like `primals`, with a list in the place of each module: the direction.

    Returns:
        The product, nested like the one argument, or like the tuple of them if there are several.

    Examples:
        >>> x, v = tf.constant([1.0, 2.0]), tf.constant([1.0, 1.0])
        >>> tf.func.hvp(lambda x: tf.reduce_sum(x**3), (x,), (v,)).numpy()
        array([ 6., 12.], dtype=float32)
    """
    several = isinstance(primals, list | tuple) and len(primals) > 1
    return jvp(grad(f, tuple(range(len(primals))) if several else 0), primals, tangents)[1]
