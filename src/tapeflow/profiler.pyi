# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.backends.cpu.profile import Profile as Profile

__all__ = [
    "Profile",
]
