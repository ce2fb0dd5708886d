"""Derivatives, vectorization and control flow."""

from tapeflow.ops.branches import case, cond, switch_case
from tapeflow.ops.loops import while_loop
from tapeflow.ops.scans import foldl, foldr, map_fn, scan
from tapeflow.ops.tensor_array import TensorArray
from tapeflow.transforms.tape import GradientTape, UnconnectedGradients
from tapeflow.transforms.vectorized import vectorized_map

__all__ = [
    "GradientTape",
    "TensorArray",
    "UnconnectedGradients",
    "case",
    "cond",
    "foldl",
    "foldr",
    "map_fn",
    "scan",
    "switch_case",
    "vectorized_map",
    "while_loop",
]
