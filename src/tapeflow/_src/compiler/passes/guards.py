"""Run-time checks of a product that was taken in another order, and the repair of what fails them.

A new order can lose in two ways. Its partial products may leave the range of the dtype. And where
two sums are multiplied, as in a squared norm, it multiplies their terms before they have cancelled,
which squares the condition number. Both checks cost about one pass over the factors. What fails is
computed again as written, one slice at a time, so that the large tensor is never whole in memory.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from tapeflow._src.compiler.passes.factors import (
    Factor,
    Label,
    aligned,
    combined,
    reduced,
    squeezed,
)
from tapeflow._src.compiler.passes.networks import VIEWS, Read
from tapeflow._src.control_flow.branch import run_branch
from tapeflow._src.control_flow.loop import run_loop
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Origin, Symbol
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    bitwise_or,
    equal,
    invert,
    is_finite,
    less,
    less_equal,
    maximum,
    mul,
)
from tapeflow._src.primitives.constants import constant, iota, size_constant
from tapeflow._src.primitives.cumulative import cumsum
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_max, reduce_min, reduce_sum
from tapeflow._src.primitives.transcendental import log

# How far a sum of squares may fall below the sum of its terms' squares. The two are about equal if
# the terms are unrelated, and the rounding error of the quick form is about eps times the second.
_MOST_CANCELLATION = 16

Attempt = Callable[[Read], tuple[Factor, Factor]]  # Gives a quick result, and where it is trusted.


class _AsWritten:
    """The compile scope of a repair, whose products must not be reordered in their turn."""

    name, compile = None, True

    def of(self, function: str, name: str | None) -> "_AsWritten":
        return self

    def for_gradient(self, prefix: str) -> "_AsWritten":
        return self


AS_WRITTEN = _AsWritten()


def smallest_normal(dtype: DType) -> float:
    return float(dtype.info.tiny)


def all_of(flags: Sequence[Factor], kept: Sequence[Label]) -> Factor:
    """Whether all the flags hold, at each position along the labels in `kept`."""
    parts = [reduced(reduce_min, flag, kept) for flag in flags]
    return functools.reduce(functools.partial(combined, bitwise_and), parts)


def cancels_little(squares: Factor, of_terms: Factor, written: DType) -> Factor:
    """Where `squares` is accurate, given the sum of the squares of the terms behind it.

    By Cauchy and Schwarz, the error for sums of n terms is at most eps * n * `of_terms`. If the
    program was written in a narrower dtype, an error well below its eps is allowed too.
    """
    written_eps, eps = written.info.eps, squares.tensor.dtype.info.eps
    allowed = max(_MOST_CANCELLATION, float(written_eps) / float(eps) / _MOST_CANCELLATION)

    def holds(squares: Tensor, of_terms: Tensor) -> Tensor:
        return bitwise_and(less_equal(mul(of_terms, 1 / allowed), squares), is_finite(of_terms))

    return combined(holds, squares, of_terms)


def is_normal_or_zero(total: Factor, peaks: Sequence[Factor]) -> Factor:
    """Where a sum of products did not underflow. `peaks` has the largest magnitudes of each factor.

    A factor of zeros, as padding has, makes the sum exactly 0.
    """
    flags = [total.map(lambda x: less(smallest_normal(x.dtype), x))]
    flags += [reduced(reduce_max, peak, total.labels).map(lambda x: equal(x, 0)) for peak in peaks]
    return functools.reduce(functools.partial(combined, bitwise_or), flags)


def stays_in_range(
    result: Factor, peaks: Sequence[Factor], terms: int, kept: Sequence[Label], negligible: float
) -> Factor:
    """Where no partial product overflowed, or lost to underflow what `result` shows.

    `peaks` has the largest magnitudes of each factor.

    An overflow leaves the result infinite or NaN. An underflow errs by up to the smallest normal
    number, since XLA flushes what is below. Each of the `terms` may have one, and only the factors
    above 1 magnify it. A result that cannot exceed `negligible` passes too. The sizes are
    logarithms, which cannot overflow.
    """

    def size(factor: Factor) -> Factor:
        return reduced(reduce_max, factor, kept).map(log)

    def holds(found: Tensor, *sizes: Tensor) -> Tensor:
        info = found.dtype.info
        error = math.log(terms * float(info.tiny) / float(info.eps))
        gain = functools.reduce(add, [maximum(size, 0) for size in sizes])
        floor = math.log(negligible) - math.log(terms) if negligible else -math.inf
        vanishes = less_equal(functools.reduce(add, sizes), floor)
        accurate = bitwise_or(less_equal(add(gain, error), found), vanishes)
        return bitwise_and(less(found, math.inf), accurate)

    return combined(holds, size(result.map(absolute)), *map(size, peaks))


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    trace = active_trace()
    before = trace.origin
    trace.origin = dataclasses.replace(before or Origin("a product", "", 0), scope=AS_WRITTEN)
    try:
        yield
    finally:
        trace.origin = before


def _viewed_again(x: Tensor) -> Tensor:
    """Repeats the views that make `x`. Handed to a branch, a view would have to be stored."""
    views = []
    while isinstance(x, Symbol) and x.node and x.node.primitive in VIEWS:
        views.append(x.node)
        x = x.node.inputs[0]
    for view in reversed(views):
        x = view.primitive.bind(x, params=view.params)
    return x


def _at(factor: Factor, label: Label, index: Tensor) -> Factor:
    if label not in factor.labels:
        return factor
    rest = tuple(other for other in factor.labels if other != label)
    return Factor(gather(squeezed(factor), index, factor.labels.index(label)), rest)


def _for_each(flags: Tensor, step: Callable[[Tensor, Tensor], Tensor], start: Tensor) -> Tensor:
    """Folds step(value, index) over the indices at which `flags` is true."""
    (size,), ones = flags.dims, cast(flags, dtypes.int64)
    places = select(flags, cumsum(ones, 0), 0)  # Counted from 1. The others all go to place 0.
    empty = layout.full((size + 1,), 0, dtypes.int64)
    indices = scatter(empty, places, iota(size, dtypes.int64), "set")

    def body(carries: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        count, place, value = carries
        return [count, add(place, 1), step(value, gather(indices, place))]

    return run_loop(body, [reduce_sum(ones, [0]), constant(1, dtypes.int64), start])[2]


@dataclasses.dataclass
class Repair:
    """How to compute a result as written."""

    compute: Callable[[Read], Factor]
    inputs: dict[Tensor, Tensor]  # The new value of each tensor that `compute` reads.
    label: Label | None  # What to take slices along, or None to do it all at once.
    size: int  # Of that label.

    def _reader(self) -> Read:
        inputs = {old: _viewed_again(new) for old, new in self.inputs.items()}
        return lambda factor: factor.map(inputs.__getitem__)

    def where_needed(self, quick: Factor, trusted: Factor, retry: Attempt | None = None) -> Factor:
        """`quick`, with the slices that are not `trusted` computed again.

        If the result is a sum over the slices, `quick` must lack those, unless none is trusted.
        Or else `retry` gives a pair that keeps this rule, and is only run if a check has failed.
        """
        kept = squeezed(quick)

        def repaired() -> list[Tensor]:
            with as_written():
                read = self._reader()
                found, flags = retry(read) if retry else (quick, trusted)
                found = Factor(aligned(found, quick.labels), quick.labels)
                return [self._repaired(found, flags, read)]

        index = cast(all_of([trusted], ()).tensor, dtypes.int32)
        return Factor(run_branch(index, [repaired, lambda: [kept]])[0], quick.labels)

    def slice_by_slice(self) -> Factor:
        """The whole result, whose only label must be that of the slices."""
        label = self.label
        assert label is not None

        def body(carries: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
            read = self._reader()
            found = self.compute(lambda factor: _at(read(factor), label, indices[0]))
            return [carries[0], squeezed(found)]

        with as_written():
            count, indices = size_constant(self.size, dtypes.int64), iota(self.size, dtypes.int64)
            return Factor(run_loop(body, [count], [indices], self.size)[1], (label,))

    def _repaired(self, quick: Factor, trusted: Factor, read: Read) -> Tensor:
        label, labels, start = self.label, quick.labels, squeezed(quick)
        if label is None:
            return cast(aligned(self.compute(read), labels), start.dtype)
        flags = layout.broadcast(aligned(trusted, [label]), (self.size,))

        def part(index: Tensor) -> Tensor:
            found = self.compute(lambda factor: _at(read(factor), label, index))
            return aligned(found, [other for other in labels if other != label])

        def put(result: Tensor, index: Tensor) -> Tensor:
            return scatter(
                result, index, cast(part(index), start.dtype), "set", labels.index(label)
            )

        def accumulate(total: Tensor, index: Tensor) -> Tensor:
            return add(total, cast(part(index), total.dtype))

        if label in labels:
            return _for_each(invert(flags), put, start)
        total = cast(select(reduce_max(flags, [0]), start, 0), dtypes.float64)
        return cast(_for_each(invert(flags), accumulate, total), start.dtype)
