"""Printing and asserting, from eager and compiled code alike."""

import pprint
import sys
from typing import Any

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.effects import WriteParams, check, write
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError

_MARK = "\0"


class _Hole:
    """Keeps the place of a tensor in the text of a nest."""

    def __repr__(self) -> str:
        return _MARK


def _parts(value: Any) -> list[Any]:
    """A value as pieces of text and the tensors between them."""
    if isinstance(value, Tensor | VariableBase):
        return [to_tensor(value)]
    if isinstance(value, str):
        return [value]
    leaves, spec = nest.split(value)
    tensors = [to_tensor(x) for x in leaves if isinstance(x, Tensor | VariableBase)]
    holed = spec.unflatten([_Hole() if isinstance(x, Tensor | VariableBase) else x for x in leaves])
    first, *texts = pprint.pformat(holed).split(_MARK, len(tensors))
    return [first, *(part for pair in zip(tensors, texts, strict=True) for part in pair)]


def _stream_name(stream: Any) -> str:
    if stream is None or stream is sys.stderr or stream is sys.__stderr__:
        return "stderr"
    if stream is sys.stdout or stream is sys.__stdout__:
        return "stdout"
    if isinstance(stream, str) and stream.startswith("file://"):
        return stream
    raise ValueError(f"output_stream must be sys.stdout, sys.stderr or 'file://PATH': {stream!r}")


def print(
    *inputs: Any,
    output_stream: Any = None,
    summarize: int | None = 3,
    sep: str = " ",
    end: str = "\n",
    name: str | None = None,
) -> Any:
    """Prints tensors and other values each time it runs, to standard error unless told otherwise.

    A tensor shows its first and last `summarize` elements along each axis, or all for -1.
    """
    stream, edge = _stream_name(output_stream), 3 if summarize is None else summarize
    parts = [*[part for value in inputs for part in (sep, *_parts(value))][1:], end]
    if current_trace():
        write(stream, *parts, edge=edge)
        return current_trace().handle()
    # Text changes from call to call, and is not worth a program each.
    template = tuple(None if isinstance(part, Tensor) else part for part in parts)
    arrays = [to_numpy(part) for part in parts if isinstance(part, Tensor)]
    write.reference(arrays, WriteParams(template, edge, stream))
    return None


def asserted(condition: Tensor, *message: Any, summarize: int | None = None) -> Any:
    """Fails with a message of text and tensors. In a Graph, returns the operation."""
    trace = current_trace()
    if trace or not to_numpy(condition).all():
        check(condition, *message, edge=3 if summarize is None else summarize)
    return trace and trace.handle()


@op("condition")
def _assert(condition: Any) -> Tensor:
    condition = to_tensor(condition, dtypes.bool)
    if condition.type.concrete and condition.type.size != 1:
        raise ShapeError("the condition must have one element")
    return condition


def Assert(condition: Any, data: Any, summarize: int | None = None, name: str | None = None) -> Any:
    """Raises InvalidArgumentError, showing the items of `data`, if `condition` is false."""
    items = data if isinstance(data, list | tuple) else [data]
    parts = [part for item in items for part in (" [", *_parts(item), "]")]
    return asserted(_assert(condition), "assertion failed:", *parts, summarize=summarize)
