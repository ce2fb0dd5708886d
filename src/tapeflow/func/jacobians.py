"""Jacobians and Hessians of functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tapeflow as tf
from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.deferred.closures import check_closures
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import Traced, trace_function
from tapeflow._src.ir.composites import entries_in
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.layout import permute
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.transforms.jacobians import compiled_jacobians, jacobian
from tapeflow._src.util import nest
from tapeflow.func.derivatives import taped
from tapeflow.func.parameters import Argnums, Parameters, arrays_as_tensors, select, split_aux


def trace_with(chosen: Parameters, call: Callable[[], Any]) -> tuple[Traced, list[int | None]]:
    """A trace of the call, and the position of each parameter among its inputs, if it is used."""
    traced = trace_function(call, [])
    position = {id(x): i for i, x in enumerate(traced.captures)}
    return traced, [position.get(id(x)) for x in chosen.leaves]


@op("columns", "source")
def outputs_first(columns: Tensor, source: Tensor) -> Tensor:
    """Moves the leading axes, which are those of the source, to the end."""
    rank = len(source.dims)
    return permute(columns, [*range(rank, len(columns.dims)), *range(rank)])


def arranged(result: TensorNest, chosen: Parameters, blocks: Sequence[Sequence[Tensor]]) -> Any:
    """A nest like the result, of nests like the parameters, from a list for each parameter."""
    return nest.split(result)[1].unflatten([chosen.pack(row) for row in zip(*blocks, strict=True)])


def jacfwd(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Makes a function that gives the Jacobian of `f`, by forward mode.

    It gives what `jacrev` does, and is cheaper when there are fewer inputs than outputs.

    Args:
        f: A function of tensors, or of nests of them.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of tensors, arrays and variables, or a module, which stands for the
            list of its trainable variables.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.
        chunk_size: How many columns are computed at a time. By default, as many as fit a memory
            budget.

    Returns:
        A function of the arguments of `f`, which returns the Jacobian as `jacrev` lays it out, or
        with `has_aux` `(jacobian, aux)`.

    Examples:
        >>> tf.func.jacfwd(lambda x: tf.stack([x, x * x]))(3.0).numpy()
        array([1., 6.], dtype=float32)
    """

    def staged(chosen: Parameters, call: Callable[[], Any]) -> Any:
        # One trace serves every column, so that they all see the same random draws.
        traced, positions = trace_with(chosen, lambda: entries_in(split_aux(call(), has_aux)))
        inputs = traced.captured_values()
        graph = traced.graph.with_saved_results()
        outputs = replay(graph, inputs)
        result, aux = traced.finish(outputs[: len(traced.graph.outputs)])
        results = nest.flatten(result)
        check_closures(results, chosen.leaves)

        def column(position: int | None, tangent: Tensor) -> list[Tensor]:
            tangents = [tangent if i == position else None for i in range(len(inputs))]
            found = push_forward(graph, inputs, outputs, tangents)
            return [
                tf.zeros_like(y) if t is None else t for y, t in zip(results, found, strict=False)
            ]

        blocks = []
        for x, position in zip(map(tf.convert_to_tensor, chosen.leaves), positions, strict=True):
            columns = jacobian(functools.partial(column, position), x, True, chunk_size)
            blocks.append([outputs_first(block, x) for block in columns])
        matrix = arranged(result, chosen, blocks)
        return (matrix, aux) if has_aux else matrix

    @functools.wraps(f, updated=())
    def forward_jacobian(*args: object, **kwargs: object) -> Any:
        chosen, call = select(f, argnums, *arrays_as_tensors((args, kwargs)))
        return compiled_jacobians(lambda: staged(chosen, call))

    return forward_jacobian


def _blocks(
    tape: tf.GradientTape, y: Tensor, sources: Sequence[Tensor], chunk_size: int | None
) -> list[Tensor]:
    """The Jacobian of `y` in each source. Between complex values, a tape gives its conjugate."""
    blocks = tape.jacobian(y, sources, "zero", chunk_size)
    return [
        tf.math.conj(block) if y.dtype.is_complex and x.dtype.is_complex else block
        for block, x in zip(blocks, sources, strict=True)
    ]


def jacrev(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Makes a function that gives the Jacobian of `f`, by reverse mode.

    A block is complex if its output or its input is. For a real output and a complex input, it
    holds the derivatives in the input's real and imaginary parts, as `grad` does. If both are
    complex it holds the complex derivative, and a function that is not holomorphic is an error.

    Args:
        f: A function of tensors, or of nests of them.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of tensors, arrays and variables, or a module, which stands for the
            list of its trainable variables.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.
        chunk_size: How many rows are computed at a time. By default, as many as fit a memory
            budget.

    Returns:
        A function of the arguments of `f`, which returns the Jacobian, or with `has_aux`
        `(jacobian, aux)`. The Jacobian is nested like the result, and each leaf of that like the
        argument. The block for an output `y` and an input `x` has the shape `y.shape + x.shape`.

    Examples:
        >>> tf.func.jacrev(lambda x: x * x)(tf.constant([1.0, 2.0])).numpy()
        array([[2., 0.],
               [0., 4.]], dtype=float32)
    """

    @functools.wraps(f, updated=())
    def reverse_jacobian(*args: object, **kwargs: object) -> Any:
        chosen, call = select(f, argnums, args, kwargs)
        tape, result, aux = taped(chosen, call, has_aux)
        rows = [_blocks(tape, y, chosen.leaves, chunk_size) for y in nest.flatten(result)]
        matrix = arranged(result, chosen, list(zip(*rows, strict=True)))
        return (matrix, aux) if has_aux else matrix

    return reverse_jacobian


def hessian(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Makes a function that gives the second derivatives of `f`: `jacfwd` of `jacrev`.

    Args:
        f: A function of tensors, or of nests of them.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of tensors, arrays and variables, or a module, which stands for the
            list of its trainable variables.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.
        chunk_size: How many columns are computed at a time. By default, as many as fit a memory
            budget.

    Returns:
        A function of the arguments of `f`, which returns the Hessian, or with `has_aux` `(hessian,
        aux)`. For one output `y` and one input `x`, it has the shape `y.shape + x.shape + x.shape`.

    Examples:
        >>> tf.func.hessian(lambda x: x[0] * x[0] * x[1])(tf.constant([1.0, 3.0])).numpy()
        array([[6., 2.],
               [2., 0.]], dtype=float32)
    """
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux, chunk_size)
