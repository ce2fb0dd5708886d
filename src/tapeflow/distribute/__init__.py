"""Running one script on many processes, started by `mpiexec -n 4 python train.py`."""

from tapeflow.distribute.collectives import all_gather, all_reduce, broadcast
from tapeflow.distribute.parallel import (
    hessian_vector_product,
    jacobian,
    map,
    shard,
    value_and_gradient,
)
from tapeflow.distribute.world import rank, size

__all__ = [
    "all_gather",
    "all_reduce",
    "broadcast",
    "hessian_vector_product",
    "jacobian",
    "map",
    "rank",
    "shard",
    "size",
    "value_and_gradient",
]
