"""Joining values along a new first axis, and splitting them along it.

This is done in NumPy, since an op would be compiled for each new mix of shapes.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import DataLossError, ShapeError
from tapeflow.data.layouts import Element, Layout, Spec
from tapeflow.data.sources import common_length, length_of
from tapeflow.data.tables import rows_of, tensor_of


def batched_spec(spec: Spec, size: int | None) -> Spec:
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"cannot batch elements of {spec}; to batch windows, use flat_map")
    return TensorSpec([size] + spec.shape, spec.dtype)


def unbatched(layout: Layout) -> tuple[Layout, int | None]:
    """The layout of the slices of elements, and how many each gives, if that is known."""
    sliced = layout.mapped(_unbatched_spec)
    if not layout.types:
        raise ValueError(f"there is no tensor to slice in {layout}")
    return sliced, common_length(spec.shape[0] for spec in layout.specs if spec is not None)


def _unbatched_spec(spec: Spec) -> Spec:
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"cannot slice elements of {spec}")
    if spec.shape.rank == 0:
        raise ShapeError(f"cannot slice {spec}, since a scalar has no first axis")
    return TensorSpec(spec.shape[1:], spec.dtype)


def stack(elements: Sequence[Element], layout: Layout, batched: Layout) -> Element:
    return tuple(map(_stacked, zip(*elements, strict=True)))


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0].type
    for x in tensors:
        if x.type is not first:
            raise ShapeError(
                f"cannot batch tensors of different shapes, {first} and {x.type}; "
                "use padded_batch or ragged_batch"
            )
    if first.dtype is dtypes.string:
        return tensor_of(np.stack(list(map(to_numpy, tensors))), first.dtype)
    data = np.frombuffer(bytearray().join(tensors), first.dtype.numpy)  # type: ignore[arg-type]
    return tensor_of(data.reshape(len(tensors), *first.dims), first.dtype)


def padded(tensors: Sequence[Tensor], shape: Sequence[int], filler: Tensor) -> Tensor:
    """Stacks tensors, padded at their ends to `shape`, in which -1 stands for the largest size."""
    if other := next((x.type for x in tensors if len(x.dims) != len(shape)), None):
        raise ShapeError(f"cannot pad {other} to a shape of rank {len(shape)}")
    largest = [max(sizes) for sizes in zip(*(x.dims for x in tensors), strict=True)]
    dims = [most if size < 0 else size for size, most in zip(shape, largest, strict=True)]
    if any(most > size for size, most in zip(dims, largest, strict=True)):
        raise DataLossError(f"cannot pad elements with sizes up to {largest} to the shape {dims}")
    batch = np.full((len(tensors), *dims), to_numpy(filler), filler.dtype.numpy)
    for i, x in enumerate(tensors):
        batch[(i, *map(slice, x.dims), ...)] = to_numpy(x)
    return tensor_of(batch, filler.dtype)


def unstack(element: Element, layout: Layout) -> Iterator[Element]:
    length = common_length(map(length_of, element)) or 0
    return zip(*(rows_of(to_numpy(x), x.dtype, range(length)) for x in element), strict=True)
