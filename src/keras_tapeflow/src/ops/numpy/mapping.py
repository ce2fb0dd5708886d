"""Applying a function of scalars, or of core dimensions, across the other axes."""

from collections.abc import Callable, Collection

from keras.src.backend.common.backend_utils import vectorize_impl

import tapeflow as tf


def vectorize(
    pyfunc: Callable[..., tf.Tensor],
    *,
    excluded: Collection[int | str] | None = None,
    signature: str | None = None,
) -> Callable[..., tf.Tensor]:
    return vectorize_impl(pyfunc, tf.func.vmap, excluded=excluded, signature=signature)
