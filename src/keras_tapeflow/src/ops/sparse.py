"""Keeping a sparse tensor sparse. An op that has no rule for one makes it dense."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeAlias

import scipy.sparse

import tapeflow as tf
from keras_tapeflow.src import tensors
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.ops.shapes import Size, sizes_of

AnyTensor: TypeAlias = tf.Tensor | tf.SparseTensor
Operand: TypeAlias = TensorLike | tf.SparseTensor
_Arguments = ParamSpec("_Arguments")


def with_sparse_rule(
    dense: Callable[_Arguments, tf.Tensor], rule: Callable[..., AnyTensor | None]
) -> Callable[_Arguments, AnyTensor]:
    """The op `dense`, but a call with a sparse operand goes to `rule`, which may give None."""

    @functools.wraps(dense)
    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> AnyTensor:
        result = rule(*args, **kwargs) if tf.SparseTensor in map(type, args) else None
        return dense(*args, **kwargs) if result is None else result

    return function


def densified(x: Operand) -> TensorLike:
    return tf.sparse.to_dense(tf.sparse.reorder(x)) if isinstance(x, tf.SparseTensor) else x


def sparse_sizes(x: tf.SparseTensor) -> list[Size]:
    sizes = tf.cast(x.dense_shape, tf.int32)
    return [sizes[axis] if size is None else size for axis, size in enumerate(x.shape)]


def convert_to_tensor(
    x: Operand | tf.RaggedTensor,
    dtype: DTypeLike | None = None,
    sparse: bool | None = None,
    ragged: bool | None = None,
) -> AnyTensor | tf.RaggedTensor:
    """A sparse or ragged tensor stays so unless its flag is False. Dense data stays dense."""
    if isinstance(x, tf.RaggedTensor):
        if ragged is False:
            return tensors.convert_to_tensor(x, dtype, ragged=False)
        return x if dtype is None else x.with_flat_values(tensors.cast(x.flat_values, dtype))
    if scipy.sparse.issparse(x):
        x = tf.sparse.from_scipy(x)
    if isinstance(x, tf.SparseTensor) and sparse is not False:
        return x if dtype is None else x.with_values(tensors.cast(x.values, dtype))
    return tensors.convert_to_tensor(densified(x), dtype)


def cast(x: Operand | tf.RaggedTensor, dtype: DTypeLike | None) -> AnyTensor | tf.RaggedTensor:
    return convert_to_tensor(x, tensors.to_dtype(dtype))


def shape(x: Operand | tf.RaggedTensor) -> tuple[Size | None, ...]:
    if isinstance(x, tf.RaggedTensor):
        return x.nrows() if x.shape[0] is None else x.shape[0], *x.shape[1:]
    return tuple(sparse_sizes(x)) if isinstance(x, tf.SparseTensor) else tensors.shape(x)


def sparse_one_hot(
    classes: tf.Tensor, depth: Size, axis: int, values: tf.Tensor
) -> tf.SparseTensor:
    """Puts each value at its class along a new axis. A class out of range gets no entry."""
    rank = len(classes.shape)
    places = tf.where(
        ((classes >= 0) & (tf.cast(classes, tf.int64) < tf.cast(depth, tf.int64)))[None]
    )[:, 1:]
    labels = tf.cast(tf.gather_nd(classes, places), tf.int64)[:, None]
    sizes = tf.stack([tf.cast(size, tf.int64) for size in (*sizes_of(classes), depth)])
    last = tf.SparseTensor(tf.concat([places, labels], 1), tf.gather_nd(values, places), sizes)
    return tf.sparse.transpose(last, [*range(axis), rank, *range(axis, rank)])
