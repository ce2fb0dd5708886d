"""Rules for loops and branches. The flag of failed checks goes through them as one more value."""

import functools

from tapeflow._src.backends.xla.builder import FLAG, Builder, Value
from tapeflow._src.control_flow.branch import BranchParams
from tapeflow._src.control_flow.loop import LoopParams
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph


def _flag(b: Builder) -> Value:
    return b.failed or b.constant(False, dtypes.bool)


def write_branch(b: Builder, params: BranchParams, index: Value, *operands: Value) -> list[Value]:
    before, can_fail = b.failed, False

    def run(arm: Graph) -> list[Value]:
        nonlocal can_fail
        b.failed = before
        results = b.call(arm, operands)
        can_fail |= b.failed is not None
        return [_flag(b), *results]

    regions = [b.region([], functools.partial(run, arm)) for arm in params.arms]
    failed, *results = b.ops("case", [index], [FLAG, *params.arms[0].output_types], *regions)
    b.failed = failed if can_fail else None
    return results


def _corner(b: Builder, stack: Value, position: Value) -> list[Value]:
    return [position, *[b.constant(0, dtypes.int64)] * (len(stack.dims) - 1)]


def _read(b: Builder, stack: Value, position: Value) -> Value:
    dims = (1, *stack.dims[1:])
    item = b.op("dynamic_slice", [stack, *_corner(b, stack, position)], dims, slice_sizes=dims)
    return b.reshape(item, dims[1:])


def _write(b: Builder, stack: Value, item: Value, position: Value) -> Value:
    operands = [stack, b.reshape(item, (1, *item.dims)), *_corner(b, stack, position)]
    return b.op("dynamic_update_slice", operands, stack.dims)


def write_loop(b: Builder, params: LoopParams, *operands: Value) -> list[Value]:
    signature = params.signature
    carries, sliced, constants = signature.split(operands)
    count = None if carries[0].dtype is dtypes.bool else carries[0]
    stacks = [b.full(y.dims, 0, y.dtype) for y in b.node.outputs[signature.carries :]]
    start = [_flag(b), b.constant(0, dtypes.int64), *carries, *stacks]
    can_fail = b.failed is not None

    def goes_on(failed: Value, steps: Value, control: Value, *_: Value) -> Value:
        # XLA can count these steps, so a GPU need not send the condition to the host at each.
        if count and signature.length is not None:
            return b.compare("LT", steps, signature.length)
        # A loop that works on clamped indices might never end.
        more = b.compare("LT", steps, count) if count else control
        return b.map("and", more, b.map("not", failed))

    def advance(failed: Value, steps: Value, *state: Value) -> list[Value]:
        nonlocal can_fail
        b.failed, following = failed, b.map("add", steps, 1)
        position = b.map("subtract", count, following) if signature.reverse and count else steps
        slices = [_read(b, stack, position) for stack in sliced]
        outputs = b.call(params.body, [*state[: signature.carries], *slices, *constants])
        pairs = zip(state[signature.carries :], outputs[signature.carries :], strict=True)
        filled = [_write(b, stack, item, position) for stack, item in pairs]
        can_fail |= b.failed is not failed
        return [_flag(b), following, *outputs[: signature.carries], *filled]

    types = [x.type for x in start]
    regions = b.region(types, goes_on), b.region(types, advance)
    failed, steps, _, *results = b.ops("while", start, types, *regions)
    b.failed = failed if can_fail else None
    return [steps, *results]
