"""What a graph is lowered to: steps that read and write buffers."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.compiler.schedule.access import Access, extents_of
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Node
from tapeflow._src.primitives.elementwise import Elementwise


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    dtype: DType
    size: int  # In elements.
    constant: np.ndarray | None = None  # The array that it holds, if that is known.

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.size


class Place(NamedTuple):
    """An element of a buffer for each point of a domain, moved by `step` times `shift`."""

    buffer: Buffer
    access: Access
    shift: "Checked | None" = None
    step: int = 0


class _Term:
    """A value at each point of a domain. Terms are compared by identity."""

    __slots__ = ("dtype", "operands")
    dtype: DType
    operands: tuple["Term", ...]


class Load(_Term):
    """The element of a buffer at a place."""

    __slots__ = ("place",)

    def __init__(self, place: Place) -> None:
        self.place, self.dtype = place, place.buffer.dtype
        self.operands = (place.shift,) if place.shift else ()


class Const(_Term):
    """The same scalar at every point."""

    __slots__ = ("value",)

    def __init__(self, value: np.generic, dtype: DType) -> None:
        self.value, self.dtype, self.operands = value, dtype, ()


class Index(_Term):
    """The position that an access gives each point, as a number. An iota becomes this."""

    __slots__ = ("access",)

    def __init__(self, access: Access, dtype: DType) -> None:
        self.access, self.dtype, self.operands = access, dtype, ()


class Message(NamedTuple):
    """A text with "{}" in the place of each size."""

    text: str
    sizes: tuple[int, ...] = ()


class Checked(_Term):
    """An index as an int64. The kernel fails with `message` unless it is in [0, bound)."""

    __slots__ = ("bound", "message")

    def __init__(self, index: "Term", bound: int, message: Message) -> None:
        self.bound, self.message = bound, message
        self.dtype, self.operands = dtypes.int64, (index,)


class Apply(_Term):
    """An elementwise primitive of other terms."""

    __slots__ = ("primitive",)

    def __init__(self, primitive: Elementwise, operands: tuple["Term", ...], dtype: DType) -> None:
        self.primitive, self.operands, self.dtype = primitive, operands, dtype


Term = Load | Const | Index | Checked | Apply


def terms_under(term: Term) -> list[Term]:
    """A term and all that it is computed from, each once."""
    seen, found = {term}, [term]
    for above in found:
        for operand in above.operands:
            if operand not in seen:
                seen.add(operand)
                found.append(operand)
    return found


@dataclasses.dataclass(eq=False, slots=True)
class Store:
    """Writes a term at each point of a domain of `size` points."""

    node: Node
    size: int
    cuts: frozenset[int]  # Where its accesses divide the domain into axes. See access.py.
    term: Term
    place: Place
    loads: list[Place]
    cost: int  # At each point, in simple vector instructions.
    combine: Elementwise | None = None  # Joins values which land on one element.
    neutral: np.generic | None = None  # If set, this is a reduction, which starts from this value.
    ordered: bool = False  # It comes after the earlier stores to its buffer.

    @property
    def plain(self) -> bool:
        """Whether it only writes, to elements that do not depend on data."""
        return self.combine is None and self.place.shift is None

    @property
    def reduces(self) -> bool:
        return self.neutral is not None


class LoopNest:
    """Stores that one kernel makes. A load of what an earlier one wrote takes it from registers."""

    __slots__ = ("cuts", "node", "places", "reads", "stores", "unused", "writes")

    def __init__(self, stores: Sequence[Store], unused: Collection[Store] = ()) -> None:
        """The `unused` stores are read by no other step."""
        self.stores, self.unused, self.node = stores, unused, stores[-1].node
        self.cuts = stores[0].cuts.union(*[store.cuts for store in stores[1:]])
        self.places = [place for store in stores for place in (*store.loads, store.place)]
        local = {store.place.buffer for store in stores}
        self.reads = [place.buffer for place in self.places if place.buffer not in local]
        self.writes = [store.place.buffer for store in stores if store not in unused]


class Matmul:
    """Sums x * y over the points of a domain that share an element of the result.

    `y`, or both operands, may have a 16-bit dtype, and are then cast to that of the result.
    """

    __slots__ = ("cuts", "extents", "node", "places", "reads", "result", "writes", "x", "y")

    def __init__(self, node: Node, cuts: frozenset[int], x: Place, y: Place, result: Place) -> None:
        self.node, self.cuts, self.extents = node, cuts, extents_of(cuts)
        self.x, self.y, self.result = x, y, result
        self.places, self.reads, self.writes = [x, y, result], [x.buffer, y.buffer], [result.buffer]


@dataclasses.dataclass(eq=False)
class Opaque:
    """A node that is in no kernel. It makes the buffers of its own results."""

    node: Node
    reads: list[Buffer]
    writes: list[Buffer]


@dataclasses.dataclass(eq=False)
class Take(Opaque):
    """Hands the contents of one buffer to another, which is about to be written in place."""


@dataclasses.dataclass(eq=False)
class Tiled:
    """A chain of steps that runs one tile of a batch at a time. See tiling.py."""

    node: Node
    # A buffer outside, and how many elements apart its positions are. Each is an input of a tile.
    ports: list[tuple[Buffer, int]]
    parts: list[tuple["Schedule", int, int]]  # A tile's steps, its positions, and how many such.
    reads: list[Buffer]
    writes: list[Buffer]
    work: int = 0


KernelStep = LoopNest | Matmul
Step = KernelStep | Opaque | Tiled


@dataclasses.dataclass
class Schedule:
    inputs: list[Buffer]
    steps: list[Step]
    outputs: list[Buffer]
