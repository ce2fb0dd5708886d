"""Compile scopes."""

from tapeflow._src.graph_mode.scopes import jit_scope

__all__ = ["jit_scope"]
