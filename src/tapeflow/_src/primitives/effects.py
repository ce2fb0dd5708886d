"""Primitives that are run for their effect: assertions and prints.

Each takes tensors of any shape, known or not, and returns True, which a graph can wait for.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call, NoParams, Params
from tapeflow._src.ir.primitive import Arrays, Batched, Invariant, Primitive, Tangents
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.errors import DTypeError, InvalidArgumentError

Template = tuple[str | None, ...]  # Pieces of text, with None in the place of each tensor.


def _template(parts: Sequence[object]) -> tuple[Template, list[Tensor]]:
    template = tuple(None if isinstance(part, Tensor) else str(part) for part in parts)
    return template, [part for part in parts if isinstance(part, Tensor)]


def summary(array: np.ndarray, edge: int) -> str:
    """The first and last `edge` elements along each axis, or all of them if it is negative."""
    if not array.ndim:
        item = array.flat[0]
        return item.decode(errors="replace") if array.dtype == object else _scalar(item)
    cut = 0 <= 2 * edge < len(array)
    rows = [*range(edge), None, *range(len(array) - edge, len(array))] if cut else range(len(array))
    show = _scalar if array.ndim == 1 else lambda row: summary(row, edge).replace("\n", "\n ")
    gap = "\n" * (array.ndim - 1) + " "
    return "[" + gap.join("..." if i is None else show(array[i]) for i in rows) + "]"


def _scalar(value: bytes | np.generic) -> str:
    if isinstance(value, bytes):
        return f'"{value.decode(errors="replace")}"'
    if isinstance(value, np.bool_ | np.integer | np.complexfloating):
        return str(value + 0)
    # The short form if it is exact, and otherwise all the digits that the dtype has.
    short, full = (f"{float(value):.{n}g}" for n in ((15, 17) if value.itemsize == 8 else (6, 9)))
    return short if value.dtype.type(float(short)) == value else full


def _render(template: Template, arrays: Sequence[np.ndarray], edge: int) -> str:
    rest = iter(arrays)
    return "".join(summary(next(rest), edge) if part is None else part for part in template)


class Effect(Primitive[Params]):
    """Runs once for a whole batch, and is never dropped or reordered among other effects."""

    differentiable = False

    def infer(self, types: Sequence[TensorType], params: Params) -> TensorType:
        return TensorType(dtypes.bool, ())

    def has_effects(self, params: Params) -> bool:
        return True

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Invariant:
        return Invariant(self.bind(*call.inputs, params=call.params))


class CheckParams(NamedTuple):
    template: Template
    edge: int  # How many elements to show at each end of an axis.


class Check(Effect[CheckParams]):
    """Raises InvalidArgumentError when it runs, unless every element of a condition is true."""

    name = "check"

    def __call__(self, condition: Tensor, *message: object, edge: int = 3) -> Tensor:
        """The parts of `message` are joined, with each tensor among them shown by its value."""
        if condition.dtype is not dtypes.bool:
            raise DTypeError(f"a condition must be bool, not {condition.dtype.name}")
        template, tensors = _template(message)
        return self.bind(condition, *tensors, params=CheckParams(template, edge))

    def reference(self, arrays: Sequence[np.ndarray], params: CheckParams) -> Arrays:
        condition, *shown = arrays
        if not condition.all():
            raise InvalidArgumentError(_render(params.template, shown, params.edge))
        return True


class WriteParams(NamedTuple):
    template: Template
    edge: int
    stream: str


class Write(Effect[WriteParams]):
    """Writes text to "stdout", "stderr" or the end of "file://PATH"."""

    name = "write"

    def __call__(self, stream: str, *message: object, edge: int = 3) -> Tensor:
        template, tensors = _template(message)
        return self.bind(*tensors, params=WriteParams(template, edge, stream))

    def reference(self, arrays: Sequence[np.ndarray], params: WriteParams) -> Arrays:
        stream = params.stream
        text = _render(params.template, arrays, params.edge)
        if stream in ("stdout", "stderr"):
            print(text, end="", file=getattr(sys, stream), flush=True)
        else:
            with open(stream.removeprefix("file://"), "a", encoding="utf-8") as file:
                file.write(text)
        return True


class Barrier(Primitive[NoParams]):
    """The identity, which the compiler cannot see through.

    What is computed from its result is not merged with the same work on its first input, and does
    not start before its other inputs are ready.
    """

    name = "barrier"

    def __call__(self, x: Tensor, *after: Tensor) -> Tensor:
        return self.bind(x, *after)

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        return types[0]

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        return arrays[0]

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor | None:
        return tangents[0]

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Batched:
        result = self(*call.inputs)
        return result if batched[0] else Invariant(result)


check, write, barrier = Check(), Write(), Barrier()
