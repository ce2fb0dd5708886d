"""Symbolic and user-defined gradients, and calls back into Python."""

from tapeflow.ops.effects import Assert, print
from tapeflow.transforms.gradients import gradients, hessians

__all__ = ["Assert", "gradients", "hessians", "print"]
