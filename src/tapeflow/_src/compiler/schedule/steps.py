"""What a graph is lowered to: steps that read and write buffers."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from tapeflow._src.compiler.schedule.access import Access, cuts_of
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Node


@dataclasses.dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int  # In elements.
    constant: Any = None  # The array that it holds, if that is known.

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.size


class Place(NamedTuple):
    """An element of a buffer for each point of a domain, moved by `step` times `shift`."""

    buffer: Buffer
    access: Access
    shift: "Term | None" = None
    step: int = 0


@dataclasses.dataclass(eq=False, slots=True)
class Term:
    """A value at each point of a domain.

    `op` is an elementwise primitive, or one of these, with its `detail`: "load" (a Place),
    "constant" (a scalar), "position" (the Access whose value it is), and "checked" (the bound that
    its operand must be below, and the message if it is not).
    """

    op: Any
    dtype: DType
    operands: tuple["Term", ...] = ()
    detail: Any = None


def terms_under(term: Term) -> Iterator[Term]:
    """A term and all that it is computed from, each once."""
    seen, pending = {term}, [term]
    while pending:
        yield (term := pending.pop())
        pending.extend(new := set(term.operands) - seen)
        seen |= new


@dataclasses.dataclass(eq=False)
class Store:
    """Writes a term at each point of a domain of `size` points."""

    node: Node
    size: int
    cuts: set[int]
    term: Term
    place: Place
    loads: list[Place]
    cost: int
    combine: Any = None  # The elementwise primitive that joins values which land on one element.
    neutral: Any = None  # If set, this is a reduction, which starts from this value.
    ordered: bool = False  # It comes after the earlier stores to its buffer.

    @property
    def plain(self) -> bool:
        return self.combine is None and self.place.shift is None

    @property
    def reduces(self) -> bool:
        return self.neutral is not None


@dataclasses.dataclass(eq=False)
class Loop:
    """Stores that one kernel makes. A load of what an earlier one wrote takes it from registers."""

    stores: list[Store]
    unused: set[Store] = dataclasses.field(default_factory=set)  # Read by no other step.

    @property
    def node(self) -> Node:
        return self.stores[-1].node

    @property
    def cuts(self) -> set[int]:
        return set().union(*(store.cuts for store in self.stores))

    @property
    def reads(self) -> Iterator[Buffer]:
        local = {store.place.buffer for store in self.stores}
        return (p.buffer for store in self.stores for p in store.loads if p.buffer not in local)

    @property
    def writes(self) -> Iterator[Buffer]:
        return (store.place.buffer for store in self.stores if store not in self.unused)


@dataclasses.dataclass(eq=False)
class Matmul:
    """Sums x * y over the points of a domain that share an element of the result."""

    node: Node
    extents: list[int]
    x: Place
    y: Place
    result: Place

    @property
    def cuts(self) -> set[int]:
        return cuts_of(self.extents)

    @property
    def reads(self) -> list[Buffer]:
        return [self.x.buffer, self.y.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.result.buffer]


@dataclasses.dataclass(eq=False)
class Opaque:
    """A node that is in no kernel. It makes the buffers of its own results."""

    node: Node
    reads: list[Buffer]
    writes: list[Buffer]


@dataclasses.dataclass(eq=False)
class Take(Opaque):
    """Hands the contents of one buffer to another, which is about to be written in place."""


Step = Loop | Matmul | Opaque


@dataclasses.dataclass
class Schedule:
    inputs: list[Buffer]
    steps: list[Step]
    outputs: list[Buffer]
