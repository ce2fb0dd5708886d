"""Fourier transforms."""

from __future__ import annotations

from typing import Protocol

from tapeflow._src.dispatch.aliases import Axis, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import default_dtype, to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import Dims, is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import docstring, named, of_kind
from tapeflow._src.primitives import fourier, layout
from tapeflow._src.util.errors import ShapeError

_WHERE = {1: "the last axis", 2: "the last two axes", 3: "the last three axes"}


class ComplexTransform(Protocol):
    """The signature of `fft`, `ifft` and their forms for more axes."""

    def __call__(self, input: TensorLike, name: str | None = None) -> Tensor: ...


class RealTransform(Protocol):
    """The signature of `rfft`, `irfft` and their forms for more axes."""

    def __call__(
        self, input_tensor: TensorLike, fft_length: ShapeLike | None = None, name: str | None = None
    ) -> Tensor: ...


def _operand(value: TensorLike, hint: dtypes.DType, rank: int) -> Tensor:
    """Converts to a tensor of the kind of `hint`, whose dtype plain data of another kind takes."""
    x = to_tensor(value, hint=None if default_dtype(value).kind == hint.kind else hint)
    if len(x.dims) < rank:
        raise ShapeError(f"the input needs at least {rank} axes")
    return of_kind(x, hint.kind)


def _lengths(fft_length: ShapeLike, rank: int) -> Dims:
    lengths = sizes.to_dims(fft_length)
    if len(lengths) != rank or any(not is_unknown(n) and n < 0 for n in lengths):
        raise ShapeError(f"fft_length must be {rank} sizes, but is {list(lengths)}")
    return lengths


def _resized(x: Tensor, last: Dims) -> Tensor:
    """Crops the last axes, or pads them with zeros, to the sizes `last`."""
    dims, origin = x.dims[: -len(last)] + last, (0,) * len(x.dims)
    if is_unknown(*x.dims, *dims):
        return layout.reshape(x, dims)
    if dims == x.dims:
        return x
    return layout.pad(layout.slice(x, tuple(map(min, x.dims, dims)), origin), dims, origin)


def _public_name(primitive: fourier.Fourier, rank: int) -> str:
    return primitive.name if rank == 1 else f"{primitive.name}{rank}d"


def _complex(primitive: fourier.Fourier, rank: int, example: str = "") -> ComplexTransform:
    def function(input: TensorLike, name: str | None = None) -> Tensor:
        x = _operand(input, dtypes.complex64, rank)
        return primitive(x, x.dims[-rank:])

    which = "inverse " if primitive is fourier.ifft else ""
    if which:
        scaling = "It divides by the number of points, and so undoes the forward transform."
    else:
        scaling = "It is not scaled: the result at frequency 0 is the sum of the points."
    doc = docstring(
        f"Returns the {which}discrete Fourier transform over {_WHERE[rank]}.\n\n{scaling}",
        {"input": f"A complex tensor of rank {rank} or more. Any leading axes are a batch."},
        "A tensor with the shape and dtype of `input`.",
        example,
    )
    return op("input")(named(function, _public_name(primitive, rank), doc))


def _real_forward(rank: int, example: str = "") -> RealTransform:
    def function(
        input_tensor: TensorLike, fft_length: ShapeLike | None = None, name: str | None = None
    ) -> Tensor:
        x = _operand(input_tensor, dtypes.float32, rank)
        lengths = x.dims[-rank:] if fft_length is None else _lengths(fft_length, rank)
        return fourier.rfft(_resized(x, lengths), lengths)

    doc = docstring(
        f"""Returns the discrete Fourier transform of real numbers over {_WHERE[rank]}.

        Along the last axis it leaves out the negative frequencies, which follow from the others.
        """,
        {
            "input_tensor": f"A float32 or float64 tensor of rank {rank} or more.",
            "fft_length": f"A list of sizes for {_WHERE[rank]}, to which the input is first\n"
            "cropped or padded with zeros. By default, those that it has.",
        },
        "A complex tensor of the input's precision. Its shape ends in `fft_length`, except that\n"
        "the last size is `fft_length[-1] // 2 + 1`.",
        example,
    )
    return op("input_tensor")(named(function, _public_name(fourier.rfft, rank), doc))


