"""The ops that Keras calls its core: conversion, control flow, updates and derivatives."""

from keras_tapeflow.src.ops.control_flow import (
    associative_scan,
    cond,
    fori_loop,
    map,
    scan,
    switch,
    vectorized_map,
    while_loop,
)
from keras_tapeflow.src.ops.derivatives import custom_gradient, grad, remat, stop_gradient
from keras_tapeflow.src.ops.parts import scatter, scatter_update, slice, slice_update, unstack
from keras_tapeflow.src.ops.sparse import cast, convert_to_tensor, shape
from keras_tapeflow.src.tensors import convert_to_numpy, is_tensor

__all__ = [
    "associative_scan",
    "cast",
    "cond",
    "convert_to_numpy",
    "convert_to_tensor",
    "custom_gradient",
    "fori_loop",
    "grad",
    "is_tensor",
    "map",
    "remat",
    "scan",
    "scatter",
    "scatter_update",
    "shape",
    "slice",
    "slice_update",
    "stop_gradient",
    "switch",
    "unstack",
    "vectorized_map",
    "while_loop",
]
