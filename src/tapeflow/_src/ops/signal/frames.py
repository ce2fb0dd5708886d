"""Cutting a signal into overlapping frames, and putting it together again."""

from __future__ import annotations

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import sizes
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import pad
from tapeflow._src.ops.math.factories import of_kind
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.windows import Window, overlap_add, windows
from tapeflow._src.util.errors import ShapeError


def to_positive(value: IntLike, what: str) -> int:
    if isinstance(value, list | float):
        raise ShapeError(f"{what} must be an integer scalar, not {value}")
    number: int = sizes.to_size(value)
    if not is_unknown(number) and number < 1:
        raise ShapeError(f"{what} must be positive, not {number}")
    return number


def with_length(x: Tensor, axis: int, length: int) -> Tensor:
    """Cuts the end of an axis off, or extends it with zeros."""
    if not is_unknown(length, x.dims[axis]) and length < x.dims[axis]:
        return layout.narrow(x, axis, 0, length)
    return layout.pad(x, sizes.replace(x.dims, axis, length), (0,) * len(x.dims))


@op("signal", "pad_value")
def frame(
    signal: TensorLike,
    frame_length: IntLike,
    frame_step: IntLike,
    pad_end: bool = False,
    pad_value: TensorLike = 0,
    axis: IntLike = -1,
    name: str | None = None,
) -> Tensor:
    """Cuts an axis into frames, which may overlap.

    Args:
        signal: A tensor with at least one axis.
        frame_length: The number of samples in a frame.
        frame_step: How many samples one frame starts after the other.
        pad_end: Whether to keep the frames that start within the signal but end after it.
        pad_value: The scalar that fills those frames.
        axis: The axis of the samples.
        name: A name for the op.

    Returns:
        A tensor with the axes [frames, frame_length] in place of `axis`. There may be no frames.

    Examples:
        >>> tf.signal.frame([1, 2, 3, 4, 5], 3, 2, pad_end=True).numpy().tolist()
        [[1, 2, 3], [3, 4, 5], [5, 0, 0]]
    """
    x = to_tensor(signal)
    axis = sizes.to_axis(axis, len(x.dims))
    length, step = to_positive(frame_length, "frame_length"), to_positive(frame_step, "frame_step")
    samples = x.dims[axis]
    count = (samples + step - 1) // step if pad_end else (samples - length) // step + 1
    if is_unknown(count, length):
        count = sizes.some_size(count) if is_unknown(count) else max(count, 0)
        return layout.reshape(x, sizes.replace(x.dims, axis, count, length))
    if count <= 0:
        return layout.reshape(with_length(x, axis, 0), sizes.replace(x.dims, axis, 0, length))
    if pad_end and (missing := (count - 1) * step + length - samples) > 0:
        margins = sizes.replace([(0, 0)] * len(x.dims), axis, (0, missing))
        x = pad(x, margins, constant_values=pad_value)
    return windows(x, Window(axis, (length,), (step,), (1,)))


@op("signal")
def overlap_and_add(signal: TensorLike, frame_step: IntLike, name: str | None = None) -> Tensor:
    """Joins frames into one signal, and sums them where they overlap. It is the adjoint of `frame`.

    Args:
        signal: [..., frames, frame_length], of numbers.
        frame_step: How many samples one frame starts after the other.
        name: A name for the op.

    Returns:
        [..., (frames - 1) * frame_step + frame_length], of the same dtype.

    Examples:
        >>> tf.signal.overlap_and_add([[1, 1, 1], [1, 1, 1]], 2).numpy().tolist()
        [1, 1, 2, 1, 1]
    """
    x, step = of_kind(to_tensor(signal), "iufc"), to_positive(frame_step, "frame_step")
    if len(x.dims) < 2:
        raise ShapeError("signal must end in the axes [frames, frame_length]")
    *batch, count, length = x.dims
    axis, total = len(batch), (count - 1) * step + length
    if is_unknown(total):
        return layout.reshape(x, (*batch, sizes.some_size(total)))
    if 0 in (count, length):
        return with_length(layout.reshape(x, (*batch, 0)), axis, max(total, 0))
    # In blocks of one step, a sample gets one term for each frame that covers it, and no more.
    blocks = (length + step - 1) // step
    x = layout.reshape(with_length(x, axis + 1, blocks * step), (*batch, count, blocks, step))
    x = overlap_add(x, Window(axis, (blocks,), (1,), (1,)), (*batch, count + blocks - 1, step))
    return with_length(layout.flatten_axes(x, axis, axis + 2), axis, total)
