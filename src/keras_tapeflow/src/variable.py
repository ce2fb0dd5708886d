"""Keras's variable, which keeps its value in a `tf.Variable`."""

from collections.abc import Callable

import numpy as np
from keras.src.backend.common import KerasVariable

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.seeds import STATE_NAME, SeedState
from keras_tapeflow.src.tensors import convert_to_tensor
from tapeflow._src.state import foreign


class Variable(KerasVariable, foreign.ForeignVariable):
    _value: tf.Variable  # It is None for a while, if the variable is made in a stateless scope.

    def _initialize(self, value: TensorLike | Callable[[], TensorLike]) -> None:
        kind = SeedState if self.name == STATE_NAME else tf.Variable
        self._value = kind(value, trainable=self.trainable, name=self.path)
        self._value.constraint = self._constraint
        foreign.note_made()

    def _initialize_with_initializer(self, initializer: Callable[..., TensorLike]) -> None:
        # Given a function, `tf.Variable` computes the value outside of any trace.
        self._initialize(
            lambda: convert_to_tensor(initializer(self._shape, dtype=self._dtype), self._dtype)
        )

    def _direct_assign(self, value: tf.Tensor) -> None:
        foreign.note_used()
        self._value.assign(value)

    def _convert_to_tensor(self, value: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
        return convert_to_tensor(value, dtype)

    def _held_variable(self) -> tf.Variable | None:
        return self._value

    @property
    def value(self) -> tf.Variable | tf.Tensor:
        foreign.note_used()
        return super().value

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = bool(value)
        if value and self._value is not None:
            # Tapes go on watching a frozen variable, as in TensorFlow, so this is never undone.
            self._value._trainable = True

    @property
    def constraint(self) -> Callable[[tf.Tensor], tf.Tensor] | None:
        return self._constraint

    @constraint.setter
    def constraint(self, value: Callable[[tf.Tensor], tf.Tensor] | None) -> None:
        KerasVariable.constraint.fset(self, value)
        if self._value is not None:
            self._value.constraint = value  # This is where `tf.optimizers` look for it.

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self._shape)

    def numpy(self) -> np.ndarray:
        return self.value.numpy()

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value, dtype)
