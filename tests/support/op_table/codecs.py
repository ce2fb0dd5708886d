"""Image files. The files are arguments that are no arrays, so each sample costs little."""

import numpy as np

from support import image_files
from support.op_table import Op, Sample, integers, real, refused

FILES = image_files.lossless()
PIXELS = dict(FILES.values())
PNG, DEEP, GIF, BMP = (
    FILES[name][0] for name in ("png of 3 x 8 bits", "png of 4 x 16 bits", "animated gif", "bmp")
)
# TensorFlow gives the indices of this one.
USUAL = [file for name, (file, _) in FILES.items() if name != "bmp with a palette"]
# One gray is exact in any JPEG decoder. test_image_files.py has the others.
GRAY = np.full((9, 12, 3), 128, np.uint8)
JPEG = image_files.saved(GRAY, "JPEG")


def decoded(file, channels=None, dtype=np.uint8):
    pixels = PIXELS[file]
    return np.uint8(pixels >> 8) if pixels.dtype != dtype else pixels


def decoder(name, reference, samples, file, *bad):
    refusals = [refused(file[: len(file) // 2]), refused(b""), refused([file]), *bad]
    return Op(f"io.{name}", reference, samples, refusals, aliases=[f"image.{name}"])


def encoder(name, samples, bad):
    def round_trip(tf, op, x, **options):
        return tf.io.decode_image(op(x, **options), dtype=x.dtype)

    return Op(
        f"io.{name}",
        lambda x, **_: x,
        samples,
        bad,
        aliases=[f"image.{name}"],
        through=round_trip,
        fixed_shapes=False,
    )


OPS = [
    decoder("decode_image", decoded, list(map(Sample, USUAL)), PNG, refused(b"no image at all")),
    decoder(
        "decode_png", decoded, [Sample(DEEP, 0, np.uint16)], PNG, refused(GIF), refused(PNG, 5)
    ),
    decoder("decode_gif", decoded, [Sample(GIF)], GIF[:120]),
    decoder("decode_bmp", decoded, [Sample(BMP)], BMP),
    decoder(
        "decode_jpeg",
        lambda _, channels, ratio: GRAY[::ratio, ::ratio, :channels],
        [Sample(JPEG, 3, 1), Sample(JPEG, 1, 2)],
        JPEG,
        refused(JPEG, ratio=3),
    ),
    encoder(
        "encode_png",
        [Sample(integers(3, 4, 2, high=256, dtype="uint8")), Sample(PIXELS[DEEP], compression=1)],
        [refused(integers(2, 2, 5, dtype="uint8")), refused(real(2, 2, 3))],
    ),
    encoder(
        "encode_jpeg",
        [Sample(GRAY, progressive=True)],
        [refused(integers(2, 2, 4, dtype="uint8")), refused(GRAY, quality=101)],
    ),
]
