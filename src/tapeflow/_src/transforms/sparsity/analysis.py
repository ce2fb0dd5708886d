"""Running a graph on facts in place of values: see facts.py."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from tapeflow._src.control_flow.branch import branch
from tapeflow._src.control_flow.lists import add_item, get_item, list_length, put_item
from tapeflow._src.control_flow.loop import loop
from tapeflow._src.control_flow.stacks import convert_list, item_type
from tapeflow._src.deferred.pending import pending_of
from tapeflow._src.ir.graph import Graph, Node, Rules, Symbol
from tapeflow._src.ir.interpreter import build, evaluate_node
from tapeflow._src.ir.primitive import as_list
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.lists import add_lists, empty_list
from tapeflow._src.transforms.sparsity.facts import (
    FREE,
    ZERO,
    Facts,
    ListFacts,
    Pool,
    TensorFacts,
    conformed,
    either,
    join,
    known_dims,
    uniform,
)
from tapeflow._src.transforms.sparsity.flow import flow, is_exact
from tapeflow._src.util.errors import InvalidArgumentError

_MOST_STEPS = 1 << 17  # A `while` loop that constants control is followed no further.
_FIRST_SHORTCUT = 16  # The step at which a loop is first tested for having settled.
_MOST_ROUNDS = 24  # Sets that still grow after so many steps of unknown number become dense.
_MOST_STATIC = 1 << 10  # Elements of an argument that decides shapes.


def _number(facts: Facts) -> int | None:
    """The value of a scalar, if it is known."""
    return int(facts.value) if isinstance(facts, TensorFacts) and facts.value is not None else None


def _steered(results: Sequence[Facts], control: Facts) -> list[Facts]:
    """The results of a choice, which depend on whatever the choice does."""
    return [x.including(control.whole()) for x in results] if control.moves else list(results)


class Analysis:
    """Finds the facts of a graph's outputs from those of its inputs."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._expansions: dict[Node, Graph | None] = {}
        self._last_reads: dict[Graph, dict[Symbol, Node | None]] = {}

    def run(self, graph: Graph, inputs: Sequence[Facts]) -> list[Facts]:
        if (last := self._last_reads.get(graph)) is None:
            last = self._last_reads[graph] = {x: n for n in graph.nodes for x in n.inputs}
            last.update(dict.fromkeys(graph.outputs))
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            results = self._step(node, [values[x] for x in node.inputs])
            pairs = zip(node.outputs, results, strict=False)
            values.update((y, conformed(facts, y.type)) for y, facts in pairs)
            for x in node.inputs:
                if last[x] is node:
                    values.pop(x, None)
            self.pool.collect()
        return [values[y] for y in graph.outputs]

    def _step(self, node: Node, operands: list[Facts]) -> Sequence[Facts]:
        if node.dynamic:
            inner = _specialized(node, operands)
            return self._dense(node, operands) if inner is None else self.run(inner, operands)
        if node.primitive is loop:
            return _Loop(self, node, operands).results()
        if node.primitive is branch:
            return self._branch(node.params.arms, operands[0], operands[1:])
        try:
            found = self._on_lists(node, operands) or self._on_tensors(node, operands)
        except InvalidArgumentError:  # The program fails too, if it gets here.
            found = None
        return found or self._dense(node, operands)

    def _dense(self, node: Node, operands: Sequence[Facts]) -> list[Facts]:
        everything = int(self.pool.unite(FREE, *(x.whole() for x in operands if x.moves)))
        return [uniform(self.pool, everything, y.type) for y in node.outputs]

    def _on_tensors(self, node: Node, operands: list[Facts]) -> Sequence[Facts] | None:
        primitive, tensors = node.primitive, [x for x in operands if isinstance(x, TensorFacts)]
        if primitive.has_effects(node.params):
            return None
        blank = len(tensors) == len(operands) and all(x.is_blank for x in tensors)
        if blank and operands and primitive is not layout.pad:
            return None
        if (expansion := self._expansion(node)) is not None:
            return self.run(expansion, operands)
        if len(tensors) < len(operands) or not primitive.cacheable:
            return None
        values = [x.value for x in tensors if x.value is not None]
        if len(values) == len(tensors) and is_exact(node):
            return [TensorFacts.of(self.pool, y) for y in evaluate_node(node, values)]
        pairs = zip(flow(self.pool, node, tensors) or (), node.outputs, strict=False)
        return [TensorFacts(self.pool, sets, known_dims(y.type)) for sets, y in pairs]

    def _expansion(self, node: Node) -> Graph | None:
        """The simpler primitives that back ends see in place of the node, if there are any."""
        if type(node.primitive).expand is Rules.expand:
            return None
        if node not in self._expansions:

            def expanded(*inputs: Tensor) -> list[Tensor]:
                results = node.primitive.expand(inputs, node.params)
                return [] if results is NotImplemented else as_list(results)

            graph = build(expanded, [x.type for x in node.inputs])
            self._expansions[node] = graph if graph.outputs else None
        return self._expansions[node]

    def _on_lists(self, node: Node, operands: list[Facts]) -> list[Facts] | None:
        primitive, items = node.primitive, operands[0] if operands else None
        if primitive is empty_list:
            return [ListFacts(self.pool, length=0)]
        if not isinstance(items, ListFacts):
            return None
        if primitive is list_length and items.length is not None:
            return [TensorFacts.of(self.pool, np.array(items.length, np.int64))]
        if primitive is convert_list:
            return [items.vague()]
        if primitive is add_lists:
            return [join(items.vague(), operands[1])]
        if primitive is get_item:
            return _steered([items.at(_number(operands[1]), node.output.type)], operands[1])
        if primitive in (put_item, add_item):
            item = operands[2] if len(operands) > 2 else None
            written = _written(items, _number(operands[1]), item, adds=primitive is add_item)
            return _steered([written], operands[1])
        return None

    def _branch(self, arms: Sequence[Graph], index: Facts, operands: list[Facts]) -> list[Facts]:
        if (number := _number(index)) is not None:
            return self.run(arms[number], operands)
        columns = zip(*[self.run(arm, operands) for arm in arms], strict=True)
        return _steered([functools.reduce(join, column) for column in columns], index)


