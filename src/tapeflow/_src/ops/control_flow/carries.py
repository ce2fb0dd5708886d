"""The nests that pass through loops and branches, as flat lists of tensors."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError

# A nest of the user's own making, which a loop or a branch hands on in the same structure.
State = TypeVar("State")


class Composite(nest.Composite):
    """A value that is made of tensors, and can pass through loops and branches."""

    dtype: DType

    def parts(self) -> list[Tensor]:
        """Its tensors."""
        raise NotImplementedError

    def part_types(self) -> list[TensorType]:
        """Types that cover its tensors whatever is done to it."""
        raise NotImplementedError

    def with_parts(self, parts: Sequence[Tensor]) -> "Composite":
        raise NotImplementedError


Leaf = Tensor | Composite | None


def converted(value: TensorLike | Leaf, like: object = None) -> Leaf:
    """A leaf as a tensor, if it can be one. Python numbers take the dtype of `like`."""
    if value is None or isinstance(value, Composite):
        return value
    return to_tensor(value, hint=like.dtype if isinstance(like, Tensor) else None)


def _parts(leaf: Leaf) -> list[Tensor]:
    return [] if leaf is None else leaf.parts() if isinstance(leaf, Composite) else [leaf]


def _types(leaf: Leaf) -> list[TensorType]:
    return leaf.part_types() if isinstance(leaf, Composite) else [x.type for x in _parts(leaf)]


def _described(leaf: Leaf) -> str:
    if not isinstance(leaf, Tensor):
        return repr(leaf)
    node = getattr(leaf, "node", None)
    return f"{leaf.type}{f' (from {node.origin})' if node and node.origin else ''}"


class Flat:
    """A nest of tensors, composites and None. With `like`, it must have that one's structure."""

    value: Any
    leaves: list[Leaf]

    def __init__(self, value: object, like: "Flat | None" = None, what: str = "") -> None:
        if like is not None:
            try:
                nest.assert_same_structure(like.value, value, check_types=False)
            except ValueError as error:
                raise StructureError(f"{what} must have the same structure, but {error}") from None
        leaves, self.structure = nest.split(value)
        self.leaves = list(map(converted, leaves, like.leaves if like else itertools.repeat(None)))
        self.value = self.structure.unflatten(self.leaves)

    def tensors(self) -> list[Tensor]:
        return [x for leaf in self.leaves for x in _parts(leaf)]

    def types(self, shapes: Sequence[Dims | None] | None = None) -> list[TensorType]:
        """The types of the tensors, with the dims in `shapes` for the leaves that are tensors."""
        return [
            TensorType(t.dtype, shapes[i]) if shapes and isinstance(leaf, Tensor) else t
            for i, leaf in enumerate(self.leaves)
            for t in _types(leaf)
        ]

    def pack(self, tensors: Sequence[Tensor], leaves: Sequence[Leaf] | None = None) -> Any:
        """The nest with other tensors, and with composites like those in `leaves`."""
        rest = iter(tensors)
        packed: list[Leaf] = []
        for leaf in leaves or self.leaves:
            if isinstance(leaf, Composite):
                packed.append(leaf.with_parts([next(rest) for _ in leaf.part_types()]))
            else:
                packed.append(None if leaf is None else next(rest))
        return self.structure.unflatten(packed)

    def check_agrees(self, other: "Flat", name: str, places: tuple[str, str], fix: str) -> None:
        """Raises unless each leaf can stand in for the one in `other`. `fix` is for shapes."""
        for path, a, b in zip(self.structure.paths(), self.leaves, other.leaves, strict=True):
            tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
            if not tensors and (type(a) is not type(b) or len(_types(a)) != len(_types(b))):
                error: type[Exception] = StructureError
                advice = "give it the same kind of value in both"
            elif a is not None and b is not None and a.dtype is not b.dtype:
                error, advice = DTypeError, "use tf.cast, or give the dtype where it is made"
            elif (
                isinstance(a, Tensor) and isinstance(b, Tensor) and not _compatible(a.dims, b.dims)
            ):
                error, advice = ShapeError, fix
            else:
                continue
            where = name + "".join(f"[{key!r}]" for key in path)
            found = f"{_described(a)} {places[0]} but {_described(b)} {places[1]}"
            raise error(f"{where} is {found}; {advice}")


class StructureError(ValueError, TypeError):
    """Two nests differ. TensorFlow raises either base class, depending on the op."""


def _compatible(a: Dims | None, b: Dims | None) -> bool:
    return a is None or b is None or (len(a) == len(b) and all(map(sizes.compatible, a, b)))
