"""Sliding windows: a convolution contracts them with a filter, and pooling reduces them.

Back ends read windows as a strided view, so they are never stored. Both transposes of a
convolution, and filters that differ from example to example, then follow from other rules.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Primitive
from tapeflow._src.ir.sizes import Dims, all_equal, is_unknown
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.errors import ShapeError


class Window(NamedTuple):
    """A window that slides over the consecutive axes from `axis` on."""

    axis: int
    sizes: Dims
    strides: Dims
    dilations: Dims

    @property
    def stop(self) -> int:
        return self.axis + len(self.sizes)

    @property
    def spans(self) -> Dims:
        """How far the window reaches along each axis."""
        return tuple((n - 1) * d + 1 for n, d in zip(self.sizes, self.dilations, strict=True))

    def counts(self, dims: Dims) -> Dims:
        """How many positions the window takes along each axis of a tensor."""
        spatial = dims[self.axis : self.stop]
        room = [size - span for size, span in zip(spatial, self.spans, strict=True)]
        if any(not is_unknown(r) and r < -s for r, s in zip(room, self.strides, strict=True)):
            raise ShapeError(f"a window of {list(self.spans)} does not fit in {list(spatial)}")
        return tuple(r // stride + 1 for r, stride in zip(room, self.strides, strict=True))

    def batched(self) -> "Window":
        return self._replace(axis=self.axis + 1)


_Index = tuple[slice | int, ...]


def _taps(window: Window, dims: Dims) -> Iterator[tuple[_Index, _Index]]:
    """For each offset in the window: its index among the windows, and the elements it meets."""
    counts = window.counts(dims)
    for tap in np.ndindex(*window.sizes):
        places = zip(tap, window.dilations, counts, window.strides, strict=True)
        met = [slice(k * d, k * d + n * s, s) for k, d, n, s in places]
        yield (*[slice(None)] * window.stop, *tap), (*[slice(None)] * window.axis, *met)


class WindowsParams(NamedTuple):
    window: Window


class Windows(Primitive[WindowsParams]):
    """Turns [..., *spatial, ...] into [..., *positions, *window sizes, ...]."""

    name = "windows"
    linear = cheap = True

    def __call__(self, x: Tensor, window: Window) -> Tensor:
        return self.bind(x, params=WindowsParams(window))

    @staticmethod
    def _dims(dims: Dims, window: Window) -> Dims:
        return (*dims[: window.axis], *window.counts(dims), *window.sizes, *dims[window.stop :])

    def infer(self, types: Sequence[TensorType], params: WindowsParams) -> TensorType:
        (x,) = types
        return TensorType(x.dtype, self._dims(x.dims, params.window))

    def reference(self, arrays: Sequence[np.ndarray], params: WindowsParams) -> Arrays:
        (x,) = arrays
        result = np.empty(self._dims(x.shape, params.window), x.dtype)
        for tap, met in _taps(params.window, x.shape):
            result[tap] = x[met]
        return result

    def transpose(self, call: Call[WindowsParams], cotangent: Tensor, index: int) -> Tensor:
        return overlap_add(cotangent, call.params.window, call.inputs[0].dims)

    def batch(self, call: Call[WindowsParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(call.inputs[0], call.params.window.batched())


class OverlapParams(NamedTuple):
    window: Window
    dims: Dims


class OverlapAdd(Primitive[OverlapParams]):
    """Adds windows back into a tensor of shape `dims`. The adjoint of Windows."""

    name = "overlap_add"
    size_fields = ("dims",)
    linear = True

    def __call__(self, x: Tensor, window: Window, dims: Sequence[int]) -> Tensor:
        return self.bind(x, params=OverlapParams(window, tuple(dims)))

    def infer(self, types: Sequence[TensorType], params: OverlapParams) -> TensorType:
        (x,) = types
        result = TensorType(x.dtype, params.dims)
        known = x.concrete and result.concrete
        if known and not all_equal(
            windows.infer([result], WindowsParams(params.window)).dims, x.dims
        ):
            raise ShapeError(
                f"{list(x.dims)} are not the windows of a tensor of {list(params.dims)}"
            )
        return result

    def reference(self, arrays: Sequence[np.ndarray], params: OverlapParams) -> Arrays:
        (x,) = arrays
        result = np.zeros(params.dims, x.dtype)
        for tap, met in _taps(params.window, params.dims):
            result[met] += x[tap]
        return result

    def transpose(self, call: Call[OverlapParams], cotangent: Tensor, index: int) -> Tensor:
        return windows(cotangent, call.params.window)

    def batch(self, call: Call[OverlapParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(call.inputs[0], call.params.window.batched(), (size, *call.params.dims))


windows, overlap_add = Windows(), OverlapAdd()
