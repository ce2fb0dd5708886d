"""Keras's counterparts of `tf.optimizers`, whose names are Keras's own in TensorFlow."""

import inspect
import weakref

from keras.src import optimizers
from keras.src.optimizers.schedules.learning_rate_schedule import LearningRateSchedule

import tapeflow as tf
from keras_tapeflow.src.variable import Variable

_COMMON = "weight_decay", "clipnorm", "clipvalue", "global_clipnorm"
_counterparts = weakref.WeakKeyDictionary[tf.optimizers.Optimizer, optimizers.Optimizer]()


def counterpart(optimizer: tf.optimizers.Optimizer) -> optimizers.Optimizer:
    """The Keras optimizer that stands in for one of ours, and shares its rate and its counter."""
    if optimizer in _counterparts and any(slots for _, slots in optimizer._slots_by_variable()):
        raise ValueError(
            "This optimizer from `tf.optimizers` has state of its own, which `compile` cannot take "
            "over. Use `model.optimizer` in both places, or one from `tf.keras.optimizers`."
        )
    if optimizer not in _counterparts:
        theirs = _counterparts[optimizer] = _with_same_settings(optimizer)
        _hold(theirs._iterations, optimizer.iterations)
        if isinstance(rate := optimizer._learning_rate, tf.Variable):
            _hold(theirs._learning_rate, rate)
    return _counterparts[optimizer]


def _hold(holder: Variable, variable: tf.Variable) -> None:
    holder._value, holder._dtype = variable, variable.dtype.name


def _with_same_settings(optimizer: tf.optimizers.Optimizer) -> optimizers.Optimizer:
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
