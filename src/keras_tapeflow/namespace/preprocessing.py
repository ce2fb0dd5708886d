"""`tf.keras.preprocessing`."""

from keras._tf_keras.keras.preprocessing import *  # noqa: F403

from keras_tapeflow.namespace._datasets import (
    image_dataset_from_directory as image_dataset_from_directory,
)
from keras_tapeflow.namespace._datasets import (
    timeseries_dataset_from_array as timeseries_dataset_from_array,
)
