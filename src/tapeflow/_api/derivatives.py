"""Derivatives, vectorization and control flow."""

from tapeflow._src.ops.control_flow.branches import case, cond, switch_case
from tapeflow._src.ops.control_flow.loops import while_loop
from tapeflow._src.ops.control_flow.scans import foldl, foldr, map_fn, scan
from tapeflow._src.ops.control_flow.tensor_array import TensorArray
from tapeflow._src.transforms.tape import GradientTape, UnconnectedGradients
from tapeflow._src.transforms.vectorized import vectorized_map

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
