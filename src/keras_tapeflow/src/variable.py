"""Keras's variable, which keeps its value in a `tf.Variable`."""

from collections.abc import Callable

import numpy as np
from keras.src.backend.common import KerasVariable

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.tensors import convert_to_tensor


class Variable(KerasVariable):
    _value: tf.Variable

    def _initialize(self, value: TensorLike | Callable[[], TensorLike]) -> None:
        self._value = tf.Variable(value, trainable=self.trainable, name=self.name)

    def _initialize_with_initializer(self, initializer: Callable[..., TensorLike]) -> None:
        # Given a function, `tf.Variable` computes the value outside of any trace.
        self._initialize(
            lambda: convert_to_tensor(initializer(self._shape, dtype=self._dtype), self._dtype)
        )

    def _direct_assign(self, value: tf.Tensor) -> None:
        self._value.assign(value)

    def _convert_to_tensor(self, value: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
        return convert_to_tensor(value, dtype)

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._shape)

    def numpy(self) -> np.ndarray:
        return self.value.numpy()

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value, dtype)
