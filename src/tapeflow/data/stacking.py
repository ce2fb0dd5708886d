"""Joining values along a new first axis, and splitting them along it.

This is done in NumPy, since an op would be compiled for each new mix of shapes.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.composites import CompositeSpec
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.ragged.tensor import RaggedTensorSpec
from tapeflow._src.ops.sparse.tensor import SparseTensorSpec
from tapeflow._src.util.errors import DataLossError, InvalidArgumentError, ShapeError
from tapeflow.data.layouts import Element, Layout, Spec
from tapeflow.data.sources import common_length, length_of
from tapeflow.data.tables import rows_of, tensor_of


def batched_spec(spec: Spec, size: int | None) -> Spec:
    if isinstance(spec, CompositeSpec):
        return spec._batched(size)
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"cannot batch elements of {spec}; to batch windows, use flat_map")
    return TensorSpec([size] + spec.shape, spec.dtype)


def ragged_spec(spec: Spec, size: int | None, splits: DType) -> Spec:
    """The batch of `ragged_batch`. Each axis up to the last of unknown size is ragged."""
    if not isinstance(spec, TensorSpec) or not spec.shape.rank or spec.shape.is_fully_defined():
        return batched_spec(spec, size)
    depth = 1 + max(axis for axis, length in enumerate(spec.shape) if length is None)
    shape = [size, *[None] * depth, *spec.shape[depth:]]
    return RaggedTensorSpec(shape, spec.dtype, depth, splits)


def unbatched(layout: Layout) -> tuple[Layout, int | None]:
    """The layout of the slices of elements, and how many each gives, if that is known."""
    sliced = layout.mapped(_unbatched_spec)
    if not layout.types:
        raise ValueError(f"there is no tensor to slice in {layout}")
    return sliced, common_length(spec.shape[0] for spec in layout.specs if spec is not None)


def _unbatched_spec(spec: Spec) -> Spec:
    if not isinstance(spec, TensorSpec | CompositeSpec):
        raise TypeError(f"cannot slice elements of {spec}")
    if spec.shape.rank == 0:
        raise ShapeError(f"cannot slice {spec}, since a scalar has no first axis")
    if isinstance(spec, TensorSpec) or spec.value_type is Tensor:
        return TensorSpec(spec.shape[1:], spec.dtype)
    return spec._unbatched()


def stack(elements: Sequence[Element], layout: Layout, batched: Layout) -> Element:
    if batched.is_dense:
        return tuple(map(_stacked, zip(*elements, strict=True)))
    batch: list[Tensor] = []
    for span, spec in zip(layout.spans, batched.specs, strict=True):
        rows = [element[span] for element in elements]
        if isinstance(spec, RaggedTensorSpec):
            batch += _stacked_ragged(rows, spec)
        elif isinstance(spec, SparseTensorSpec):
            batch += _stacked_sparse(rows)
        elif spec is not None:
            batch.append(_stacked([row[0] for row in rows]))
    return tuple(batch)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if other := next((x.shape for x in arrays if x.shape[1:] != arrays[0].shape[1:]), None):
        raise ShapeError(f"cannot batch parts of the shapes {arrays[0].shape} and {other}")
    return np.concatenate(arrays)


def _stacked_ragged(rows: Sequence[Element], spec: RaggedTensorSpec) -> Element:
    """A row is its flat values and then its splits. A dense one may have more axes to flatten."""
    flats, lengths = [], []
    for values, *splits in rows:
        flat, inner = to_numpy(values), [np.diff(to_numpy(x)) for x in splits]
        lengths.append([[len(inner[0] if inner else flat)], *inner])
        while len(lengths[-1]) < spec.ragged_rank:
            lengths[-1].append(np.full(len(flat), flat.shape[1]))
            flat = flat.reshape(len(flat) * flat.shape[1], *flat.shape[2:])
        flats.append(flat)
    index = spec.row_splits_dtype
    ends = [np.concatenate([[0], *level]).cumsum() for level in zip(*lengths, strict=True)]
    levels = [tensor_of(x.astype(index.numpy), index) for x in ends]
    return tensor_of(_joined(flats), spec.dtype), *levels


def _stacked_sparse(rows: Sequence[Element]) -> Element:
    """The batch has the largest size of any row on each axis."""
    indices, values, shapes = ([to_numpy(x) for x in parts] for parts in zip(*rows, strict=True))
    for own, shape in zip(indices, shapes, strict=True):
        _check_indices(own, shape)
    owners = np.repeat(np.arange(len(rows)), list(map(len, values)))
    positions = np.column_stack([owners, _joined(indices)])
    dense_shape = np.concatenate([[len(rows)], np.max(shapes, axis=0)])
    return (
        tensor_of(np.ascontiguousarray(positions), dtypes.int64),
        tensor_of(_joined(values), rows[0][1].dtype),
        tensor_of(dense_shape, dtypes.int64),
    )


def _check_indices(indices: np.ndarray, shape: np.ndarray) -> None:
    if (wrong := ((indices < 0) | (indices >= shape)).any(axis=1)).any():
        raise InvalidArgumentError(
            f"the sparse index {indices[wrong][0].tolist()} is outside the shape {shape.tolist()}"
        )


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
    # Tensors are buffers, which only the types of Python 3.12 can say.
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
        batch[i : i + 1, *(slice(size) for size in x.dims)] = to_numpy(x)
    return tensor_of(batch, filler.dtype)


def unstack(element: Element, layout: Layout) -> Iterator[Element]:
    if layout.is_dense:
        length = common_length(map(length_of, element)) or 0
        return zip(*(rows_of(to_numpy(x), x.dtype, range(length)) for x in element), strict=True)
    pairs = zip(layout.specs, layout.spans, strict=True)
    leaves = [_rows(spec, element[span]) for spec, span in pairs if spec is not None]
    common_length(length for length, _ in leaves)
    return (sum(parts, ()) for parts in zip(*(rows for _, rows in leaves), strict=True))


def _rows(spec: Spec, parts: Element) -> tuple[int, Iterator[Element]]:
    """How many slices a leaf has, and the tensors of each."""
    if isinstance(spec, SparseTensorSpec):
        _check_indices(to_numpy(parts[0]), to_numpy(parts[2]))
        return int(to_numpy(parts[2])[0]), _sparse_rows(*parts)
    if len(parts) > 1:
        return len(parts[1]) - 1, _ragged_rows(*parts)
    length = length_of(parts[0])
    return length, zip(rows_of(to_numpy(parts[0]), parts[0].dtype, range(length)), strict=True)


def _ragged_rows(values: Tensor, outer: Tensor, *inner: Tensor) -> Iterator[Element]:
    flat, levels = to_numpy(values), list(map(to_numpy, inner))
    for start, stop in itertools.pairwise(to_numpy(outer).tolist()):
        splits = []
        for level in levels:
            own = level[start : stop + 1]
            start, stop = own[0], own[-1]
            splits.append(tensor_of(own - start, outer.dtype))
        yield tensor_of(flat[start:stop], values.dtype), *splits


def _sparse_rows(indices: Tensor, values: Tensor, dense_shape: Tensor) -> Iterator[Element]:
    positions, shape = to_numpy(indices), to_numpy(dense_shape)
    order = np.argsort(positions[:, 0], kind="stable")
    owners, inner = positions[order, 0], np.ascontiguousarray(positions[order, 1:])
    entries, row_shape = to_numpy(values)[order], tensor_of(shape[1:], dtypes.int64)
    for row in range(shape[0]):
        own = slice(*owners.searchsorted([row, row + 1]))
        yield tensor_of(inner[own], dtypes.int64), tensor_of(entries[own], values.dtype), row_shape
