"""Version 1's neural network ops."""

from tapeflow.ops.normalization import fused_batch_norm

__all__ = ["fused_batch_norm"]
