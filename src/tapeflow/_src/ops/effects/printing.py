"""Printing and asserting, from eager and compiled code alike."""

from __future__ import annotations

import pprint
import sys
from typing import TextIO

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.protocols import Operation
from tapeflow._src.ir.trace import at_user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.effects import WriteParams, check, write
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError

_MARK = "\0"
_TENSORS = Tensor | VariableBase | CompositeTensor


def staged_operation() -> Operation | None:
    """The operation for the effect that was just staged in a `tf.Graph`, and None elsewhere."""
    trace = current_trace()
    return trace.handle() if trace else None


class _Hole:
    """Keeps the place of a tensor in the text of a nest."""

    def __repr__(self) -> str:
        return _MARK


def _parts(value: object) -> list[str | Tensor]:
    """A value as pieces of text and the tensors between them."""
    if isinstance(value, Tensor | VariableBase):
        return [to_tensor(value)]
    if isinstance(value, CompositeTensor):
        return value._printed()
    if isinstance(value, str):
        return [value]
    leaves, spec = nest.split(value)
    shown = [_parts(x) for x in leaves if isinstance(x, _TENSORS)]
    holed = spec.unflatten([_Hole() if isinstance(x, _TENSORS) else x for x in leaves])
    first, *texts = pprint.pformat(holed).split(_MARK, len(shown))
    pairs = zip(shown, texts, strict=True)
    return [first, *(part for parts, text in pairs for part in (*parts, text))]


def _stream_name(stream: TextIO | str | None) -> str:
    if stream is None or stream is sys.stderr or stream is sys.__stderr__:
        return "stderr"
    if stream is sys.stdout or stream is sys.__stdout__:
        return "stdout"
    if isinstance(stream, str) and stream.startswith("file://"):
        return stream
    raise ValueError(f"output_stream must be sys.stdout, sys.stderr or 'file://PATH': {stream!r}")


def print(
    *inputs: object,
    output_stream: TextIO | str | None = None,
    summarize: int | None = 3,
    sep: str = " ",
    end: str = "\n",
    name: str | None = None,
) -> Operation | None:
    """Prints tensors and other values, each time that the program reaches this point.

    In a `tf.function`, Python's own `print` runs only while tracing, and shows no values. This one
    runs on every call, in order with the other effects.

    Args:
        *inputs: What to print: tensors, variables, any Python values, or nests of them.
        output_stream: `sys.stderr`, which is the default, `sys.stdout`, or "file://PATH" to append
            to a file.
        summarize: How many elements of a tensor to show at each end of each axis, or -1 for all.
        sep: The text between two inputs.
        end: The text after the last.
        name: Not used.

    Returns:
        None, or inside a `tf.Graph` the operation to run.

    Examples:
        >>> import sys
        >>> tf.print("x:", tf.range(10), summarize=2, output_stream=sys.stdout)
        x: [0 1 ... 8 9]
    """
    stream, edge = _stream_name(output_stream), 3 if summarize is None else summarize
    parts = [*[part for value in inputs for part in (sep, *_parts(value))][1:], end]
    if current_trace():
        with at_user_line("print"):
            write(stream, *parts, edge=edge)
        return staged_operation()
    # Eager text changes from call to call, so it is written directly, not by a compiled program.
    template = tuple(None if isinstance(part, Tensor) else part for part in parts)
    arrays = [to_numpy(part) for part in parts if isinstance(part, Tensor)]
    write.reference(arrays, WriteParams(template=template, edge=edge, stream=stream))
    return None


def asserted(
    condition: Tensor, *message: TensorLike, summarize: int | None = None
) -> Operation | None:
    """Checks that all of `condition` is true, or fails with a message of text and tensors."""
    if current_trace() or not to_numpy(condition).all():
        check(condition, *message, edge=3 if summarize is None else summarize)
    return staged_operation()


@op("condition")
def _assert(condition: TensorLike) -> Tensor:
    condition = to_tensor(condition, dtypes.bool)
    if condition.type.concrete and condition.type.size != 1:
        raise ShapeError("the condition must have one element")
    return condition


def Assert(
    condition: TensorLike, data: object, summarize: int | None = None, name: str | None = None
) -> Operation | None:
    """Raises an error if `condition` is false, at once or when the graph runs.

    Args:
        condition: A bool tensor with one element.
        data: A list of tensors and other values for the error to show.
        summarize: How many elements of a tensor the error shows at each end of each axis, or -1 for
            all. By default, 3.
        name: Not used.

    Returns:
        None, or inside a `tf.Graph` the operation to run.

    Raises:
        InvalidArgumentError: If the condition is false.

    Examples:
        >>> x = tf.constant(-1)
        >>> try:
        ...     tf.debugging.Assert(x > 0, ["x is", x])
        ... except tf.errors.InvalidArgumentError as error:
        ...     print(error)
        assertion failed: [x is] [-1]
    """
    items = data if isinstance(data, list | tuple) else [data]
    parts = [part for item in items for part in (" [", *_parts(item), "]")]
    return asserted(_assert(condition), "assertion failed:", *parts, summarize=summarize)
