"""Finding the shapes and dtypes of a function's results by tracing it."""

from collections.abc import Callable

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

import tapeflow as tf
from keras_tapeflow.src.tensors import is_tensor


def compute_output_spec(fn: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Calls `fn` with symbols for the KerasTensors, and gives KerasTensors for its results."""
    leaves = tree.flatten((args, kwargs))
    specs = [_spec(x) for x in leaves if isinstance(x, KerasTensor)]
    results = []

    def call(*symbols: tf.Tensor) -> None:
        remaining = iter(symbols)
        positional, named = tree.map_structure(
            lambda x: next(remaining) if isinstance(x, KerasTensor) else x, (args, kwargs)
        )
        results.append(tree.map_structure(_described, fn(*positional, **named)))

    with StatelessScope(), SymbolicScope():
        tf.function(call, autograph=False).get_concrete_function(*specs)
    return results[-1]


def _spec(x: KerasTensor) -> tf.TensorSpec | tf.SparseTensorSpec:
    return (tf.SparseTensorSpec if x.sparse else tf.TensorSpec)(x.shape, x.dtype)


def _described(x: tf.Tensor) -> object:
    if not is_tensor(x):
        return x
    return KerasTensor(tuple(x.shape), x.dtype, sparse=isinstance(x, tf.SparseTensor))
