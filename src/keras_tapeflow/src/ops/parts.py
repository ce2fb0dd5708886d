"""Reading and replacing parts of a tensor."""

from collections.abc import Callable, Sequence

import tapeflow as tf
from keras_tapeflow.src import tensors
from keras_tapeflow.src.aliases import ShapeLike, TensorLike
from keras_tapeflow.src.tensors import convert_to_tensor


def scatter(indices: TensorLike, values: TensorLike, shape: ShapeLike) -> tf.Tensor:
    return tf.scatter_nd(convert_to_tensor(indices), convert_to_tensor(values), shape)


def scatter_update(
    inputs: TensorLike, indices: TensorLike, updates: TensorLike, reduction: str | None = None
) -> tf.Tensor:
    if reduction not in _SCATTERS:
        raise ValueError(f"Unsupported reduction: {reduction}")
    x = convert_to_tensor(inputs)
    return _SCATTERS[reduction](x, convert_to_tensor(indices), convert_to_tensor(updates, x.dtype))


def _scatter_mul(x: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
    """Numbers the slices that `indices` can name, and multiplies the updates for each number."""
    sizes, depth = tensors.shape(x), indices.shape[-1]
    count = tf.reduce_prod(sizes[:depth])
    numbers = tf.gather_nd(tf.reshape(tf.range(count), sizes[:depth]), indices)
    return x * tf.reshape(tf.math.unsorted_segment_prod(updates, numbers, count), sizes)


_SCATTERS: dict[str | None, Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]] = {
    None: tf.tensor_scatter_nd_update,
    "add": tf.tensor_scatter_nd_add,
    "max": tf.tensor_scatter_nd_max,
    "min": tf.tensor_scatter_nd_min,
    "mul": _scatter_mul,
}


def slice(inputs: TensorLike, start_indices: TensorLike, shape: Sequence[int]) -> tf.Tensor:
    return tf.slice(convert_to_tensor(inputs), convert_to_tensor(start_indices, "int32"), shape)


def slice_update(inputs: TensorLike, start_indices: TensorLike, updates: TensorLike) -> tf.Tensor:
    """A block that would stick out is moved back inside, as on the other back ends."""
    x = convert_to_tensor(inputs)
    block, starts = convert_to_tensor(updates, x.dtype), convert_to_tensor(start_indices, "int32")
    if not starts.shape == (x.ndim,) == (block.ndim,):
        raise ValueError(
            f"`slice_update` needs a start and a size for each axis of {x.shape}, "
            f"but the starts have shape {starts.shape} and the updates {block.shape}"
        )
    if x.ndim == 0:
        return block
    starts = tf.clip_by_value(starts, 0, tf.shape(x) - tf.shape(block))
    spans = [starts[axis] + tf.range(size) for axis, size in enumerate(tensors.shape(block))]
    return tf.tensor_scatter_nd_update(x, tf.stack(tf.meshgrid(*spans, indexing="ij"), -1), block)


def unstack(x: TensorLike, num: int | None = None, axis: int = 0) -> list[tf.Tensor]:
    return tf.unstack(convert_to_tensor(x), num, axis)
