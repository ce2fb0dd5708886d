"""How many threads the kernels use."""

from tapeflow._src.runtime.threads import (
    get_intra_op_parallelism_threads,
    set_intra_op_parallelism_threads,
)

__all__ = ["get_intra_op_parallelism_threads", "set_intra_op_parallelism_threads"]
