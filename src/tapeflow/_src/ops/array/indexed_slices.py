"""Making IndexedSlices of rows, and tensors of IndexedSlices."""

from collections.abc import Sequence

from tapeflow._src.autodiff.sparse_cotangents import rows_of
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.sizes import to_dims
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.util.errors import ShapeError


@op("values", "indices", "table", sizes=["dims"])
def _add_rows(
    values: TensorLike,
    indices: TensorLike,
    dims: Tensor | Sequence[int],
    table: Tensor | None = None,
) -> Tensor:
    values = to_tensor(values)
    zeros = TensorType(values.dtype, to_dims(dims))
    start = layout.zeros(zeros) if table is None else to_tensor(table)
    return scatter(start, to_tensor(indices), values, "add")


def densify(slices: IndexedSlices) -> Tensor:
    """The tensor that `slices` stands for."""
    if slices.dense_shape is None:
        raise ShapeError("an IndexedSlices needs a dense_shape to become a tensor")
    return _add_rows(slices.values, slices.indices, slices.dense_shape)


@op("*values", "*indices", sizes=["dims"])
def _joined(
    values: Sequence[Tensor], indices: Sequence[Tensor], dims: tuple[int, ...]
) -> list[Tensor]:
    indices = [layout.flatten_axes(i, 0, len(i.dims)) for i in map(to_tensor, indices)]
    rows = [layout.reshape(v, (*i.dims, *dims[1:])) for v, i in zip(values, indices, strict=True)]
    if len({i.dtype for i in indices}) > 1:
        indices = [cast(i, dtypes.int64) for i in indices]
    shape = layout.constant_of_sizes(
        dims, dtypes.int32 if all(n < 2**31 for n in dims) else dtypes.int64
    )
    return [layout.concat(rows, 0), layout.concat(indices, 0), shape]


def slices_of(table: TensorType, rows: Sequence[tuple[Tensor, Tensor]]) -> IndexedSlices:
    values, indices = zip(*rows, strict=True)
    return IndexedSlices(*_joined(values, indices, table.dims))


def sum_rows(
    table: TensorType, rows: Sequence[tuple[Tensor, Tensor]], dense: Tensor | None
) -> Tensor:
    """A cotangent that the tape holds in rows, and perhaps a dense part, as one tensor."""
    slices = slices_of(table, rows)
    return _add_rows(slices.values, slices.indices, table.dims, dense)


def sparse_if_possible(gradient: Tensor) -> Tensor | IndexedSlices:
    """A staged gradient as IndexedSlices, if it comes from lookups alone."""
    rows = rows_of(gradient)
    return slices_of(gradient.type, rows) if rows and gradient.type.concrete else gradient
