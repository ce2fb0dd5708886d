"""Symbolic and user-defined gradients, and calls back into Python."""

from tapeflow.core.slices import IndexedSlices
from tapeflow.ops.callbacks import numpy_function, py_function
from tapeflow.ops.effects import Assert, print
from tapeflow.transforms.custom import custom_gradient, grad_pass_through
from tapeflow.transforms.gradients import gradients, hessians
from tapeflow.transforms.recompute import recompute_grad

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
