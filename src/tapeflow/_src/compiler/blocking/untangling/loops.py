"""A matrix that a loop reads from outside, as in Sinkhorn's iterations or conjugate gradients.

Each step makes the matrix again, in blocks.
"""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Sequence

from tapeflow._src.compiler.blocking.ordering import reordered
from tapeflow._src.compiler.blocking.planning import is_worth_repeating, trips_of, work
from tapeflow._src.compiler.blocking.untangling.matrices import Finish, Matrices
from tapeflow._src.compiler.blocking.untangling.sums import (
    Exits,
    early_exits,
    is_affine,
    is_running_sum,
)
from tapeflow._src.compiler.passes.matching import elements
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.compiler.pipeline import optimize, simplify
from tapeflow._src.control_flow.bodies import Closure, pick
from tapeflow._src.control_flow.loop import LoopParams, bind_loop, loop
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.layout import zeros


class _Moving:
    """Moves the matrices of one loop into its body."""

    def __init__(self, matrices: Matrices, node: Node[LoopParams]) -> None:
        self.matrices, self.node, signature = matrices, node, node.params.signature
        self.summed = [i for i in range(signature.carries) if matrices.is_large(node.inputs[i])]
        self.kept = [i for i in range(signature.carries) if i not in self.summed]
        # The first value of each large sum, by its last.
        self.starts = {node.outputs[i]: node.inputs[i] for i in self.summed}
        constants = node.inputs[signature.varying :]
        self.making = matrices.recipe([x for x in constants if x in matrices.values])
        self.moving, self.readers = matrices.following(self.starts)

    @functools.cached_property
    def exits(self) -> Exits:
        return early_exits(self.matrices, self.node, self.starts)

    def is_possible(self) -> bool:
        matrices, (body, signature) = self.matrices, self.node.params
        needed = [*self.making.inputs, *signature.split(self.node.inputs)[1]]
        stacks_one = any(map(matrices.is_large, body.outputs[signature.carries :]))
        if stacks_one or not matrices.values.isdisjoint(needed):
            return False
        if self.summed and self.node.effectful:
            return False
        return (
            self.moving.isdisjoint(matrices.graph.outputs)
            and all(matrices.can_repeat(n) and is_affine(n, self.moving) for n in self.readers)
            and all(is_running_sum(self.node.params, i) for i in self.summed)
        )

    def pays(self) -> bool:
        is_large, processor = self.matrices.is_large, self.matrices.processor
        nodes = simplify(self.node.params.body).nodes
        body = [node for node in nodes if any(map(is_large, node.inputs))]
        matrix = max([*self.making.outputs, *self.starts], key=elements)
        old, reads = work(body, processor), max(2 * trips_of(body), 1)
        new = old + reads * work(self.making.nodes, processor) + work(self.readers, processor)
        still_read = sum(map(elements, filter(is_large, self.making.inputs))) / elements(matrix)
        trips = reads / 2 * (1 - still_read) + len(self.summed)
        return is_worth_repeating(matrix, old, new, trips, processor)

    def _step(self, values: Values, *inputs: Tensor) -> list[Tensor]:
        """Takes and returns the kept carries, and then the totals of the exits."""
        node, (body, signature), exits = self.node, self.node.params, self.exits
        first, last = len(self.kept), len(self.kept) + len(exits.values)
        carries = dict(zip(self.kept, inputs, strict=False))
        carries |= {i: zeros(node.inputs[i].type) for i in self.summed}
        made = replay(self.making, [values[x] for x in self.making.inputs])
        known = ChainMap(dict(zip(self.making.outputs, made, strict=True)), values)
        operands = [*pick(carries, range(signature.carries)), *inputs[last:]]
        outputs = replay(body, operands + [known[x] for x in node.inputs[signature.varying :]])
        known.update(zip(self.starts, pick(outputs, self.summed), strict=True))
        totals = map(add, inputs[first:last], replay(exits.terms, [known[x] for x in exits.leaves]))
        return [*pick(outputs, self.kept), *totals, *outputs[signature.carries :]]

    def _staged(self, values: Values, finish: Finish) -> Values:
        """The loop's small results, and what its steps add to each exit, if it has blocks."""
        node, (body, old), exits = self.node, self.node.params, self.exits.values
        carries = [values[x] for x in pick(node.inputs, self.kept)] + [zeros(x.type) for x in exits]
        types = [x.type for x in carries] + old.split(body.input_types)[1]
        step = Closure.of(functools.partial(self._step, values), types)
        step.graph.options = self.matrices.graph.options
        # In blocks first, since a loop would hoist the plain nodes of the matrix out again.
        blocked = finish(optimize(step.graph))
        if self.matrices.among(blocked).seeds:
            return {}
        signature = dataclasses.replace(old, carries=len(carries))
        stacks = [values[x] for x in old.split(node.inputs)[1]]
        results = bind_loop(blocked, signature, [*carries, *stacks, *step.captures])
        replaced = [*pick(node.outputs, self.kept), *exits, *node.outputs[old.carries :]]
        return dict(zip(replaced, results, strict=True))

    def _completed(self, result: Symbol, values: Values, added: Tensor) -> Tensor:
        """An exit as it is before the first step, with what the steps have `added`."""
        recipe = self.matrices.recipe([result])
        (first,) = replay(recipe, [values[self.starts.get(x, x)] for x in recipe.inputs])
        return add(first, added)

    def moved(self, finish: Finish) -> Graph | None:
        """Other exits than the early ones are left to a copy of the loop, which moves next."""
        node, exits, found = self.node, set(self.exits.values), Values()

        def visit(other: Node, values: Values) -> Tensor | Sequence[Tensor] | None:
            if other is node:
                found.update(self._staged(values, finish))
                if not self.summed:
                    return [found[x] for x in node.outputs] if found else None
                copy = loop.bind_all([values[x] for x in node.inputs], node.params)
                return [found.get(x, y) for x, y in zip(node.outputs, copy, strict=True)]
            if not found or exits.isdisjoint(other.outputs):
                return None
            return self._completed(other.output, values, found[other.output])

        needs = {node: [x for x in self.exits.leaves if x not in self.starts]}
        graph = rewrite(reordered(self.matrices.graph, needs), visit)
        return simplify(graph) if found else None


def move_into_loops(matrices: Matrices, finish: Finish) -> Graph | None:
    """A graph in which no loop reads the matrices. None if one has to, or is quicker for it."""
    while loops := [node for node in matrices.readers if node.primitive is loop]:
        moving = _Moving(matrices, loops[-1])  # Its sums may start from those of earlier ones.
        if not (moving.is_possible() and moving.pays() and (graph := moving.moved(finish))):
            return None
        matrices = matrices.among(graph)
    return matrices.graph
