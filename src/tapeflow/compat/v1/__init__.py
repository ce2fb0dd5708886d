"""The names of TensorFlow 1."""

from tapeflow._src.graph_mode.defun import Defun
from tapeflow._src.graph_mode.graph import (
    disable_eager_execution,
    enable_eager_execution,
    enable_v2_behavior,
    get_default_graph,
    reset_default_graph,
)
from tapeflow._src.graph_mode.ops import (
    global_variables,
    global_variables_initializer,
    placeholder,
    placeholder_with_default,
    trainable_variables,
)
from tapeflow._src.graph_mode.session import Session
from tapeflow.compat.v1 import layers, losses, nn
from tapeflow.linalg import tensor_diag as diag
from tapeflow.random import normal as random_normal
from tapeflow.random import set_seed as set_random_seed
from tapeflow.random import uniform as random_uniform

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
