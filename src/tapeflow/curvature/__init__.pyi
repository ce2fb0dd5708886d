# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.curvature.density import Density as Density
from tapeflow.curvature.factors import Factors as Factors
from tapeflow.curvature.influences import influence as influence
from tapeflow.curvature.kernel import ntk as ntk
from tapeflow.curvature.kernel import ntk_diagonal as ntk_diagonal
from tapeflow.curvature.kernel import ntk_trace as ntk_trace
from tapeflow.curvature.kfac import EKFAC as EKFAC
from tapeflow.curvature.kfac import KFAC as KFAC
from tapeflow.curvature.laplace import Laplace as Laplace
from tapeflow.curvature.matrices import EmpiricalFisher as EmpiricalFisher
from tapeflow.curvature.matrices import GaussNewton as GaussNewton
from tapeflow.curvature.matrices import Hessian as Hessian
from tapeflow.curvature.operator import ConvergenceError as ConvergenceError
from tapeflow.curvature.operator import Estimate as Estimate

__all__ = [
    "ConvergenceError",
    "Density",
    "EKFAC",
    "EmpiricalFisher",
    "Estimate",
    "Factors",
    "GaussNewton",
    "Hessian",
    "KFAC",
    "Laplace",
    "influence",
    "ntk",
    "ntk_diagonal",
    "ntk_trace",
]