def _written(items: ListFacts, position: int | None, item: Facts | None, adds: bool) -> ListFacts:
    if position is None:
        anywhere = either(items.anywhere, item and item.vague())
        return dataclasses.replace(items.vague(), anywhere=anywhere)
    entries = dict(items.items)
    old = entries.pop(position, None)
    if (new := either(old, item and item.vague()) if adds else item) is not None:
        entries[position] = new
    length = None if items.length is None else max(items.length, position + 1)
    return ListFacts(items.pool, entries, items.anywhere, length)


def _specialized(node: Node, operands: Sequence[Facts]) -> Graph | None:
    """What a node that waits for sizes stands for, if constants have decided those."""
    pending, types = pending_of(node), []
    if node.primitive.dynamic and (pending is None or pending.eager or pending.barrier):
        return None
    for x, facts in zip(node.inputs, operands, strict=True):
        dims = facts.dims if isinstance(facts, TensorFacts) else None
        types.append(x.type if dims is None else TensorType(x.dtype, dims))
    fixed = {}
    for i in pending.static if pending else ():
        facts = operands[i]
        if isinstance(facts, ListFacts) or facts.value is None or facts.value.size > _MOST_STATIC:
            return None
        fixed[i] = facts.value

    def again(*inputs: Tensor) -> Sequence[Tensor]:
        values = [constant(fixed[i]) if i in fixed else x for i, x in enumerate(inputs)]
        return node.primitive.rebind(values, node.params)

    try:
        return build(again, types) if all(t.concrete for t in types) else None
    except InvalidArgumentError:
        return None


