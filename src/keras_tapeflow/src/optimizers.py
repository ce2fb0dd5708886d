"""Keras's counterparts of `tf.optimizers`, whose names are Keras's own in TensorFlow."""

import inspect

from keras.src import optimizers
from keras.src.optimizers.schedules.learning_rate_schedule import LearningRateSchedule

import tapeflow as tf

_COMMON = "weight_decay", "clipnorm", "clipvalue", "global_clipnorm"


def counterpart(optimizer: tf.optimizers.Optimizer) -> optimizers.Optimizer:
    """A Keras optimizer with the same settings."""
    kind, given = type(optimizer), optimizer._learning_rate
    rate = float(given) if isinstance(given, tf.Variable) else given
    is_plain = isinstance(rate, float | LearningRateSchedule)
    if kind.__module__ != tf.optimizers.__name__ or not is_plain or int(optimizer.iterations):
        raise ValueError(
            "`compile` needs an optimizer from `tf.keras.optimizers`. It can replace one from "
            "`tf.optimizers` only if that has taken no step, is no subclass, and has a number or "
            "a schedule of Keras's as its learning rate."
        )
    names = {*inspect.signature(kind).parameters, *_COMMON} - {"learning_rate", "kwargs"}
    settings = {"amsgrad": "peak" in optimizer._slot_names, **vars(optimizer)}
    return getattr(optimizers, kind.__name__)(rate, **{name: settings[name] for name in names})
