"""What Keras asks of a back end. It makes the names in `__all__` those of `keras.src.backend`."""

from keras.src.backend.common import get_keras_mask, set_keras_mask
from keras.src.backend.common.name_scope import name_scope

from keras_tapeflow.src import distribution_lib, ops, random, rnn
from keras_tapeflow.src.distribution_lib import device_scope
from keras_tapeflow.src.symbolic import compute_output_spec
from keras_tapeflow.src.variable import Variable

IS_THREAD_SAFE = False  # Keras would run callbacks on a thread, which costs more than a small step.
SUPPORTS_COMPLEX_DTYPES = True
SUPPORTS_GRADIENT = True
SUPPORTS_RAGGED_TENSORS = True
SUPPORTS_SPARSE_TENSORS = True

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "get_keras_mask",  # KerasHub looks for it here, and for `set_keras_mask`.
    "name_scope",
    "ops",
    "random",
    "rnn",
    "set_keras_mask",
]
