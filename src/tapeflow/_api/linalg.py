"""Products and decompositions."""

from tapeflow.ops.decompositions import eig, eigvals
from tapeflow.ops.einsum import einsum
from tapeflow.ops.norms import norm
from tapeflow.ops.products import matmul, tensordot

__all__ = ["eig", "eigvals", "einsum", "matmul", "norm", "tensordot"]