class _Loop:
    """Follows a loop step by step while constants control it, and from there on finds facts that
    hold after any number of steps."""

    def __init__(self, analysis: Analysis, node: Node, operands: Sequence[Facts]) -> None:
        self.analysis, self.pool, self.node = analysis, analysis.pool, node
        self.body, self.signature = node.params.body, node.params.signature
        self.state, self.stacks, self.constants = self.signature.split(operands)
        self.counted = not node.inputs[0].dtype.is_bool
        self.rows: dict[int, Sequence[Facts]] = {}  # The items of each step, by their position.

    def results(self) -> list[Facts]:
        if self._follow():
            steps = TensorFacts.of(self.pool, np.array(len(self.rows), np.int64))
            return [steps, *self.state[1:], *self._stacked(None)]
        stacks = self._stacked(self._settle())
        steps = TensorFacts(self.pool, FREE, ())
        return _steered([steps, *self.state[1:], *stacks], self.state[0])

    def _step(
        self, state: Sequence[Facts], position: int | None
    ) -> tuple[list[Facts], list[Facts]]:
        """The next state and the items, at a position that None leaves open."""
        types = self.signature.split(self.body.input_types)[1]
        slices = [_slice(x, position, t) for x, t in zip(self.stacks, types, strict=True)]
        outputs = self.analysis.run(self.body, [*state, *slices, *self.constants])
        control = state[0] if self.counted else outputs[0]
        return [control, *outputs[1 : len(state)]], outputs[len(state) :]

    def _follow(self) -> bool:
        """Takes the steps that are sure to happen. Returns whether those are all."""
        while (control := _number(self.state[0])) is not None:
            done = len(self.rows)
            if done >= control if self.counted else not control:
                return True
            if not self.counted and done >= _MOST_STEPS:
                break
            position = control - 1 - done if self.counted and self.signature.reverse else done
            before = self.state
            self.state, self.rows[position] = self._step(before, position)
            if done >= _FIRST_SHORTCUT and done.bit_count() == 1 and self._has_settled(before):
                break
        return False

    def _has_settled(self, before: Sequence[Facts]) -> bool:
        """Whether later steps would change only values, such as a counter's, and no sets."""
        if len(self.body.outputs) > len(before) or not any(x.moves for x in self.state):
            return False
        general = list(map(join, before, self.state))
        if any(new is not old and new.moves for new, old in zip(general, before, strict=True)):
            return False
        after = self._step(general, None)[0]
        return all(join(a, b) is a for a, b in zip(general[1:], after[1:], strict=True))

    def _settle(self) -> list[Facts]:
        """Widens the state until a step adds nothing. Returns the items of any step."""
        rounds = 0
        while True:
            after, items = self._step(self.state, None)
            wider = list(map(join, self.state, after))
            grown = [i for i, x in enumerate(wider) if x is not self.state[i]]
            if not grown:
                return items
            rounds += 1
            for i in grown if rounds > _MOST_ROUNDS else ():
                wider[i] = wider[i].including(wider[i].whole())
            self.state = wider

    def _stacked(self, rest: Sequence[Facts] | None) -> list[Facts]:
        """The loop's stacks, from the items so far and those of any further step."""
        stacks: list[Facts] = []
        for i, y in enumerate(self.node.outputs[self.signature.carries :]):
            items = {position: row[i] for position, row in self.rows.items()}
            if rest is None:
                stack = ListFacts(self.pool, items, None, len(items))
            else:
                stack = ListFacts(self.pool, items, rest[i].vague())
            stacks.append(stack if is_list(y.type) else _as_table(stack, y.type))
        return stacks


def _slice(stack: Facts, position: int | None, item: TensorType) -> Facts:
    if isinstance(stack, ListFacts):
        return stack.at(position, item)
    pool, dims = stack.pool, stack.sets.shape[1:]
    if position is None:
        return TensorFacts(pool, pool.reduce(stack.sets, [0])[0], dims)
    value = None if stack.value is None else stack.value[position, ...]
    return TensorFacts(pool, stack.sets[position], dims, value)


def _as_table(stack: ListFacts, table: TensorType) -> Facts:
    found = [stack.at(position, item_type(table)) for position in range(table.dims[0])]
    rows = [x for x in found if isinstance(x, TensorFacts)]
    if not rows:
        return uniform(stack.pool, ZERO, table)
    values = [x.value for x in rows if x.value is not None]
    if len(values) == len(rows):
        return TensorFacts.of(stack.pool, np.stack(values))
    return TensorFacts(stack.pool, np.stack([x.sets for x in rows]), known_dims(table))
