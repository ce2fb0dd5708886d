"""The least and the greatest value that a traced integer can have.

A slice between traced bounds has a static size only if it is sure to lie within its axis. That is
mostly so because its place comes from the counter of a loop, or from an item of a `tf.range`.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, NoParams, Rules, Symbol
from tapeflow._src.ir.interpreter import argument_value, holds_sizes, static_value
from tapeflow._src.ir.symbolic_sizes import Bounds, bounds, larger, smaller
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    less,
    maximum,
    minimum,
    mul,
    quotient,
    remainder,
    sub,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import ANY, Identity, add, cast, identity, select
from tapeflow._src.primitives.indexing import gather

_DEPTH_LIMIT = 16  # How many nodes an analysis looks back.


def corners(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
    """The range of a function that is monotonic in each operand."""
    values = [function(x, y) for x in a for y in b]
    return functools.reduce(smaller, values), functools.reduce(larger, values)


_MONOTONIC: dict[Rules, Callable[[int, int], int]] = {
    add: operator.add,
    sub: operator.sub,
    mul: operator.mul,
    minimum: smaller,
    maximum: larger,
}


def _copies(primitive: Rules) -> bool:
    """Whether each element of its result is one of its first operand."""
    views = layout.reshape, layout.broadcast, layout.permute, layout.slice
    return primitive in (identity, gather, *views)


def _range_of_node(node: Node, depth: int) -> Bounds | None:
    primitive = node.primitive
    if primitive is iota:
        return 0, larger(node.params.length - 1, 0)
    if primitive is constant:
        return _range_of_array(node.params.value.array)
    if _copies(primitive) or (primitive is cast and node.inputs[0].dtype.is_integer):
        return value_range(node.inputs[0], depth)
    if primitive is select or (primitive is cast and node.inputs[0].dtype.is_bool):
        return _range_of_choice(node, depth)
    if primitive not in _MONOTONIC and primitive not in (quotient, remainder):
        return None
    a, b = (value_range(x, depth) for x in node.inputs)
    if primitive in _MONOTONIC:
        return corners(_MONOTONIC[primitive], a, b)
    if bounds(b[0])[0] <= 0 or bounds(a[0])[0] < 0:
        return None
    return corners(operator.floordiv, a, b) if primitive is quotient else (0, b[1] - 1)


def _made_by(x: Symbol, primitive: Rules) -> Sequence[Symbol]:
    """The operands of the node that made `x`, if that is one of `primitive`."""
    return x.node.inputs if x.node and x.node.primitive is primitive else ()


def _modulus(node: Node) -> Symbol | None:
    """The divisor, if a node ends a `floor_mod`, which adds that to a remainder below 0."""
    match node.inputs:
        case [test, raised, rest] if division := _made_by(rest, remainder):
            compared, terms = _made_by(test, less), _made_by(raised, add)
            signed = _made_by(compared[0], select) if compared else ()
            if not signed or signed[2] is not rest or value_range(compared[1]) != (0, 0):
                return None
            adds = list(map(id, terms)) == [id(rest), id(division[1])]
            return division[1] if adds and _is_never(signed[0]) else None
    return None


def _is_never(test: Symbol, depth: int = 0) -> bool:
    """Whether a comparison of integers is sure to be false."""
    compared = _made_by(test, less)
    if not compared or not is_integer(compared[0]):
        return False
    (low, _), (_, high) = (value_range(x, depth) for x in compared)
    return bounds(low - high)[0] >= 0


def _range_of_choice(node: Node, depth: int) -> Bounds:
    """That of a select, or of a bool as an integer. Floor division has both, and so has `%`."""
    if (divisor := _modulus(node)) is not None and bounds((ends := value_range(divisor, depth))[0])[
        0
    ] > 0:
        return 0, ends[1] - 1
    options = [value_range(x, depth) for x in node.inputs[1:]] or [(1, 1), (0, 0)]
    if _is_never(node.inputs[0], depth):
        return options[1]
    (a, b), (c, d) = options
    return smaller(a, c), larger(b, d)


def _range_of_array(array: np.ndarray) -> Bounds:
    if array.dtype == object:
        return functools.reduce(smaller, array.flat), functools.reduce(larger, array.flat)
    return (int(array.min()), int(array.max())) if array.size else (0, 0)


def _range_of_input(x: Symbol, depth: int) -> Bounds | None:
    """That of a placeholder or a capture. A loop can see afterwards which ones were asked for."""
    for outside, inside in x.trace.captures.values():
        if inside is x and isinstance(outside, Tensor):
            return value_range(outside, depth)
    find = x.trace.ranges.setdefault(x, None)
    return find() if find else None


def value_range(x: Tensor, depth: int = 0) -> Bounds:
    """Bounds for all elements of an integer tensor. They may be symbolic sizes."""
    found = None
    if not isinstance(x, Symbol) or holds_sizes(x):
        known = argument_value(x)
        found = None if known is None else _range_of_array(known)
    if not found and isinstance(x, Symbol) and x.trace.open and depth < _DEPTH_LIMIT:
        found = _range_of_node(x.node, depth + 1) if x.node else _range_of_input(x, depth)
    return found if found and fits_dtype(found, x) else (int(x.dtype.min), int(x.dtype.max))


def fits_dtype(ends: Bounds, x: Tensor) -> bool:
    """Whether no arithmetic that gave these bounds has wrapped around."""
    return x.dtype.min <= ends[0] and ends[1] <= x.dtype.max


def linear_form(value: object, depth: int = 0) -> tuple[dict[int, int], int]:
    """Writes an integer scalar as a linear function of tensors whose values are not known yet.

    Returns the coefficient of each such tensor, by its `id`, and the constant term.
    """
    known = static_value(value) if isinstance(value, Tensor) else value
    if isinstance(known, int | np.integer | np.ndarray) and not np.ndim(known):
        return {}, int(known)
    if not isinstance(value, Symbol) or depth >= _DEPTH_LIMIT:
        return {id(value): 1}, 0
    if (node := value.node) and node.primitive in (add, sub, mul):
        # Operands from outside the trace count as themselves, not as the inputs that carry them.
        operands: Sequence[Tensor | VariableBase] = value.trace.sources.get(node, node.inputs)
        (a, p), (b, q) = (linear_form(x, depth + 1) for x in operands)
        if node.primitive is not mul:
            sign = 1 if node.primitive is add else -1
            return {x: a.get(x, 0) + sign * b.get(x, 0) for x in a | b}, p + sign * q
        if not (a and b):
            return {x: n * (q if a else p) for x, n in (a or b).items()}, p * q
    return {id(value): 1}, 0


class BlockLength(Identity):
    """The length of x[start : start + block] on an axis of `size`, which its first input holds.

    It becomes the constant `block` as soon as a trace can prove that no end of the axis cuts it.
    """

    def rebind(self, inputs: Sequence[Tensor], params: NoParams) -> Sequence[Tensor]:
        (first, last), (size, _), (block, _) = map(value_range, inputs[1:])
        inside = (first >= 0 and last + block <= size) or (last + block < 0 and first >= -size)
        if inside and last + block <= inputs[1].dtype.max:  # Or the stop would wrap around.
            return [layout.full(inputs[0].dims, block, dtypes.int64)]
        return self.bind_all(inputs, params)


block_length = BlockLength("block_length", np.asarray, ANY)  # Takes length, start, size and block.


def is_integer(x: Tensor) -> bool:
    return x.dtype.is_integer and not is_list(x.type)
