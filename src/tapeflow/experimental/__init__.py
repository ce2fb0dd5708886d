"""Asynchronous eager mode, and DLPack."""

from tapeflow._src.runtime.asynchronous import async_clear_error, async_scope
from tapeflow.experimental import dlpack

__all__ = ["async_clear_error", "async_scope", "dlpack"]
