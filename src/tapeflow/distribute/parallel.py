"""Work that is split over the ranks. Every rank passes the same arguments and gets the whole."""

from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import sizes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul_no_nan
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.transforms.accumulator import ForwardAccumulator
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
def _shard(values: Any) -> list[Tensor]:
    tensors = [to_tensor(value) for value in values]
    if not tensors or not all(x.dims for x in tensors):
        raise ShapeError("a batch needs a tensor, and each of its tensors needs a first axis")
    for x in tensors:
        sizes.merge(tensors[0].dims[0], x.dims[0], "the first axes of a batch")
    return [own_part(x, _lengths(x.dims[0])) for x in tensors]


def shard(batch: Any) -> Any:
    """Returns this rank's run of rows from a tensor, or from each in a nest."""
    leaves, structure = nest.split(batch)
    return structure.unflatten(_shard(leaves))


@op("part", "whole")
def _joined(part: Any, whole: Any) -> Tensor:
    """The results for all the rows of `whole`, from those for each rank's shard of it."""
    return rank_gather(to_tensor(part), _lengths(to_tensor(whole).dims[0]))


def map(fn: Callable[[Any], Any], elems: Any) -> Any:
    """Returns `tf.vectorized_map(fn, elems)`, with each rank computing its shard of the rows."""
    parts, whole = vectorized_map(fn, shard(elems)), nest.flatten(elems)[0]
    return nest.map_structure(lambda part: None if part is None else _joined(part, whole), parts)


@op("loss", "whole")
def _weighted(loss: Any, whole: Any, reduction: str) -> Tensor:
    """This rank's term in the loss of the whole batch."""
    value, rows = to_tensor(loss), to_tensor(whole).dims[0]
    if reduction == "sum":
        return reduce_sum(value, range(len(value.dims)))
    if value.dims:
        raise ShapeError(f"a mean loss must be a scalar, not of shape {list(value.dims)}")
    # The mean of an empty shard is NaN, over which a zero weight wins.
    return mul_no_nan(value, _lengths(rows)[rank()] / rows if rows else 1)


def _local_gradient(loss: Loss, variables: Any, batch: Any, reduction: str) -> tuple[Tensor, Any]:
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
    loss: Loss, variables: Any, batch: Any, reduction: str = "sum"
) -> tuple[Tensor, Any]:
    """Returns the loss of a whole batch and its gradients, from one shard on each rank.

    `loss(rows)` gives the sum of the losses of some rows, or one loss for each. If it gives their
    mean, pass `reduction="mean"`, which weighs each shard by its size.
    """
    value, gradients = all_reduce(_local_gradient(loss, variables, batch, reduction))
    return value, gradients


def hessian_vector_product(
    loss: Loss, variables: Any, vectors: Any, batch: Any, reduction: str = "sum"
) -> Any:
    """Returns the Hessian of a whole batch's loss times `vectors`, a nest like `variables`.

    The other arguments are those of `value_and_gradient`.
    """
    with ForwardAccumulator(variables, vectors) as accumulator:
        _, gradients = _local_gradient(loss, variables, batch, reduction)
    return all_reduce(accumulator.jvp(gradients, unconnected_gradients="zero"))


@op("y")
def _own_elements(y: Any) -> Tensor:
    flat = layout.flatten_axes(y := to_tensor(y), 0, len(y.dims))
    return own_part(flat, _lengths(flat.dims[0]))


@op("rows", "y")
def _all_rows(rows: Any, y: Any) -> Tensor:
    rows, y = to_tensor(rows), to_tensor(y)
    whole = rank_gather(rows, _lengths(layout.flatten_axes(y, 0, len(y.dims)).dims[0]))
    return layout.reshape(whole, (*y.dims, *rows.dims[1:]))


def jacobian(fn: Callable[[Any], Tensor], x: Any) -> Any:
    """Returns the Jacobian of `fn(x)` for each tensor or variable in `x`, as `tape.jacobian` does.

    Every rank evaluates `fn`, and then runs the backward pass for its share of the rows.
    """
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        y = to_tensor(fn(x))
        own = _own_elements(y)
    rows = tape.jacobian(own, x, unconnected_gradients="zero")
    return nest.map_structure(lambda part: _all_rows(part, y), rows)
