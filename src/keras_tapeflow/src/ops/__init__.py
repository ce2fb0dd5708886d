"""The functions behind `keras.ops`. Keras finds the core ones both here and in `core`."""

from keras_tapeflow.src.ops import core as core
from keras_tapeflow.src.ops.core import *  # noqa: F403
