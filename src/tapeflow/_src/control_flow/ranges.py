"""The least and the greatest value that a traced integer can have.

A slice between traced bounds has a static size only if it is sure to lie within its axis. That is
mostly so because its place comes from the counter of a loop, or from an item of a `tf.range`.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, NoParams, Rules, Symbol
from tapeflow._src.ir.interpreter import argument_value, holds_sizes, static_value
from tapeflow._src.ir.symbolic_sizes import Bounds, bounds, ceil_div, larger, smaller
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    less,
    less_equal,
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

_Result = TypeVar("_Result")
_DEPTH_LIMIT = 16  # How many nodes an analysis looks back.


def _corners(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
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
# Each element of their results is one of their first operand.
_COPIES = (identity, gather, layout.reshape, layout.broadcast, layout.permute, layout.slice)


def _range_of_node(node: Node, depth: int) -> Bounds | None:
    primitive = node.primitive
    if primitive is iota:
        return 0, larger(node.params.length - 1, 0)
    if primitive is constant:
        return _range_of_array(node.params.value.array)
    if primitive in _COPIES or (primitive is cast and node.inputs[0].dtype.is_integer):
        return value_range(node.inputs[0], depth)
    if primitive is select or (primitive is cast and node.inputs[0].dtype.is_bool):
        return _range_of_choice(node, depth)
    if primitive not in _MONOTONIC and primitive not in (quotient, remainder):
        return None
    a, b = (value_range(x, depth) for x in node.inputs)
    if primitive in _MONOTONIC:
        return _corners(_MONOTONIC[primitive], a, b)
    if bounds(b[0])[0] <= 0 or bounds(a[0])[0] < 0:
        return None
    return _corners(operator.floordiv, a, b) if primitive is quotient else (0, b[1] - 1)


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
    if not compared or not _is_integer(compared[0]):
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
    return found if found and _fits(found, x) else (int(x.dtype.min), int(x.dtype.max))


def _fits(ends: Bounds, x: Tensor) -> bool:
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


def _is_integer(x: Tensor) -> bool:
    return x.dtype.is_integer and not is_list(x.type)


def over_items(
    function: Callable[..., _Result], stacks: Sequence[Tensor]
) -> Callable[..., _Result]:
    """A function to trace, whose last placeholders stand for an item of each of the `stacks`."""

    def traced(*placeholders: Symbol) -> _Result:
        for item, stack in zip(reversed(placeholders), reversed(stacks), strict=False):
            if _is_integer(stack):
                active_trace().ranges[item] = functools.partial(value_range, stack)
        return function(*placeholders)

    return traced


class Counters:
    """The carries of a `while` loop that move by a fixed stride, as its condition bounds them.

    That is only known once a step has been traced. If a slice in it asked for the range of a
    counter, and `found` now has that, the step is worth tracing again.
    """

    def __init__(self, start: Sequence[Tensor]) -> None:
        self.start = start
        self.found: dict[int, Bounds] = {}  # By position.
        self.limits: list[Symbol] = []  # What the condition compares counters with.
        self.moving: list[int] = []  # The positions of the counters whose ranges were asked for.

    def around(self, step: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """The step to trace. Its first carry says whether the loop goes on."""

        def traced(*before: Symbol) -> Sequence[Tensor]:
            ranges = active_trace().ranges
            for i, ends in self.found.items():
                ranges[before[i]] = functools.partial(_given, ends)
            after = step(*before)
            if any(x in ranges for x in before[: len(self.start)]):
                self._analyze(before, after)
            return after

        return traced

    def _analyze(self, before: Sequence[Symbol], after: Sequence[Tensor]) -> None:
        asked, self.limits = set(active_trace().ranges), []
        counters = {}
        for first, old, new in zip(self.start, before, after, strict=False):
            if _is_integer(old) and old.dims == ():
                terms, stride = linear_form(new)
                if terms == {id(old): 1}:
                    counters[id(old)] = value_range(first), stride
        wanted = {i: x for i, x in enumerate(before) if id(x) in counters and x in asked}
        last = self._last_step(after[0], counters) if wanted else None
        self.moving = list(wanted) if self.limits else []
        if last is None:
            return
        for i, x in wanted.items():
            first_values, stride = counters[id(x)]
            ends = _corners(operator.add, first_values, (0, last * stride))
            if _fits(ends, x):
                self.found[i] = ends

    def _last_step(self, holds: Tensor, counters: Mapping[int, tuple[Bounds, int]]) -> int | None:
        """The greatest number that a step can have, if the next one needs `holds` to be true."""
        node = holds.node if isinstance(holds, Symbol) else None
        if node and node.primitive is bitwise_and:
            parts = [self._last_step(x, counters) for x in node.inputs]
            known = [last for last in parts if last is not None]
            return functools.reduce(smaller, known) if known else None
        if not node or node.primitive not in (less, less_equal) or not _is_integer(node.inputs[0]):
            return None
        # Times the sign, the moving side rises toward the limit.
        for sign, (moving, limit) in ((1, node.inputs), (-1, node.inputs[::-1])):
            terms, offset = linear_form(moving)
            if not terms.keys() <= counters.keys():
                continue
            slope = sign * sum(c * counters[x][1] for x, c in terms.items())
            if slope <= 0:
                continue
            self.limits.append(limit)
            first = offset, offset
            for x, c in terms.items():
                first = _corners(
                    operator.add, first, (c * counters[x][0][0], c * counters[x][0][1])
                )
            end = value_range(limit)[sign > 0] + sign * (node.primitive is less_equal)
            if _fits(first, moving) and _fits((end - slope, end + slope), moving):
                return larger(ceil_div(sign * (end - first[sign < 0]), slope), 0)
        return None


def _given(ends: Bounds) -> Bounds:
    return ends
