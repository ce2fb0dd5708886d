"""PNG files, read as libpng reads them for TensorFlow."""

import struct
import zlib

import numpy as np

from tapeflow._src.ops.io.pixels import check_size, opened, with_channel_axis, with_channels

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GRAY, _RGB, _PALETTE, _GRAY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_SAMPLES = {_GRAY: 1, _RGB: 3, _PALETTE: 1, _GRAY_ALPHA: 2, _RGBA: 4}
# The first column and row of each pass of an interlaced file, and the steps between them.
_PASSES = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_PIXEL_CHUNKS = b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"
_BLOCK = 1 << 20


def _chunks(data: bytes) -> dict[bytes, bytes]:
    """The contents of each kind of chunk. Pillow does not check those that hold the pixels."""
    found: dict[bytes, list[bytes]] = {}
    position = len(SIGNATURE)
    while b"IEND" not in found:
        end = position + 8 + int.from_bytes(data[position : position + 4], "big")
        if end + 4 > len(data):
            raise ValueError("the file is cut short")
        kind = data[position + 4 : position + 8]
        if zlib.crc32(data[position + 4 : end]) == int.from_bytes(data[end : end + 4], "big"):
            found.setdefault(kind, []).append(data[position + 8 : end])
        elif kind in _PIXEL_CHUNKS or kind[:1].isupper():
            raise ValueError(f"the checksum of a chunk {kind!r} is wrong")
        position = end + 4
    if not found.keys() >= {b"IHDR", b"IDAT"}:
        raise ValueError("it has no header or no pixels")
    return {kind: b"".join(parts) for kind, parts in found.items()}


def _file_of(chunks: dict[bytes, bytes]) -> bytes:
    """A file of the pixels alone, since Pillow refuses some text and profiles that libpng skips."""
    parts = [SIGNATURE]
    for kind in filter(chunks.__contains__, _PIXEL_CHUNKS):
        body = kind + chunks[kind]
        parts += [struct.pack(">I", len(body) - 4), body, struct.pack(">I", zlib.crc32(body))]
    return b"".join(parts)


def _check_rows(stream: bytes, width: int, height: int, bits: int, interlaced: bool) -> None:
    """Pillow takes memory for all that a header claims, and leaves missing rows black."""
    missing = 0
    for left, top, across, down in _PASSES if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            missing += len(range(top, height, down)) * (1 + (columns * bits + 7) // 8)
    inflater = zlib.decompressobj()
    while missing > 0 and (block := inflater.decompress(stream, _BLOCK)):
        missing, stream = missing - len(block), inflater.unconsumed_tail
    if missing > 0:
        raise ValueError(f"it has too little data for {height} x {width} pixels")


def _unpacked(data: bytes, rawmode: str) -> np.ndarray:
    image = opened(data, "PNG")
    image.tile = [tile._replace(args=rawmode) for tile in image.tile]
    return np.asarray(image)


def _sixteen_bits(data: bytes, kind: int) -> np.ndarray:
    """Pillow keeps only the high byte of a color, unless it is told that the low one is that."""
    if kind == _GRAY:
        return np.asarray(opened(data, "PNG"), np.uint16)[..., None]
    if kind == _GRAY_ALPHA:
        return _unpacked(data, "RGBA").view(">u2").astype(np.uint16)
    mode = "RGB" if kind == _RGB else "RGBA"
    return _unpacked(data, f"{mode};16B").astype(np.uint16) << 8 | _unpacked(data, f"{mode};16L")


def _eight_bits(data: bytes, kind: int, has_transparency: bool) -> np.ndarray:
    image = opened(data, "PNG")
    if kind == _PALETTE:
        check_size(image.height, image.width, 3)
        return np.asarray(image.convert("RGBA" if has_transparency else "RGB"))
    return with_channel_axis(np.asarray(image.convert("L") if image.mode == "1" else image))


def _gamma(chunks: dict[bytes, bytes]) -> float:
    """The power by which the file says that its values are encoded."""
    stated = 45455 if b"sRGB" in chunks else int.from_bytes(chunks.get(b"gAMA", b"")[:4], "big")
    return stated / 100000 if stated and abs(stated - 100000) > 5000 else 1


def _gray_of_light(pixels: np.ndarray, gamma: float) -> np.ndarray:
    """Mixes the colors in linear light, as libpng does for a file that states its gamma."""
    white, color = np.iinfo(pixels.dtype).max, pixels[..., :3]
    levels = np.arange(white + 1) / white
    light = np.rint(white * levels ** (1 / gamma))[color] @ [[0.299], [0.587], [0.114]]
    gray = np.rint(white * levels**gamma).astype(pixels.dtype)[np.rint(light).astype(int)]
    gray = np.where(np.ptp(color, axis=-1, keepdims=True), gray, color[..., :1])
    return np.concatenate([gray, pixels[..., 3:]], -1)


def decode(data: bytes, channels: int) -> np.ndarray:
    """The pixels as uint8, or as uint16 if the file has 16 bits."""
    chunks = _chunks(data)
    width, height, depth, kind, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    if kind not in _SAMPLES or (kind == _PALETTE and b"PLTE" not in chunks):
        raise ValueError("its colors are not defined")
    check_size(height, width, channels or _SAMPLES[kind])
    _check_rows(chunks[b"IDAT"], width, height, depth * _SAMPLES[kind], interlaced)
    data, clear = _file_of(chunks), chunks.get(b"tRNS")
    pixels = _sixteen_bits(data, kind) if depth == 16 else _eight_bits(data, kind, bool(clear))
    if clear and kind in (_GRAY, _RGB) and channels in (2, 4):  # One color is transparent.
        white = np.iinfo(pixels.dtype).max
        key = np.frombuffer(clear, ">u2") * (white // (2**depth - 1))
        alpha = np.where((pixels == key).all(-1, keepdims=True), 0, white).astype(pixels.dtype)
        pixels = np.concatenate([pixels, alpha], -1)
    if channels in (1, 2) and pixels.shape[-1] > 2 and (gamma := _gamma(chunks)) != 1:
        pixels = _gray_of_light(pixels, gamma)
    return with_channels(pixels, channels)


def encode_sixteen_bits(pixels: np.ndarray, level: int) -> bytes:
    """Pillow cannot write colors of 16 bits. Each row is stored unfiltered, after a zero byte."""
    height, width, channels = pixels.shape
    kind = (_GRAY, _GRAY_ALPHA, _RGB, _RGBA)[channels - 1]
    rows = np.ascontiguousarray(pixels, ">u2").reshape(height, -1).view(np.uint8)
    header = struct.pack(">IIBBBBB", width, height, 16, kind, 0, 0, 0)
    stream = zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes(), level)
    return _file_of({b"IHDR": header, b"IDAT": stream, b"IEND": b""})
