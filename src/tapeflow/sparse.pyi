# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.sparse.arithmetic import add as add
from tapeflow._src.ops.sparse.arithmetic import map_values as map_values
from tapeflow._src.ops.sparse.arithmetic import maximum as maximum
from tapeflow._src.ops.sparse.arithmetic import minimum as minimum
from tapeflow._src.ops.sparse.arithmetic import reduce_max as reduce_max
from tapeflow._src.ops.sparse.arithmetic import reduce_sum as reduce_sum
from tapeflow._src.ops.sparse.arithmetic import softmax as softmax
from tapeflow._src.ops.sparse.conversion import eye as eye
from tapeflow._src.ops.sparse.conversion import from_dense as from_dense
from tapeflow._src.ops.sparse.conversion import from_scipy as from_scipy
from tapeflow._src.ops.sparse.conversion import to_dense as to_dense
from tapeflow._src.ops.sparse.conversion import to_scipy as to_scipy
from tapeflow._src.ops.sparse.products import segment_mean as segment_mean
from tapeflow._src.ops.sparse.products import segment_sqrt_n as segment_sqrt_n
from tapeflow._src.ops.sparse.products import segment_sum as segment_sum
from tapeflow._src.ops.sparse.products import sparse_dense_matmul as sparse_dense_matmul
from tapeflow._src.ops.sparse.rearrange import concat as concat
from tapeflow._src.ops.sparse.rearrange import expand_dims as expand_dims
from tapeflow._src.ops.sparse.rearrange import fill_empty_rows as fill_empty_rows
from tapeflow._src.ops.sparse.rearrange import reorder as reorder
from tapeflow._src.ops.sparse.rearrange import reset_shape as reset_shape
from tapeflow._src.ops.sparse.rearrange import reshape as reshape
from tapeflow._src.ops.sparse.rearrange import retain as retain
from tapeflow._src.ops.sparse.rearrange import slice as slice
from tapeflow._src.ops.sparse.rearrange import split as split
from tapeflow._src.ops.sparse.rearrange import transpose as transpose
from tapeflow._src.ops.sparse.tensor import SparseTensor as SparseTensor

__all__ = [
    "SparseTensor",
    "add",
    "concat",
    "expand_dims",
    "eye",
    "fill_empty_rows",
    "from_dense",
    "from_scipy",
    "map_values",
    "maximum",
    "minimum",
    "reduce_max",
    "reduce_sum",
    "reorder",
    "reset_shape",
    "reshape",
    "retain",
    "segment_mean",
    "segment_sqrt_n",
    "segment_sum",
    "slice",
    "softmax",
    "sparse_dense_matmul",
    "split",
    "to_dense",
    "to_scipy",
    "transpose",
]
