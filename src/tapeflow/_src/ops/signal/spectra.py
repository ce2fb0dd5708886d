"""The short-time Fourier transform."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import is_unknown, some_size
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.fourier import irfft, rfft
from tapeflow._src.ops.signal.frames import frame, overlap_and_add, to_positive, with_length
from tapeflow._src.ops.signal.tapers import hann_window
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    divide_no_nan,
)
from tapeflow._src.primitives.reductions import reduce_sum

WindowFunction: TypeAlias = Callable[..., TensorLike]  # Takes a length, and the keyword `dtype`.


def _fft_length(given: IntLike | None, frame_length: int) -> int:
    if given is not None:
        return to_positive(given, "fft_length")
    return (
        some_size(frame_length)
        if is_unknown(frame_length)
        else 1 << int(frame_length - 1).bit_length()
    )


def _tapered(frames: Tensor, window: TensorLike | None) -> Tensor:
    return frames if window is None else frames * to_tensor(window, frames.dtype)


@op("signals", "window")
def _stft(
    signals: Tensor,
    window: TensorLike | None,
    frame_length: IntLike,
    frame_step: IntLike,
    fft_length: IntLike | None,
    pad_end: bool,
) -> Tensor:
    frames = frame(signals, frame_length, frame_step, pad_end)
    return rfft(_tapered(frames, window), [_fft_length(fft_length, frames.dims[-1])])


def stft(
    signals: TensorLike,
    frame_length: IntLike,
    frame_step: IntLike,
    fft_length: IntLike | None = None,
    window_fn: WindowFunction | None = hann_window,
    pad_end: bool = False,
    name: str | None = None,
) -> Tensor:
    """Returns the spectrum of each frame of a real signal.

    Args:
        signals: [..., samples], of float32 or float64.
        frame_length: The number of samples in a frame.
        frame_step: How many samples one frame starts after the other.
        fft_length: The length to which each frame is cut or padded. By default, the least power of
            2 that holds it.
        window_fn: Called as `window_fn(frame_length, dtype=...)`, it gives the vector that each
            frame is multiplied by. None leaves the frames as they are.
        pad_end: Whether to keep the frames that end after the signal, filled with zeros.
        name: Not used.

    Returns:
        [..., frames, fft_length // 2 + 1], complex of the input's precision.

    Examples:
        >>> tf.signal.stft(tf.zeros([1000]), frame_length=200, frame_step=100).shape
        TensorShape([9, 129])
    """
    x = to_tensor(signals)
    window = window_fn(frame_length, dtype=x.dtype) if window_fn else None
    return _stft(x, window, frame_length, frame_step, fft_length, pad_end)


@op("stfts", "window")
def _inverse_stft(
    stfts: Tensor,
    window: TensorLike | None,
    frame_length: IntLike,
    frame_step: IntLike,
    fft_length: IntLike | None,
) -> Tensor:
    length = to_positive(frame_length, "frame_length")
    frames = irfft(stfts, [_fft_length(fft_length, length)])
    frames = with_length(frames, len(frames.dims) - 1, length)
    return overlap_and_add(_tapered(frames, window), frame_step)


def inverse_stft(
    stfts: TensorLike,
    frame_length: IntLike,
    frame_step: IntLike,
    fft_length: IntLike | None = None,
    window_fn: WindowFunction | None = hann_window,
    name: str | None = None,
) -> Tensor:
    """Turns each spectrum back into a frame, tapers it, and adds the frames up.

    That undoes `stft`, away from the ends, only with the `window_fn` that `inverse_stft_window_fn`
    gives. With the default, the signal comes back scaled by the overlapping squares of the window.

    Args:
        stfts: [..., frames, fft_length // 2 + 1], of complex numbers.
        frame_length: As it was for `stft`.
        frame_step: As it was for `stft`.
        fft_length: As it was for `stft`.
        window_fn: Called as `window_fn(frame_length, dtype=...)`, it gives the vector that each
            frame is multiplied by. None leaves the frames as they are.
        name: Not used.

    Returns:
        [..., (frames - 1) * frame_step + frame_length], floats of the input's precision.
    """
    x = to_tensor(stfts)
    window = window_fn(frame_length, dtype=x.dtype.real_dtype) if window_fn else None
    return _inverse_stft(x, window, frame_length, frame_step, fft_length)


@op("window")
def _dual(window: TensorLike, frame_step: IntLike) -> Tensor:
    """A window over the sum of the squares of its own copies, at every multiple of the step."""
    w, step = to_tensor(window), to_positive(frame_step, "frame_step")
    blocks = (w.dims[0] + step - 1) // step
    squares = layout.reshape(with_length(w * w, 0, blocks * step), (blocks, step))
    sums = layout.broadcast(reduce_sum(squares, [0]), (blocks, step))
    return divide_no_nan(w, with_length(layout.flatten_axes(sums, 0, 2), 0, w.dims[0]))


def inverse_stft_window_fn(
    frame_step: IntLike, forward_window_fn: WindowFunction = hann_window, name: str | None = None
) -> WindowFunction:
    """Makes the `window_fn` with which `inverse_stft` undoes `stft`.

    Args:
        frame_step: As it is for `stft`.
        forward_window_fn: The `window_fn` of `stft`.
        name: Not used.

    Returns:
        A function of `frame_length` and `dtype`.

    Examples:
        >>> spectra = tf.signal.stft(tf.ones([16]), 8, 2)
        >>> window_fn = tf.signal.inverse_stft_window_fn(2)
        >>> round(float(tf.signal.inverse_stft(spectra, 8, 2, window_fn=window_fn)[8]), 4)
        1.0
    """

    def window_fn(frame_length: IntLike, dtype: DTypeLike) -> Tensor:
        return _dual(forward_window_fn(frame_length, dtype=dtype), frame_step)

    return window_fn
