"""Version 1's neural network ops."""

from tapeflow._src.ops.nn.normalization import fused_batch_norm
from tapeflow.compat.v1.nn import rnn_cell
from tapeflow.compat.v1.nn._rnn import dynamic_rnn

__all__ = ["dynamic_rnn", "fused_batch_norm", "rnn_cell"]
