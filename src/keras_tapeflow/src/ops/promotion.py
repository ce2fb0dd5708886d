"""Which dtype an op computes in. Keras promotes mixed operands, where tapeflow refuses them.

An op takes the common dtype of its operands, and passes it through a rule such as `inexact`.
Python's numbers are weak: they take the width of the tensors beside them.

A 64-bit operand gives a 64-bit result, as on TensorFlow. Keras's own `result_type` narrows those
on every back end that it does not know, which would quietly cost a float64 model half its digits.
"""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeAlias

from keras.src.backend import config
from keras.src.backend.common import dtypes

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.tensors import convert_to_tensor, to_dtype

Rule: TypeAlias = Callable[[tf.DType], tf.DType]
_Rest = ParamSpec("_Rest")
_Formula: TypeAlias = Callable[Concatenate[tf.Tensor, _Rest], tf.Tensor]

_WIDER = {
    "int32": tf.int64,
    "uint32": tf.uint64,
    "float32": tf.float64,
    "complex64": tf.complex128,
}


def is_inexact(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def same(dtype: tf.DType) -> tf.DType:
    """The rule that changes nothing."""
    return dtype


def numeric(dtype: tf.DType) -> tf.DType:
    """The rule of ops that count with bools."""
    return tf.int32 if dtype is tf.bool else dtype


def inexact(dtype: tf.DType) -> tf.DType:
    """The rule of ops whose results have fractions."""
    return dtype if is_inexact(dtype) else to_dtype(None)


def accumulated(dtype: tf.DType) -> tf.DType:
    """The rule of sums and products, which would overflow small integers."""
    if is_inexact(dtype) or dtype.size >= 4:
        return dtype
    return tf.uint32 if dtype.is_unsigned else tf.int32


def indexing(dtype: tf.DType) -> tf.DType:
    """The rule of indices and class numbers: signed integers that are wide enough not to wrap."""
    return tf.int64 if dtype.size == 8 or dtype is tf.uint32 else tf.int32


def precise(dtype: tf.DType) -> tf.DType:
    """The rule for the steps of a formula: floats of at least 32 bits."""
    dtype = inexact(dtype)
    return tf.float32 if dtype.size < 4 else dtype


@functools.lru_cache(maxsize=1024)
def _common_dtype(kinds: frozenset[str], floatx: str) -> tf.DType:
    """Promotes dtypes by name. The names "int", "float" and "complex" stand for weak numbers."""
    strong = [tf.as_dtype(name) for name in kinds - {"int", "float", "complex"}]
    names = [dtype.name for dtype in strong]
    if "complex" in kinds:
        names.append("complex64")
    elif "float" in kinds and not any(map(is_inexact, strong)):
        return tf.as_dtype(floatx)
    elif "int" in kinds and all(dtype is tf.bool for dtype in strong):
        return tf.int32
    if len(names) == 1:
        return tf.as_dtype(names[0])
    result = tf.as_dtype(dtypes.result_type(*names))
    peers = [dtype for dtype in strong if is_inexact(dtype) == is_inexact(result)]
    if any(dtype.real_dtype.size == 8 for dtype in peers):
        return _WIDER.get(result.name, result)
    return result


def _kind(value: tf.Tensor | complex) -> str:
    if isinstance(value, tf.Tensor):
        return value.dtype.name
    return next(kind.__name__ for kind in (bool, int, float, complex) if isinstance(value, kind))


def promote(*values: TensorLike, rule: Rule = same) -> list[tf.Tensor]:
    """Makes tensors of the values, in the dtype that `rule` gives for their common one."""
    operands = [
        value if isinstance(value, tf.Tensor | int | float | complex) else convert_to_tensor(value)
        for value in values
    ]
    dtype = rule(_common_dtype(frozenset(map(_kind, operands)), config.floatx()))
    return [as_dtype(operand, dtype) for operand in operands]


def operand(value: TensorLike, rule: Rule = same) -> tf.Tensor:
    """Makes a tensor of one value, in the dtype that `rule` gives."""
    x = convert_to_tensor(value)
    return as_dtype(x, rule(x.dtype))


def as_dtype(value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """Makes a tensor of `dtype`. Python's numbers are rounded once, straight to that."""
    if isinstance(value, tf.Tensor):
        return value if value.dtype is dtype else tf.cast(value, dtype)
    if isinstance(value, int | float) and dtype.is_floating:  # Native code converts these.
        return tf.convert_to_tensor(value, dtype)
    return convert_to_tensor(value, dtype)


def in_float32(formula: _Formula[_Rest]) -> _Formula[_Rest]:
    """Makes a formula of several steps round, or overflow, only once for 16-bit floats."""

    def widened(x: tf.Tensor, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> tf.Tensor:
        if not (x.dtype.is_floating and x.dtype.size == 2):
            return formula(x, *args, **kwargs)
        return tf.cast(formula(tf.cast(x, tf.float32), *args, **kwargs), x.dtype)

    return widened


def with_bools(compute: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
    """Applies an op of numbers, to bools too: a sum then means "or", and a product "and"."""
    if operands[0].dtype is not tf.bool:
        return compute(*operands)
    return tf.cast(compute(*[tf.cast(x, tf.int32) for x in operands]), tf.bool)
