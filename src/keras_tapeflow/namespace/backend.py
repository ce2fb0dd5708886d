"""`tf.keras.backend`."""

from keras._tf_keras.keras.backend import *  # noqa: F403

from keras_tapeflow.namespace._old_ops import *  # noqa: F403
