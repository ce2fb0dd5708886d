"""Symbolic and user-defined gradients, and calls back into Python."""

__all__: list[str] = []