def _real_inverse(rank: int, example: str = "") -> RealTransform:
    def function(
        input_tensor: TensorLike, fft_length: ShapeLike | None = None, name: str | None = None
    ) -> Tensor:
        x = _operand(input_tensor, dtypes.complex64, rank)
        if fft_length is None:
            fft_length = (*x.dims[-rank:-1], 0 if x.dims[-1] == 0 else 2 * (x.dims[-1] - 1))
        lengths = _lengths(fft_length, rank)
        return fourier.irfft(_resized(x, fourier.half_spectrum(lengths)), lengths)

    doc = docstring(
        f"Returns the real signal that `{_public_name(fourier.rfft, rank)}` maps to the input.",
        {
            "input_tensor": f"A complex tensor of rank {rank} or more. It is cropped or padded\n"
            "with zeros to the frequencies that `fft_length` calls for.",
            "fft_length": f"A list of the signal's sizes over {_WHERE[rank]}. By default, those\n"
            "of the input, with `2 * (n - 1)` for its last size n. So an odd size must be given.",
        },
        "A float tensor of the input's precision, whose shape ends in `fft_length`.",
        example,
    )
    return op("input_tensor")(named(function, _public_name(fourier.irfft, rank), doc))


fft = _complex(
    fourier.fft,
    1,
    example="""
    >>> tf.abs(tf.signal.fft([1, 1j, -1, -1j])).numpy().tolist()
    [0.0, 4.0, 0.0, 0.0]
    """,
)
fft2d = _complex(fourier.fft, 2)
fft3d = _complex(fourier.fft, 3)
ifft = _complex(fourier.ifft, 1)
ifft2d = _complex(fourier.ifft, 2)
ifft3d = _complex(fourier.ifft, 3)
rfft = _real_forward(
    1,
    example="""
    >>> tf.abs(tf.signal.rfft([1.0, 0.0, -1.0, 0.0])).numpy().tolist()
    [0.0, 2.0, 0.0]
    """,
)
rfft2d = _real_forward(2)
rfft3d = _real_forward(3)
irfft = _real_inverse(
    1,
    example="""
    >>> spectrum = tf.signal.rfft([1.0, 2.0, 3.0])
    >>> tf.signal.irfft(spectrum, fft_length=[3]).numpy().round(3).tolist()
    [1.0, 2.0, 3.0]
    """,
)
irfft2d = _real_inverse(2)
irfft3d = _real_inverse(3)


def _swap_halves(x: Tensor, axes: Axis, odd_one_first: bool) -> Tensor:
    for axis in sizes.to_axes(axes, len(x.dims)):
        cut = (x.dims[axis] + odd_one_first) // 2
        halves = layout.narrow(x, axis, cut, x.dims[axis] - cut), layout.narrow(x, axis, 0, cut)
        x = layout.concat(halves, axis)
    return x


@op("x")
def fftshift(x: TensorLike, axes: Axis = None, name: str | None = None) -> Tensor:
    """Rolls a spectrum so that frequency 0 stands in the middle.

    Args:
        x: A tensor, with the frequencies in the order that `fft` gives.
        axes: The axis or axes to roll. By default, all.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `x`.

    Examples:
        >>> tf.signal.fftshift([0, 1, 2, -2, -1]).numpy().tolist()
        [-2, -1, 0, 1, 2]
    """
    return _swap_halves(to_tensor(x), axes, True)


@op("x")
def ifftshift(x: TensorLike, axes: Axis = None, name: str | None = None) -> Tensor:
    """Undoes `fftshift`, from which it differs only along axes of odd size.

    Args:
        x: A tensor, with frequency 0 in the middle.
        axes: The axis or axes to roll. By default, all.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    return _swap_halves(to_tensor(x), axes, False)
