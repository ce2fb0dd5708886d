# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.runtime.asynchronous import sync_devices as sync_devices

__all__ = [
    "sync_devices",
]
