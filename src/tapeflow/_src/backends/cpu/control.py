"""Loops and branches as native instructions, which native/executor/control.cpp runs."""

from tapeflow._src.backends.cpu.instructions import INSTRUCTIONS, Instruction, Site, on_host
from tapeflow._src.compiler.passes.writes import writing_late
from tapeflow._src.control_flow.branch import branch
from tapeflow._src.control_flow.lists import OUT_OF_RANGE, get_item, put_item
from tapeflow._src.control_flow.loop import loop
from tapeflow._src.control_flow.stacks import empty_stack, is_opaque, item_type, stack_length
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor

# How a stack holds its items. Mirrors the enum in native/executor/control.cpp.
_DENSE, _OF_TENSORS, _OF_STACKS = range(3)


def _stack_layout(stack: Tensor) -> tuple[int, int]:
    item = item_type(stack.type)
    opaque_kind = _OF_STACKS if is_opaque(item) else _OF_TENSORS
    return opaque_kind if is_opaque(stack) else _DENSE, item.bytes


def _loop(site: Site) -> Instruction:
    node = site.node
    body, signature = node.params.body, node.params.signature
    sliced, stacked = signature.split(node.inputs)[1], node.outputs[signature.carries :]
    # The elements of a string tensor are Python objects, which native code cannot copy.
    if any(x.dtype is dtypes.string for x in (*sliced, *stacked)):
        return on_host(site)
    how = signature.carries, node.inputs[0].dtype is dtypes.bool, signature.reverse
    layouts = list(map(_stack_layout, sliced)), list(map(_stack_layout, stacked))
    program = site.compile(writing_late(body))
    return "loop", program, site.inputs, site.last_use, site.results, *how, *layouts


def _branch(site: Site) -> Instruction:
    arms = [site.compile(writing_late(arm)) for arm in site.node.graphs]
    return "branch", arms, site.inputs, site.last_use, site.results


def _item(name: str, site: Site) -> Instruction:
    item_bytes = item_type(site.node.inputs[0].type).bytes
    return name, site.inputs, site.last_use, site.results, item_bytes, OUT_OF_RANGE


INSTRUCTIONS[get_item] = lambda site: _item("get_item", site)
INSTRUCTIONS[put_item] = lambda site: _item("put_item", site)
INSTRUCTIONS[loop] = _loop
INSTRUCTIONS[branch] = _branch
INSTRUCTIONS[empty_stack] = lambda site: ("empty_stack", *site.results)
INSTRUCTIONS[stack_length] = lambda site: ("stack_length", site.inputs[0][0], *site.results)
