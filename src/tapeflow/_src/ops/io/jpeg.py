"""JPEG files, read as libjpeg reads them for TensorFlow.

By default TensorFlow asks for the fast cosine transform, and for colors of a lower resolution to be
interpolated. Pillow has one switch that turns the first on and the second off, so the interpolation
is done here, with libjpeg's rounding.
"""

from typing import NamedTuple

import numpy as np

from tapeflow._src.ops.io.pixels import opened, with_channel_axis, with_channels

SIGNATURE, _END = b"\xff\xd8\xff", b"\xff\xd9"
# A block of 64 pixels takes at least a bit, and a decoder makes up the blocks that are missing.
_PIXELS_PER_BYTE, _SMALL = 1024, 1 << 24
# The resolutions (across, down) of the brightness and the two colors, in 4:2:2 and 4:2:0.
_HALVED = [(2, 1), (1, 1), (1, 1)], [(2, 2), (1, 1), (1, 1)]


class JpegOptions(NamedTuple):
    ratio: int = 1
    fancy_upscaling: bool = True
    recover: bool = False
    accurate: bool = False


def _doubled(plane: np.ndarray) -> np.ndarray:
    """Twice the rows, each the sum of three times the nearest row and the next nearest."""
    result = np.repeat(3 * plane, 2, 0)
    result[0::2] += np.concatenate([plane[:1], plane[:-1]])
    result[1::2] += np.concatenate([plane[1:], plane[-1:]])
    return result


def _interpolated(repeated: np.ndarray, down: int) -> np.ndarray:
    """A color about 0, from one whose values are repeated twice across and `down` times down."""
    plane = repeated[::down, ::2].astype(np.int32)
    plane, roundings, bits = (_doubled(plane), (8, 7), 4) if down == 2 else (plane, (1, 2), 2)
    wide = np.empty((len(plane), 2 * plane.shape[1]), np.int32)
    padded, triple = np.pad(plane, [(0, 0), (1, 1)], "edge"), 3 * plane - (128 << bits)
    wide[:, 0::2] = (triple + padded[:, :-2] + roundings[0]) >> bits
    wide[:, 1::2] = (triple + padded[:, 2:] + roundings[1]) >> bits
    return wide[: repeated.shape[0], : repeated.shape[1]]


def _to_rgb(pixels: np.ndarray, down: int) -> np.ndarray:
    """JFIF's conversion from YCbCr, with factors of 16 fractional bits."""
    blue, red = (_interpolated(pixels[..., i], down) for i in (1, 2))
    rgb = np.empty_like(pixels)
    for i, offset in enumerate([91881 * red, -22554 * blue - 46802 * red, 116130 * blue]):
        rgb[..., i] = np.clip(pixels[..., 0] + ((offset + (1 << 15)) >> 16), 0, 255)
    return rgb


def decode(data: bytes, channels: int, options: JpegOptions) -> np.ndarray:
    image = opened(data + _END if options.recover else data, "JPEG")
    (width, height), ratio = image.size, options.ratio
    if width * height > max(_SMALL, _PIXELS_PER_BYTE * len(data)):
        raise ValueError(f"it has too little data for {height} x {width} pixels")
    if not options.recover and data.rfind(_END) < image.fp.tell():  # That is past the header.
        raise ValueError("the file is cut short")
    resolutions = [layer[1:3] for layer in image.layer]
    is_mixed = len(set(resolutions)) > 1 and (channels != 1 or image.mode == "CMYK")
    is_fast = not options.fancy_upscaling if is_mixed else not options.accurate
    mode = "L" if channels == 1 else None
    is_usual = resolutions in _HALVED and image.info.get("adobe_transform") != 0 and width > 4
    if is_mixed and is_usual and options.fancy_upscaling and not options.accurate:
        # At a smaller size, libjpeg gets the colors of 4:2:0 from the transform alone.
        mode, is_fast = "YCbCr" if ratio == 1 else None, ratio == 1 or resolutions[0] == (2, 2)
    image.draft(mode, (max(width // ratio, 1), max(height // ratio, 1)))
    scale = image.decoderconfig[0]
    image.decoderconfig = scale, is_fast
    pixels = np.asarray(image if scale == ratio else image.reduce(ratio // scale))
    if image.mode == "YCbCr":
        pixels = _to_rgb(pixels, resolutions[0][1])
    elif image.mode == "CMYK":
        # Adobe's files hold how much light passes, and others how much ink. Pillow inverts both.
        light = (255 - pixels if "adobe" in image.info else pixels).astype(np.uint16)
        pixels = (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
    return with_channels(with_channel_axis(pixels), channels)
