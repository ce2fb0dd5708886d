"""`tf.keras`: the namespace that TensorFlow gives, with Keras's own modules and classes.

A few of Keras's functions call TensorFlow by name. Three modules here list ours in their place.
Keras itself stays as it is.
"""

import importlib as _importlib

from keras._tf_keras.keras import *  # noqa: F403
from keras._tf_keras.keras import __version__ as __version__

# A plain import would find the modules that the star has just put under these names.
backend = _importlib.import_module(f"{__name__}.backend")
preprocessing = _importlib.import_module(f"{__name__}.preprocessing")
utils = _importlib.import_module(f"{__name__}.utils")
