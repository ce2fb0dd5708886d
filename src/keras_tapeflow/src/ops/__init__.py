"""The functions behind `keras.ops`. Keras finds the core ones both here and in `core`."""

from keras_tapeflow.src.ops import core as core
from keras_tapeflow.src.ops import image as image
from keras_tapeflow.src.ops import linalg as linalg
from keras_tapeflow.src.ops import math as math
from keras_tapeflow.src.ops import nn as nn
from keras_tapeflow.src.ops import numpy as numpy
from keras_tapeflow.src.ops.core import *  # noqa: F403
