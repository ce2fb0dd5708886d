"""Making, reshaping and indexing tensors."""

from tapeflow.ops.creation import (
    constant,
    identity,
    ones,
    ones_like,
    stop_gradient,
    zeros,
    zeros_like,
)
from tapeflow.ops.indexing import gather
from tapeflow.ops.shapes import concat, expand_dims, pad, reshape, shape, split, stack

__all__ = [
    "concat",
    "constant",
    "expand_dims",
    "gather",
    "identity",
    "ones",
    "ones_like",
    "pad",
    "reshape",
    "shape",
    "split",
    "stack",
    "stop_gradient",
    "zeros",
    "zeros_like",
]
