"""Fourier transforms. Keras passes complex numbers as pairs of real and imaginary parts."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.layout import pad
from keras_tapeflow.src.ops.promotion import as_dtype, operand, precise, promote
from keras_tapeflow.src.ops.shapes import larger, pad_axis, size_of

_Parts: TypeAlias = tuple[tf.Tensor, tf.Tensor]
_Window: TypeAlias = str | TensorLike | None
# Each named window is level - (1 - level) * cos(angle). That of a single sample is 1.
_WINDOW_LEVELS = {"hann": 0.5, "hamming": 0.54}


def to_complex(x: Sequence[TensorLike]) -> tf.Tensor:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(
            f"Input `x` should be a tuple of two tensors - real and imaginary. Received: x={x}"
        )
    real, imag = map(operand, x)
    if not real.shape.is_compatible_with(imag.shape):
        raise ValueError(
            "The real and imaginary parts should have the same shape. "
            f"Received: {real.shape} and {imag.shape}"
        )
    if not (real.dtype.is_floating and imag.dtype.is_floating):
        raise ValueError(
            "At least one tensor in input `x` is not of type float. "
            f"Received: {real.dtype.name} and {imag.dtype.name}"
        )
    real, imag = promote(real, imag, rule=precise)
    return tf.complex(real, imag)


def _parts(z: tf.Tensor) -> _Parts:
    return tf.math.real(z), tf.math.imag(z)


def fft(x: Sequence[TensorLike]) -> _Parts:
    return _parts(tf.signal.fft(to_complex(x)))


def fft2(x: Sequence[TensorLike]) -> _Parts:
    return _parts(tf.signal.fft2d(to_complex(x)))


def ifft2(x: Sequence[TensorLike]) -> _Parts:
    return _parts(tf.signal.ifft2d(to_complex(x)))


def rfft(x: TensorLike, fft_length: int | None = None) -> _Parts:
    return _parts(tf.signal.rfft(operand(x, precise), None if fft_length is None else [fft_length]))


def irfft(x: Sequence[TensorLike], fft_length: int | None = None) -> tf.Tensor:
    return tf.signal.irfft(to_complex(x), None if fft_length is None else [fft_length])


def extract_sequences(x: TensorLike, sequence_length: int, sequence_stride: int) -> tf.Tensor:
    return tf.signal.frame(operand(x), sequence_length, sequence_stride)


def _window(window: _Window, length: int, fft_length: int, dtype: tf.DType) -> tf.Tensor:
    """The weights of a frame: the window in the middle of `fft_length`, or ones for None."""
    if fft_length < length:
        raise ValueError(
            "`fft_length` must equal or exceed `sequence_length`. "
            f"Received: sequence_length={length}, fft_length={fft_length}"
        )
    if window is None:
        return tf.ones([fft_length], dtype)
    if isinstance(window, str):
        if window not in _WINDOW_LEVELS:
            raise ValueError(
                f"If a string is passed to `window`, it must be one of {list(_WINDOW_LEVELS)}. "
                f"Received: window={window!r}"
            )
        # Keras's windows are periodic at odd lengths too, which those of `tf.signal` are not.
        level, turns = _WINDOW_LEVELS[window], tf.range(length, dtype=tf.float64) / length
        window = level - (1 - level) * tf.cos(math.tau * turns) if length > 1 else [1.0]
    weights = as_dtype(window, dtype)
    if not weights.shape.is_compatible_with([length]):
        raise ValueError(
            "The shape of `window` must be equal to [sequence_length]. "
            f"Received: window.shape={weights.shape}"
        )
    before = (fft_length - length) // 2
    return pad_axis(weights, 0, before, fft_length - length - before)


def stft(
    x: TensorLike,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: _Window = "hann",
    center: bool = True,
) -> _Parts:
    signal = operand(x)
    if signal.dtype not in (tf.float32, tf.float64):
        raise TypeError(f"Expected `float32` or `float64`. Received: x.dtype={signal.dtype.name}")
    weights = _window(window, sequence_length, fft_length, signal.dtype)
    if center:
        margins = [[0, 0] for _ in signal.shape[:-1]] + [[fft_length // 2, fft_length // 2]]
        signal = pad(signal, margins, "reflect")
    return rfft(extract_sequences(signal, fft_length, sequence_stride) * weights)


def _inverse_window(weights: tf.Tensor, length: int, stride: int) -> tf.Tensor:
    """The weights that undo `weights`, once the frames that overlap are added up."""
    phases = tf.range(length) % stride
    energy = tf.gather(tf.math.unsorted_segment_sum(tf.square(weights), phases, stride), phases)
    return tf.math.divide_no_nan(weights, energy)


def istft(
    x: Sequence[TensorLike],
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: _Window = "hann",
    center: bool = True,
) -> tf.Tensor:
    frames = irfft(x, fft_length)
    if window is not None:
        weights = _window(window, sequence_length, fft_length, frames.dtype)
        frames = frames * _inverse_window(weights, fft_length, sequence_stride)
    signal = tf.signal.overlap_and_add(frames, sequence_stride)
    margin, total = fft_length // 2 if center else 0, size_of(signal, -1)
    stop = total - margin if length is None else margin + length
    return pad_axis(signal, -1, 0, larger(stop - total, 0))[..., margin:stop]
