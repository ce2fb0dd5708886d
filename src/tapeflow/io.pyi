# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.io.files import read_file as read_file
from tapeflow._src.ops.io.files import write_file as write_file
from tapeflow._src.ops.io.images import decode_bmp as decode_bmp
from tapeflow._src.ops.io.images import decode_gif as decode_gif
from tapeflow._src.ops.io.images import decode_image as decode_image
from tapeflow._src.ops.io.images import decode_jpeg as decode_jpeg
from tapeflow._src.ops.io.images import decode_png as decode_png
from tapeflow._src.ops.io.images import encode_jpeg as encode_jpeg
from tapeflow._src.ops.io.images import encode_png as encode_png

__all__ = [
    "decode_bmp",
    "decode_gif",
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "encode_jpeg",
    "encode_png",
    "read_file",
    "write_file",
]
