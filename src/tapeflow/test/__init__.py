"""Help with tests and benchmarks."""

from tapeflow.test import experimental

__all__ = ["experimental"]
