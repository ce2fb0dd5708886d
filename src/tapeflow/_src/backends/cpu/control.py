"""Loops, branches and lists as native instructions, which native/executor/ runs."""

from collections.abc import Callable

from tapeflow._src.backends.cpu.instructions import Instruction, Site, on_host
from tapeflow._src.compiler.blocking.tasks import tasks
from tapeflow._src.compiler.passes.writes import writing_late
from tapeflow._src.control_flow.branch import branch
from tapeflow._src.control_flow.lists import OUT_OF_RANGE, get_item, list_length, put_item
from tapeflow._src.control_flow.loop import loop
from tapeflow._src.control_flow.stacks import item_type
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Rules
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives.lists import empty_list
from tapeflow._src.templates.patterns import Later, OnDemand


def _stack_layout(stack: Tensor) -> tuple[bool, TensorType]:
    return is_list(stack.type), item_type(stack.type)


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
    programs = [site.compile(writing_late(arm)) for arm in site.node.graphs]
    arms = [OnDemand(arm) if isinstance(arm, Later) else arm for arm in programs]
    return "branch", arms, site.inputs, site.last_use, site.results


def _tasks(site: Site) -> Instruction:
    body, count = site.node.params
    sizes = [result.bytes for result in body.output_types]
    return "tasks", site.compile_alone(body), site.inputs, site.last_use, site.results, count, sizes


def _get_item(site: Site) -> Instruction:
    item = site.node.output.type
    if item.dtype is dtypes.string:  # Zero bytes are no string.
        return on_host(site)
    return "get_item", site.inputs, site.last_use, site.results, item, OUT_OF_RANGE


def _put_item(site: Site) -> Instruction:
    item = site.node.inputs[-1].type  # Any type will do for a hole.
    return "put_item", site.inputs, site.last_use, site.results, item, OUT_OF_RANGE


INSTRUCTIONS: dict[Rules, Callable[[Site], Instruction]] = {
    loop: _loop,
    branch: _branch,
    tasks: _tasks,
    get_item: _get_item,
    put_item: _put_item,
    empty_list: lambda site: ("empty_list", *site.results),
    list_length: lambda site: ("list_length", site.inputs[0][0], *site.results),
}
