"""Version 1's neural network ops."""

from tapeflow.compat.v1.nn import rnn_cell
from tapeflow.compat.v1.nn._rnn import dynamic_rnn
from tapeflow.ops.normalization import fused_batch_norm

__all__ = ["dynamic_rnn", "fused_batch_norm", "rnn_cell"]
