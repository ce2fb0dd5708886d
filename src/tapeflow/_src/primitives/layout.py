"""Primitives that move, repeat or pick elements at places known while tracing."""

import builtins
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Call, Params
from tapeflow._src.ir.primitive import Arrays, Primitive, Tangents, given
from tapeflow._src.ir.sizes import UNKNOWN, Dims, Size, is_unknown
from tapeflow._src.ir.symbolic_sizes import SymbolicSize, equal, same
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.lists import empty_list, repeat_items
from tapeflow._src.util.errors import DTypeError, ShapeError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike  # It would slow `import tapeflow`.


class Layout(Primitive[Params]):
    linear = cheap = True


class ShapeParams(NamedTuple):
    dims: Dims


class Reshape(Layout[ShapeParams]):
    name = "reshape"
    size_fields = ("dims",)

    def __call__(self, x: Tensor, dims: Sequence[Size]) -> Tensor:
        return (
            x
            if same(x.dims, tuple(dims)) and x.type.concrete
            else self.bind(x, params=ShapeParams(tuple(dims)))
        )

    def infer(self, types: Sequence[TensorType], params: ShapeParams) -> TensorType:
        (x,) = types
        result = TensorType(x.dtype, params.dims)
        known = x.concrete and result.concrete and not is_unknown(*x.dims, *params.dims)
        if known and not sizes.compatible(x.size, result.size):
            raise ShapeError(f"cannot reshape {x.size} elements to {list(params.dims)}")
        return result

    def relate_sizes(self, types: Sequence[TensorType], params: ShapeParams) -> None:
        """Pairs off the runs of axes that hold as many elements."""
        sides, runs = [list(types[0].dims), list(params.dims)], [1, 1]
        while sides[shorter := int(runs[1] < runs[0])]:
            runs[shorter] *= sides[shorter].pop()
            runs = [1, 1] if equal(*runs) else runs

    def reference(self, arrays: Sequence[np.ndarray], params: ShapeParams) -> Arrays:
        (x,) = arrays
        return x.reshape(params.dims)

    def transpose(self, call: Call[ShapeParams], cotangent: Tensor, index: int) -> Tensor:
        return self(cotangent, call.inputs[0].dims)

    def batch(self, call: Call[ShapeParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(call.inputs[0], (size, *call.params.dims))


class Broadcast(Layout[ShapeParams]):
    """Repeats along axes of size 1 and new leading axes, as NumPy does."""

    name = "broadcast"
    size_fields = ("dims",)

    def __call__(self, x: Tensor, dims: Sequence[Size]) -> Tensor:
        return x if same(x.dims, tuple(dims)) else self.bind(x, params=ShapeParams(tuple(dims)))

    def infer(self, types: Sequence[TensorType], params: ShapeParams) -> TensorType:
        (x,) = types
        dims = params.dims
        pairs = zip(x.dims[::-1], dims[::-1], strict=False)
        if len(x.dims) > len(dims) or not all(
            is_unknown(a) or a == 1 or sizes.compatible(a, b) for a, b in pairs
        ):
            raise ShapeError(f"cannot broadcast {list(x.dims)} to {list(dims)}")
        return TensorType(x.dtype, dims)

    def reference(self, arrays: Sequence[np.ndarray], params: ShapeParams) -> Arrays:
        (x,) = arrays
        return np.broadcast_to(x, params.dims)

    def transpose(self, call: Call[ShapeParams], cotangent: Tensor, index: int) -> Tensor:
        return cotangent

    def batch(self, call: Call[ShapeParams], batched: Sequence[bool], size: int) -> Tensor:
        dims = call.params.dims
        return self(align_batch(call.inputs[0], len(dims)), (size, *dims))


class PermuteParams(NamedTuple):
    order: tuple[int, ...]


class Permute(Layout[PermuteParams]):
    name = "permute"

    def __call__(self, x: Tensor, order: Sequence[int]) -> Tensor:
        order = tuple(order)
        return (
            x if order == tuple(range(len(x.dims))) else self.bind(x, params=PermuteParams(order))
        )

    def infer(self, types: Sequence[TensorType], params: PermuteParams) -> TensorType:
        (x,) = types
        order = params.order
        if sorted(order) != list(range(len(x.dims))):
            raise ShapeError(f"{list(order)} is not a permutation of {len(x.dims)} axes")
        return TensorType(x.dtype, tuple([x.dims[axis] for axis in order]))

    def reference(self, arrays: Sequence[np.ndarray], params: PermuteParams) -> Arrays:
        (x,) = arrays
        return x.transpose(params.order)

    def transpose(self, call: Call[PermuteParams], cotangent: Tensor, index: int) -> Tensor:
        order = call.params.order
        return self(cotangent, [order.index(axis) for axis in range(len(order))])

    def batch(self, call: Call[PermuteParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(call.inputs[0], (0, *(axis + 1 for axis in call.params.order)))


class SliceParams(NamedTuple):
    dims: Dims
    starts: Dims
    steps: Dims


class PadParams(NamedTuple):
    dims: Dims
    starts: Dims
    steps: Dims
    fill: complex | bytes


def _check_region(outer: Dims, inner: Dims, starts: Dims, steps: Dims) -> None:
    if not len(outer) == len(inner) == len(starts) == len(steps):
        raise ShapeError(f"a region of {list(outer)} needs one start and size for each axis")
    for size, count, start, step in zip(outer, inner, starts, steps, strict=True):
        last = start + (count - 1) * step
        if not is_unknown(size, last) and count and not (0 <= start < size and 0 <= last < size):
            raise ShapeError(f"{list(inner)} elements from {list(starts)} exceed {list(outer)}")


def _relate_region(outer: Dims, inner: Dims, starts: Dims) -> None:
    """A region often reaches the end of an axis."""
    for size, count, start in zip(outer, inner, starts, strict=True):
        equal(start + count, size)


def _region(dims: Dims, starts: Dims, steps: Dims) -> tuple[np.ndarray, ...]:
    return np.ix_(*(a + b * np.arange(n) for n, a, b in zip(dims, starts, steps, strict=True)))


def _batched_region(params: SliceParams | PadParams, size: int) -> tuple[Dims, Dims, Dims]:
    return (size, *params.dims), (0, *params.starts), (1, *params.steps)


class Slice(Layout[SliceParams]):
    """Takes `dims` elements from `starts` on, at `steps` that may be negative."""

    name = "slice"
    size_fields = ("dims", "starts")

    def __call__(
        self,
        x: Tensor,
        dims: Sequence[Size],
        starts: Sequence[Size],
        steps: Sequence[Size] | None = None,
    ) -> Tensor:
        ones = (1,) * len(dims)
        dims, starts, steps = tuple(dims), tuple(starts), tuple(steps or ones)
        if same((dims, starts, steps), (x.dims, (0,) * len(dims), ones)):
            return x
        return self.bind(x, params=SliceParams(dims, starts, steps))

    def infer(self, types: Sequence[TensorType], params: SliceParams) -> TensorType:
        (x,) = types
        _check_region(x.dims, params.dims, params.starts, params.steps)
        return TensorType(x.dtype, params.dims)

    def relate_sizes(self, types: Sequence[TensorType], params: SliceParams) -> None:
        _relate_region(types[0].dims, params.dims, params.starts)

    def reference(self, arrays: Sequence[np.ndarray], params: SliceParams) -> Arrays:
        (x,) = arrays
        return x[_region(params.dims, params.starts, params.steps)]

    def transpose(self, call: Call[SliceParams], cotangent: Tensor, index: int) -> Tensor:
        return pad(cotangent, call.inputs[0].dims, call.params.starts, call.params.steps)

    def batch(self, call: Call[SliceParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(call.inputs[0], params=SliceParams(*_batched_region(call.params, size)))


class Pad(Layout[PadParams]):
    """Places its input in a tensor of shape `dims` full of `fill`. The adjoint of Slice."""

    name = "pad"
    size_fields = ("dims", "starts")

    def __call__(
        self,
        x: Tensor,
        dims: Sequence[Size],
        starts: Sequence[Size],
        steps: Sequence[Size] | None = None,
        fill: complex | bytes = 0,
    ) -> Tensor:
        ones = (1,) * len(dims)
        dims, starts, steps = tuple(dims), tuple(starts), tuple(steps or ones)
        if same((dims, starts, steps), (x.dims, (0,) * len(dims), ones)):
            return x
        return self.bind(x, params=PadParams(dims, starts, steps, fill))

    def infer(self, types: Sequence[TensorType], params: PadParams) -> TensorType:
        (x,) = types
        _check_region(params.dims, x.dims, params.starts, params.steps)
        return TensorType(x.dtype, params.dims)

    def relate_sizes(self, types: Sequence[TensorType], params: PadParams) -> None:
        _relate_region(params.dims, types[0].dims, params.starts)

    def reference(self, arrays: Sequence[np.ndarray], params: PadParams) -> Arrays:
        (x,) = arrays
        result = np.full(
            params.dims, (params.fill or b"") if x.dtype == object else params.fill, x.dtype
        )
        result[_region(x.shape, params.starts, params.steps)] = x
        return result

    def jvp(self, call: Call[PadParams], tangents: Tangents) -> Tensor:
        return self.bind(*given(tangents), params=call.params._replace(fill=0))

    def transpose(self, call: Call[PadParams], cotangent: Tensor, index: int) -> Tensor:
        return slice(cotangent, call.inputs[0].dims, call.params.starts, call.params.steps)

    def batch(self, call: Call[PadParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(
            call.inputs[0], params=PadParams(*_batched_region(call.params, size), call.params.fill)
        )


class AxisParams(NamedTuple):
    axis: int


class Concat(Layout[AxisParams]):
    name = "concat"

    def __call__(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.bind(*parts, params=AxisParams(axis))

    def infer(self, parts: Sequence[TensorType], params: AxisParams) -> TensorType:
        axis = params.axis
        rest: Dims = ()
        for part in parts:
            if part.dtype is not parts[0].dtype:
                raise DTypeError(f"cannot join {parts[0]} and {part}: their dtypes differ")
            try:
                rest = sizes.merge_dims(rest or None, sizes.replace(part.dims, axis, UNKNOWN)) or ()
                part.dims[axis]
            except (ShapeError, IndexError):
                raise ShapeError(f"cannot join {parts[0]} and {part} along axis {axis}") from None
        length = sum(part.dims[axis] for part in parts)
        return TensorType(parts[0].dtype, sizes.replace(rest, axis, length))

    def reference(self, parts: Sequence[np.ndarray], params: AxisParams) -> Arrays:
        return np.concatenate(parts, params.axis)

    def jvp(self, call: Call[AxisParams], tangents: Tangents) -> Tensor:
        return self(list(map(or_zeros, tangents, call.inputs)), call.params.axis)

    def transpose(self, call: Call[AxisParams], cotangent: Tensor, index: int) -> Tensor:
        axis = call.params.axis
        start = sum(part.dims[axis] for part in call.inputs[:index])
        return narrow(cotangent, axis, start, call.inputs[index].dims[axis])

    def batch(self, call: Call[AxisParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(with_batch(call.inputs, batched, size), call.params.axis + 1)


class SizeVector(Primitive[ShapeParams]):
    """A vector whose elements are sizes, as int64."""

    name = "sizes"
    cheap = yields_sizes = True
    size_fields = ("dims",)

    def infer(self, types: Sequence[TensorType], params: ShapeParams) -> TensorType:
        return TensorType(dtypes.int64, (len(params.dims),))

    def reference(self, arrays: Sequence[np.ndarray], params: ShapeParams) -> Arrays:
        return np.array(params.dims, object)

    def expand(self, inputs: Sequence[Tensor], params: ShapeParams) -> Tensor:
        return constant_of_sizes(params.dims, dtypes.int64)


size_vector = SizeVector()
reshape: Reshape = Reshape()
broadcast: Broadcast = Broadcast()
permute: Permute = Permute()
slice: Slice = Slice()
pad: Pad = Pad()
concat: Concat = Concat()


def full(dims: Sequence[Size], value: complex | bytes, dtype: DType) -> Tensor:
    return broadcast(constant(value, dtype), dims)


def constant_of_sizes(values: "ArrayLike", dtype: DType) -> Tensor:
    """Like `constant`, for an array in which symbolic sizes may stand."""
    array = np.asarray(values)
    if array.dtype != object or not any(isinstance(x, SymbolicSize) for x in array.flat):
        return constant(array, dtype)
    return reshape(concat([reshape(constant(x, dtype), [1]) for x in array.flat], 0), array.shape)


def zeros(tensor_type: TensorType) -> Tensor:
    if is_list(tensor_type):
        return empty_list(tensor_type)
    dtype = tensor_type.dtype
    return full(tensor_type.dims, b"" if dtype is dtypes.string else 0, dtype)


def or_zeros(tangent: Tensor | None, like: Tensor) -> Tensor:
    return zeros(like.type) if tangent is None else tangent


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """A run of `length` positions along one axis."""
    starts = sizes.replace((0,) * len(x.dims), axis, start)
    return slice(x, sizes.replace(x.dims, axis, length), starts)


def reverse(x: Tensor, axes: Sequence[int]) -> Tensor:
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.dims)]
    return slice(x, x.dims, starts, [-1 if axis in axes else 1 for axis in range(len(x.dims))])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(len(x.dims)) if axis != source]
    order.insert(destination, source)
    return permute(x, order)


def insert_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Adds axes of size 1, at the given positions of the result."""
    dims = list(x.dims)
    for axis in sorted(axes):
        dims.insert(axis, 1)
    return reshape(x, dims)


def flatten_axes(x: Tensor, start: int, stop: int) -> Tensor:
    """Merges the axes from `start` up to `stop` into one."""
    merged = math.prod(x.dims[builtins.slice(start, stop)])
    return reshape(x, (*x.dims[:start], merged, *x.dims[stop:]))


def align_batch(x: Tensor, rank: int) -> Tensor:
    """Pads each example of a batch to `rank` axes, as broadcasting would."""
    return insert_axes(x, range(1, rank + 2 - len(x.dims)))


def as_batch(x: Tensor, batched: bool, size: int) -> Tensor:
    """Gives a batch axis to a value that has none. In a list, each item gets it."""
    if batched:
        return x
    return repeat_items(x, 0, size) if is_list(x.type) else broadcast(x, (size, *x.dims))


def with_batch(values: Sequence[Tensor], batched: Sequence[bool], size: int) -> list[Tensor]:
    return [as_batch(x, has_axis, size) for x, has_axis in zip(values, batched, strict=True)]
