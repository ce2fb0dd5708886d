# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.transforms.parallel_for import batch_jacobian as batch_jacobian
from tapeflow._src.transforms.parallel_for import for_loop as for_loop
from tapeflow._src.transforms.parallel_for import jacobian as jacobian
from tapeflow._src.transforms.parallel_for import pfor as pfor

__all__ = [
    "batch_jacobian",
    "for_loop",
    "jacobian",
    "pfor",
]
