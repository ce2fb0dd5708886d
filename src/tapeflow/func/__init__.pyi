# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.func.checks import check_gradients as check_gradients
from tapeflow.func.clipping import clipped_gradient as clipped_gradient
from tapeflow.func.derivatives import grad as grad
from tapeflow.func.derivatives import hvp as hvp
from tapeflow.func.derivatives import jvp as jvp
from tapeflow.func.derivatives import value_and_grad as value_and_grad
from tapeflow.func.derivatives import vjp as vjp
from tapeflow.func.implicit.convergence import ConvergenceError as ConvergenceError
from tapeflow.func.implicit.solvers import fixed_point as fixed_point
from tapeflow.func.implicit.solvers import linear_solve as linear_solve
from tapeflow.func.implicit.solvers import root as root
from tapeflow.func.jacobians import hessian as hessian
from tapeflow.func.jacobians import jacfwd as jacfwd
from tapeflow.func.jacobians import jacrev as jacrev
from tapeflow.func.jet import jet as jet
from tapeflow.func.laplacian import laplacian as laplacian
from tapeflow.func.mapping import vmap as vmap
from tapeflow.func.parameters import functional_call as functional_call
from tapeflow.func.parameters import ravel as ravel
from tapeflow.func.patterns import SparsityPattern as SparsityPattern
from tapeflow.func.sparse import SparseDerivative as SparseDerivative
from tapeflow.func.sparse import sparse_hessian as sparse_hessian
from tapeflow.func.sparse import sparse_jacobian as sparse_jacobian
from tapeflow.func.statistics import per_example_gradients as per_example_gradients
from tapeflow.func.statistics import per_example_norms as per_example_norms
from tapeflow.func.statistics import per_example_variance as per_example_variance

__all__ = [
    "ConvergenceError",
    "SparseDerivative",
    "SparsityPattern",
    "check_gradients",
    "clipped_gradient",
    "fixed_point",
    "functional_call",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jet",
    "jvp",
    "laplacian",
    "linear_solve",
    "per_example_gradients",
    "per_example_norms",
    "per_example_variance",
    "ravel",
    "root",
    "sparse_hessian",
    "sparse_jacobian",
    "value_and_grad",
    "vjp",
    "vmap",
]
