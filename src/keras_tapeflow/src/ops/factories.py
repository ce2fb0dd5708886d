"""Makes Keras's elementwise ops from a function of tensors and a promotion rule."""

from collections.abc import Callable
from typing import Protocol

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import Rule, operand, promote, same, with_bools


class Unary(Protocol):
    def __call__(self, x: TensorLike) -> tf.Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: TensorLike, x2: TensorLike) -> tf.Tensor: ...


def unary(compute: Callable[[tf.Tensor], tf.Tensor], rule: Rule = same) -> Unary:
    """The op that converts its operand by `rule`, and then computes."""

    def function(x: TensorLike) -> tf.Tensor:
        return compute(operand(x, rule))

    return function


def binary(compute: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], rule: Rule = same) -> Binary:
    """The op that promotes its operands by `rule`, and then computes."""

    def function(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
        return with_bools(compute, *promote(x1, x2, rule=rule))

    return function
