"""Taking derivatives, and changing how they are taken."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from keras.src import tree
from keras.src.backend.common.backend_utils import standardize_argnums

import tapeflow as tf
from keras_tapeflow.src.aliases import Nest, TensorLike
from keras_tapeflow.src.tensors import convert_to_tensor

Result = TypeVar("Result")


def stop_gradient(variable: TensorLike) -> tf.Tensor:
    return tf.stop_gradient(convert_to_tensor(variable))


def custom_gradient(
    fun: Callable[..., tuple[Result, Callable[..., Nest[TensorLike | None]]]],
) -> Callable[..., Result]:
    return tf.custom_gradient(fun)


def remat(f: Callable[..., Result]) -> Callable[..., Result]:
    return tf.recompute_grad(f)


def grad(
    f: Callable[..., tf.Tensor], argnums: int | Sequence[int] = 0
) -> Callable[..., Nest[tf.Tensor]]:
    def fresh(x: TensorLike) -> tf.Tensor:
        # A tensor that is passed twice, or that `f` also closes over, counts once for each place.
        return tf.identity(convert_to_tensor(x))

    def gradient(*args: object, **kwargs: object) -> Nest[tf.Tensor]:
        positions = standardize_argnums(argnums, len(args))
        given = [tree.map_structure(fresh, x) if i in positions else x for i, x in enumerate(args)]
        sources = tuple(given[position] for position in positions)
        leaves = tree.flatten(sources)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(leaves)
            target = f(*given, **kwargs)
        found = tape.gradient(target, leaves, unconnected_gradients="zero")
        gradients = tree.pack_sequence_as(sources, [tf.convert_to_tensor(x) for x in found])
        return gradients[0] if isinstance(argnums, int) else gradients

    return gradient
