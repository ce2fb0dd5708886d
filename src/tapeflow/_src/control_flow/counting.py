"""Finding out while tracing how many steps a conditional loop will take."""

from collections.abc import Sequence

from tapeflow._src.control_flow.stacks import COUNT
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.interpreter import argument_value, static_value
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import bitwise_and, less, less_equal, sub
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import add

# For the value of each carry after a step: its first value, and its value before that step.
_Starts = dict[Symbol, tuple[Tensor, Tensor]]


def _number(x: Tensor) -> int | None:
    value = argument_value(x) if x.dtype.is_integer and x.dims == () else None
    return None if value is None else value.item()


def _progression(x: Symbol, starts: _Starts) -> tuple[int, int] | None:
    """The first value and the stride of a constant, or of the new value of a counter."""
    if (fixed := _number(x)) is not None:
        return fixed, 0
    if x not in starts or x.node is None or x.node.primitive not in (add, sub):
        return None
    (start, before), (counter, change) = starts[x], x.node.inputs
    first, stride = _number(start), _number(change)
    if counter is not before or first is None or stride is None:
        return None
    return first, stride if x.node.primitive is add else -stride


def _steps_while(holds: Symbol, starts: _Starts) -> int | None:
    """The first step after which `holds` is false."""
    node = holds.node
    if node and node.primitive is bitwise_and:
        first, second = (_steps_while(x, starts) for x in node.inputs)
        return first and second and min(first, second)
    if not node or node.primitive not in (less, less_equal):
        return None
    low, high = (_progression(x, starts) for x in node.inputs)
    if low is None or high is None or low[1] <= high[1]:
        return None
    gap = high[0] - low[0] + (node.primitive is less_equal)
    steps, dtype = max(-(-gap // (low[1] - high[1])), 1), node.inputs[0].dtype
    wraps = any(
        not dtype.min <= first + steps * stride <= dtype.max for first, stride in (low, high)
    )
    return None if wraps else steps


def known_steps(
    start: Sequence[Tensor], before: Sequence[Tensor], after: Sequence[Tensor]
) -> int | None:
    """The number of steps, given the first carries and those around a step that is being traced."""
    begins = static_value(start[0])
    if begins is None or not isinstance(after[0], Symbol):
        return None
    columns = zip(start, before, after, strict=False)
    starts = {new: (first, old) for first, old, new in columns if isinstance(new, Symbol)}
    return _steps_while(after[0], starts) if begins else 0


def _stride(before: Symbol, after: Symbol) -> int | None:
    """What a step adds to an integer carry, if that is a constant."""
    total = 0
    while after is not before:
        node = after.node
        change = node.inputs[1].node if node and node.primitive is add else None
        if node is None or change is None or change.primitive is not constant:
            return None
        total, after = total + int(change.params.value.array), node.inputs[0]
    return total


def with_final_counts(
    body: Graph, length: int | None, start: Sequence[Tensor], results: Sequence[Tensor]
) -> list[Tensor]:
    """A loop's results, with its int64 counters in closed form, so that sizes follow from them."""
    found = list(results)
    if length is None or length is UNKNOWN:
        return found
    for i, first in enumerate(start[1:], 1):
        if first.type is body.output_types[i] is COUNT:
            stride = _stride(body.inputs[i], body.outputs[i])
            if stride is not None and abs(stride * length) <= dtypes.int64.max:
                found[i] = add(first, stride * length) if stride else first
    return found
