"""The functions of tf.ragged."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import default_dtype, to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import broadcast_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs, shapes
from tapeflow._src.ops.array.runs import INDEX
from tapeflow._src.ops.math.factories import of_kind
from tapeflow._src.ops.ragged import gathering, joining
from tapeflow._src.ops.ragged.nested import Nested, Partition, shared_partitions
from tapeflow._src.ops.ragged.partitions import splits_dtype
from tapeflow._src.ops.ragged.rules import of_one_dtype
from tapeflow._src.ops.ragged.tensor import (
    RaggedLike,
    RaggedOrDense,
    RaggedTensor,
    to_nested,
    wrapped,
)
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    ceil,
    div,
    floor_div,
    is_finite,
    maximum,
    mul,
    neg,
    not_equal,
    sub,
)
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import REALS, add, cast, select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError

_MAX_DEPTH = 64  # NumPy's limit on axes. It also ends the walk of a list that holds itself.
_SCALARS = {bool, int, float, str, bytes}


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 0)


def _levels(data: object) -> tuple[list[list[int]], list[Any]]:
    """The lengths of the rows at each depth of nested lists, and all their scalars."""
    lengths: list[list[int]] = []
    items: list[Any] = [data]
    while not _SCALARS.issuperset(map(type, items)):
        items = [to_tensor(x).numpy() if isinstance(x, Tensor | VariableBase) else x for x in items]
        rows = sum(map(_is_row, items))
        if not rows:
            break
        if rows < len(items) or len(lengths) > _MAX_DEPTH:
            raise ValueError("all the scalars of a ragged tensor must be at the same depth")
        lengths.append(list(map(len, items)))
        items = list(itertools.chain.from_iterable(items))
    return lengths, items


def _flat_scalars(scalars: list[Any], dtype: DType | None) -> Tensor:
    if len({issubclass(kind, str | bytes) for kind in set(map(type, scalars))}) > 1:
        raise ValueError("a ragged tensor cannot hold both strings and numbers")
    return to_tensor(scalars, dtype)


def constant(
    pylist: TensorLike,
    dtype: DTypeLike | None = None,
    ragged_rank: int | None = None,
    inner_shape: Sequence[int] | None = None,
    name: str | None = None,
    row_splits_dtype: DTypeLike = dtypes.int64,
) -> RaggedOrDense:
    """Makes a ragged tensor of nested lists.

    Args:
        pylist: Nested lists, tuples or arrays, with all their scalars at one depth.
        dtype: The type of the elements. By default it is inferred, as by `tf.constant`.
        ragged_rank: The number of ragged axes. By default, all but the first and those of
            `inner_shape`.
        inner_shape: The sizes of the dense last axes. By default they are inferred.
        name: Ignored.
        row_splits_dtype: int32 or int64.

    Returns:
        A RaggedTensor, or a dense tensor if the ragged rank is 0.

    Raises:
        ValueError: If the scalars are at different depths, or the dense axes are not uniform.

    Examples:
        >>> tf.ragged.constant([[1, 2], [], [3]])
        <tf.RaggedTensor [[1, 2], [], [3]]>
        >>> tf.ragged.constant([[[1, 2]], [[3, 4], [5, 6]]], ragged_rank=1).shape
        TensorShape([2, None, 2])
    """
    if isinstance(pylist, RaggedTensor):
        raise TypeError("pylist is a RaggedTensor already")
    lengths, scalars = _levels(pylist)
    depth = ragged_rank
    if depth is None:
        depth = max(
            len(lengths) - 1 - len(inner_shape or ()), 1 if inner_shape and not scalars else 0
        )
    if depth < 0 or (scalars and depth >= max(len(lengths), 1)):
        raise ValueError(f"ragged_rank {depth} does not fit scalars at depth {len(lengths)}")
    flat = _flat_scalars(scalars, None if dtype is None else dtypes.as_dtype(dtype))
    if not lengths:
        return shapes.reshape(flat, [])
    lengths += [[]] * (depth + 1 - len(lengths))  # Empty lists show no deeper levels.
    sizes = [sum(lengths[depth]), *_inner_sizes(lengths[depth + 1 :], inner_shape, bool(scalars))]
    splits = [to_tensor(np.cumsum([0, *level]), INDEX) for level in lengths[1 : depth + 1]]
    rows = Nested(flat if len(sizes) == 1 else shapes.reshape(flat, sizes))
    return wrapped(rows.under(*map(Partition, splits)), splits_dtype(row_splits_dtype))


def _inner_sizes(
    levels: Sequence[list[int]], given: Sequence[int] | None, has_scalars: bool
) -> list[int]:
    if any(len(set(level)) > 1 for level in levels):
        raise ValueError("the rows of an axis beyond ragged_rank must all have one length")
    sizes = [level[0] for level in levels]
    if given is None:
        return sizes
    if list(given if has_scalars else given[: len(sizes)]) != sizes:
        raise ValueError(f"inner_shape is {list(given)}, but the items have shape {sizes}")
    return list(given)


def range(
    starts: TensorLike,
    limits: TensorLike | None = None,
    deltas: TensorLike = 1,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    row_splits_dtype: DTypeLike = dtypes.int64,
) -> RaggedTensor:
    """Makes a row of evenly spaced numbers for each start, limit and step.

    Args:
        starts: A scalar or a vector: the first number of each row, or without `limits` its end.
        limits: A scalar or a vector: where each row ends, exclusive.
        deltas: A scalar or a vector: the step of each row. One that leads away gives an empty row.
        dtype: The type of the elements. By default, the widest of the three.
        name: Ignored.
        row_splits_dtype: int32 or int64.

    Returns:
        A RaggedTensor of rank 2.

    Raises:
        InvalidArgumentError: If a step is 0.

    Examples:
        >>> tf.ragged.range([2, 0, 3])
        <tf.RaggedTensor [[0, 1], [], [0, 1, 2]]>
    """
    bounds = (0, starts, deltas) if limits is None else (starts, limits, deltas)
    widest = max(map(default_dtype, bounds), key=lambda d: (d.is_floating, d.size))
    first, steps, splits = _range_rows(*bounds, dtypes.as_dtype(dtype or widest))
    flat = _range_values(first, steps, splits, runs.total_of(splits))
    return wrapped(Nested(flat, (Partition(splits),)), splits_dtype(row_splits_dtype))


@op("starts", "limits", "deltas")
def _range_rows(
    starts: TensorLike, limits: TensorLike, deltas: TensorLike, dtype: DType
) -> tuple[Tensor, Tensor, Tensor]:
    """The first number and the step of each row, and the splits."""
    given = [
        of_kind(cast(to_tensor(x, hint=dtype), dtype), REALS) for x in (starts, limits, deltas)
    ]
    dims = functools.reduce(broadcast_dims, [x.dims for x in given], (1,))
    if len(dims) != 1:
        raise ShapeError("starts, limits and deltas must be scalars or vectors")
    first, end, step = (layout.broadcast(x, dims) for x in given)
    check(not_equal(step, 0), "no delta may be 0, but they are ", step)
    if dtype.is_integer:
        distance, stride = sub(cast(first, INDEX), cast(end, INDEX)), cast(step, INDEX)
        counts = neg(floor_div(distance, select(not_equal(stride, 0), stride, 1)))
    else:
        counts = ceil(div(sub(end, first), step))
        check(is_finite(counts), "a range must be finite")
    return first, step, runs.splits_of(cast(maximum(counts, 0), INDEX))


@op("first", "steps", "splits", sizes=["total"])
def _range_values(first: Tensor, steps: Tensor, splits: Tensor, total: runs.Extent) -> Tensor:
    ids = runs.run_ids(splits, total)
    offsets = cast(runs.offsets_in(splits, ids), first.dtype)
    return add(gather(first, ids), mul(offsets, gather(steps, ids)))


def _dtype_of_splits(values: Sequence[object]) -> DType:
    return next((x.row_splits.dtype for x in values if isinstance(x, RaggedTensor)), INDEX)


def stack(values: Sequence[RaggedLike], axis: int = 0, name: str | None = None) -> RaggedOrDense:
    """Stacks tensors that may differ in their sizes along a new axis.

    Args:
        values: Dense or ragged tensors of one rank and dtype. They must agree in the axes before
            `axis`, and dense ones in those after their second.
        axis: Where the new axis goes.
        name: Ignored.

    Returns:
        A RaggedTensor with one more axis. It is dense for scalars, and for dense tensors of one
        shape if `axis` is one of the last two, and not the first.

    Examples:
        >>> tf.ragged.stack([[1, 2], [3]])
        <tf.RaggedTensor [[1, 2], [3]]>
    """
    if isinstance(values, RaggedTensor | Tensor):
        values = [values]
    if not values:
        raise ValueError("there is nothing to stack")
    parts = of_one_dtype([to_nested(x) if isinstance(x, RaggedTensor) else x for x in values])
    return wrapped(joining.stack(parts, axis), _dtype_of_splits(values))


def boolean_mask(data: RaggedLike, mask: RaggedLike, name: str | None = None) -> RaggedOrDense:
    """Keeps the items where a mask is true, in the rows that they were in.

    Args:
        data: A dense or ragged tensor.
        mask: Bools, in the shape of the leading axes of `data`.
        name: Ignored.

    Returns:
        A tensor with the rank of `data`, in which the mask's last axis is ragged. It is dense if
        `data` is, and the mask is a vector.

    Examples:
        >>> x = tf.constant([[1, 2, 3], [4, 5, 6]])
        >>> tf.ragged.boolean_mask(x, x % 2 == 0)
        <tf.RaggedTensor [[2], [4, 6]]>
    """
    rows = gathering.boolean_mask(to_nested(data), to_nested(mask))
    return wrapped(rows, _dtype_of_splits([data, mask]))


def map_flat_values(op: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Applies a function to the flat values of ragged tensors, and cuts its result into their rows.

    Args:
        op: A function whose result has a slice for each flat value.
        *args: Its arguments. The ragged tensors in them, at any depth, must have the same rows.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        A RaggedTensor, or what `op` returns if no argument is ragged.

    Examples:
        >>> tf.ragged.map_flat_values(tf.gather, [10, 20], tf.ragged.constant([[1, 1], [0]]))
        <tf.RaggedTensor [[20, 20], [10]]>
    """
    leaves, structure = nest.split((args, kwargs))
    ragged = [x for x in leaves if isinstance(x, RaggedTensor)]
    if not ragged:
        return op(*args, **kwargs)
    if len({x.ragged_rank for x in ragged}) > 1:
        raise ValueError("the ragged arguments must have the same ragged_rank")
    shared_partitions(list(map(to_nested, ragged)), ragged[0].ragged_rank)
    flat = [x.flat_values if isinstance(x, RaggedTensor) else x for x in leaves]
    args, kwargs = structure.unflatten(flat)
    return ragged[0].with_flat_values(op(*args, **kwargs))
