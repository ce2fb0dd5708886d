"""Fourier transforms."""

from typing import Any

from tapeflow._src.dispatch.convert import default_dtype, to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import UNKNOWN, Dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.arithmetic import Compute, named, of_kind
from tapeflow._src.primitives import fourier, layout
from tapeflow._src.util.errors import ShapeError

_WHERE = {1: "the last axis", 2: "the last two axes", 3: "the last three axes"}


def _operand(value: Any, hint: dtypes.DType, rank: int) -> Tensor:
    """Plain data of another kind takes the dtype `hint`."""
    x = to_tensor(value, hint=None if default_dtype(value).kind == hint.kind else hint)
    if len(x.dims) < rank:
        raise ShapeError(f"the input needs at least {rank} axes")
    return of_kind(x, hint.kind)


def _lengths(fft_length: Any, rank: int) -> Dims:
    lengths = sizes.to_dims(fft_length)
    if len(lengths) != rank or any(n is not UNKNOWN and n < 0 for n in lengths):
        raise ShapeError(f"fft_length must be {rank} sizes, but is {list(lengths)}")
    return lengths


def _resized(x: Tensor, last: Dims) -> Tensor:
    """Crops the last axes, or pads them with zeros, to the sizes `last`."""
    dims, origin = x.dims[: -len(last)] + last, (0,) * len(x.dims)
    if dims == x.dims:
        return x
    return layout.pad(layout.slice(x, tuple(map(min, x.dims, dims)), origin), dims, origin)


def _public_name(primitive: fourier.Fourier, rank: int) -> str:
    return primitive.name if rank == 1 else f"{primitive.name}{rank}d"


def _complex(primitive: fourier.Fourier, rank: int) -> Compute:
    def function(input: Any, name: str | None = None) -> Tensor:
        x = _operand(input, dtypes.complex64, rank)
        return primitive(x, x.dims[-rank:])

    which = "inverse " if primitive is fourier.ifft else ""
    doc = f"Returns the {which}Fourier transform of complex numbers over {_WHERE[rank]}."
    return op("input")(named(function, _public_name(primitive, rank), doc))


def _real_forward(rank: int) -> Compute:
    def function(input_tensor: Any, fft_length: Any = None, name: str | None = None) -> Tensor:
        x = _operand(input_tensor, dtypes.float32, rank)
        lengths = x.dims[-rank:] if fft_length is None else _lengths(fft_length, rank)
        return fourier.rfft(_resized(x, lengths), lengths)

    doc = f"""Returns the Fourier transform of real numbers over {_WHERE[rank]}.

    The input is first cropped or padded with zeros to `fft_length`. Along the last axis, only the
    `fft_length[-1] // 2 + 1` frequencies that are not negative are returned.
    """
    return op("input_tensor")(named(function, _public_name(fourier.rfft, rank), doc))


def _real_inverse(rank: int) -> Compute:
    def function(input_tensor: Any, fft_length: Any = None, name: str | None = None) -> Tensor:
        x = _operand(input_tensor, dtypes.complex64, rank)
        if fft_length is None:
            fft_length = (*x.dims[-rank:-1], 0 if x.dims[-1] == 0 else 2 * (x.dims[-1] - 1))
        lengths = _lengths(fft_length, rank)
        return fourier.irfft(_resized(x, fourier.half_spectrum(lengths)), lengths)

    doc = f"""Returns the real signal that `{_public_name(fourier.rfft, rank)}` maps to the input.

    `fft_length` is its shape over {_WHERE[rank]}, and must be given if the last size is odd.
    """
    return op("input_tensor")(named(function, _public_name(fourier.irfft, rank), doc))


fft, fft2d, fft3d = (_complex(fourier.fft, rank) for rank in _WHERE)
ifft, ifft2d, ifft3d = (_complex(fourier.ifft, rank) for rank in _WHERE)
rfft, rfft2d, rfft3d = map(_real_forward, _WHERE)
irfft, irfft2d, irfft3d = map(_real_inverse, _WHERE)


def _swap_halves(x: Tensor, axes: Any, odd_one_first: bool) -> Tensor:
    for axis in sizes.to_axes(axes, len(x.dims)):
        cut = (x.dims[axis] + odd_one_first) // 2
        halves = layout.narrow(x, axis, cut, x.dims[axis] - cut), layout.narrow(x, axis, 0, cut)
        x = layout.concat(halves, axis)
    return x


@op("x")
def fftshift(x: Any, axes: Any = None, name: str | None = None) -> Tensor:
    """Moves frequency 0 to the middle of `axes`, which by default are all.

    >>> tf.signal.fftshift([0, 1, 2, -2, -1]).numpy().tolist()
    [-2, -1, 0, 1, 2]
    """
    return _swap_halves(to_tensor(x), axes, True)


@op("x")
def ifftshift(x: Any, axes: Any = None, name: str | None = None) -> Tensor:
    """Undoes `fftshift`."""
    return _swap_halves(to_tensor(x), axes, False)
