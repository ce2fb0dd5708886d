"""Ops that every rank calls together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import to_axis, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div
from tapeflow._src.primitives.reductions import reduce_max, reduce_min
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError
from tapeflow.distribute.primitives import rank_broadcast, rank_gather, rank_sum
from tapeflow.distribute.world import Parts, size

Collective = Callable[[Tensor, Parts], Tensor]  # Of a vector, and the shapes packed into it.
Option = TypeVar("Option")


def _stacked(x: Tensor, parts: Parts) -> Tensor:
    return rank_gather(layout.insert_axes(x, [0]), [1] * size(), parts)


def _mean(x: Tensor, parts: Parts) -> Tensor:
    if not x.dtype.differentiable:
        raise DTypeError(f"cannot take the mean of {x.dtype.name}; cast it to a float first")
    return rank_sum(div(x, size()), parts)


# MPI's own extrema may drop a NaN, and cannot say which rank a gradient belongs to.
_REDUCTIONS: dict[str, Collective] = {
    "sum": rank_sum,
    "mean": _mean,
    "max": lambda x, parts: reduce_max(_stacked(x, parts), [0]),
    "min": lambda x, parts: reduce_min(_stacked(x, parts), [0]),
}


def _packed(collective: Collective, values: Sequence[TensorLike]) -> list[Tensor]:
    """Applies a collective to many tensors, with one message for each dtype."""
    tensors = [to_tensor(value) for value in values]
    results = list(tensors)
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        group = {i: x for i, x in enumerate(tensors) if x.dtype is dtype}
        flat = [layout.flatten_axes(x, 0, len(x.dims)) for x in group.values()]
        shapes = tuple(x.dims for x in group.values())
        whole = collective(layout.concat(flat, 0), shapes)
        starts = itertools.accumulate((x.dims[0] for x in flat), initial=0)
        for (i, x), part, start in zip(group.items(), flat, starts, strict=False):
            results[i] = layout.reshape(layout.narrow(whole, 0, start, part.dims[0]), x.dims)
    return results


@op("*values")
def _all_reduce(values: Sequence[TensorLike], how: str) -> list[Tensor]:
    return _packed(_REDUCTIONS[how], values)


@op("*values")
def _broadcast(values: Sequence[TensorLike], root: int) -> list[Tensor]:
    return _packed(lambda x, parts: rank_broadcast(x, root, parts), values)


def _on_leaves(
    collective: Callable[[Sequence[TensorLike], Option], list[Tensor]],
    value: TensorNest,
    argument: Option,
) -> Any:
    """Applies a collective to the leaves of a nest that are not None."""
    leaves, structure = nest.split(value)
    results = iter(collective([leaf for leaf in leaves if leaf is not None], argument))
    return structure.unflatten([None if leaf is None else next(results) for leaf in leaves])


def all_reduce(value: TensorNest, op: str = "sum") -> Any:
    """Combines the values of all ranks, element by element. Every rank must call it.

    A nest takes one message for each dtype. A gradient through it is that of the sum of all ranks'
    targets.

    Args:
        value: A tensor or a nest of them, with the same dtypes and shapes on every rank.
        op: "sum", "mean", "max" or "min".

    Returns:
        A nest like `value`, which is the same on every rank. None stays None.

    Examples:
        >>> total = tf.distribute.all_reduce({"examples": tf.constant(32)})
        >>> int(total["examples"]) == 32 * tf.distribute.size()
        True
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {list(_REDUCTIONS)}, not {op!r}")
    return _on_leaves(_all_reduce, value, op)


def broadcast(value: TensorNest, root: int = 0) -> Any:
    """Gives every rank the value of one rank. Every rank must call it.

    Args:
        value: A tensor or a nest of them, with the same dtypes and shapes on every rank.
        root: The rank whose value is sent.

    Returns:
        What `root` passed, as tensors. None stays None.
    """
    return _on_leaves(_broadcast, value, root)


@op("value")
def all_gather(value: TensorLike, axis: int = 0, sizes: Sequence[IntLike] | None = None) -> Tensor:
    """Joins the tensors of all ranks along an axis. Every rank must call it.

    Args:
        value: This rank's tensor, of at least one axis.
        axis: The axis to join along.
        sizes: Each rank's size along that axis, if they are not all equal.

    Returns:
        The tensors in the order of their ranks, joined. It is the same on every rank.
    """
    x = to_tensor(value)
    if not x.dims:
        raise ShapeError("a scalar has no axis to join along; use tf.expand_dims first")
    axis = to_axis(axis, len(x.dims))
    lengths = [x.dims[axis]] * size() if sizes is None else to_dims(sizes)
    return layout.move_axis(rank_gather(layout.move_axis(x, axis, 0), lengths), 0, axis)
