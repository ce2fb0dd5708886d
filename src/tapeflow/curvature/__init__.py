"""Curvature matrices of a loss over a data set, as operators, and the neural tangent kernel."""

from tapeflow.curvature.density import Density
from tapeflow.curvature.kernel import ntk
from tapeflow.curvature.matrices import EmpiricalFisher, GaussNewton, Hessian
from tapeflow.curvature.operator import ConvergenceError, Estimate

__all__ = [
    "ConvergenceError",
    "Density",
    "EmpiricalFisher",
    "Estimate",
    "GaussNewton",
    "Hessian",
    "ntk",
]
