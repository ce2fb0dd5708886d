"""Sharing memory with other array libraries."""

from tapeflow._src.runtime.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
