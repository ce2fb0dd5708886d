# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.backends.onnx.export import to_onnx as to_onnx

__all__ = [
    "to_onnx",
]
