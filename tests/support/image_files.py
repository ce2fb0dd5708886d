"""Image files of the kinds that users hold, built from known pixels. It needs no tapeflow."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 19, 26
ADAM7 = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)


def noise(channels, bits=8):
    shape = HEIGHT, WIDTH, channels
    values = np.random.default_rng(channels).integers(0, 2**bits, shape)
    return values.astype(np.uint16 if bits == 16 else np.uint8)


def waves(channels):
    rows, columns, depths = np.indices((HEIGHT, WIDTH, channels))
    return np.uint8(128 + 100 * np.sin(rows / 7 + columns / 9 + 2 * depths))


def saved(pixels, format, mode=None, **options):
    mode = mode or ("L", "LA", "RGB", "RGBA")[pixels.shape[-1] - 1]
    file = io.BytesIO()
    Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()).save(file, format, **options)
    return file.getvalue()


def png(samples, kind, bits, interlaced=False, size=None, **chunks):
    """Written from the specification, so that it owes nothing to Pillow."""

    def packed(row):
        digits = row.reshape(-1, 1) >> np.arange(bits)[::-1] & 1
        return b"\0" + np.packbits(digits.astype(np.uint8)).tobytes()

    passes = [samples[y::dy, x::dx] for x, y, dx, dy in ADAM7] if interlaced else [samples]
    stream = b"".join(packed(row) for part in passes for row in part if row.size)
    header = struct.pack(">IIBBBBB", *(size or samples.shape[1::-1]), bits, kind, 0, 0, interlaced)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(stream), "IEND": b""}
    bodies = [name.encode() + body for name, body in parts.items()]
    framed = [struct.pack(">I", len(b) - 4) + b + struct.pack(">I", zlib.crc32(b)) for b in bodies]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


PALETTE = noise(4)[0, :16]
INDICES = noise(1, 4)
MOVED = np.where(np.arange(WIDTH)[:, None] // 5 == 2, INDICES[::-1], INDICES)


def paletted(indices, format, *more, **options):
    frames = [Image.frombytes("P", (WIDTH, HEIGHT), x.tobytes()) for x in (indices, *more)]
    for frame in frames:
        frame.putpalette(PALETTE[:, :3].tobytes())
    if more:
        options |= {"save_all": True, "append_images": frames[1:]}
    frames[0].save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def lossless():
    """Pairs of a file and the pixels that it holds, by name."""
    colors, looked_up = {"PLTE": PALETTE[:, :3].tobytes()}, PALETTE[INDICES[..., 0]]
    files = {
        f"png of {channels} x {bits} bits": (png(x := noise(channels, bits), kind, bits), x)
        for channels, kind in enumerate((0, 4, 2, 6), 1)
        for bits in (8, 16)
    }
    for bits in (1, 2, 4):
        gray = noise(1, bits)
        files[f"png of {bits} bits"] = png(gray, 0, bits), gray * (255 // (2**bits - 1))
    key = struct.pack(">3H", *noise(3)[0, 0])
    rgb, frames = looked_up[..., :3], PALETTE[np.stack([INDICES, MOVED])[..., 0], :3]
    return files | {
        "png with a palette": (png(INDICES, 3, 4, **colors), rgb),
        "png with a clear palette": (
            png(INDICES, 3, 8, **colors, tRNS=PALETTE[:, 3].tobytes()),
            looked_up,
        ),
        "png with a clear color": (png(noise(3), 2, 8, tRNS=key), noise(3)),
        "png with a gamma": (png(noise(3), 2, 8, gAMA=struct.pack(">I", 45455)), noise(3)),
        "png with a bad profile": (png(noise(3), 2, 8, iCCP=b"p\0\7junk"), noise(3)),
        "interlaced png": (png(noise(3, 16), 2, 16, True), noise(3, 16)),
        "gif": (paletted(INDICES, "GIF"), rgb[None]),
        "clear gif": (paletted(INDICES, "GIF", transparency=3), (rgb * (INDICES != 3))[None]),
        "animated gif": (paletted(INDICES, "GIF", MOVED), frames),
        "bmp": (saved(noise(3), "BMP"), noise(3)),
        "gray bmp": (saved(noise(1), "BMP"), noise(1)),
        "bmp with alpha": (saved(noise(4), "BMP"), noise(4)),
        "bmp with a palette": (paletted(INDICES, "BMP"), rgb),
        "webp": (saved(noise(3), "WEBP", lossless=True), noise(3)[None]),
        "webp with alpha": (saved(noise(4), "WEBP", lossless=True, exact=True), noise(4)[None]),
    }


def lossy():
    """Pairs of a file and the pixels that it is close to, by name."""
    inks, best = waves(4), {"quality": 98}
    lit = np.uint8((255.0 - inks[..., :3]) * (255 - inks[..., 3:]) / 255)
    turned = Image.Exif()
    turned[0x0112] = 6
    return {
        "jpeg": (saved(waves(3), "JPEG", **best), waves(3)),
        "jpeg of full colors": (saved(waves(3), "JPEG", subsampling=0, **best), waves(3)),
        "gray jpeg": (saved(waves(1), "JPEG", **best), waves(1)),
        "progressive jpeg": (saved(waves(3), "JPEG", progressive=True, **best), waves(3)),
        "jpeg with an orientation": (saved(waves(3), "JPEG", exif=turned, **best), waves(3)),
        "cmyk jpeg": (saved(inks, "JPEG", "CMYK", **best), lit),
    }
