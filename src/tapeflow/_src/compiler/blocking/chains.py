"""Finding all that is computed on a pairwise matrix before it is reduced to something small."""

import dataclasses
from collections.abc import Callable, Container, Sequence

from tapeflow._src.compiler.blocking.marks import (
    OUTPUT,
    VIEWS,
    Followed,
    Label,
    Mark,
    Part,
    follow,
)
from tapeflow._src.compiler.blocking.seeds import is_sparse
from tapeflow._src.compiler.passes.matching import Users, elements, scope_of
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.templates.buckets import typical

_RESIZES = layout.slice, layout.pad, layout.concat, gather, scatter
_SPARE_ROOM = 16  # A result that each example must keep for itself is so many times smaller.


@dataclasses.dataclass
class Chain:
    """The values that have both labels of a pair, and the nodes that end them."""

    seed: Node  # It makes the matrix, from operands that each lack one of the pair.
    pair: tuple[Label, Label]
    counts: dict[Label, int]
    in_kernel: Callable[[Node], bool]
    only_read: Container[Symbol]  # These are no members, so each reader may cut them its own way.
    loose: Label | None  # One of the pair, if it is followed through slices, pads and joins.
    # Whether a member may also be needed with the pair exchanged. It is then computed both ways.
    turns: bool = False
    members: dict[Symbol, Part] = dataclasses.field(default_factory=dict)
    exits: dict[Node, list[Part]] = dataclasses.field(default_factory=dict)  # As `Followed.parts`.
    whole: set[Label] = dataclasses.field(default_factory=set)  # As in `Followed`, for any node.
    rigid: dict[Node, set[Label]] = dataclasses.field(default_factory=dict)
    spoilt: set[Label] = dataclasses.field(default_factory=set)  # These are no batch axes.

    @property
    def batch(self) -> list[Label]:
        """The labels along which the chain is many independent ones, such as heads."""
        return [label for label in self.counts if label not in self.pair]

    @property
    def uncut(self) -> list[Label]:
        """Those of the pair along which something reads at any place."""
        return [label for label in self.pair if label in self.whole]

    @property
    def cuttable(self) -> list[Label]:
        """Those of the pair along which it is best cut."""
        rigid = {self.loose}.union(*self.rigid.values())
        barred = self.whole if len(self.uncut) < 2 else rigid
        return [label for label in self.pair if label not in barred]

    def cuttable_part(self, label: Label, nodes: Sequence[Node]) -> "Chain":
        """The chain without the exits that need a label whole. They are left to another."""
        barred, exits = set[Symbol](), dict(self.exits)
        for node in (node for node in nodes if node in self.rigid):
            if label in self.rigid[node] or not barred.isdisjoint(node.inputs):
                barred.update(() if exits.pop(node, None) else node.outputs)
        members = {x: part for x, part in self.members.items() if x not in barred}
        return dataclasses.replace(self, members=members, exits=exits)

    @property
    def goes_on(self) -> bool:
        """Whether a slice, a pad, a join or a gather links it to another large value."""
        resizes = (node for node in self.rigid if node.primitive in _RESIZES)
        ends = (
            x
            for node in resizes
            for x in (*node.inputs, node.output)
            if x not in self.members or (node in self.exits and x is node.output)
        )
        return any(elements(x) * _SPARE_ROOM >= elements(self.seed.output) for x in ends)

    def is_pairwise(self, part: Part) -> bool:
        return part.labels.issuperset(self.pair)

    def follow(self, node: Node | None, place: int, part: Part) -> Followed | None:
        """None unless the node can be repeated in a block."""
        if node is None or node.effectful or len(node.outputs) != 1:
            return None
        if scope_of(node) != scope_of(self.seed) or not self.in_kernel(node):
            return None
        return follow(node, place, part, self.counts) if node.output.dtype.kind in "biuf" else None

    def grow(self, users: Users) -> bool:
        """False if something needs one of the members whole."""
        marks = tuple(Mark(a, a, 1, n if a == self.loose else None) for a, n in self.counts.items())
        pending = [Part(self.seed.output, marks)]
        while pending:
            part = pending.pop()
            if (known := self.members.get(part.value)) is not None:
                self._reconcile([known], [part])
                continue
            if (node := part.value.node) and (made := self.follow(node, OUTPUT, part)):
                self.members[part.value] = part
                pending += self._take(node, part, made)
                for user in users[part.value]:
                    if (found := self._through_user(user, part)) is None:
                        return False
                    pending += found
        return self.spoilt.isdisjoint(self.pair)

    def _reconcile(self, known: Sequence[Part], parts: Sequence[Part]) -> None:
        """Notes the labels that have reached the same values at different places."""

        def differing(others: Sequence[Part]) -> set[Label]:
            pairs = zip(known, others, strict=True)
            return {mark.label for old, new in pairs for mark in {*old.marks} ^ {*new.marks}}

        found = differing(parts)
        if self.turns and not found.isdisjoint(self.pair):
            found = differing([part.turned(self.pair) for part in parts])
        self.spoilt |= found

    def _take(self, node: Node, part: Part, followed: Followed) -> list[Part]:
        """The neighbours that are members. One that is broadcast, such as a mask, is only read."""
        self.whole |= followed.whole
        self.rigid.setdefault(node, set()).update(followed.rigid)
        alike = (other for other in followed.parts if other.labels == part.labels)
        return [other for other in alike if other.value not in self.only_read]

    def _through_user(self, user: Node | None, part: Part) -> list[Part] | None:
        if user is None:
            return None
        found: list[Part] = []
        for place in (i for i, x in enumerate(user.inputs) if x is part.value):
            if not (followed := self.follow(user, place, part)):
                return None
            result, lost = followed.parts[OUTPUT], part.labels - followed.parts[OUTPUT].labels
            found += self._take(user, part, followed)
            if self.is_pairwise(result):
                self.spoilt |= lost
            else:
                self._note_exit(user, followed.parts, lost)
        return found

    def _note_exit(self, node: Node, parts: list[Part], lost: set[Label]) -> None:
        self._reconcile(self.exits.setdefault(node, parts), parts)
        room = elements(self.seed.output) // _SPARE_ROOM // max(1, elements(node.output))
        for label in sorted(lost.difference(self.pair)):
            if (room := room // typical(self.counts[label])) < 1:
                self.spoilt.add(label)


def pair_of(node: Node) -> tuple[Label, Label] | None:
    """The longest axis that only the first operand has, and that of the second, or any two."""
    dims = node.output.dims
    counts = {axis: n for axis, n in enumerate(dims) if n != 1}
    if is_sparse(node):
        longest = sorted(counts, key=lambda axis: typical(dims[axis]))[-2:]
        return (min(longest), max(longest)) if len(longest) == 2 else None
    result = Part(node.output, tuple(Mark(label, label, 1) for label in counts))
    followed = follow(node, OUTPUT, result, counts)
    assert followed
    first, second = (part.labels for part in followed.parts[:2])
    if first <= second or second <= first:
        return None
    a, b = (
        max(sorted(own), key=lambda i: typical(dims[i])) for own in (first - second, second - first)
    )
    return a, b


def _generated(nodes: Sequence[Node], chain: Chain) -> set[Symbol]:
    """The members that are made element by element from smaller values, as a one-hot is."""
    found: set[Symbol] = set()
    for node in (node for node in nodes if node.outputs and node.outputs[0] in chain.members):
        by_element = isinstance(node.primitive, Elementwise) or node.primitive in VIEWS
        from_small = all(x in found or x not in chain.members for x in node.inputs)
        if by_element and from_small and node is not chain.seed:
            found.add(node.output)
    return found


def chain_from(
    seed: Node,
    nodes: Sequence[Node],
    users: Users,
    in_kernel: Callable[[Node], bool],
    loose: Label | None = None,
) -> tuple[Chain | None, set[Symbol]]:
    """The chain, if it has no member that is needed whole, and the values that were looked at."""
    if not (pair := pair_of(seed)):
        return None, set()
    counts = {axis: n for axis, n in enumerate(seed.output.dims) if n != 1}
    only_read: set[Symbol] = set()
    turns, may_turn = False, loose is None and counts[pair[0]] == counts[pair[1]]
    while True:
        chain = Chain(seed, pair, counts, in_kernel, only_read, loose, turns)
        chain.whole.update([] if loose is None else [loose])
        grown = chain.grow(users)
        # The labels of a symmetric loss meet both the matrix and its transpose.
        clashes = not chain.spoilt.isdisjoint(pair)
        if clashes and not only_read and (only_read := _generated(nodes, chain)):
            continue
        if clashes and not turns and (turns := may_turn):
            continue
        dropped = (chain.spoilt | chain.whole).difference(pair)
        if not grown or not dropped:
            return chain if grown and chain.exits else None, set(chain.members)
        counts = {label: n for label, n in counts.items() if label not in dropped}
