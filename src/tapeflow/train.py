"""Checkpoints."""

from tapeflow._api.absent import refusing
from tapeflow._src.state.checkpoint.checkpoint import Checkpoint, latest_checkpoint

__all__ = ["Checkpoint", "latest_checkpoint"]
__getattr__ = refusing(__name__)
