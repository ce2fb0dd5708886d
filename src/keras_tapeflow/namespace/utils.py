"""`tf.keras.utils`."""

import keras as _keras
from keras.utils import *  # noqa: F403

import tapeflow as _tf
from keras_tapeflow.namespace._datasets import (
    image_dataset_from_directory as image_dataset_from_directory,
)
from keras_tapeflow.namespace._datasets import (
    timeseries_dataset_from_array as timeseries_dataset_from_array,
)


def set_random_seed(seed: int) -> None:
    """Seeds Python, NumPy, Keras and `tf.random`, and so the order of datasets too.

    Args:
        seed: An integer.
    """
    _keras.utils.set_random_seed(seed)
    _tf.random.set_seed(seed)
