"""Making tensors by Keras's rules, which cast where `tf.convert_to_tensor` would refuse."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from keras.src.backend.common import KerasTensor, KerasVariable, standardize_dtype
from keras.src.backend.config import floatx

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike

DenseOrRagged: TypeAlias = tf.Tensor | tf.RaggedTensor
# These take ragged tensors too, but their annotations only speak of dense ones.
take_rows: Callable[..., DenseOrRagged] = tf.gather
join_rows: Callable[..., DenseOrRagged] = tf.concat


def to_dtype(dtype: DTypeLike | None) -> tf.DType:
    """The dtype that Keras means by `dtype`. None stands for its default float."""
    return dtype if isinstance(dtype, tf.DType) else tf.as_dtype(standardize_dtype(dtype))


def convert_to_tensor(
    x: TensorLike | tf.SparseTensor | tf.RaggedTensor,
    dtype: DTypeLike | None = None,
    *,
    ragged: bool | None = None,
) -> tf.Tensor:
    """A dense tensor of `x`, cast to `dtype`. Python's floats become Keras's default float."""
    if isinstance(x, tf.SparseTensor):
        x = tf.sparse.to_dense(tf.sparse.reorder(x))
    elif isinstance(x, tf.RaggedTensor):
        if ragged is not False:
            raise ValueError("this op of Keras takes no ragged tensor: call `to_tensor()`")
        x = x.to_tensor()
    elif isinstance(x, KerasVariable):
        x = tf.convert_to_tensor(x.value)
    wanted = None if dtype is None else to_dtype(dtype)
    tensor = tf.convert_to_tensor(x) if tf.is_tensor(x) else _from_data(x, wanted)
    return tensor if wanted is None or tensor.dtype is wanted else tf.cast(tensor, wanted)


def _from_data(x: TensorLike, wanted: tf.DType | None) -> tf.Tensor:
    """Python's numbers go straight to the wanted dtype, so that they lose no digits on the way."""
    if isinstance(x, np.ndarray | np.generic):
        return tf.convert_to_tensor(x)
    if isinstance(x, list | tuple) and _holds_tensor(x):
        items = [convert_to_tensor(item, wanted) for item in x if _holds_tensor(item)]
        return tf.stack([convert_to_tensor(item, items[0].dtype) for item in x])
    if wanted is not None:
        return tf.convert_to_tensor(x, dtype_hint=wanted)
    tensor = tf.convert_to_tensor(x)
    if tensor.dtype is tf.float32 and floatx() != "float32" and not hasattr(x, "dtype"):
        return tf.convert_to_tensor(x, floatx())
    return tensor


def _holds_tensor(x: object) -> bool:
    if isinstance(x, list | tuple):
        return not set(map(type, x)) <= {bool, int, float} and any(map(_holds_tensor, x))
    return is_tensor(x)


def convert_to_numpy(x: TensorLike | tf.SparseTensor | tf.RaggedTensor) -> np.ndarray:
    if type(x) is tf.Tensor:
        return np.array(x)
    return np.array(convert_to_tensor(x, ragged=False) if is_tensor(x) else x)


def is_tensor(x: object) -> bool:
    return tf.is_tensor(x) or isinstance(x, KerasVariable)


def cast(x: TensorLike, dtype: DTypeLike | None) -> tf.Tensor:
    return convert_to_tensor(x, to_dtype(dtype))


def shape(x: TensorLike | KerasTensor) -> tuple[int | tf.Tensor, ...]:
    """The sizes of `x`, with a scalar tensor for each that a trace does not know."""
    if isinstance(x, KerasTensor):
        return x.shape
    tensor = convert_to_tensor(x)
    if tensor.shape.rank is None:
        raise ValueError(f"`ops.shape` needs a tensor of known rank, not {tensor}")
    sizes = tensor.shape.as_list()
    return tuple(tf.shape(tensor)[axis] if n is None else n for axis, n in enumerate(sizes))
