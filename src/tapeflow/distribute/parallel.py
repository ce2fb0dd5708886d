"""Work that is split over the ranks. Every rank passes the same arguments and gets the whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import sizes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul_no_nan
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.transforms.accumulator import ForwardAccumulator
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.tape import GradientTape
from tapeflow._src.transforms.vectorized import vectorized_map
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError
from tapeflow.distribute.collectives import all_reduce
from tapeflow.distribute.primitives import own_part, rank_gather
from tapeflow.distribute.world import rank, size

Loss = Callable[[Any], Tensor]


def _lengths(rows: int) -> list[int]:
    """The rows of each rank, which differ by at most one."""
    return [(rows + size() - 1 - i) // size() for i in range(size())]


@op("*values")
def _shard(values: Sequence[TensorLike]) -> list[Tensor]:
    tensors = [to_tensor(value) for value in values]
    if not tensors or not all(x.dims for x in tensors):
        raise ShapeError("a batch needs a tensor, and each of its tensors needs a first axis")
    for x in tensors:
        sizes.merge(tensors[0].dims[0], x.dims[0], "the first axes of a batch")
    return [own_part(x, _lengths(x.dims[0])) for x in tensors]


def shard(batch: TensorNest) -> Any:
    """Takes this rank's part of a batch. It sends no message.

    Args:
        batch: The whole batch, the same on every rank: a tensor, or a nest of tensors with one
            first size.

    Returns:
        A nest like `batch`, of consecutive rows. The ranks' counts differ by at most one.
    """
    leaves, structure = nest.split(batch)
    return structure.unflatten(_shard(leaves))


@op("part", "whole")
def _joined(part: TensorLike, whole: TensorLike) -> Tensor:
    """The results for all the rows of `whole`, from those for each rank's shard of it."""
    return rank_gather(to_tensor(part), _lengths(to_tensor(whole).dims[0]))


def map(fn: Callable[[Any], Any], elems: TensorNest) -> Any:
    """Computes `tf.vectorized_map(fn, elems)`, with each rank doing its shard of the rows.

    Args:
        fn: A function of one row, which may return any nest of tensors.
        elems: A tensor, or a nest of tensors with one first size, the same on every rank.

    Returns:
        The stacked results for all the rows, on every rank.

    Examples:
        >>> tf.distribute.map(tf.square, tf.range(4)).numpy()
        array([0, 1, 4, 9], dtype=int32)
    """
    parts, whole = vectorized_map(fn, shard(elems)), nest.flatten(elems)[0]
    return nest.map_structure(lambda part: None if part is None else _joined(part, whole), parts)


@op("loss", "whole")
def _weighted(loss: TensorLike, whole: TensorLike, reduction: str) -> Tensor:
    """This rank's term in the loss of the whole batch."""
    value, rows = to_tensor(loss), to_tensor(whole).dims[0]
    if reduction == "sum":
        return reduce_sum(value, range(len(value.dims)))
    if value.dims:
        raise ShapeError(f"a mean loss must be a scalar, not of shape {list(value.dims)}")
    # The mean of an empty shard is NaN. Its weight is zero, and `mul_no_nan` then gives zero.
    return mul_no_nan(value, _lengths(rows)[rank()] / rows if rows else 1)


def _local_gradient(
    loss: Loss, variables: Nest[Source], batch: TensorNest, reduction: str
) -> tuple[Tensor, Any]:
    if reduction not in ("sum", "mean"):
        raise ValueError(f'reduction must be "sum" or "mean", not {reduction!r}')
    rows = shard(batch)
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(variables)
        value = _weighted(loss(rows), nest.flatten(batch)[0], reduction)
    # Zeros, not None, so that the ranks agree even where their shards take other branches.
    gradients = tape.gradient(value, variables, unconnected_gradients="zero")
    return value, nest.map_structure(to_tensor, gradients)


def value_and_gradient(
    loss: Loss, variables: Nest[Source], batch: TensorNest, reduction: str = "sum"
) -> tuple[Tensor, Any]:
    """Computes the loss of a batch and its gradients, with each rank doing one shard.

    Args:
        loss: A function of some rows of `batch`, which returns the sum of their losses, one loss
            for each, or their mean.
        variables: The nest of variables or tensors to differentiate in.
        batch: The whole batch, the same on every rank: a tensor, or a nest of tensors with one
            first size.
        reduction: "sum", or "mean" if `loss` returns a mean, so that each shard is weighted by its
            size.

    Returns:
        The loss of the whole batch, and gradients nested like `variables`, on every rank. They are
        dense, and zero for what the loss does not depend on.

    Examples:
        >>> w, batch = tf.Variable(2.0), tf.constant([1.0, 2.0, 3.0])
        >>> value, gradient = tf.distribute.value_and_gradient(lambda x: w * x, w, batch)
        >>> float(value), float(gradient)
        (12.0, 6.0)
    """
    value, gradients = all_reduce(_local_gradient(loss, variables, batch, reduction))
    return value, gradients


def hessian_vector_product(
    loss: Loss,
    variables: Nest[Source],
    vectors: Nest[TensorLike],
    batch: TensorNest,
    reduction: str = "sum",
) -> Any:
    """Multiplies the Hessian of a batch's loss by a vector, with each rank doing one shard.

    Args:
        loss: A function of some rows of `batch`, which returns the sum of their losses, one loss
            for each, or their mean.
        variables: The nest of variables or tensors to differentiate in.
        vectors: A nest like `variables`.
        batch: The whole batch, the same on every rank: a tensor, or a nest of tensors with one
            first size.
        reduction: "sum", or "mean" if `loss` returns a mean, so that each shard is weighted by its
            size.

    Returns:
        The product, nested like `variables`, on every rank.
    """
    with ForwardAccumulator(variables, vectors) as accumulator:
        _, gradients = _local_gradient(loss, variables, batch, reduction)
    return all_reduce(accumulator.jvp(gradients, unconnected_gradients="zero"))


@op("y")
def _own_elements(y: TensorLike) -> Tensor:
    """This rank's part of the elements of `y`, as a vector."""
    y = to_tensor(y)
    flat = layout.flatten_axes(y, 0, len(y.dims))
    return own_part(flat, _lengths(flat.dims[0]))


@op("rows", "y")
def _all_rows(rows: TensorLike, y: TensorLike) -> Tensor:
    """The whole Jacobian of `y`, from each rank's rows for its own elements."""
    rows, y = to_tensor(rows), to_tensor(y)
    whole = rank_gather(rows, _lengths(layout.flatten_axes(y, 0, len(y.dims)).dims[0]))
    return layout.reshape(whole, (*y.dims, *rows.dims[1:]))


def jacobian(fn: Callable[[Any], Tensor], x: Nest[Source]) -> Any:
    """Computes the Jacobian of `fn(x)`, with each rank doing some of its rows.

    Every rank evaluates the whole of `fn`. Only the backward passes are divided.

    Args:
        fn: A function of `x` that returns one tensor `y`.
        x: A nest of tensors or variables, the same on every rank.

    Returns:
        A nest like `x`, with a tensor of shape `y.shape + leaf.shape` for each leaf, on every rank.
    """
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        y = to_tensor(fn(x))
        own = _own_elements(y)
    rows = tape.jacobian(own, x, unconnected_gradients="zero")
    return nest.map_structure(lambda part: _all_rows(part, y), rows)
