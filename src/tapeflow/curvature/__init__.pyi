# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.curvature.density import Density as Density
from tapeflow.curvature.kernel import ntk as ntk
from tapeflow.curvature.matrices import EmpiricalFisher as EmpiricalFisher
from tapeflow.curvature.matrices import GaussNewton as GaussNewton
from tapeflow.curvature.matrices import Hessian as Hessian
from tapeflow.curvature.operator import ConvergenceError as ConvergenceError
from tapeflow.curvature.operator import Estimate as Estimate

__all__ = [
    "ConvergenceError",
    "Density",
    "EmpiricalFisher",
    "Estimate",
    "GaussNewton",
    "Hessian",
    "ntk",
]
