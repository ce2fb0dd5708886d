"""Where parameters enter contractions and lookups in a graph, and how to listen there.

At such a use, the gradient of a block of the parameter is a sum of outer products over some rows
(tokens, pixels, steps of a loop): the other operand's row, times the cotangent of the result's row.
A *probe* of zeros is added to the result, so that its gradient is that cotangent.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from tapeflow._src.control_flow.loop import loop, run_loop
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import Values, attributed_to, replay_node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import gather
from tapeflow.curvature.views import Block, View


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """A contraction with a block, or a lookup of its rows."""

    block: Block
    path: tuple[Node, ...]  # The loops around the node, and then the node.
    rows: int  # Over all steps of those loops.
    other: int  # The position of the operand that is not the block.
    # The axes of that operand, and of the result, in the order rows, groups, features.
    input_order: tuple[int, ...]
    output_order: tuple[int, ...]

    @property
    def is_lookup(self) -> bool:
        return self.path[-1].primitive is gather

    @property
    def probe_dims(self) -> tuple[int, int, int]:
        return self.rows, self.block.dims[0], self.block.dims[2]

    def inputs(self, operand: Tensor, rows: int) -> Tensor:
        """The operand as [rows, groups, inputs], or for a lookup as a vector of indices."""
        dims = (rows,) if self.is_lookup else (rows, *self.block.dims[:2])
        return layout.reshape(layout.permute(operand, self.input_order), dims)

    def probed(self, result: Tensor, probe: Tensor) -> Tensor:
        order = self.output_order
        probe = layout.reshape(cast(probe, result.dtype), [result.dims[axis] for axis in order])
        return add(result, layout.permute(probe, [order.index(i) for i in range(len(order))]))


def _contraction(node: Node, position: int, view: View) -> Use:
    labels, other = (node.params.left, node.params.right), 1 - position
    own, theirs, out = labels[position], labels[other], node.params.out
    groups = [a for a in own if a in theirs and a in out]
    inputs = [a for a in own if a not in out]
    outputs = [a for a in own if a not in theirs]
    rows = [a for a in theirs if a not in own]
    return Use(
        Block(view, *([own.index(a) for a in role] for role in (groups, inputs, outputs))),
        (node,),
        math.prod(node.inputs[other].dims[theirs.index(a)] for a in rows),
        other,
        tuple(map(theirs.index, rows + groups + inputs)),
        tuple(map(out.index, rows + groups + outputs)),
    )


def _lookup(node: Node, view: View) -> Use:
    axis, indices = node.params.axis, node.inputs[1]
    rows = range(axis, axis + len(indices.dims))
    return Use(
        Block(view, [], [axis], [a for a in range(view.elements.ndim) if a != axis]),
        (node,),
        indices.type.size,
        1,
        tuple(range(len(indices.dims))),
        (*rows, *(a for a in range(len(node.output.dims)) if a not in rows)),
    )


def _is_counted_loop(node: Node) -> bool:
    if node.primitive is not loop:
        return False
    return node.params.signature.length is not None and node.inputs[0].dtype.is_integer


def _derivative_inputs(node: Node) -> set[int]:
    pairs = zip(node.outputs, node.primitive.depends(node), strict=True)
    return {i for y, used in pairs if y.dtype.differentiable for i in used}


def find_uses(graph: Graph, given: Mapping[Symbol, View]) -> Iterator[Use | int]:
    """The uses of some inputs, and the number of each parameter that is used in any other way."""
    views = dict(given)
    for node in graph.nodes:
        if views.keys().isdisjoint(node.inputs):
            continue
        live = _derivative_inputs(node)
        found = {i: views[x] for i, x in enumerate(node.inputs) if x in views and i in live}
        if node.dynamic or not all(y.type.size for y in node.outputs[:1]):
            yield from (view.parameter for view in found.values())
        elif _is_counted_loop(node):
            yield from _uses_in_loop(node, found)
        else:
            for position, view in found.items():
                if node.primitive is contract:
                    yield _contraction(node, position, view)
                elif node.primitive is gather and not node.params.batch:
                    yield _lookup(node, view)
                elif following := view.after(node):
                    views[node.output] = following
                else:
                    yield view.parameter
    yield from (views[y].parameter for y in graph.outputs if y in views)


def _uses_in_loop(node: Node, operands: Mapping[int, View]) -> Iterator[Use | int]:
    body, signature = node.params
    yield from (view.parameter for i, view in operands.items() if i < signature.varying)
    constants = {body.inputs[i]: view for i, view in operands.items() if i >= signature.varying}
    for use in find_uses(body, constants):
        if isinstance(use, int):
            yield use
        elif not signature.length:
            yield use.block.parameter
        else:
            yield dataclasses.replace(use, path=(node, *use.path), rows=use.rows * signature.length)


def replay_with_probes(
    graph: Graph, inputs: Sequence[Tensor], probes: Mapping[Use, Tensor], depth: int = 0
) -> tuple[list[Tensor], dict[Use, Tensor]]:
    """The outputs of a graph that lies `depth` loops deep, and the inputs of each use."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    by_node: dict[Node, dict[Use, Tensor]] = {}
    for use, probe in probes.items():
        by_node.setdefault(use.path[depth], {})[use] = probe
    heard: dict[Use, Tensor] = {}
    for node in graph.nodes:
        here = by_node.get(node, {})
        if here and node.primitive is loop:
            heard |= _replay_loop(node, values, here, depth + 1)
            continue
        replay_node(node, values)
        for use, probe in here.items():
            heard[use] = use.inputs(values[node.inputs[use.other]], probe.dims[0])
            values[node.output] = use.probed(values[node.output], probe)
    return [values[y] for y in graph.outputs], heard


def _replay_loop(
    node: Node, values: Values, probes: Mapping[Use, Tensor], depth: int
) -> dict[Use, Tensor]:
    """Gives each step its rows of the probes, and stacks what it hears."""
    body, signature = node.params
    carries, stacks, constants = signature.split([values[x] for x in node.inputs])
    length = signature.length

    def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        own = dict(zip(probes, slices[len(stacks) :], strict=True))
        inputs = [*state, *slices[: len(stacks)], *constants]
        outputs, heard = replay_with_probes(body, inputs, own, depth)
        return [*outputs, *(heard[use] for use in probes)]

    by_step = [
        layout.reshape(probe, (length, probe.dims[0] // length, *probe.dims[1:]))
        for probe in probes.values()
    ]
    with attributed_to(node):
        results = run_loop(step, carries, [*stacks, *by_step], length, signature.reverse)
    values.update(zip(node.outputs, results, strict=False))
    stacked = zip(probes, results[len(node.outputs) :], strict=True)
    return {use: layout.flatten_axes(x, 0, 2) for use, x in stacked}
