"""The shadow of each primitive's result.

A shadow has the type of its value, and tells of each element where that came from:

    0     a zero that a mask made
    1     an ordinary number, even if it happens to be zero
    +inf  it depends on an infinite slope, or on the tangent of a repeated value
    -inf  it depends on the tangent of a repeated value's vectors
    NaN   it is in doubt: an ordinary zero hid an infinite slope, or both infinities met

With this code, a primitive that only moves and adds elements is its own rule.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    bitwise_or,
    div,
    equal,
    kink,
    less,
    minimum,
    mul,
    mul_no_nan,
    not_equal,
)
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.effects import barrier
from tapeflow._src.primitives.elementwise import (
    Accumulate,
    Elementwise,
    Identity,
    Select,
    add,
    cast,
    select,
)
from tapeflow._src.primitives.fourier import Fourier
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.markers import Marker, bypass, exact, repeated_vector
from tapeflow._src.primitives.matrices import MatrixPrimitive
from tapeflow._src.primitives.reductions import Reduction, reduce_sum
from tapeflow._src.primitives.solvers import Solver
from tapeflow._src.primitives.spectra import divide_by_gaps
from tapeflow._src.primitives.ties import tie


class Shadow(NamedTuple):
    tensor: Tensor
    marked: bool  # False if it is known to hold only 0 and 1, which saves work.

    @property
    def code(self) -> Tensor:
        return cast(self.tensor, dtypes.float32)


def has_shadow(x: Tensor) -> bool:
    return x.dtype.differentiable


def given_shadow(x: Tensor, masks: bool) -> Shadow:
    """The shadow of a value whose past is not known. `masks` says how to take its zeros."""
    if is_list(x.type):
        return Shadow(layout.zeros(x.type), False)
    return Shadow(cast(not_equal(x, 0), x.dtype) if masks else _ones(x), False)


def in_doubt(value: Tensor, shadow: Tensor) -> Tensor:
    """Where a value may be wrong, and does not show it by being NaN or infinite."""
    return bitwise_and(not_equal(shadow, shadow), _is_finite(value))


def _ones(like: Tensor) -> Tensor:
    return layout.full(like.dims, 1, like.dtype)


def _is_finite(x: Tensor) -> Tensor:
    return less(absolute(x), math.inf)


def _marks(code: Tensor) -> Tensor:
    return select(_is_finite(code), 0, code)


def _normalized(code: Tensor) -> Tensor:
    """Brings sums of ordinary elements back to 1."""
    return select(_is_finite(code), minimum(code, 1), code)


def _sum(shadows: Sequence[Shadow]) -> Tensor:
    return _normalized(functools.reduce(add, [s.code for s in shadows]))


def _curved(y: Tensor, shadows: Sequence[Shadow]) -> Tensor:
    """Of an elementwise function that need not keep zeros."""
    marks = [_marks(s.code) for s in shadows if s.marked]
    return functools.reduce(add, marks, layout.full(y.dims, 1, dtypes.float32))


def _product(factors: Sequence[Tensor], shadows: Sequence[Shadow], spectral: bool) -> Tensor:
    (x, y), (a, b) = factors, (s.code for s in shadows)
    if not any(s.marked for s in shadows):
        return mul(a, b)

    def hides(factor: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return bitwise_and(bitwise_and(equal(factor, 0), equal(own, 1)), equal(other, math.inf))

    code = _sum(shadows)
    if not spectral:
        code = select(bitwise_or(hides(x, a, b), hides(y, b, a)), math.nan, code)
    return select(bitwise_or(equal(a, 0), equal(b, 0)), 0, code)


def _contraction(node: Node, shadows: Sequence[Shadow]) -> Tensor:
    """Counts the terms of each kind, since a contraction does not let a zero win."""
    live = [not_equal(s.code, 0) for s in shadows]

    def any_term(*flags: Tensor) -> Tensor:
        counts = contract.bind(*(cast(f, dtypes.float32) for f in flags), params=node.params)
        return less(0, counts)

    code = cast(any_term(*live), dtypes.float32)
    for i, shadow in enumerate(shadows):
        for mark in (math.inf, -math.inf) if shadow.marked else ():
            # NaN stands for both marks.
            has = bitwise_and(not_equal(_marks(shadow.code), 0), not_equal(shadow.code, -mark))
            found = any_term(live[0], has) if i else any_term(has, live[1])
            code = select(found, add(code, mark), code)
    return code


def _mixing(node: Node, y: Tensor, shadows: Sequence[Shadow]) -> Tensor:
    """Of a result in which each element depends on a whole matrix, signal or operand."""
    primitive, rank = node.primitive, len(node.inputs[0].dims or ()) if node.inputs else 0
    leading = 0
    if isinstance(primitive, MatrixPrimitive):
        leading = rank - 2
    elif isinstance(primitive, Fourier):
        leading = rank - len(node.params.lengths)

    def total(code: Tensor) -> Tensor:
        summed = reduce_sum(code, range(leading, len(code.dims)))
        return layout.insert_axes(summed, range(leading, len(y.dims)))

    linear = isinstance(primitive, Solver | Fourier)  # In its last operand.
    start = total(shadows[-1].code) if linear else layout.full((), 1, dtypes.float32)
    marks = [total(_marks(s.code)) for s in shadows if s.marked and not is_list(s.tensor.type)]
    return _normalized(functools.reduce(add, marks, start))


def _only_moves_and_adds(node: Node) -> bool:
    primitive = node.primitive
    if primitive is scatter:
        return node.params.how in ("add", "set")
    if primitive in (gather, barrier) or isinstance(primitive, Identity | Accumulate):
        return True
    has_lists = any(is_list(x.type) for x in (*node.inputs, *node.outputs))
    return (primitive.linear and not isinstance(primitive, Fourier)) or has_lists


def _moved(node: Node, inputs: Sequence[Tensor], shadows: Sequence[Shadow]) -> Sequence[Tensor]:
    rest, params = iter(shadows), node.params
    operands = [next(rest).tensor if has_shadow(x) else x for x in inputs]
    if node.primitive is layout.pad:
        params = params._replace(fill=int(params.fill != 0))
    results = node.primitive.bind_all(operands, params)
    if not isinstance(node.primitive, Reduction | Accumulate):
        return results
    return [y if is_list(y.type) else _normalized(cast(y, dtypes.float32)) for y in results]


def _elementwise(
    node: Node, inputs: Sequence[Tensor], y: Tensor, shadows: Sequence[Shadow], spectral: bool
) -> Tensor:
    primitive = node.primitive
    if not shadows:  # A cast of booleans, such as a row of an identity matrix, or of integers.
        return given_shadow(y, masks=True).tensor
    if primitive in (mul, mul_no_nan):
        return _product(inputs, shadows, spectral)
    if primitive is div:
        return select(equal(shadows[0].code, 0), 0, _curved(y, shadows))
    is_linear = isinstance(primitive, Elementwise) and primitive.adjoints
    if primitive is bypass or primitive is cast or is_linear:
        return _sum(shadows)
    if isinstance(primitive, Select):
        return select(inputs[0], *(s.tensor for s in shadows))
    return shadows[0].tensor if isinstance(primitive, Marker) else _curved(y, shadows)


def marked_shadow(marker: Marker, at: Tensor, shadow: Shadow) -> Shadow:
    """The shadow of the result of a marker that is being examined."""
    mark = -math.inf if marker is repeated_vector else math.inf
    return Shadow(select(at, mark, shadow.tensor), True)


def result_shadows(
    node: Node,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    shadows: Sequence[Shadow],
    spectral: bool,
) -> list[Shadow]:
    """From the shadows of the inputs that have one, those of the outputs that have one."""
    primitive, outputs = node.primitive, list(filter(has_shadow, outputs))
    codes: Sequence[Tensor]
    if primitive is exact:
        codes = [select(equal(inputs[0], 0), 0, shadows[0].tensor)]
    elif primitive in (divide_by_gaps, tie, kink):
        codes = [shadows[0].tensor]
    elif _only_moves_and_adds(node):
        codes = list(filter(has_shadow, _moved(node, inputs, shadows)))
    elif primitive is contract:
        codes = [_contraction(node, shadows)]
    elif isinstance(primitive, Elementwise):
        codes = [_elementwise(node, inputs, outputs[0], shadows, spectral)]
    elif isinstance(primitive, Reduction):
        codes = [add(_normalized(reduce_sum(_marks(shadows[0].code), node.params.axes)), 1)]
    else:
        codes = [_mixing(node, y, shadows) for y in outputs]
    marked = any(s.marked for s in shadows)
    return [
        Shadow(code if is_list(y.type) else layout.broadcast(cast(code, y.dtype), y.dims), marked)
        for code, y in zip(codes, outputs, strict=True)
    ]
