"""What a model does with one batch, and the compiled functions that do it."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from keras.src import metrics, tree
from keras.src.saving import serialization_lib
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight
from keras.src.trainers.trainer import BaseTrainer

import tapeflow as tf
from keras_tapeflow.src.batches import Arrays, Batch, as_tensors
from keras_tapeflow.src.ops.sparse import shape
from keras_tapeflow.src.optimizers import counterpart

Logs: TypeAlias = Mapping[str, tf.Tensor]
Result = TypeVar("Result")
# One execution: it takes as many batches as `steps_per_execution` says, or fewer at the end.
Execution: TypeAlias = Callable[[Sequence[Arrays]], Result]


class Steps(BaseTrainer):
    # Each is None until `make_train_function` or its like has been called. `compile` resets them.
    train_function: Execution[Logs]
    test_function: Execution[Logs]
    predict_function: Execution[Batch]

    def __init__(self) -> None:
        super().__init__()
        self.__dict__.update(train_function=None, test_function=None, predict_function=None)

    @functools.wraps(BaseTrainer.compile)
    def compile(self, optimizer: object = "rmsprop", *args: object, **kwargs: object) -> None:
        if isinstance(optimizer, tf.optimizers.Optimizer):
            optimizer = counterpart(optimizer)
        elif isinstance(
            inner := getattr(optimizer, "inner_optimizer", None), tf.optimizers.Optimizer
        ):
            vars(optimizer)["inner_optimizer"] = counterpart(inner)  # That of a LossScaleOptimizer.
        super().compile(optimizer, *args, **kwargs)

    def compile_from_config(self, config: Mapping[str, object]) -> None:
        if type(self).compile is not Steps.compile:
            super().compile_from_config(config)  # It warns, as it would of our `compile` too.
            return
        self.compile(**serialization_lib.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def train_step(self, data: Batch) -> Logs:
        """Updates the weights from one batch, and returns the metrics. Override it at will."""
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            y_pred = self._forward(x, training=True)
            loss = self._compute_loss(x, y, y_pred, sample_weight, training=True)
            scaled = loss if self.optimizer is None else self.optimizer.scale_loss(loss)
        self._track_loss(loss, x)
        if weights := self.trainable_weights:
            self.optimizer.apply_gradients(
                zip(tape.gradient(scaled, weights), weights, strict=True)
            )
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=1)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Batch) -> Logs:
        """Updates the metrics from one batch, and returns them."""
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = self._forward(x, training=False)
        self._track_loss(self._compute_loss(x, y, y_pred, sample_weight, training=False), x)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Batch) -> Batch:
        """Returns the outputs for one batch."""
        return self._forward(unpack_x_y_sample_weight(data)[0], training=False)

    def _forward(self, x: Batch, training: bool) -> Batch:
        return self(x, training=training) if self._call_has_training_arg else self(x)

    def _track_loss(self, loss: tf.Tensor, x: Batch) -> None:
        first = next(leaf for leaf in tree.flatten(x) if leaf is not None)
        self._loss_tracker.update_state(loss, sample_weight=shape(first)[0])

    def make_train_function(self, force: bool = False) -> Execution[Logs]:
        if force or self.train_function is None:
            self.train_function = self._execution(self.train_step, _last)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Execution[Logs]:
        if force or self.test_function is None:
            self.test_function = self._execution(self.test_step, _last)
        return self.test_function

    def make_predict_function(self, force: bool = False) -> Execution[Batch]:
        if force or self.predict_function is None:
            self.predict_function = self._execution(self.predict_step, _joined)
        return self.predict_function

    def _execution(
        self, step: Callable[[Batch], Result], combine: Callable[[list[Result]], Result]
    ) -> Execution[Result]:
        """Calling a compiled step costs microseconds, so several need no loop in the graph."""
        run = step if self.run_eagerly else tf.function(step)
        device = next((v.value.device for v in self.variables), "")
        if device and not device.endswith(":CPU:0"):
            run = functools.partial(_on_device, device, run)
        return lambda batches: combine([run(as_tensors(batch)) for batch in batches])

    def compiled_loss(
        self,
        y: Batch,
        y_pred: Batch,
        sample_weight: Batch = None,
        regularization_losses: object = None,
    ) -> tf.Tensor:
        """Keras 2's name for `compute_loss`, which adds the regularization losses by itself."""
        _deprecated("compiled_loss", "`model.compute_loss(x, y, y_pred, sample_weight)`")
        loss = self.compute_loss(y=y, y_pred=y_pred, sample_weight=sample_weight)
        self._track_loss(loss, y_pred)
        return loss

    @property
    def compiled_metrics(self) -> "_CompiledMetrics":
        """Keras 2's way to update the metrics that `compile` was given."""
        return _CompiledMetrics(self._compile_metrics)


class _CompiledMetrics:
    def __init__(self, compiled: metrics.Metric | None) -> None:
        self._compiled = compiled

    def update_state(self, y: Batch, y_pred: Batch, sample_weight: Batch = None) -> None:
        _deprecated("compiled_metrics", "`model.compute_metrics(x, y, y_pred, sample_weight)`")
        if self._compiled is not None:
            self._compiled.update_state(y, y_pred, sample_weight)


def _on_device(device: str, step: Callable[[Batch], Result], batch: Batch) -> Result:
    """The slots and the metrics that a first step makes then lie beside the weights."""
    with tf.device(device):
        return step(batch)


def _deprecated(name: str, instead: str) -> None:
    warnings.warn(f"`model.{name}()` is deprecated. Use {instead}.", stacklevel=3)


def _last(results: list[Logs]) -> Logs:
    return results[-1]


def _joined(results: list[Batch]) -> Batch:
    if len(results) == 1:
        return results[0]
    return tree.map_structure(lambda *parts: tf.concat(parts, 0), *results, none_is_leaf=False)
