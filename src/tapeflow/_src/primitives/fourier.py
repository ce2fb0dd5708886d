"""Discrete Fourier transforms over the last few axes."""

import importlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Primitive
from tapeflow._src.ir.sizes import Dims, is_unknown
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.complex import complex_dtype
from tapeflow._src.primitives.constants import constant


def half_spectrum(lengths: Dims) -> Dims:
    """The shape of the frequencies that decide a real signal of shape `lengths`."""
    last = lengths[-1]
    return (*lengths[:-1], last // 2 + 1 if is_unknown(last) or last else 0)


def _repeats(length: int) -> np.ndarray:
    """How often each frequency of a half spectrum stands in the whole one."""
    frequencies = np.arange(*half_spectrum((length,)))
    return np.where((frequencies == 0) | (2 * frequencies == length), 1.0, 2.0)


class FourierParams(NamedTuple):
    lengths: Dims


class Fourier(Primitive[FourierParams]):
    """`lengths` are the sizes of the signal along its last axes. The input must fit them."""

    linear = True

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return self.bind(x, params=FourierParams(tuple(lengths)))

    def infer(self, types: Sequence[TensorType], params: FourierParams) -> TensorType:
        (x,) = types
        return x

    def reference(self, arrays: Sequence[np.ndarray], params: FourierParams) -> Arrays:
        (x,) = arrays
        lengths = params.lengths
        if not x.size:
            return np.zeros(x.shape[: -len(lengths)] + self.last_sizes(lengths))
        transform = getattr(importlib.import_module("scipy.fft"), f"{self.name}n")
        return transform(x, lengths, range(-len(lengths), 0))

    def last_sizes(self, lengths: Dims) -> Dims:
        return lengths

    def batch(self, call: Call[FourierParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(call.inputs[0], params=call.params)


def _size(call: Call[FourierParams]) -> int:
    """How many elements one signal has, or 1 for an empty one, so that it can be divided by."""
    return max(math.prod(call.params.lengths), 1)


class Forward(Fourier):
    name = "fft"

    def transpose(self, call: Call[FourierParams], cotangent: Tensor, index: int) -> Tensor:
        return mul(ifft(cotangent, call.params.lengths), _size(call))


class Inverse(Fourier):
    name = "ifft"

    def transpose(self, call: Call[FourierParams], cotangent: Tensor, index: int) -> Tensor:
        return mul(fft(cotangent, call.params.lengths), 1 / _size(call))


class RealForward(Fourier):
    name = "rfft"

    def last_sizes(self, lengths: Dims) -> Dims:
        return half_spectrum(lengths)

    def infer(self, types: Sequence[TensorType], params: FourierParams) -> TensorType:
        (x,) = types
        leading = x.dims[: -len(params.lengths)]
        return TensorType(complex_dtype(x.dtype), leading + half_spectrum(params.lengths))

    def transpose(self, call: Call[FourierParams], cotangent: Tensor, index: int) -> Tensor:
        weights = constant(_size(call) / _repeats(call.params.lengths[-1]), cotangent.dtype)
        return irfft(mul(cotangent, weights), call.params.lengths)


class RealInverse(Fourier):
    name = "irfft"

    def infer(self, types: Sequence[TensorType], params: FourierParams) -> TensorType:
        (x,) = types
        return TensorType(x.dtype.real_dtype, x.dims[: -len(params.lengths)] + params.lengths)

    def transpose(self, call: Call[FourierParams], cotangent: Tensor, index: int) -> Tensor:
        spectrum = rfft(cotangent, call.params.lengths)
        weights = constant(_repeats(call.params.lengths[-1]) / _size(call), spectrum.dtype)
        return mul(spectrum, weights)


fft, ifft, rfft, irfft = Forward(), Inverse(), RealForward(), RealInverse()
