"""What the decoders of all formats share. Pillow does the decoding.

A decoder gives an array of [height, width, channels], or with an axis of frames before those. It
raises ValueError, or lets an error of Pillow's through, if the file is damaged.
"""

from __future__ import annotations

import io
from types import ModuleType
from typing import Any

import numpy as np

ELEMENT_LIMIT = 1 << 29  # TensorFlow's.
_LUMA = np.array([9797, 19234, 3737], np.uint32)  # libpng's 0.299, 0.587 and 0.114, in 15 bits.


def pillow() -> ModuleType:
    """`PIL.Image`, which is slow to import and may not be installed."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("image files need Pillow: pip install 'tapeflow[image]'") from error
    return Image


def check_size(*dims: int) -> None:
    count = np.prod(dims, dtype=object)
    if not 0 < count < ELEMENT_LIMIT:
        size = " x ".join(map(str, dims))
        raise ValueError(f"it claims {size} numbers, but must have from 1 to {ELEMENT_LIMIT - 1}")


def opened(data: bytes, format: str) -> Any:
    """An image of which only the header has been read. Its class is that of Pillow's plugin."""
    module = pillow()
    module.preinit()
    if format not in module.OPEN:
        module.init()
    # `Image.open` would hide why a header is refused, and apply a limit of its own to the size.
    image = module.OPEN[format][0](io.BytesIO(data), "")
    check_size(image.height, image.width, len(image.getbands()))
    return image


def with_channel_axis(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., None] if pixels.ndim == 2 else pixels


def to_gray(color: np.ndarray) -> np.ndarray:
    rounding = 1 << 14 if color.dtype == np.uint16 else 0
    return ((color @ _LUMA + rounding) >> 15).astype(color.dtype)[..., None]


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Converts among gray, gray with alpha, RGB and RGBA. With 0, nothing changes."""
    own = pixels.shape[-1]
    if channels in (0, own):
        return pixels
    check_size(*pixels.shape[:-1], channels)
    color = pixels[..., : 1 if own < 3 else 3]
    if (own < 3) != (channels < 3):
        color = color.repeat(3, -1) if own < 3 else to_gray(color)
    if channels % 2:
        return color
    opaque = np.full_like(pixels[..., :1], np.iinfo(pixels.dtype).max)
    return np.concatenate([color, opaque if own % 2 else pixels[..., -1:]], -1)
