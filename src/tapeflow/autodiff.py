"""Forward and reverse mode."""

from tapeflow.transforms.accumulator import ForwardAccumulator
from tapeflow.transforms.numerics import set_zero_factor_rule
from tapeflow.transforms.tape import GradientTape

__all__ = ["ForwardAccumulator", "GradientTape", "set_zero_factor_rule"]
