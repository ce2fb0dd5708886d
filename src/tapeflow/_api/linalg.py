"""Products and decompositions."""

from tapeflow._src.ops.linalg.decompositions import eig, eigvals
from tapeflow._src.ops.linalg.einsum import einsum
from tapeflow._src.ops.linalg.matmul import matmul, tensordot
from tapeflow._src.ops.linalg.norms import norm

__all__ = ["eig", "eigvals", "einsum", "matmul", "norm", "tensordot"]
