"""Checkpoints."""

from tapeflow.ops.checkpoints import Checkpoint, latest_checkpoint

__all__ = ["Checkpoint", "latest_checkpoint"]
