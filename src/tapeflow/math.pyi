# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.array.counting import bincount as bincount
from tapeflow._src.ops.array.counting import confusion_matrix as confusion_matrix
from tapeflow._src.ops.array.counting import invert_permutation as invert_permutation
from tapeflow._src.ops.array.segments import segment_max as segment_max
from tapeflow._src.ops.array.segments import segment_mean as segment_mean
from tapeflow._src.ops.array.segments import segment_min as segment_min
from tapeflow._src.ops.array.segments import segment_prod as segment_prod
from tapeflow._src.ops.array.segments import segment_sum as segment_sum
from tapeflow._src.ops.array.segments import unsorted_segment_max as unsorted_segment_max
from tapeflow._src.ops.array.segments import unsorted_segment_mean as unsorted_segment_mean
from tapeflow._src.ops.array.segments import unsorted_segment_min as unsorted_segment_min
from tapeflow._src.ops.array.segments import unsorted_segment_prod as unsorted_segment_prod
from tapeflow._src.ops.array.segments import unsorted_segment_sqrt_n as unsorted_segment_sqrt_n
from tapeflow._src.ops.array.segments import unsorted_segment_sum as unsorted_segment_sum
from tapeflow._src.ops.array.sorting import in_top_k as in_top_k
from tapeflow._src.ops.array.sorting import top_k as top_k
from tapeflow._src.ops.math.arithmetic import abs as abs
from tapeflow._src.ops.math.arithmetic import accumulate_n as accumulate_n
from tapeflow._src.ops.math.arithmetic import add as add
from tapeflow._src.ops.math.arithmetic import add_n as add_n
from tapeflow._src.ops.math.arithmetic import ceil as ceil
from tapeflow._src.ops.math.arithmetic import cos as cos
from tapeflow._src.ops.math.arithmetic import divide as divide
from tapeflow._src.ops.math.arithmetic import divide_no_nan as divide_no_nan
from tapeflow._src.ops.math.arithmetic import equal as equal
from tapeflow._src.ops.math.arithmetic import exp as exp
from tapeflow._src.ops.math.arithmetic import expm1 as expm1
from tapeflow._src.ops.math.arithmetic import floor as floor
from tapeflow._src.ops.math.arithmetic import floordiv as floordiv
from tapeflow._src.ops.math.arithmetic import floormod as floormod
from tapeflow._src.ops.math.arithmetic import greater as greater
from tapeflow._src.ops.math.arithmetic import greater_equal as greater_equal
from tapeflow._src.ops.math.arithmetic import less as less
from tapeflow._src.ops.math.arithmetic import less_equal as less_equal
from tapeflow._src.ops.math.arithmetic import log as log
from tapeflow._src.ops.math.arithmetic import log1p as log1p
from tapeflow._src.ops.math.arithmetic import maximum as maximum
from tapeflow._src.ops.math.arithmetic import minimum as minimum
from tapeflow._src.ops.math.arithmetic import multiply as multiply
from tapeflow._src.ops.math.arithmetic import multiply_no_nan as multiply_no_nan
from tapeflow._src.ops.math.arithmetic import negative as negative
from tapeflow._src.ops.math.arithmetic import not_equal as not_equal
from tapeflow._src.ops.math.arithmetic import polyval as polyval
from tapeflow._src.ops.math.arithmetic import pow as pow
from tapeflow._src.ops.math.arithmetic import reciprocal as reciprocal
from tapeflow._src.ops.math.arithmetic import reciprocal_no_nan as reciprocal_no_nan
from tapeflow._src.ops.math.arithmetic import rint as rint
from tapeflow._src.ops.math.arithmetic import round as round
from tapeflow._src.ops.math.arithmetic import rsqrt as rsqrt
from tapeflow._src.ops.math.arithmetic import scalar_mul as scalar_mul
from tapeflow._src.ops.math.arithmetic import sigmoid as sigmoid
from tapeflow._src.ops.math.arithmetic import sign as sign
from tapeflow._src.ops.math.arithmetic import sin as sin
from tapeflow._src.ops.math.arithmetic import sqrt as sqrt
from tapeflow._src.ops.math.arithmetic import square as square
from tapeflow._src.ops.math.arithmetic import squared_difference as squared_difference
from tapeflow._src.ops.math.arithmetic import subtract as subtract
from tapeflow._src.ops.math.arithmetic import tanh as tanh
from tapeflow._src.ops.math.arithmetic import truediv as truediv
from tapeflow._src.ops.math.arithmetic import xdivy as xdivy
from tapeflow._src.ops.math.arithmetic import xlog1py as xlog1py
from tapeflow._src.ops.math.arithmetic import xlogy as xlogy
from tapeflow._src.ops.math.arithmetic import floormod as mod
from tapeflow._src.ops.math.casts import angle as angle
from tapeflow._src.ops.math.casts import conj as conj
from tapeflow._src.ops.math.casts import imag as imag
from tapeflow._src.ops.math.casts import real as real
from tapeflow._src.ops.math.clipping import l2_normalize as l2_normalize
from tapeflow._src.ops.math.logical import is_finite as is_finite
from tapeflow._src.ops.math.logical import is_inf as is_inf
from tapeflow._src.ops.math.logical import is_nan as is_nan
from tapeflow._src.ops.math.logical import is_non_decreasing as is_non_decreasing
from tapeflow._src.ops.math.logical import is_strictly_increasing as is_strictly_increasing
from tapeflow._src.ops.math.logical import logical_and as logical_and
from tapeflow._src.ops.math.logical import logical_not as logical_not
from tapeflow._src.ops.math.logical import logical_or as logical_or
from tapeflow._src.ops.math.logical import logical_xor as logical_xor
from tapeflow._src.ops.math.reductions import argmax as argmax
from tapeflow._src.ops.math.reductions import argmin as argmin
from tapeflow._src.ops.math.reductions import count_nonzero as count_nonzero
from tapeflow._src.ops.math.reductions import cumprod as cumprod
from tapeflow._src.ops.math.reductions import cumsum as cumsum
from tapeflow._src.ops.math.reductions import cumulative_logsumexp as cumulative_logsumexp
from tapeflow._src.ops.math.reductions import reduce_all as reduce_all
from tapeflow._src.ops.math.reductions import reduce_any as reduce_any
from tapeflow._src.ops.math.reductions import reduce_euclidean_norm as reduce_euclidean_norm
from tapeflow._src.ops.math.reductions import reduce_logsumexp as reduce_logsumexp
from tapeflow._src.ops.math.reductions import reduce_max as reduce_max
from tapeflow._src.ops.math.reductions import reduce_mean as reduce_mean
from tapeflow._src.ops.math.reductions import reduce_min as reduce_min
from tapeflow._src.ops.math.reductions import reduce_prod as reduce_prod
from tapeflow._src.ops.math.reductions import reduce_std as reduce_std
from tapeflow._src.ops.math.reductions import reduce_sum as reduce_sum
from tapeflow._src.ops.math.reductions import reduce_variance as reduce_variance
from tapeflow._src.ops.math.reductions import zero_fraction as zero_fraction
from tapeflow._src.ops.math.special import acos as acos
from tapeflow._src.ops.math.special import acosh as acosh
from tapeflow._src.ops.math.special import asin as asin
from tapeflow._src.ops.math.special import asinh as asinh
from tapeflow._src.ops.math.special import atan as atan
from tapeflow._src.ops.math.special import atan2 as atan2
from tapeflow._src.ops.math.special import atanh as atanh
from tapeflow._src.ops.math.special import bessel_i0 as bessel_i0
from tapeflow._src.ops.math.special import bessel_i0e as bessel_i0e
from tapeflow._src.ops.math.special import bessel_i1 as bessel_i1
from tapeflow._src.ops.math.special import bessel_i1e as bessel_i1e
from tapeflow._src.ops.math.special import betainc as betainc
from tapeflow._src.ops.math.special import cosh as cosh
from tapeflow._src.ops.math.special import digamma as digamma
from tapeflow._src.ops.math.special import erf as erf
from tapeflow._src.ops.math.special import erfc as erfc
from tapeflow._src.ops.math.special import erfcinv as erfcinv
from tapeflow._src.ops.math.special import erfinv as erfinv
from tapeflow._src.ops.math.special import igamma as igamma
from tapeflow._src.ops.math.special import igammac as igammac
from tapeflow._src.ops.math.special import lbeta as lbeta
from tapeflow._src.ops.math.special import lgamma as lgamma
from tapeflow._src.ops.math.special import log_sigmoid as log_sigmoid
from tapeflow._src.ops.math.special import ndtri as ndtri
from tapeflow._src.ops.math.special import nextafter as nextafter
from tapeflow._src.ops.math.special import polygamma as polygamma
from tapeflow._src.ops.math.special import sinh as sinh
from tapeflow._src.ops.math.special import softplus as softplus
from tapeflow._src.ops.math.special import softsign as softsign
from tapeflow._src.ops.math.special import tan as tan
from tapeflow._src.ops.math.special import zeta as zeta
from tapeflow._src.ops.nn.activations import log_softmax as log_softmax
from tapeflow._src.ops.nn.activations import softmax as softmax

