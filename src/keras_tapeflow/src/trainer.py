"""The loops of `fit`, `evaluate` and `predict`, which take their docstrings from Keras."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from keras.src import optimizers, tree
from keras.src.backend import config
from keras.src.callbacks import Callback, CallbackList, History
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.data_adapters.data_adapter_utils import (
    unpack_x_y_sample_weight,
)
from keras.src.utils.python_utils import pythonify_logs
from keras.src.utils.traceback_utils import filter_traceback

import tapeflow as tf
from keras_tapeflow.src.aliases import Nest, TensorLike
from keras_tapeflow.src.batches import Arrays, Epochs, weighted_by_class
from keras_tapeflow.src.holders import register_holders
from keras_tapeflow.src.private import PrivateSteps
from keras_tapeflow.src.steps import Execution, Logs
from keras_tapeflow.src.tensors import DenseOrRagged, convert_to_numpy, join_rows

Callbacks: TypeAlias = CallbackList | Sequence[Callback] | None
Scores: TypeAlias = float | list[float] | dict[str, float]

# Keras always imports this module, and it is the first of ours that it imports after those classes.
register_holders()


class Trainer(PrivateSteps):
    # The validation data of the present `fit`. Adapting a generator again would drop batches.
    _validation: Epochs | None = None

    @filter_traceback
    def fit(
        self,
        x: object = None,
        y: Arrays = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: object = None,
        shuffle: bool | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Arrays = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
    ) -> History:
        self._assert_compile_called("fit")
        if (limit := config.max_epochs()) and epochs > limit:
            warnings.warn(f"Limiting epochs to {limit}", stacklevel=2)
            epochs = limit
        if validation_split and validation_data is None:
            self._refuse_if_private(ValueError, "validation_split would report on private examples")
            parts = train_validation_split((x, y, sample_weight), validation_split)
            (x, y, sample_weight), validation_data = parts
        data = self._epochs(x, y, sample_weight, batch_size, steps_per_epoch, shuffle, class_weight)
        self._prepare_if_private(data)
        data.reset()  # As on every back end, a PyDataset's `on_epoch_end` can shuffle it first.
        self._validation = None
        if validation_data is not None:
            val_x, val_y, val_weight = unpack_x_y_sample_weight(validation_data)
        listeners = self._listeners(callbacks, verbose, data, epochs, add_history=True)

        self.stop_training = False
        self.make_train_function()
        listeners.on_train_begin()
        logs = None
        # A callback that resumes an interrupted run has set `_initial_epoch` by now.
        remaining = range(self._initial_epoch or initial_epoch, epochs)
        private = self._private_fit(data, len(remaining))
        for epoch in remaining:
            if private:
                logs = private.epoch(epoch, listeners)
            else:
                logs = self._train_epoch(epoch, data, listeners)
            if validation_data is not None and self._should_eval(epoch, validation_freq):
                scores = self.evaluate(
                    val_x,
                    val_y,
                    sample_weight=val_weight,
                    batch_size=validation_batch_size or batch_size,
                    steps=validation_steps,
                    callbacks=listeners,
                    return_dict=True,
                    _use_cached_eval_dataset=True,
                )
                logs.update(
                    (f"val_{name}", score) for name, score in pythonify_logs(scores).items()
                )
            listeners.on_epoch_end(epoch, logs)
            if self.stop_training:
                break
        self._validation = None
        if epochs > 0 and isinstance(self.optimizer, optimizers.Optimizer):
            self.optimizer.finalize_variable_values(self.trainable_weights)
        listeners.on_train_end(logs)
        return self.history

    def _train_epoch(self, epoch: int, data: Epochs, listeners: CallbackList) -> dict[str, object]:
        self.reset_metrics()
        listeners.on_epoch_begin(epoch)
        logs: Logs = {}
        for first, last, batches in data:
            listeners.on_train_batch_begin(first)
            logs = self.train_function(batches)
            listeners.on_train_batch_end(last, logs)
            if self.stop_training:
                break
        return dict(self._get_metrics_result_or_logs(logs))

    @filter_traceback
    def evaluate(
        self,
        x: object = None,
        y: Arrays = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Arrays = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
        **kwargs: object,
    ) -> Scores:
        self._assert_compile_called("evaluate")
        # Models that override `evaluate`, as KerasHub's do, know this argument by its name.
        is_validation = kwargs.pop("_use_cached_eval_dataset", False)
        if kwargs:
            raise ValueError(f"Arguments not recognized: {kwargs}")
        data = self._validation if is_validation else None
        data = data or self._epochs(x, y, sample_weight, batch_size, steps)
        if is_validation:
            self._validation = data
        data.reset()
        listeners = self._listeners(callbacks, verbose, data)

        self.stop_evaluating = False
        self.make_test_function()
        listeners.on_test_begin()
        self.reset_metrics()
        logs: Logs = {}
        for first, last, batches in data:
            listeners.on_test_batch_begin(first)
            logs = self.test_function(batches)
            listeners.on_test_batch_end(last, logs)
            if self.stop_evaluating:
                break
        scores = pythonify_logs(self._get_metrics_result_or_logs(logs))
        listeners.on_test_end(scores)
        return scores if return_dict else self._flatten_metrics_in_order(scores)

    @filter_traceback
    def predict(
        self,
        x: object,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Nest[np.ndarray]:
        data = self._epochs(x, None, None, batch_size, steps)
        listeners = self._listeners(callbacks, verbose, data)

        self.stop_predicting = False
        self.make_predict_function()
        listeners.on_predict_begin()
        outputs = []
        for first, last, batches in data:
            listeners.on_predict_batch_begin(first)
            outputs.append(self.predict_function(batches))
            listeners.on_predict_batch_end(last, {"outputs": outputs[-1]})
            if self.stop_predicting:
                break
        listeners.on_predict_end()
        if not outputs:
            raise ValueError("`predict` was given no examples")
        return tree.map_structure(_concatenated, *outputs, none_is_leaf=False)

    def train_on_batch(
        self,
        x: Arrays,
        y: Arrays = None,
        sample_weight: Arrays = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Scores:
        self._assert_compile_called("train_on_batch")
        self._refuse_if_private(TypeError, "train_on_batch takes a batch that was not sampled")
        batch: Arrays = x, y, sample_weight
        if class_weight is not None:
            batch = weighted_by_class(batch, class_weight)
        self.make_train_function()
        return self._on_batch(self.train_function, batch, return_dict)

    def test_on_batch(
        self, x: Arrays, y: Arrays = None, sample_weight: Arrays = None, return_dict: bool = False
    ) -> Scores:
        self._assert_compile_called("test_on_batch")
        self.make_test_function()
        return self._on_batch(self.test_function, (x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Arrays) -> Nest[np.ndarray]:
        self.make_predict_function()
        outputs = self.predict_function([(x,)])
        return tree.map_structure(convert_to_numpy, outputs, none_is_leaf=False)

    def _on_batch(self, execution: Execution[Logs], batch: Arrays, return_dict: bool) -> Scores:
        self.reset_metrics()
        scores = pythonify_logs(execution([batch]))
        return scores if return_dict else self._flatten_metrics_in_order(scores)

    def _epochs(
        self,
        x: object,
        y: Arrays,
        sample_weight: Arrays,
        batch_size: int | None,
        steps: int | None,
        shuffle: bool | str = False,
        class_weight: Mapping[int, float] | None = None,
    ) -> Epochs:
        return Epochs(
            x,
            y,
            sample_weight,
            class_weight,
            batch_size=batch_size,
            steps_per_epoch=steps,
            shuffle=shuffle,
            steps_per_execution=self.steps_per_execution,
        )

    def _listeners(
        self,
        callbacks: Callbacks,
        verbose: int | str,
        data: Epochs,
        epochs: int = 1,
        add_history: bool = False,
    ) -> CallbackList:
        if isinstance(callbacks, CallbackList):
            return callbacks
        settings = {"verbose": verbose, "epochs": epochs, "steps": data.num_batches}
        return CallbackList(callbacks, add_history, verbose != 0, self, **settings)


def _concatenated(*parts: TensorLike | tf.RaggedTensor) -> np.ndarray | DenseOrRagged:
    if isinstance(parts[0], tf.RaggedTensor):
        return join_rows(parts, 0)
    return np.concatenate([np.atleast_1d(convert_to_numpy(part)) for part in parts])
