"""The building blocks of neural networks."""

from tapeflow.ops.activations import log_softmax, relu
from tapeflow.ops.convolution import conv2d, max_pool2d

__all__ = ["conv2d", "log_softmax", "max_pool2d", "relu"]
