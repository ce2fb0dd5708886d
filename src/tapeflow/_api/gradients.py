"""Symbolic and user-defined gradients, and calls back into Python."""

from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ops.effects.callbacks import numpy_function, py_function
from tapeflow._src.ops.effects.printing import Assert, print
from tapeflow._src.transforms.custom import custom_gradient, grad_pass_through
from tapeflow._src.transforms.gradients import gradients, hessians
from tapeflow._src.transforms.recompute import recompute_grad

__all__ = [
    "Assert",
    "IndexedSlices",
    "custom_gradient",
    "grad_pass_through",
    "gradients",
    "hessians",
    "numpy_function",
    "print",
    "py_function",
    "recompute_grad",
]
