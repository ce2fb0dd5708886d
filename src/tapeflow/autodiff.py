"""Forward and reverse mode."""

from tapeflow._src.transforms.accumulator import ForwardAccumulator
from tapeflow._src.transforms.numerics import set_zero_factor_rule
from tapeflow._src.transforms.tape import GradientTape

__all__ = ["ForwardAccumulator", "GradientTape", "set_zero_factor_rule"]
