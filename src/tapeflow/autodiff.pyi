# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.transforms.accumulator import ForwardAccumulator as ForwardAccumulator
from tapeflow._src.transforms.numerics import set_zero_factor_rule as set_zero_factor_rule
from tapeflow._src.transforms.tape import GradientTape as GradientTape

__all__ = [
    "ForwardAccumulator",
    "GradientTape",
    "set_zero_factor_rule",
]
