"""Sorting the exits of a chain into passes over the matrix.

An exit that needs all of another, as the backward pass of a layer needs the layers above it, comes
in a later stage. That computes the matrix again from the small values that earlier stages left.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from tapeflow._src.compiler.blocking.chains import Chain
from tapeflow._src.compiler.blocking.marks import OUTPUT, Label, Mark, Part
from tapeflow._src.compiler.passes.matching import elements
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.indexing import gather, scatter

_MAX_DEPTH = 40  # Small nodes between an exit and a member that may be repeated in each block.
_SMALL = 8  # Such a node reads so many times fewer elements than the matrix has.


class Cutting:
    """A chain, with the label of its pair along which it is cut into blocks of rows."""

    def __init__(self, chain: Chain, row: Label, nodes: Sequence[Node]) -> None:
        self.chain, self.row = chain, row
        (self.column,) = set(chain.pair) - {row}
        self.order = {x: i for i, node in enumerate(nodes) for x in node.outputs}
        self._cut = {row, *chain.batch}
        self._steps: dict[Part, tuple[list[Part], bool] | None] = {}
        self._earliest: dict[Part, int] = {}
        # How many stages have to end before the whole of a value exists.
        self.after: dict[Symbol, int] = {}
        self._count_stages(nodes)

    def _step(self, part: Part) -> tuple[list[Part], bool] | None:
        node = part.value.node
        if node in self.chain.exits:
            *operands, result = self.chain.exits[node]
            return (operands, self.column in self.chain.whole) if part == result else None
        followed = self.chain.follow(node, OUTPUT, part)
        if not followed or not followed.rigid.isdisjoint(self._cut):
            return None
        return followed.parts[:OUTPUT], bool(followed.whole)

    def operands(self, part: Part) -> list[Part] | None:
        """The blocks from which a block of `part` is computed, or None if it cannot be."""
        if part not in self._steps:
            self._steps[part] = self._step(part)
        step = self._steps[part]
        return step[0] if step else None

    def needs_all_columns(self, part: Part) -> bool:
        step = self._steps[part]
        return bool(step and step[1])

    def _count_stages(self, nodes: Sequence[Node]) -> None:
        effects = 0  # They keep their order, so each waits for what the last one did.
        for node in nodes:
            if node in self.chain.exits:
                after = 1 + max(map(self.earliest, self.chain.exits[node][:OUTPUT]))
            else:
                after = max([self.after.get(x, 0) for x in node.inputs], default=0)
            if node.effectful:
                after = effects = max(after, effects)
            self.after.update(dict.fromkeys(node.outputs, after))
            if node.outputs and (member := self.chain.members.get(node.output)):
                self.earliest(member)  # In order, which keeps the recursion shallow.
                if self.chain.turns:
                    self.earliest(member.turned(self.chain.pair))

    def earliest(self, part: Part, depth: int = 0) -> int:
        """The first stage that can have the blocks of a part."""
        after = self.after.get(part.value, 0)
        if after and part not in self._earliest:
            operands = self.operands(part) if self._is_local(part, depth) else None
            stages = [self.earliest(operand, depth + 1) for operand in operands or ()]
            self._earliest[part] = max(stages, default=after)
        return after and self._earliest[part]

    def _is_local(self, part: Part, depth: int) -> bool:
        """Whether a block may compute its own share of a part."""
        node, chain = part.value.node, self.chain
        if chain.is_pairwise(part):
            return True
        if not node or depth > _MAX_DEPTH or not part.labels.issuperset(self._cut):
            return False
        small = all(_SMALL * elements(x) <= elements(chain.seed.output) for x in node.inputs)
        return node in chain.exits or (small and node.primitive is not contract)

    def parts_under(
        self, roots: Iterable[Part], operands: Callable[[Part], Sequence[Part]]
    ) -> list[Part]:
        """The roots and what they are computed from, each after its operands."""
        found = dict.fromkeys(roots)
        pending = list(found)
        while pending:
            new = [part for part in dict.fromkeys(operands(pending.pop())) if part not in found]
            found.update(dict.fromkeys(new))
            pending += new
        return sorted(found, key=lambda part: self.order.get(part.value, -1))

    @functools.cached_property
    def stages(self) -> "list[Stage]":
        results = [parts[OUTPUT] for parts in self.chain.exits.values()]
        count = max(self.after[part.value] for part in results)
        return [self._stage(number, results) for number in range(count)]

    def _stage(self, number: int, results: Sequence[Part]) -> "Stage":
        def is_computed(part: Part) -> bool:
            late = self.after.get(part.value, 0) > number
            return (late or self.chain.is_pairwise(part)) and self.operands(part) is not None

        def operands(part: Part) -> list[Part]:
            return (self.operands(part) or []) if is_computed(part) else []

        exits = [part for part in results if self.after[part.value] == number + 1]
        parts = self.parts_under(exits, operands)
        computed = {part: operands(part) for part in parts if is_computed(part)}
        return Stage(self, exits, computed, [part for part in parts if part not in computed])


@dataclasses.dataclass
class Stage:
    """One pass over the matrix."""

    cutting: Cutting
    exits: list[Part]
    computed: dict[Part, list[Part]]  # With the operands of each, in order. The exits are here too.
    inputs: list[Part]  # These exist before it starts.

    def indexed_rows(self, part: Part) -> Mark | None:
        """Where the rows lie in the table, if `part` is a gather or a scatter along them."""
        node = part.value.node
        if not node or node.primitive not in (gather, scatter):
            return None
        place = self.cutting.row, node.params.axis
        return next((m for m in self.computed[part][0].marks if (m.label, m.axis) == place), None)
