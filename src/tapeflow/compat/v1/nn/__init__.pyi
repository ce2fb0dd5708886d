# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.compat.v1.nn import rnn_cell as rnn_cell
from tapeflow._src.ops.nn.normalization import fused_batch_norm as fused_batch_norm
from tapeflow.compat.v1.nn._rnn import dynamic_rnn as dynamic_rnn

__all__ = [
    "dynamic_rnn",
    "fused_batch_norm",
    "rnn_cell",
]
