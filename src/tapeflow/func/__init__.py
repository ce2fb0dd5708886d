"""Transforms of functions, and statistics of per-example gradients.

What a transform differentiates in may be a nest of tensors, arrays or variables, or a module,
which stands for the list of its trainable variables. All of them nest with each other, with tapes
and accumulators, and with `tf.function`.
"""

from tapeflow.func.checks import check_gradients
from tapeflow.func.derivatives import grad, hvp, jvp, value_and_grad, vjp
from tapeflow.func.jacobians import hessian, jacfwd, jacrev
from tapeflow.func.laplacian import laplacian
from tapeflow.func.mapping import vmap
from tapeflow.func.parameters import functional_call, ravel
from tapeflow.func.per_example import (
    clipped_gradient,
    per_example_gradients,
    per_example_norms,
    per_example_variance,
)

__all__ = [
    "check_gradients",
    "clipped_gradient",
    "functional_call",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jvp",
    "laplacian",
    "per_example_gradients",
    "per_example_norms",
    "per_example_variance",
    "ravel",
    "value_and_grad",
    "vjp",
    "vmap",
]
