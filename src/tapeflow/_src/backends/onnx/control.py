"""Rules for loops, branches and lists.

A list is a tensor whose first axis has a length that only a run decides, with zeros in its holes.
"""

import functools

from tapeflow._src.backends.onnx.builder import Builder, Value, declared_shape
from tapeflow._src.control_flow.branch import BranchParams
from tapeflow._src.control_flow.lists import OUT_OF_RANGE
from tapeflow._src.control_flow.loop import LoopParams
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.symbolic_sizes import same
from tapeflow._src.ir.types import TensorType, is_list, is_unwritten
from tapeflow._src.primitives.lists import ItemAxisParams


def write_branch(b: Builder, node: Node[BranchParams], index: Value, *inputs: Value) -> list[Value]:
    def run(arm: Graph) -> list[Value]:
        return [b.size(0), *b.call(arm, inputs)]  # An arm may have checks and no result.

    arms = [
        (index.equals(i), functools.partial(run, arm)) for i, arm in enumerate(node.params.arms)
    ]
    types = [(y.dtype, declared_shape(y.type)) for y in node.outputs]
    zero, *results = b.choose(arms, [(dtypes.int64, ()), *types])
    if node.effectful:
        b.keep(zero)
    return results


def _item_dims(items: TensorType) -> Dims:
    return items.item.dims if is_list(items) else items.dims[1:]


def _zeros(b: Builder, length: Value, item: Dims, dtype: dtypes.DType) -> Value:
    return b.apply("Expand", b.scalar(0, dtype), _shape(b, length, item))


def _shape(b: Builder, length: Value, item: Dims) -> Value:
    return b.op("Concat", b.reshape(length, [1]), b.sizes(item), axis=0)


def _extended(b: Builder, items: Value, length: Value, item: Dims) -> Value:
    """A list with at least `length` items."""
    missing = b.op("Max", length - b.length(items), 0)
    return b.op("Concat", items, _zeros(b, missing, item, items.dtype), axis=0)


def write_loop(b: Builder, node: Node[LoopParams], *operands: Value) -> list[Value]:
    body, signature = node.params
    (control, *carries), stacks, constants = signature.split(operands)
    count = None if control.dtype.is_bool else control
    for i, x in enumerate(signature.split(node.inputs)[1]):
        if is_unwritten(x.type):
            stacks[i] = _zeros(b, control, body.inputs[signature.carries + i].dims, x.dtype)
        elif is_list(x.type):
            stacks[i] = _extended(b, stacks[i], control, _item_dims(x.type))
    # ONNX gives the body the number of the step and the condition. The first carry counts steps.
    step, more, done = map(b.fresh, (dtypes.int64, dtypes.bool, dtypes.int64))
    state = [b.fresh(x.dtype) for x in carries]

    def advance() -> list[Value]:
        position = count - 1 - done if count and signature.reverse else done
        slices = [b.apply("Gather", stack, position) for stack in stacks]
        goes_on, *results = b.call(body, [count or more, *state, *slices, *constants])
        return [more if count else goes_on, done + 1, *results]

    shapes = [(), (), *map(declared_shape, body.output_types[1:])]
    inputs = [(step, ()), *zip([more, done, *state], shapes, strict=False)]
    steps, *results = b.emit(
        "Loop",
        [count, b.scalar(True, dtypes.bool) if count else control, b.size(0), *carries],
        [y.dtype for y in node.outputs],
        body=b.graph(inputs, advance, shapes),
    )
    if node.effectful:
        b.keep(steps * 0)
    for i, item in enumerate(body.outputs[signature.carries :], len(carries)):
        # After no steps, a runtime cannot tell the shape of the items.
        results[i] = b.apply("Reshape", results[i], _shape(b, steps, item.dims), allowzero=1)
        if signature.reverse:
            # ONNX Runtime turns a Gather of a falling Range into a Slice that is empty.
            results[i] = b.apply("Gather", results[i], steps - 1 - b.op("Range", 0, steps, 1))
    return [steps, *results]


def write_empty_list(b: Builder, node: Node) -> Value:
    items = node.output.type
    return _zeros(b, b.size(0), () if is_unwritten(items) else _item_dims(items), items.dtype)


def write_length(b: Builder, node: Node, items: Value) -> Value:
    return b.length(items)


def write_conversion(b: Builder, node: Node, items: Value) -> Value:
    """Between lists whose items agree, it either changes nothing or keeps no item."""
    return items if node.inputs[0].type is node.output.type else write_empty_list(b, node)


def _checked(b: Builder, position: Value) -> Value:
    return position + b.failure(position < 0, OUT_OF_RANGE)


def write_get_item(b: Builder, node: Node, items: Value, position: Value) -> Value:
    item, position = node.output.type, _checked(b, position)

    def hole() -> list[Value]:
        return [b.full(item.dims, 0, item.dtype)]

    if is_unwritten(node.inputs[0].type):
        return hole()[0]
    written = position < b.length(items), lambda: [b.apply("Gather", items, position)]
    return b.choose([written, (None, hole)], [(item.dtype, declared_shape(item))])[0]


def write_put_item(b: Builder, node: Node, items: Value, position: Value, *item: Value) -> Value:
    if is_unwritten(node.output.type):
        return _extended(b, items, position + 1, ())
    dims, position = _item_dims(node.output.type), _checked(b, position)
    new = b.reshape(item[0], (1, *dims)) if item else b.full((1, *dims), 0, items.dtype)
    items = _extended(b, items, position + 1, dims)
    return b.apply("ScatterND", items, b.reshape(position, (1, 1)), new)


def write_add_lists(b: Builder, node: Node, x: Value, y: Value) -> Value:
    if any(is_unwritten(operand.type) for operand in node.inputs):
        return x
    dims = _item_dims(node.output.type)
    return _extended(b, x, b.length(y), dims) + _extended(b, y, b.length(x), dims)


def write_repeat_items(b: Builder, node: Node[ItemAxisParams], items: Value) -> Value:
    if is_unwritten(node.output.type):
        return items
    item = _item_dims(node.output.type)
    if any(same(size, 0) for size in item):
        return _zeros(b, b.length(items), item, items.dtype)
    return b.expand(b.apply("Unsqueeze", items, b.sizes([node.params.axis + 1])), (1, *item))


def write_sum_items(b: Builder, node: Node[ItemAxisParams], items: Value) -> Value:
    if is_unwritten(node.output.type):
        return items
    return b.apply("ReduceSum", items, b.sizes([node.params.axis + 1]), keepdims=0)
