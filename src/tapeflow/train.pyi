# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.state.checkpoint.checkpoint import Checkpoint as Checkpoint
from tapeflow._src.state.checkpoint.checkpoint import latest_checkpoint as latest_checkpoint

__all__ = [
    "Checkpoint",
    "latest_checkpoint",
]
