"""Placement on devices."""

__all__: list[str] = []
