"""The forms in which values pass through loops and branches: as which tensors, of which types.

The arms of a branch may give a value different forms, and so may the steps of a loop. Then it
travels in a form that holds them all.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.shapes import dims_of
from tapeflow._src.ir.types import Tensor, TensorType, common_type
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.util import nest


class Composite(nest.Composite):
    """A value that is made of tensors, and can pass through loops and branches."""

    dtype: DType

    def _tensors(self) -> Sequence[Tensor]:
        """Those that it holds now. Unlike its parts, they are found without staging anything."""
        raise NotImplementedError

    def _carried_form(self) -> "Form":
        raise NotImplementedError


Leaf = Tensor | IndexedSlices | Composite | None


class Form(Protocol):
    def types(self) -> list[TensorType]:
        """Types that cover the parts of every value of this form."""

    def parts(self, leaf: Leaf) -> list[Tensor]:
        """The tensors of a value that this form holds."""

    def whole(self, parts: Sequence[Tensor]) -> Leaf:
        """Undoes `parts`."""

    def joined(self, other: "Form") -> "Form | None":
        """A form that holds the values of both, which have one dtype. None if there is none."""

    def holds(self, other: "Form") -> bool:
        """Whether a loop that carries this form can go on with a value of the other."""


@dataclasses.dataclass(frozen=True)
class NoneForm:
    def types(self) -> list[TensorType]:
        return []

    def parts(self, leaf: Leaf) -> list[Tensor]:
        return []

    def whole(self, parts: Sequence[Tensor]) -> None:
        return None

    def joined(self, other: Form) -> Form | None:
        return self if self.holds(other) else None

    def holds(self, other: Form) -> bool:
        return isinstance(other, NoneForm)


@dataclasses.dataclass(frozen=True)
class TensorForm:
    """It holds an IndexedSlices too, as the tensor that it stands for."""

    type: TensorType

    def types(self) -> list[TensorType]:
        return [self.type]

    def parts(self, leaf: Leaf) -> list[Tensor]:
        assert isinstance(leaf, Tensor | IndexedSlices)
        return [to_tensor(leaf)]

    def whole(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def joined(self, other: Form) -> Form | None:
        if not isinstance(other, TensorForm | SlicesForm):
            return None
        return TensorForm(common_type(self.type, other.type))

    def holds(self, other: Form) -> bool:
        # The shape of a loop's tensor is an invariant, which is checked and never widened.
        return isinstance(other, TensorForm | SlicesForm)


@dataclasses.dataclass(frozen=True)
class SlicesForm:
    """An IndexedSlices. A dense shape that is known stays out of the graph, and so stays known."""

    type: TensorType  # That of the tensor which it stands for.
    values: TensorType
    indices: TensorType
    dense_shape: TensorType | None

    @classmethod
    def of(cls, slices: IndexedSlices) -> "SlicesForm":
        values, indices = to_tensor(slices.values), to_tensor(slices.indices)
        if slices.dense_shape is None:
            return cls(TensorType(values.dtype, None), values.type, indices.type, None)
        shape = to_tensor(slices.dense_shape, hint=dtypes.int32)
        known = static_value(shape)
        dense = TensorType(values.dtype, None if known is None else dims_of(known.tolist()))
        return cls(dense, values.type, indices.type, shape.type)

    def types(self) -> list[TensorType]:
        if self.dense_shape is None or self.type.concrete:
            return [self.values, self.indices]
        return [self.values, self.indices, self.dense_shape]

    def parts(self, leaf: Leaf) -> list[Tensor]:
        assert isinstance(leaf, IndexedSlices)
        given = [x for x in (leaf.values, leaf.indices, leaf.dense_shape) if x is not None]
        pairs = zip(given, self.types(), strict=False)
        return [cast(to_tensor(part), part_type.dtype) for part, part_type in pairs]

    def whole(self, parts: Sequence[Tensor]) -> IndexedSlices:
        if self.dense_shape is not None and self.type.concrete:
            return IndexedSlices(
                parts[0], parts[1], to_tensor(self.type.dims, self.dense_shape.dtype)
            )
        return IndexedSlices(*parts)

    def joined(self, other: Form) -> Form | None:
        if not isinstance(other, SlicesForm):
            return TensorForm(self.type).joined(other)
        shape = None
        if self.dense_shape is not None and other.dense_shape is not None:
            shape = _common_integers(self.dense_shape, other.dense_shape)
        return SlicesForm(
            self.type if self.type is other.type else TensorType(self.type.dtype, None),
            common_type(self.values, other.values),
            _common_integers(self.indices, other.indices),
            shape,
        )

    def holds(self, other: Form) -> bool:
        return self.joined(other) == self


def _common_integers(a: TensorType, b: TensorType) -> TensorType:
    return TensorType(a.dtype if a.dtype is b.dtype else dtypes.int64, common_type(a, b).dims)


def form_of(leaf: Leaf) -> Form:
    if isinstance(leaf, Tensor):
        return TensorForm(leaf.type)
    if isinstance(leaf, IndexedSlices):
        return SlicesForm.of(leaf)
    return NoneForm() if leaf is None else leaf._carried_form()
