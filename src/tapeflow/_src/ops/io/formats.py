"""Telling the format of an image file, and decoding GIF, BMP and WebP."""

import struct

import numpy as np

from tapeflow._src.ops.io import jpeg, png
from tapeflow._src.ops.io.pixels import check_size, opened, with_channel_axis, with_channels
from tapeflow._src.util.errors import InvalidArgumentError


def _gif_boxes(data: bytes) -> list[tuple[int, ...]]:
    """Left, top, width and height of each frame. Pillow takes a cut for the end of the frames."""

    def palette_size(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 128 else 0

    boxes = []
    try:
        position = 13 + palette_size(data[10])
        while (kind := chr(data[position])) != ";":
            if kind == ",":
                boxes.append(struct.unpack_from("<4H", data, position + 1))
                position += 11 + palette_size(data[position + 9])
            elif kind == "!":
                position += 2
            else:
                raise ValueError("it has a block of no known kind")
            while data[position]:
                position += data[position] + 1
            position += 1
    except (IndexError, struct.error):
        raise ValueError("the file is cut short") from None
    return boxes


def _gif(data: bytes, animated: bool) -> np.ndarray:
    """Each frame is painted over the last, and the first over black, as in TensorFlow."""
    boxes = _gif_boxes(data)[: None if animated else 1]
    width, height = struct.unpack_from("<2H", data, 6)
    for left, top, across, down in boxes:
        width, height = max(width, left + across), max(height, top + down)
    check_size(len(boxes), height, width, 3)
    image, frames = opened(data, "GIF"), np.zeros((len(boxes), height, width, 3), np.uint8)
    for i, (left, top, across, down) in enumerate(boxes):
        image.seek(i)
        image.dispose = None
        box = slice(top, top + down), slice(left, left + across)
        patch = np.asarray(image.convert("RGBA"))[box]
        frames[i] = frames[max(i - 1, 0)]
        np.copyto(frames[i][box], patch[..., :3], where=patch[..., 3:] > 0)
    return frames


def _webp(data: bytes, animated: bool) -> np.ndarray:
    image = opened(data, "WEBP")
    count = image.n_frames if animated else 1
    check_size(count, image.height, image.width, len(image.getbands()))
    frames = []
    for i in range(count):
        image.seek(i)
        frames.append(np.asarray(image))
    return np.stack(frames)


def _bmp(data: bytes) -> np.ndarray:
    image = opened(data, "BMP")
    (tile,) = image.tile
    if tile.codec_name == "raw" and tile.offset + tile.args[1] * image.height > len(data):
        raise ValueError("the file is cut short")
    if tile.args[0] == "BGRX":  # Pillow drops the fourth byte, which TensorFlow takes for alpha.
        stored = np.frombuffer(data, np.uint8, 4 * image.width * image.height, tile.offset)
        return stored.reshape(image.height, image.width, 4)[:: tile.args[2], :, [2, 1, 0, 3]]
    mode = {"1": "L", "P": "RGB"}.get(image.mode, image.mode)
    return with_channel_axis(np.asarray(image.convert(mode)))


def _format_of(data: bytes) -> str:
    starts = {png.SIGNATURE: "PNG", jpeg.SIGNATURE: "JPEG", b"GIF8": "GIF", b"BM": "BMP"}
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "WebP"
    for start, name in starts.items():
        if data.startswith(start):
            return name
    found = f"it starts with {data[:16]!r}" if data else "it is empty"
    raise InvalidArgumentError(f"the image is no JPEG, PNG, GIF, BMP or WebP file: {found}")


def decode(data: bytes, channels: int, animated: bool, options: jpeg.JpegOptions) -> np.ndarray:
    """The pixels of a file. GIF and WebP have an axis of frames: one only, unless `animated`."""
    name = _format_of(data)
    try:
        if name == "PNG":
            return png.decode(data, channels)
        if name == "JPEG":
            return jpeg.decode(data, channels, options)
        if name == "BMP":
            return with_channels(_bmp(data), channels)
        return with_channels((_gif if name == "GIF" else _webp)(data, animated), channels)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise many kinds of error for a damaged file.
        raise InvalidArgumentError(f"cannot decode the {name} image: {error}") from error
