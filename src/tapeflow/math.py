"""Elementwise functions and reductions."""

from tapeflow.ops.arithmetic import log, log1p, rsqrt

__all__ = ["log", "log1p", "rsqrt"]
