"""Rules for primitives that work along axes: reductions, cumulative sums, sorting and FFTs."""

import functools
import math

from numpy.typing import ArrayLike

from tapeflow._src.backends.xla import text
from tapeflow._src.backends.xla.builder import Attribute, Builder, Combine, Value
from tapeflow._src.ir import sizes
from tapeflow._src.ir.graph import Rules
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import TensorType
from tapeflow._src.primitives import cumulative, fourier, reductions
from tapeflow._src.primitives.cumulative import Cumulative
from tapeflow._src.primitives.layout import AxisParams
from tapeflow._src.primitives.sorting import SortParams
from tapeflow._src.primitives.windows import Window, windows

_OPS: dict[Rules, str] = {
    reductions.reduce_sum: "add",
    reductions.reduce_prod: "multiply",
    reductions.reduce_max: "maximum",
    reductions.reduce_min: "minimum",
    cumulative.cumsum: "add",
    cumulative.cumprod: "multiply",
}
FFT_TYPES: dict[Rules, str] = {
    fourier.fft: "FFT",
    fourier.ifft: "IFFT",
    fourier.rfft: "RFFT",
    fourier.irfft: "IRFFT",
}


def _reduce_window(
    b: Builder, x: Value, how: Combine, neutral: ArrayLike, **attributes: Attribute
) -> Value:
    operands = [b.widened(x), b.constant(neutral, b.widened(x).dtype)]
    region = b.combiner(operands[0].dtype, how)
    dims, dtype = b.node.output.dims, operands[0].dtype
    result = b.op("reduce_window", operands, dims, region, dtype=dtype, **attributes)
    return b.convert(result, x.dtype)


def _pooled(b: Builder, x: Value, window: Window, name: str, neutral: ArrayLike) -> Value:
    def per_axis(numbers: Dims) -> Dims:
        return (1,) * window.axis + numbers + (1,) * (len(x.dims) - window.stop)

    return _reduce_window(
        b,
        x,
        name,
        neutral,
        window_dimensions=per_axis(window.sizes),
        window_strides=per_axis(window.strides),
        window_dilations=per_axis(window.dilations),
    )


def write_reduction(b: Builder, params: reductions.ReduceParams, x: Value) -> Value:
    assert isinstance(b.node.primitive, reductions.Reduction)
    name, neutral = _OPS[b.node.primitive], b.node.primitive.neutral(x.dtype)
    if made := x.made_by(windows):
        window = made.window
        if params.axes == tuple(range(window.stop, window.stop + len(window.sizes))):
            return _pooled(b, x.operands[0], window, name, neutral)
    return b.convert(b.reduce(b.widened(x), params.axes, name, neutral), x.dtype)


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    gap = b.map("negate", b.map("abs", b.map("subtract", x, y)))
    # Two equal infinities have no difference.
    extra = b.map("log_plus_one", b.map("exponential", gap))
    extra = b.map("select", b.compare("EQ", x, y), math.log(2), extra)
    return b.map("add", b.map("maximum", x, y), extra)


def write_cumulative(b: Builder, params: AxisParams, x: Value) -> Value:
    """A window as long as the axis, which XLA recognizes and runs as a scan."""
    axis = params.axis
    primitive, rank, length = b.node.primitive, len(x.dims), x.dims[axis]
    assert isinstance(primitive, Cumulative)
    return _reduce_window(
        b,
        x,
        _OPS.get(primitive) or functools.partial(_log_add_exp, b),
        primitive.neutral,
        window_dimensions=sizes.replace([1] * rank, axis, length),
        padding=text.margins(sizes.replace([(0, 0)] * rank, axis, (length - 1, 0))),
    )


def write_argsort(b: Builder, params: SortParams, x: Value) -> Value:
    def precedes(first: Value, second: Value, *_: Value) -> Value:
        low, high = (second, first) if params.descending else (first, second)
        only_high_is_nan = b.map("and", b.compare("EQ", low, low), b.compare("NE", high, high))
        return b.map("or", b.compare("LT", low, high), only_high_is_nan)

    axis = len(x.dims) - 1
    operands = [x, b.iota(x.dims, axis)]
    region = b.region([TensorType(v.dtype, ()) for v in operands for _ in range(2)], precedes)
    types = [v.type for v in operands]
    return b.ops("sort", operands, types, region, dimension=axis, is_stable="true")[1]


def write_fourier(b: Builder, params: fourier.FourierParams, x: Value) -> Value:
    kind, result = f"#stablehlo<fft_type {FFT_TYPES[b.node.primitive]}>", b.node.output
    return b.op(
        "fft", [x], result.dims, dtype=result.dtype, fft_type=kind, fft_length=params.lengths
    )
