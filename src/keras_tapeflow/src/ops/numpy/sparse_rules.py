"""The NumPy ops that take sparse tensors at the cost of their entries."""

from collections.abc import Callable, Sequence

import tapeflow as tf
from keras_tapeflow.src.ops.factories import Binary
from keras_tapeflow.src.ops.numpy import (
    arithmetic,
    creation,
    joining,
    layout,
    products,
    reductions,
    statistics,
    transcendental,
)
from keras_tapeflow.src.ops.promotion import accumulated, inexact, operand, promote
from keras_tapeflow.src.ops.shapes import Axes, Shape, product, size_of, to_axes, to_shape
from keras_tapeflow.src.ops.sparse import (
    AnyTensor,
    Operand,
    densified,
    sparse_sizes,
    with_sparse_rule,
)


def _on_entries(dense: Callable[..., tf.Tensor]) -> Callable[..., AnyTensor]:
    """For an elementwise op that takes 0 to 0."""

    def rule(x: tf.SparseTensor, *args: int, **kwargs: int) -> tf.SparseTensor:
        return x.with_values(dense(x.values, *args, **kwargs))

    return with_sparse_rule(dense, rule)


absolute = abs = _on_entries(arithmetic.absolute)
ceil = _on_entries(arithmetic.ceil)
conjugate = conj = _on_entries(arithmetic.conjugate)
floor = _on_entries(arithmetic.floor)
imag = _on_entries(arithmetic.imag)
negative = _on_entries(arithmetic.negative)
real = _on_entries(arithmetic.real)
round = _on_entries(arithmetic.round)
sign = _on_entries(arithmetic.sign)
square = _on_entries(arithmetic.square)
copy = _on_entries(creation.copy)
arcsin = _on_entries(transcendental.arcsin)
arcsinh = _on_entries(transcendental.arcsinh)
arctan = _on_entries(transcendental.arctan)
arctanh = _on_entries(transcendental.arctanh)
expm1 = _on_entries(transcendental.expm1)
log1p = _on_entries(transcendental.log1p)
sin = _on_entries(transcendental.sin)
sinh = _on_entries(transcendental.sinh)
sqrt = _on_entries(transcendental.sqrt)
tan = _on_entries(transcendental.tan)
tanh = _on_entries(transcendental.tanh)


def _merged(dense: Binary, x: Operand, y: Operand) -> tf.SparseTensor | None:
    """Applies an op that takes (0, 0) to 0, wherever either of two sparse tensors has an entry."""
    if not (isinstance(x, tf.SparseTensor) and isinstance(y, tf.SparseTensor)):
        return None
    a, b = promote(x.values, y.values)
    if a.dtype is tf.bool or not x.shape.is_compatible_with(y.shape):
        return None
    left = tf.sparse.add(x.with_values(a), y.with_values(tf.zeros_like(b)))
    right = tf.sparse.add(x.with_values(tf.zeros_like(a)), y.with_values(b))
    return left.with_values(dense(left.values, right.values))


def _on_union(dense: Binary) -> Callable[..., AnyTensor]:
    return with_sparse_rule(dense, lambda x, y: _merged(dense, x, y))


def _multiply(x: Operand, y: Operand) -> tf.SparseTensor | None:
    if not isinstance(x, tf.SparseTensor):
        return _multiply(y, x)
    if isinstance(y, tf.SparseTensor):
        return _merged(arithmetic.multiply, x, y)
    values, factor = promote(x.values, y)
    pairs = zip(reversed(x.shape), reversed(factor.shape), strict=False)
    if len(factor.shape) > len(x.shape) or any(own == 1 != other for own, other in pairs):
        return None  # The sparse operand would have to broadcast.
    return x.with_values(values) * factor


add = _on_union(arithmetic.add)
subtract = _on_union(arithmetic.subtract)
maximum = _on_union(arithmetic.maximum)
minimum = _on_union(arithmetic.minimum)
multiply = with_sparse_rule(arithmetic.multiply, _multiply)


def _matmul(x: Operand, y: Operand) -> tf.Tensor | None:
    if not isinstance(x, tf.SparseTensor):
        return None
    values, matrix = products.promote_factors(x.values, operand(densified(y)))
    if len(matrix.shape) != 2 or values.dtype is tf.bool:
        return None
    *batch, depth = sparse_sizes(x)
    rows = x.with_values(values)
    if len(batch) != 1:
        rows = tf.sparse.reshape(rows, [product(batch), depth])
    return tf.reshape(tf.sparse.sparse_dense_matmul(rows, matrix), [*batch, size_of(matrix, 1)])


matmul = with_sparse_rule(products.matmul, _matmul)


def _sum(x: tf.SparseTensor, axis: Axes = None, keepdims: bool = False) -> AnyTensor:
    x, axes = x.with_values(operand(x.values, accumulated)), to_axes(axis, len(x.shape))
    has_axes = keepdims or len(axes) < len(x.shape)
    return tf.sparse.reduce_sum(x, axes, keepdims, output_is_sparse=has_axes) if axes else x


def _mean(x: tf.SparseTensor, axis: Axes = None, keepdims: bool = False) -> AnyTensor:
    total = _sum(x.with_values(operand(x.values, inexact)), axis, keepdims)
    count = product(sparse_sizes(x)[i] for i in to_axes(axis, len(x.shape)))
    return total / tf.cast(count, total.dtype)


sum = with_sparse_rule(reductions.sum, _sum)
mean = with_sparse_rule(statistics.mean, _mean)


def _reshape(x: tf.SparseTensor, newshape: Shape) -> tf.SparseTensor:
    return tf.sparse.reshape(x, to_shape(newshape))


def _transpose(x: tf.SparseTensor, axes: Sequence[int] | None = None) -> tf.SparseTensor:
    return tf.sparse.transpose(x, None if axes is None else to_axes(axes, len(x.shape)))


def _expand_dims(x: tf.SparseTensor, axis: int | Sequence[int]) -> tf.SparseTensor | None:
    return tf.sparse.expand_dims(x, axis) if isinstance(axis, int) else None


def _squeeze(x: tf.SparseTensor, axis: Axes = None) -> tf.SparseTensor | None:
    ones = [i for i, size in enumerate(x.shape) if size == 1]
    dropped = ones if axis is None else to_axes(axis, len(x.shape))
    if not set(dropped) <= set(ones) or len(dropped) == len(x.shape):
        return None
    return tf.sparse.reshape(
        x, [size for i, size in enumerate(sparse_sizes(x)) if i not in dropped]
    )


reshape = with_sparse_rule(layout.reshape, _reshape)
transpose = with_sparse_rule(layout.transpose, _transpose)
expand_dims = with_sparse_rule(layout.expand_dims, _expand_dims)
squeeze = with_sparse_rule(layout.squeeze, _squeeze)


def concatenate(xs: Sequence[Operand], axis: int | None = 0) -> AnyTensor:
    parts = [x for x in xs if isinstance(x, tf.SparseTensor)]
    if axis is None or not parts or len(parts) < len(xs):
        return joining.concatenate([densified(x) for x in xs], axis)
    values = promote(*[x.values for x in parts])
    return tf.sparse.concat(axis, [x.with_values(v) for x, v in zip(parts, values, strict=True)])
