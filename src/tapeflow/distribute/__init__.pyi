# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.distribute.collectives import all_gather as all_gather
from tapeflow.distribute.collectives import all_reduce as all_reduce
from tapeflow.distribute.collectives import broadcast as broadcast
from tapeflow.distribute.parallel import hessian_vector_product as hessian_vector_product
from tapeflow.distribute.parallel import jacobian as jacobian
from tapeflow.distribute.parallel import map as map
from tapeflow.distribute.parallel import shard as shard
from tapeflow.distribute.parallel import value_and_gradient as value_and_gradient
from tapeflow.distribute.world import rank as rank
from tapeflow.distribute.world import size as size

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
