"""Compile scopes."""

from tapeflow.graph_mode.scopes import jit_scope

__all__ = ["jit_scope"]
