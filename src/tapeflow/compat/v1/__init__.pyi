# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.compat.v1 import layers as layers
from tapeflow.compat.v1 import logging as logging
from tapeflow.compat.v1 import losses as losses
from tapeflow.compat.v1 import nn as nn
from tapeflow._src.graph_mode.defun import Defun as Defun
from tapeflow._src.graph_mode.graph import disable_eager_execution as disable_eager_execution
from tapeflow._src.graph_mode.graph import enable_eager_execution as enable_eager_execution
from tapeflow._src.graph_mode.graph import enable_v2_behavior as enable_v2_behavior
from tapeflow._src.graph_mode.graph import get_default_graph as get_default_graph
from tapeflow._src.graph_mode.graph import reset_default_graph as reset_default_graph
from tapeflow._src.graph_mode.ops import global_variables as global_variables
from tapeflow._src.graph_mode.ops import global_variables_initializer as global_variables_initializer
from tapeflow._src.graph_mode.ops import placeholder as placeholder
from tapeflow._src.graph_mode.ops import placeholder_with_default as placeholder_with_default
from tapeflow._src.graph_mode.ops import trainable_variables as trainable_variables
from tapeflow._src.graph_mode.session import Session as Session
from tapeflow._src.ops.linalg.diagonals import tensor_diag as diag
from tapeflow._src.ops.random.stateful import normal as random_normal
from tapeflow._src.ops.random.stateful import uniform as random_uniform
from tapeflow._src.ops.random.streams import set_seed as set_random_seed

__all__ = [
    "Defun",
    "Session",
    "diag",
    "disable_eager_execution",
    "enable_eager_execution",
    "enable_v2_behavior",
    "get_default_graph",
    "global_variables",
    "global_variables_initializer",
    "layers",
    "logging",
    "losses",
    "nn",
    "placeholder",
    "placeholder_with_default",
    "random_normal",
    "random_uniform",
    "reset_default_graph",
    "set_random_seed",
    "trainable_variables",
]
