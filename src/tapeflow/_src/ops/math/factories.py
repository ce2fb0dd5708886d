"""What families of ops are made with: factories, their signatures and their shared docstrings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import elementwise
from tapeflow._src.util.errors import DTypeError

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., object])
# The body of an op, whose operands are tensors already.
Compute = Callable[..., Tensor]
# The result of an op that gives IndexedSlices for IndexedSlices. A union of the two classes would
# make every caller who passes a tensor check which one came back.
TensorOrSlices: TypeAlias = Tensor | Any

# How docstrings name the dtypes that an operand may have, by their DType.kind letters.
OPERANDS = {
    elementwise.ANY: "A tensor of any dtype",
    elementwise.NUMBERS: "A tensor of integers, floats or complex numbers",
    elementwise.NUMBERS + "S": "A tensor of numbers or strings",
    elementwise.REALS: "A tensor of integers or floats",
    elementwise.INEXACT: "A tensor of floats or complex numbers",
    elementwise.FLOATS: "A tensor of floats",
    elementwise.INTEGERS: "A tensor of integers",
    "b": "A tensor of bools",
}


class UnaryOp(Protocol):
    """The signature of the ops that `unary` makes."""

    def __call__(self, x: TensorLike, name: str | None = None) -> Tensor: ...


class BinaryOp(Protocol):
    """The signature of the ops that `binary` makes."""

    def __call__(self, x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor: ...


def docstring(description: str, args: Mapping[str, str], returns: str, example: str = "") -> str:
    """Lays out the docstring of an op that a factory makes. `name` follows the other `args`."""
    parameters = dict(args)
    parameters.setdefault("name", "A name for the op.")
    sections = {
        "Args": "\n".join(
            f"{arg}: {text}".replace("\n", "\n    ") for arg, text in parameters.items()
        ),
        "Returns": returns,
        "Examples": inspect.cleandoc(example),
    }
    blocks = [
        f"{title}:\n{text}".replace("\n", "\n    ") for title, text in sections.items() if text
    ]
    return "\n\n".join([inspect.cleandoc(description), *blocks])


def named(function: Function, name: str, doc: str) -> Function:
    """Gives a function that a factory made its public name and docstring."""
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def unary(
    op_name: str,
    compute: Callable[[Tensor], Tensor],
    description: str,
    kinds: str = elementwise.ANY,
    returns: str = "A tensor with the shape and dtype of `x`.",
    example: str = "",
) -> UnaryOp:
    """Makes the op `op_name(x, name=None)`.

    The arguments after `compute` make its docstring. `kinds` says there which dtypes it takes, but
    it is `compute` that refuses the others.
    """

    def function(x: TensorLike, name: str | None = None) -> Tensor:
        return compute(to_tensor(x))

    doc = docstring(description, {"x": f"{OPERANDS[kinds]}."}, returns, example)
    return op("x")(named(function, op_name, doc))


def binary(
    op_name: str,
    compute: Callable[[Tensor, Tensor], Tensor],
    description: str,
    kinds: str = elementwise.ANY,
    returns: str = "A tensor with the dtype of the operands and the shape that they broadcast to.",
    example: str = "",
) -> BinaryOp:
    """Makes the op `op_name(x, y, name=None)`. The arguments are those of `unary`."""

    def function(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
        return compute(*to_tensors(x, y))

    args = {
        "x": f"{OPERANDS[kinds]}.",
        "y": "A tensor of the same dtype, whose shape broadcasts with that of `x`. If one operand\n"
        "is a Python number or list, it takes the dtype of the other.",
    }
    return op("x", "y")(named(function, op_name, docstring(description, args, returns, example)))


def of_kind(x: Tensor, kinds: str) -> Tensor:
    """Returns `x` if its dtype is of one of the `kinds`, which are DType.kind letters."""
    if x.dtype.kind not in kinds:
        raise DTypeError(f"{x.dtype.name} is not a dtype that this op takes")
    return x


def widen(x: Tensor) -> Tensor:
    """A 16-bit float as float32, and anything else as it is."""
    return elementwise.cast(x, dtypes.float32) if x.dtype.is_floating and x.dtype.size == 2 else x


def in_float32(compute: Compute) -> Compute:
    """Makes a formula of several steps round, or overflow, only once for 16-bit floats."""

    def function(x: Tensor, *rest: Tensor | float | Sequence[int]) -> Tensor:
        result = compute(*[widen(v) if isinstance(v, Tensor) else v for v in (x, *rest)])
        return elementwise.cast(result, x.dtype) if x.dtype.is_floating else result

    return function


def keeping_slices(
    position: int,
) -> Callable[[Callable[Arguments, Tensor]], Callable[Arguments, TensorOrSlices]]:
    """Makes an op work on the rows of an IndexedSlices argument, and return IndexedSlices."""

    def decorate(dense: Callable[Arguments, Tensor]) -> Callable[Arguments, TensorOrSlices]:
        keyword = list(inspect.signature(dense).parameters)[position]

        @functools.wraps(dense)
        def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor | IndexedSlices:
            x = args[position] if position < len(args) else kwargs.get(keyword)
            if not isinstance(x, IndexedSlices):
                return dense(*args, **kwargs)
            arguments = inspect.signature(dense).bind(*args, **kwargs).arguments
            by_keyword: Compute = dense
            values = by_keyword(**arguments | {keyword: x.values})
            return IndexedSlices(values, x.indices, x.dense_shape)

        return function

    return decorate
