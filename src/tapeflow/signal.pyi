# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.math.fourier import fft as fft
from tapeflow._src.ops.math.fourier import fft2d as fft2d
from tapeflow._src.ops.math.fourier import fft3d as fft3d
from tapeflow._src.ops.math.fourier import fftshift as fftshift
from tapeflow._src.ops.math.fourier import ifft as ifft
from tapeflow._src.ops.math.fourier import ifft2d as ifft2d
from tapeflow._src.ops.math.fourier import ifft3d as ifft3d
from tapeflow._src.ops.math.fourier import ifftshift as ifftshift
from tapeflow._src.ops.math.fourier import irfft as irfft
from tapeflow._src.ops.math.fourier import irfft2d as irfft2d
from tapeflow._src.ops.math.fourier import irfft3d as irfft3d
from tapeflow._src.ops.math.fourier import rfft as rfft
from tapeflow._src.ops.math.fourier import rfft2d as rfft2d
from tapeflow._src.ops.math.fourier import rfft3d as rfft3d
from tapeflow._src.ops.signal.frames import frame as frame
from tapeflow._src.ops.signal.frames import overlap_and_add as overlap_and_add
from tapeflow._src.ops.signal.spectra import inverse_stft as inverse_stft
from tapeflow._src.ops.signal.spectra import inverse_stft_window_fn as inverse_stft_window_fn
from tapeflow._src.ops.signal.spectra import stft as stft
from tapeflow._src.ops.signal.tapers import hamming_window as hamming_window
from tapeflow._src.ops.signal.tapers import hann_window as hann_window
from tapeflow._src.ops.signal.tapers import kaiser_window as kaiser_window

__all__ = [
    "fft",
    "fft2d",
    "fft3d",
    "fftshift",
    "frame",
    "hamming_window",
    "hann_window",
    "ifft",
    "ifft2d",
    "ifft3d",
    "ifftshift",
    "inverse_stft",
    "inverse_stft_window_fn",
    "irfft",
    "irfft2d",
    "irfft3d",
    "kaiser_window",
    "overlap_and_add",
    "rfft",
    "rfft2d",
    "rfft3d",
    "stft",
]
