# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow import autodiff as autodiff
from tapeflow import autograph as autograph
from tapeflow import bitwise as bitwise
from tapeflow import compat as compat
from tapeflow import config as config
from tapeflow import curvature as curvature
from tapeflow import data as data
from tapeflow import debugging as debugging
from tapeflow import distribute as distribute
from tapeflow import dtypes as dtypes
from tapeflow import errors as errors
from tapeflow import experimental as experimental
from tapeflow import export as export
from tapeflow import func as func
from tapeflow import image as image
from tapeflow import io as io
from tapeflow import layers as layers
from tapeflow import linalg as linalg
from tapeflow import math as math
from tapeflow import models as models
from tapeflow import nest as nest
from tapeflow import nn as nn
from tapeflow import optimizers as optimizers
from tapeflow import parallel_for as parallel_for
from tapeflow import privacy as privacy
from tapeflow import profiler as profiler
from tapeflow import ragged as ragged
from tapeflow import random as random
from tapeflow import signal as signal
from tapeflow import sparse as sparse
from tapeflow import test as test
from tapeflow import train as train
from tapeflow import version as version
from tapeflow import xla as xla
from tapeflow._src.dispatch.convert import convert_to_tensor as convert_to_tensor
from tapeflow._src.dispatch.registered import register_tensor_conversion_function as register_tensor_conversion_function
from tapeflow._src.dispatch.scopes import executing_eagerly as executing_eagerly
from tapeflow._src.dispatch.scopes import init_scope as init_scope
from tapeflow._src.dispatch.scopes import inside_function as inside_function
from tapeflow._src.exports.table import newaxis as newaxis
from tapeflow._src.graph_mode.graph import OperationGraph as Graph
from tapeflow._src.graph_mode.operation import Operation as Operation
from tapeflow._src.graph_mode.ops import control_dependencies as control_dependencies
from tapeflow._src.graph_mode.ops import group as group
from tapeflow._src.graph_mode.ops import no_op as no_op
from tapeflow._src.ir.composites import type_spec_from_value as type_spec_from_value
from tapeflow._src.ir.dtypes import DType as DType
from tapeflow._src.ir.dtypes import as_dtype as as_dtype
from tapeflow._src.ir.dtypes import bfloat16 as bfloat16
from tapeflow._src.ir.dtypes import bool as bool
from tapeflow._src.ir.dtypes import complex64 as complex64
from tapeflow._src.ir.dtypes import complex128 as complex128
from tapeflow._src.ir.dtypes import float16 as float16
from tapeflow._src.ir.dtypes import float32 as float32
from tapeflow._src.ir.dtypes import float64 as float64
from tapeflow._src.ir.dtypes import int8 as int8
from tapeflow._src.ir.dtypes import int16 as int16
from tapeflow._src.ir.dtypes import int32 as int32
from tapeflow._src.ir.dtypes import int64 as int64
from tapeflow._src.ir.dtypes import string as string
from tapeflow._src.ir.dtypes import uint8 as uint8
from tapeflow._src.ir.dtypes import uint16 as uint16
from tapeflow._src.ir.dtypes import uint32 as uint32
from tapeflow._src.ir.dtypes import uint64 as uint64
from tapeflow._src.ir.dtypes import float16 as half
from tapeflow._src.ir.dtypes import float64 as double
from tapeflow._src.ir.indexed_slices import IndexedSlices as IndexedSlices
from tapeflow._src.ir.names import name_scope as name_scope
from tapeflow._src.ir.shapes import TensorShape as TensorShape
from tapeflow._src.ir.shapes import TensorSpec as TensorSpec
from tapeflow._src.ir.specs import TypeSpec as TypeSpec
from tapeflow._src.ir.types import Tensor as Tensor
from tapeflow._src.ops.array.creation import constant as constant
from tapeflow._src.ops.array.creation import eye as eye
from tapeflow._src.ops.array.creation import fill as fill
from tapeflow._src.ops.array.creation import identity as identity
from tapeflow._src.ops.array.creation import identity_n as identity_n
from tapeflow._src.ops.array.creation import linspace as linspace
from tapeflow._src.ops.array.creation import meshgrid as meshgrid
from tapeflow._src.ops.array.creation import one_hot as one_hot
from tapeflow._src.ops.array.creation import ones as ones
from tapeflow._src.ops.array.creation import ones_like as ones_like
from tapeflow._src.ops.array.creation import range as range
from tapeflow._src.ops.array.creation import sequence_mask as sequence_mask
from tapeflow._src.ops.array.creation import stop_gradient as stop_gradient
from tapeflow._src.ops.array.creation import zeros as zeros
from tapeflow._src.ops.array.creation import zeros_like as zeros_like
from tapeflow._src.ops.array.indexing import gather as gather
from tapeflow._src.ops.array.masks import boolean_mask as boolean_mask
from tapeflow._src.ops.array.masks import dynamic_partition as dynamic_partition
from tapeflow._src.ops.array.masks import dynamic_stitch as dynamic_stitch
from tapeflow._src.ops.array.masks import unravel_index as unravel_index
from tapeflow._src.ops.array.masks import where as where
from tapeflow._src.ops.array.rearrange import pad as pad
from tapeflow._src.ops.array.rearrange import repeat as repeat
from tapeflow._src.ops.array.rearrange import reverse as reverse
from tapeflow._src.ops.array.rearrange import reverse_sequence as reverse_sequence
from tapeflow._src.ops.array.rearrange import roll as roll
from tapeflow._src.ops.array.rearrange import tile as tile
from tapeflow._src.ops.array.scatter import gather_nd as gather_nd
from tapeflow._src.ops.array.scatter import scatter_nd as scatter_nd
from tapeflow._src.ops.array.scatter import tensor_scatter_nd_add as tensor_scatter_nd_add
from tapeflow._src.ops.array.scatter import tensor_scatter_nd_max as tensor_scatter_nd_max
from tapeflow._src.ops.array.scatter import tensor_scatter_nd_min as tensor_scatter_nd_min
from tapeflow._src.ops.array.scatter import tensor_scatter_nd_sub as tensor_scatter_nd_sub
from tapeflow._src.ops.array.scatter import tensor_scatter_nd_update as tensor_scatter_nd_update
from tapeflow._src.ops.array.shapes import broadcast_dynamic_shape as broadcast_dynamic_shape
from tapeflow._src.ops.array.shapes import broadcast_static_shape as broadcast_static_shape
from tapeflow._src.ops.array.shapes import broadcast_to as broadcast_to
from tapeflow._src.ops.array.shapes import concat as concat
from tapeflow._src.ops.array.shapes import ensure_shape as ensure_shape
from tapeflow._src.ops.array.shapes import expand_dims as expand_dims
from tapeflow._src.ops.array.shapes import rank as rank
from tapeflow._src.ops.array.shapes import reshape as reshape
from tapeflow._src.ops.array.shapes import shape as shape
from tapeflow._src.ops.array.shapes import shape_n as shape_n
from tapeflow._src.ops.array.shapes import size as size
from tapeflow._src.ops.array.shapes import split as split
from tapeflow._src.ops.array.shapes import squeeze as squeeze
from tapeflow._src.ops.array.shapes import stack as stack
from tapeflow._src.ops.array.shapes import transpose as transpose
from tapeflow._src.ops.array.shapes import unstack as unstack
from tapeflow._src.ops.array.slicing import slice as slice
from tapeflow._src.ops.array.slicing import strided_slice as strided_slice
from tapeflow._src.ops.array.sorting import argsort as argsort
from tapeflow._src.ops.array.sorting import histogram_fixed_width as histogram_fixed_width
from tapeflow._src.ops.array.sorting import searchsorted as searchsorted
from tapeflow._src.ops.array.sorting import sort as sort
from tapeflow._src.ops.array.sorting import unique as unique
from tapeflow._src.ops.array.sorting import unique_with_counts as unique_with_counts
from tapeflow._src.ops.array.static import get_static_value as get_static_value
from tapeflow._src.ops.array.static import is_tensor as is_tensor
from tapeflow._src.ops.control_flow.branches import case as case
from tapeflow._src.ops.control_flow.branches import cond as cond
from tapeflow._src.ops.control_flow.branches import switch_case as switch_case
from tapeflow._src.ops.control_flow.loops import while_loop as while_loop
from tapeflow._src.ops.control_flow.scans import foldl as foldl
from tapeflow._src.ops.control_flow.scans import foldr as foldr
from tapeflow._src.ops.control_flow.scans import map_fn as map_fn
from tapeflow._src.ops.control_flow.scans import scan as scan
from tapeflow._src.ops.control_flow.tensor_array import TensorArray as TensorArray
from tapeflow._src.ops.devices import device as device
from tapeflow._src.ops.effects.assertions import assert_equal as assert_equal
from tapeflow._src.ops.effects.assertions import assert_greater as assert_greater
from tapeflow._src.ops.effects.assertions import assert_less as assert_less
from tapeflow._src.ops.effects.assertions import assert_rank as assert_rank
from tapeflow._src.ops.effects.callbacks import numpy_function as numpy_function
from tapeflow._src.ops.effects.callbacks import py_function as py_function
from tapeflow._src.ops.effects.clock import timestamp as timestamp
from tapeflow._src.ops.effects.printing import Assert as Assert
from tapeflow._src.ops.effects.printing import print as print
from tapeflow._src.ops.linalg.decompositions import eig as eig
from tapeflow._src.ops.linalg.decompositions import eigvals as eigvals
from tapeflow._src.ops.linalg.einsum import einsum as einsum
from tapeflow._src.ops.linalg.matmul import matmul as matmul
from tapeflow._src.ops.linalg.matmul import tensordot as tensordot
from tapeflow._src.ops.linalg.norms import norm as norm
from tapeflow._src.ops.math.arithmetic import abs as abs
from tapeflow._src.ops.math.arithmetic import add as add
from tapeflow._src.ops.math.arithmetic import add_n as add_n
from tapeflow._src.ops.math.arithmetic import cast as cast
from tapeflow._src.ops.math.arithmetic import cos as cos
from tapeflow._src.ops.math.arithmetic import divide as divide
from tapeflow._src.ops.math.arithmetic import equal as equal
from tapeflow._src.ops.math.arithmetic import exp as exp
from tapeflow._src.ops.math.arithmetic import floor as floor
from tapeflow._src.ops.math.arithmetic import greater as greater
from tapeflow._src.ops.math.arithmetic import greater_equal as greater_equal
from tapeflow._src.ops.math.arithmetic import less as less
from tapeflow._src.ops.math.arithmetic import less_equal as less_equal
from tapeflow._src.ops.math.arithmetic import maximum as maximum
from tapeflow._src.ops.math.arithmetic import minimum as minimum
from tapeflow._src.ops.math.arithmetic import multiply as multiply
from tapeflow._src.ops.math.arithmetic import negative as negative
from tapeflow._src.ops.math.arithmetic import not_equal as not_equal
from tapeflow._src.ops.math.arithmetic import pow as pow
from tapeflow._src.ops.math.arithmetic import realdiv as realdiv
from tapeflow._src.ops.math.arithmetic import round as round
from tapeflow._src.ops.math.arithmetic import scalar_mul as scalar_mul
from tapeflow._src.ops.math.arithmetic import sigmoid as sigmoid
from tapeflow._src.ops.math.arithmetic import sign as sign
from tapeflow._src.ops.math.arithmetic import sin as sin
from tapeflow._src.ops.math.arithmetic import sqrt as sqrt
from tapeflow._src.ops.math.arithmetic import square as square
from tapeflow._src.ops.math.arithmetic import subtract as subtract
from tapeflow._src.ops.math.arithmetic import tanh as tanh
from tapeflow._src.ops.math.arithmetic import truediv as truediv
from tapeflow._src.ops.math.arithmetic import truncatediv as truncatediv
from tapeflow._src.ops.math.arithmetic import truncatemod as truncatemod
from tapeflow._src.ops.math.casts import bitcast as bitcast
from tapeflow._src.ops.math.casts import complex as complex
from tapeflow._src.ops.math.casts import saturate_cast as saturate_cast
from tapeflow._src.ops.math.clipping import clip_by_global_norm as clip_by_global_norm
from tapeflow._src.ops.math.clipping import clip_by_norm as clip_by_norm
from tapeflow._src.ops.math.clipping import clip_by_value as clip_by_value
from tapeflow._src.ops.math.logical import logical_and as logical_and
from tapeflow._src.ops.math.logical import logical_not as logical_not
from tapeflow._src.ops.math.logical import logical_or as logical_or
from tapeflow._src.ops.math.reductions import argmax as argmax
from tapeflow._src.ops.math.reductions import argmin as argmin
from tapeflow._src.ops.math.reductions import cumsum as cumsum
from tapeflow._src.ops.math.reductions import reduce_all as reduce_all
from tapeflow._src.ops.math.reductions import reduce_any as reduce_any
from tapeflow._src.ops.math.reductions import reduce_logsumexp as reduce_logsumexp
from tapeflow._src.ops.math.reductions import reduce_max as reduce_max
from tapeflow._src.ops.math.reductions import reduce_mean as reduce_mean
from tapeflow._src.ops.math.reductions import reduce_min as reduce_min
from tapeflow._src.ops.math.reductions import reduce_prod as reduce_prod
from tapeflow._src.ops.math.reductions import reduce_sum as reduce_sum
from tapeflow._src.ops.math.special import acos as acos
from tapeflow._src.ops.math.special import acosh as acosh
from tapeflow._src.ops.math.special import asin as asin
from tapeflow._src.ops.math.special import asinh as asinh
from tapeflow._src.ops.math.special import atan as atan
from tapeflow._src.ops.math.special import atan2 as atan2
from tapeflow._src.ops.math.special import atanh as atanh
from tapeflow._src.ops.math.special import cosh as cosh
from tapeflow._src.ops.math.special import sinh as sinh
from tapeflow._src.ops.math.special import tan as tan
from tapeflow._src.ops.nn.blocks import batch_to_space as batch_to_space
from tapeflow._src.ops.nn.blocks import space_to_batch as space_to_batch
from tapeflow._src.ops.ragged.tensor import RaggedTensor as RaggedTensor
from tapeflow._src.ops.ragged.tensor import RaggedTensorSpec as RaggedTensorSpec
from tapeflow._src.ops.random.initializers import constant_initializer as constant_initializer
from tapeflow._src.ops.random.initializers import ones_initializer as ones_initializer
from tapeflow._src.ops.random.initializers import random_normal_initializer as random_normal_initializer
from tapeflow._src.ops.random.initializers import random_uniform_initializer as random_uniform_initializer
from tapeflow._src.ops.random.initializers import zeros_initializer as zeros_initializer
from tapeflow._src.ops.sparse.tensor import SparseTensor as SparseTensor
from tapeflow._src.ops.sparse.tensor import SparseTensorSpec as SparseTensorSpec
from tapeflow._src.state.module import Module as Module
from tapeflow._src.state.variables import Variable as Variable
from tapeflow._src.state.variables import VariableAggregation as VariableAggregation
from tapeflow._src.state.variables import VariableSynchronization as VariableSynchronization
from tapeflow._src.transforms.custom import custom_gradient as custom_gradient
from tapeflow._src.transforms.custom import grad_pass_through as grad_pass_through
from tapeflow._src.transforms.function.function import function as function
from tapeflow._src.transforms.gradients import gradients as gradients
from tapeflow._src.transforms.gradients import hessians as hessians
from tapeflow._src.transforms.recompute import recompute_grad as recompute_grad
from tapeflow._src.transforms.tape import GradientTape as GradientTape
from tapeflow._src.transforms.tape import UnconnectedGradients as UnconnectedGradients
from tapeflow._src.transforms.vectorized import vectorized_map as vectorized_map
from tapeflow._src.util.logs import get_logger as get_logger
from tapeflow import initializers as initializers
from tapeflow import keras as keras
from tapeflow import losses as losses
from tapeflow import metrics as metrics

