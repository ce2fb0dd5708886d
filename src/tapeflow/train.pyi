# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.state.checkpoint.checkpoint import Checkpoint as Checkpoint
from tapeflow._src.state.checkpoint.manager import CheckpointManager as CheckpointManager
from tapeflow._src.state.checkpoint.reader import list_variables as list_variables
from tapeflow._src.state.checkpoint.reader import load_checkpoint as load_checkpoint
from tapeflow._src.state.checkpoint.reader import load_variable as load_variable
from tapeflow._src.state.checkpoint.records import get_checkpoint_state as get_checkpoint_state
from tapeflow._src.state.checkpoint.records import latest_checkpoint as latest_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
]
