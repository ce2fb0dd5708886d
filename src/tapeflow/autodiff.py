"""Forward and reverse mode."""

from tapeflow.transforms.accumulator import ForwardAccumulator
from tapeflow.transforms.tape import GradientTape

__all__ = ["ForwardAccumulator", "GradientTape"]