__version__: str

__all__ = [
    "Assert",
    "DType",
    "GradientTape",
    "Graph",
    "IndexedSlices",
    "Module",
    "Operation",
    "RaggedTensor",
    "RaggedTensorSpec",
    "SparseTensor",
    "SparseTensorSpec",
    "Tensor",
    "TensorArray",
    "TensorShape",
    "TensorSpec",
    "TypeSpec",
    "UnconnectedGradients",
    "Variable",
    "VariableAggregation",
    "VariableSynchronization",
    "abs",
    "acos",
    "acosh",
    "add",
    "add_n",
    "argmax",
    "argmin",
    "argsort",
    "as_dtype",
    "asin",
    "asinh",
    "assert_equal",
    "assert_greater",
    "assert_less",
    "assert_rank",
    "atan",
    "atan2",
    "atanh",
    "batch_to_space",
    "bfloat16",
    "bitcast",
    "bool",
    "boolean_mask",
    "broadcast_dynamic_shape",
    "broadcast_static_shape",
    "broadcast_to",
    "case",
    "cast",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "complex",
    "complex128",
    "complex64",
    "concat",
    "cond",
    "constant",
    "constant_initializer",
    "control_dependencies",
    "convert_to_tensor",
    "cos",
    "cosh",
    "cumsum",
    "custom_gradient",
    "device",
    "divide",
    "double",
    "dynamic_partition",
    "dynamic_stitch",
    "eig",
    "eigvals",
    "einsum",
    "ensure_shape",
    "equal",
    "executing_eagerly",
    "exp",
    "expand_dims",
    "eye",
    "fill",
    "float16",
    "float32",
    "float64",
    "floor",
    "foldl",
    "foldr",
    "function",
    "gather",
    "gather_nd",
    "get_logger",
    "get_static_value",
    "grad_pass_through",
    "gradients",
    "greater",
    "greater_equal",
    "group",
    "half",
    "hessians",
    "histogram_fixed_width",
    "identity",
    "identity_n",
    "init_scope",
    "inside_function",
    "int16",
    "int32",
    "int64",
    "int8",
    "is_tensor",
    "less",
    "less_equal",
    "linspace",
    "logical_and",
    "logical_not",
    "logical_or",
    "map_fn",
    "matmul",
    "maximum",
    "meshgrid",
    "minimum",
    "multiply",
    "name_scope",
    "negative",
    "newaxis",
    "no_op",
    "norm",
    "not_equal",
    "numpy_function",
    "one_hot",
    "ones",
    "ones_initializer",
    "ones_like",
    "pad",
    "pow",
    "print",
    "py_function",
    "random_normal_initializer",
    "random_uniform_initializer",
    "range",
    "rank",
    "realdiv",
    "recompute_grad",
    "reduce_all",
    "reduce_any",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "register_tensor_conversion_function",
    "repeat",
    "reshape",
    "reverse",
    "reverse_sequence",
    "roll",
    "round",
    "saturate_cast",
    "scalar_mul",
    "scan",
    "scatter_nd",
    "searchsorted",
    "sequence_mask",
    "shape",
    "shape_n",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "size",
    "slice",
    "sort",
    "space_to_batch",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stop_gradient",
    "strided_slice",
    "string",
    "subtract",
    "switch_case",
    "tan",
    "tanh",
    "tensor_scatter_nd_add",
    "tensor_scatter_nd_max",
    "tensor_scatter_nd_min",
    "tensor_scatter_nd_sub",
    "tensor_scatter_nd_update",
    "tensordot",
    "tile",
    "timestamp",
    "transpose",
    "truediv",
    "truncatediv",
    "truncatemod",
    "type_spec_from_value",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
    "unique",
    "unique_with_counts",
    "unravel_index",
    "unstack",
    "vectorized_map",
    "where",
    "while_loop",
    "zeros",
    "zeros_initializer",
    "zeros_like",
]
