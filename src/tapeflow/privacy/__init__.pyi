# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.func.noise import SecureNoise as SecureNoise
from tapeflow.privacy.accounting import Accountant as Accountant
from tapeflow.privacy.accounting import epsilon as epsilon
from tapeflow.privacy.accounting import noise_multiplier as noise_multiplier
from tapeflow.privacy.sampling import PoissonSampler as PoissonSampler
from tapeflow.privacy.training import make_private as make_private

__all__ = [
    "Accountant",
    "PoissonSampler",
    "SecureNoise",
    "epsilon",
    "make_private",
    "noise_multiplier",
]
