"""Graph mode and modules."""

__all__: list[str] = []
