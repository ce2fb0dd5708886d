"""The nests that pass through loops and branches, as flat lists of tensors."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.forms import Composite, Form, Leaf, form_of
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError

# A nest of the user's own making, which a loop or a branch hands on in the same structure.
State = TypeVar("State")
Places = tuple[str, str]  # Where two values were met, for messages.


class StructureError(ValueError, TypeError):
    """Two nests differ. TensorFlow raises either base class, depending on the op."""


def converted(value: TensorLike | Leaf, like: object = None) -> Leaf:
    """A leaf as a tensor, if it can be one. Python numbers take the dtype of `like`."""
    if value is None or isinstance(value, Composite):
        return value
    if isinstance(value, IndexedSlices) and not isinstance(like, Tensor):
        return value
    return to_tensor(value, hint=like.dtype if isinstance(like, Tensor) else None)


def check_structure(like: object, value: object, what: str) -> None:
    try:
        nest.assert_same_structure(like, value, check_types=False)
    except ValueError as error:
        raise StructureError(f"{what} must have the same structure, but {error}") from None


class Flat:
    """A nest of tensors, composites and None. With `like`, it must have that one's structure.

    The methods that take `forms` use them in place of those of the nest's own leaves.
    """

    value: Any
    leaves: list[Leaf]

    def __init__(self, value: object, like: "Flat | None" = None, what: str = "") -> None:
        if like is not None:
            check_structure(like.value, value, what)
        leaves, self.structure = nest.split(value)
        self.leaves = list(map(converted, leaves, like.leaves if like else itertools.repeat(None)))
        self.value = self.structure.unflatten(self.leaves)

    @functools.cached_property
    def forms(self) -> list[Form]:
        return list(map(form_of, self.leaves))

    def tensors(self, forms: Sequence[Form] = ()) -> list[Tensor]:
        pairs = zip(forms or self.forms, self.leaves, strict=True)
        return [x for form, leaf in pairs for x in form.parts(leaf)]

    def pack(self, tensors: Sequence[Tensor], forms: Sequence[Form] = ()) -> Any:
        """The nest with other tensors."""
        rest = iter(tensors)
        leaves = [form.whole([next(rest) for _ in form.types()]) for form in forms or self.forms]
        return self.structure.unflatten(leaves)

    def joined(self, forms: Sequence[Form], other: "Flat", name: str, places: Places) -> list[Form]:
        """Forms that hold what `forms` do, which hold this nest, and the other nest too."""
        found = []
        for i, (a, b) in enumerate(zip(self.leaves, other.leaves, strict=True)):
            if (form := forms[i].joined(other.forms[i])) is None:
                difference = self._difference(i, other, name, places)
                raise StructureError(f"{difference}; give it the same kind of value in both")
            if a is not None and b is not None and _dtype(a) is not _dtype(b):
                difference = self._difference(i, other, name, places)
                raise DTypeError(f"{difference}; use tf.cast, or give the dtype where it is made")
            found.append(form)
        return found

    def check_shapes(self, other: "Flat", name: str, places: Places, fix: str) -> None:
        """Raises unless each tensor may have the shape of the one in `other`."""
        for i, (a, b) in enumerate(zip(self.leaves, other.leaves, strict=True)):
            if isinstance(a, Tensor) and isinstance(b, Tensor) and not _compatible(a.dims, b.dims):
                raise ShapeError(f"{self._difference(i, other, name, places)}; {fix}")

    def _difference(self, position: int, other: "Flat", name: str, places: Places) -> str:
        where = name + "".join(f"[{key!r}]" for key in self.structure.paths()[position])
        a, b = _described(self.leaves[position]), _described(other.leaves[position])
        return f"{where} is {a} {places[0]} but {b} {places[1]}"


def _dtype(leaf: Tensor | IndexedSlices | Composite) -> DType:
    return to_tensor(leaf.values).dtype if isinstance(leaf, IndexedSlices) else leaf.dtype


def _described(leaf: Leaf) -> str:
    if not isinstance(leaf, Tensor):
        return repr(leaf)
    origin = isinstance(leaf, Symbol) and leaf.node and leaf.node.origin
    return f"{leaf.type} (from {origin})" if origin else str(leaf.type)


def _compatible(a: Dims | None, b: Dims | None) -> bool:
    return a is None or b is None or (len(a) == len(b) and all(map(sizes.compatible, a, b)))