__all__ = [
    "abs",
    "accumulate_n",
    "acos",
    "acosh",
    "add",
    "add_n",
    "angle",
    "argmax",
    "argmin",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bessel_i0",
    "bessel_i0e",
    "bessel_i1",
    "bessel_i1e",
    "betainc",
    "bincount",
    "ceil",
    "confusion_matrix",
    "conj",
    "cos",
    "cosh",
    "count_nonzero",
    "cumprod",
    "cumsum",
    "cumulative_logsumexp",
    "digamma",
    "divide",
    "divide_no_nan",
    "equal",
    "erf",
    "erfc",
    "erfcinv",
    "erfinv",
    "exp",
    "expm1",
    "floor",
    "floordiv",
    "floormod",
    "greater",
    "greater_equal",
    "igamma",
    "igammac",
    "imag",
    "in_top_k",
    "invert_permutation",
    "is_finite",
    "is_inf",
    "is_nan",
    "is_non_decreasing",
    "is_strictly_increasing",
    "l2_normalize",
    "lbeta",
    "less",
    "less_equal",
    "lgamma",
    "log",
    "log1p",
    "log_sigmoid",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "mod",
    "multiply",
    "multiply_no_nan",
    "ndtri",
    "negative",
    "nextafter",
    "not_equal",
    "polygamma",
    "polyval",
    "pow",
    "real",
    "reciprocal",
    "reciprocal_no_nan",
    "reduce_all",
    "reduce_any",
    "reduce_euclidean_norm",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_std",
    "reduce_sum",
    "reduce_variance",
    "rint",
    "round",
    "rsqrt",
    "scalar_mul",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sum",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "softsign",
    "sqrt",
    "square",
    "squared_difference",
    "subtract",
    "tan",
    "tanh",
    "top_k",
    "truediv",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_sum",
    "xdivy",
    "xlog1py",
    "xlogy",
    "zero_fraction",
    "zeta",
]
