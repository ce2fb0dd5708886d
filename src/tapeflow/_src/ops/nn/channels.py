"""Data formats and sliding windows, as convolution and pooling take them.

All work is done with the channels last, and results are put back in the caller's format.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.ir.sizes import Dims, is_unknown, some_size, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import add_margins, to_margins
from tapeflow._src.primitives.layout import move_axis
from tapeflow._src.primitives.windows import Window, windows
from tapeflow._src.util.errors import ShapeError

# One number for all spatial axes, one for each of them, or one for every axis of the input.
PerAxis: TypeAlias = IntLike | Sequence[IntLike]
# A (before, after) pair of numbers for each axis.
Pairs: TypeAlias = Sequence[Sequence[IntLike]] | np.ndarray | Tensor
Padding: TypeAlias = str | Pairs

_Item = TypeVar("_Item")
_SPATIAL = ("", "W", "HW", "DHW", "...")
_IS_FIRST = {f"N{axes}C": False for axes in _SPATIAL} | {f"NC{axes}": True for axes in _SPATIAL}


def channels_first(data_format: str | None) -> bool:
    """Whether a format such as "NCHW" has the channels before the spatial axes."""
    if data_format is None:
        return False
    if data_format not in _IS_FIRST:
        raise ShapeError(f'data_format must be like "NHWC" or "NCHW", not {data_format!r}')
    return _IS_FIRST[data_format]


class Images:
    """The arrangement of tensors that have `count` spatial axes, after one or more batch axes."""

    def __init__(self, count: int, data_format: str | None) -> None:
        if count < 1:
            raise ShapeError("there must be at least one spatial axis")
        self.count, self.first = count, channels_first(data_format)

    def channels_last(self, x: Tensor) -> Tensor:
        last = len(x.dims) - 1
        if last <= self.count:
            raise ShapeError(f"expected a batch axis, channels and {self.count} spatial axes")
        return move_axis(x, last - self.count, last) if self.first else x

    def restore(self, x: Tensor) -> Tensor:
        """Undoes `channels_last`."""
        last = len(x.dims) - 1
        return move_axis(x, last, last - self.count) if self.first else x

    def _spatial(self, items: Sequence[_Item], neutral: _Item, what: str) -> tuple[_Item, ...]:
        """Those of a list with an item for every axis that belong to the spatial ones."""
        batch, *rest = items
        channels = rest.pop(0 if self.first else -1)
        if (batch, channels) != (neutral, neutral):
            raise ShapeError(f"{what} must be {neutral} for the batch and the channels")
        return tuple(rest)

    def per_axis(self, value: PerAxis | None, what: str) -> Dims:
        """A positive number for each spatial axis, from 1, `count` or `count` + 2 numbers."""
        numbers = to_dims(1 if value is None else value)
        if len(numbers) == self.count + 2:
            numbers = self._spatial(numbers, 1, what)
        numbers = numbers * self.count if len(numbers) == 1 else numbers
        if len(numbers) != self.count or min(numbers) < 1:
            raise ShapeError(f"{what} must be a positive number for each spatial axis, not {value}")
        return numbers

    def window(
        self, x: Tensor, sizes: Dims, strides: PerAxis | None, dilations: PerAxis | None
    ) -> Window:
        """A window over the spatial axes of a channels-last tensor."""
        steps = self.per_axis(strides, "strides"), self.per_axis(dilations, "dilations")
        return Window(len(x.dims) - self.count - 1, sizes, *steps)

    def margins(self, padding: Padding, dims: Dims, window: Window) -> list[Dims]:
        """(before, after) for every axis of a channels-last shape."""
        spatial: Iterable[Dims]
        if not isinstance(padding, str):
            spatial = self._spatial(to_margins(padding, self.count + 2), (0, 0), "padding")
        elif padding == "SAME":
            spatial = map(_same_margins, dims[window.axis :], window.strides, window.spans)
        elif padding == "VALID":
            spatial = [(0, 0)] * self.count
        else:
            raise ShapeError(f'padding must be "SAME", "VALID" or a list of pairs, not {padding!r}')
        return [*[(0, 0)] * window.axis, *spatial, *[(0, 0)] * (len(dims) - window.stop)]

    def windows(self, x: Tensor, window: Window, padding: Padding, fill: float = 0) -> Tensor:
        """[*batch, *positions, *window, *channels] of a channels-last tensor."""
        return windows(add_margins(x, self.margins(padding, x.dims, window), fill), window)


def _same_margins(size: int, stride: int, span: int) -> tuple[int, int]:
    """The padding that gives ceil(size / stride) positions. If odd, the end gets one more."""
    total = (size - 1) // stride * stride + span - size
    total = some_size(total) if is_unknown(total) else max(total, 0)
    return total // 2, total - total // 2
