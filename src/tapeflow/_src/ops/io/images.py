"""The ops that decode and encode image files."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np

from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.effects.callbacks import numpy_function
from tapeflow._src.ops.image.color import convert_image_dtype
from tapeflow._src.ops.io import formats, png
from tapeflow._src.ops.io.files import TEXT, one_string, to_text
from tapeflow._src.ops.io.jpeg import JpegOptions
from tapeflow._src.ops.io.pixels import pillow
from tapeflow._src.util.errors import DTypeError, InvalidArgumentError, ShapeError

_PLAIN_JPEG = JpegOptions()
_JPEG_LONGEST_SIDE = 65500
_CENTIMETERS_PER_UNIT = {"in": 2.54, "cm": 1}


def _check_choice(what: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ShapeError(f"{what} must be one of {list(choices)}, not {value!r}")


def _in_dtype(pixels: np.ndarray, dtype: DType, is_png: bool) -> np.ndarray:
    if pixels.dtype == dtype.numpy:
        return pixels
    if dtype is dtypes.uint8:
        return (pixels >> 8).astype(np.uint8)
    if dtype is dtypes.uint16:
        return pixels * np.uint16(257 if is_png else 256)  # As TensorFlow has it.
    return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)


def _decoded(
    contents: TensorLike,
    channels: int,
    dtype: DType,
    rank: int | None,
    name: str | None,
    animated: bool = True,
    options: JpegOptions = _PLAIN_JPEG,
) -> Tensor:
    """Decodes a file of any format to `rank` axes, or with None to those that the format has."""
    _check_choice("channels", channels, range(5))
    pillow()

    def decode_image(contents: bytes) -> np.ndarray:
        data = one_string(contents)
        pixels = formats.decode(data, channels, animated, options)
        if rank == 3 and pixels.ndim == 4:
            if len(pixels) > 1:
                raise InvalidArgumentError(f"the image has {len(pixels)} frames; use decode_image")
            pixels = pixels[0]
        pixels = pixels[None] if rank == 4 and pixels.ndim == 3 else pixels
        return _in_dtype(pixels, dtype, data.startswith(png.SIGNATURE))

    shape = None if rank is None else [*[None] * (rank - 1), channels or None]
    return numpy_function(decode_image, [to_text(contents)], TensorSpec(shape, dtype), False, name)


def decode_image(
    contents: TensorLike,
    channels: int | None = None,
    dtype: DTypeLike = dtypes.uint8,
    name: str | None = None,
    expand_animations: bool = True,
) -> Tensor:
    """Decodes a JPEG, PNG, GIF, BMP or WebP file. This needs Pillow.

    A palette is looked up, and CMYK becomes RGB. An orientation or a color profile in the file is
    not applied.

    Args:
        contents: A string scalar with the bytes of the file.
        channels: 1 for gray, 2 for gray with alpha, 3 for RGB or 4 for RGBA. With None or 0, those
            that the file has. Alpha is dropped without blending.
        dtype: An integer or float dtype, to which the values are scaled as by
            `tf.image.convert_image_dtype`.
        name: A name for the op.
        expand_animations: Whether GIF and WebP files give all their frames, along a first axis. If
            false they give the first only, and the rank of the result is known while tracing.

    Returns:
        [height, width, channels], or [frames, height, width, channels].

    Raises:
        InvalidArgumentError: If the file is cut or damaged, has another format, or claims 2**29
            numbers or more.

    Examples:
        >>> file = tf.io.encode_png(tf.zeros([2, 4, 1], tf.uint8))
        >>> tf.io.decode_image(file, channels=3).shape
        TensorShape([2, 4, 3])
    """
    dtype, rank = dtypes.as_dtype(dtype), None if expand_animations else 3
    direct = dtype if dtype in (dtypes.uint8, dtypes.float32) else dtypes.uint16
    image = _decoded(contents, channels or 0, direct, rank, name, expand_animations)
    return image if direct is dtype else convert_image_dtype(image, dtype)


def decode_jpeg(
    contents: TensorLike,
    channels: int = 0,
    ratio: int = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    acceptable_fraction: float = 1,
    dct_method: str = "",
    name: str | None = None,
) -> Tensor:
    """Decodes a JPEG file, or a still image of any other format that `decode_image` knows.

    Args:
        contents: A string scalar with the bytes of the file.
        channels: As for `decode_image`.
        ratio: 1, 2, 4 or 8: how many times smaller to decode a JPEG image, which is quicker.
        fancy_upscaling: Whether colors that are stored at a lower resolution are interpolated.
        try_recover_truncated: Whether a file that is cut short gives what it has, and gray for the
            rest.
        acceptable_fraction: Not used: `try_recover_truncated` alone decides about a cut file.
        dct_method: "INTEGER_FAST", which is the default, or "INTEGER_ACCURATE", which here is also
            the quicker for most photographs. Without `fancy_upscaling` those get the first.
        name: A name for the op.

    Returns:
        [height, width, channels] of uint8.
    """
    _check_choice("ratio", ratio, [1, 2, 4, 8])
    _check_choice("dct_method", dct_method, ["", "INTEGER_FAST", "INTEGER_ACCURATE"])
    accurate = dct_method == "INTEGER_ACCURATE"
    options = JpegOptions(ratio, fancy_upscaling, try_recover_truncated, accurate)
    return _decoded(contents, channels, dtypes.uint8, 3, name, options=options)


def decode_png(
    contents: TensorLike,
    channels: int = 0,
    dtype: DTypeLike = dtypes.uint8,
    name: str | None = None,
) -> Tensor:
    """Decodes a PNG file, or a still image of any other format that `decode_image` knows.

    Args:
        contents: A string scalar with the bytes of the file.
        channels: As for `decode_image`.
        dtype: uint8, or uint16 to keep all of a file that has 16 bits.
        name: A name for the op.

    Returns:
        [height, width, channels] of `dtype`.
    """
    dtype = dtypes.as_dtype(dtype)
    _check_choice("dtype", dtype, [dtypes.uint8, dtypes.uint16])
    return _decoded(contents, channels, dtype, 3, name)


def decode_gif(contents: TensorLike, name: str | None = None) -> Tensor:
    """Decodes all the frames of a GIF file. Each is painted over the one before.

    Args:
        contents: A string scalar with the bytes of the file.
        name: A name for the op.

    Returns:
        [frames, height, width, 3] of uint8.
    """
    return _decoded(contents, 3, dtypes.uint8, 4, name)


def decode_bmp(contents: TensorLike, channels: int = 0, name: str | None = None) -> Tensor:
    """Decodes a BMP file, or a still image of any other format that `decode_image` knows.

    Args:
        contents: A string scalar with the bytes of the file.
        channels: As for `decode_image`.
        name: A name for the op.

    Returns:
        [height, width, channels] of uint8.
    """
    return _decoded(contents, channels, dtypes.uint8, 3, name)


def _to_pixels(image: TensorLike, *allowed: DType) -> Tensor:
    x = to_tensor(image, hint=dtypes.uint8 if isinstance(image, list | tuple) else None)
    if x.dtype not in allowed:
        names = " or ".join(dtype.name for dtype in allowed)
        raise DTypeError(f"expected {names}, not {x.dtype.name}; use tf.image.convert_image_dtype")
    return x


def _check_shape(shape: Sequence[int], channels: Sequence[int]) -> None:
    if len(shape) != 3 or 0 in shape or shape[-1] not in channels:
        raise ShapeError(f"an image must be [height, width, one of {channels}], not {list(shape)}")


def _saved(pixels: np.ndarray, format: str, **options: object) -> bytes:
    file = io.BytesIO()
    pillow().fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(
        file, format, **options
    )
    return file.getvalue()


def encode_png(image: TensorLike, compression: int = -1, name: str | None = None) -> Tensor:
    """Makes a PNG file of an image, or of each in a batch. Nothing is lost.

    Args:
        image: [..., height, width, channels] of uint8 or uint16. The channels are gray, gray with
            alpha, RGB or RGBA.
        compression: zlib's level, from 0 to 9, or -1 for its default.
        name: A name for the op.

    Returns:
        A string for each image.
    """
    _check_choice("compression", compression, range(-1, 10))
    x = _to_pixels(image, dtypes.uint8, dtypes.uint16)

    def encode_png(images: np.ndarray) -> np.ndarray:
        _check_shape(images.shape[-3:], [1, 2, 3, 4])
        files = np.empty(images.shape[:-3], object)
        for index in np.ndindex(files.shape):
            if images.dtype == np.uint16:
                files[index] = png.encode_sixteen_bits(images[index], compression)
            else:
                files[index] = _saved(images[index], "PNG", compress_level=compression)
        return files

    return numpy_function(encode_png, [x], TensorSpec(x.shape[:-3], dtypes.string), False, name)


def encode_jpeg(
    image: TensorLike,
    format: str = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: str = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: str = "",
    name: str | None = None,
) -> Tensor:
    """Makes a JPEG file of an image.

    Args:
        image: [height, width, channels] of uint8, with 1 or 3 channels.
        format: "grayscale" or "rgb" insists on that number of channels.
        quality: From 0 to 100.
        progressive: Whether the file holds the image from coarse to fine.
        optimize_size: Whether to spend time on a smaller file of the same quality.
        chroma_downsampling: Whether to store the colors at half the resolution.
        density_unit: "in" or "cm". The file states the density per inch either way.
        x_density: Pixels per unit, across.
        y_density: Pixels per unit, down.
        xmp_metadata: Text to store in the file's header.
        name: A name for the op.

    Returns:
        A string scalar.
    """
    channels = {"": [1, 3], "grayscale": [1], "rgb": [3]}
    _check_choice("format", format, list(channels))
    _check_choice("density_unit", density_unit, list(_CENTIMETERS_PER_UNIT))
    if not 0 <= quality <= 100:
        raise ShapeError(f"quality must be from 0 to 100, not {quality}")
    per_inch = _CENTIMETERS_PER_UNIT["in"] / _CENTIMETERS_PER_UNIT[density_unit]
    options = {
        "quality": int(quality),
        "progressive": progressive,
        "optimize": optimize_size,
        "dpi": (x_density * per_inch, y_density * per_inch),
        "xmp": xmp_metadata.encode(),
    }

    def encode_jpeg(pixels: np.ndarray) -> bytes:
        _check_shape(pixels.shape, channels[format])
        if max(pixels.shape) > _JPEG_LONGEST_SIDE:
            raise ShapeError(f"a side of a JPEG image has at most {_JPEG_LONGEST_SIDE} pixels")
        halved = chroma_downsampling and pixels.shape[-1] == 3
        return _saved(pixels, "JPEG", subsampling="4:2:0" if halved else "4:4:4", **options)

    return numpy_function(encode_jpeg, [_to_pixels(image, dtypes.uint8)], TEXT, False, name)
