"""The structure of a dataset's elements.

Inside a pipeline an element is a flat tuple of tensors. Its layout says how those make up the nest
that users see.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import convert_to_tensor
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.specs import Described, TypeSpec
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util import nest

Element: TypeAlias = tuple[Tensor, ...]
Leaf: TypeAlias = Tensor | Described | None
Spec: TypeAlias = TensorSpec | TypeSpec | None


def spec_of(leaf: Leaf) -> Spec:
    if leaf is None:
        return None
    return TensorSpec.from_tensor(leaf) if isinstance(leaf, Tensor) else leaf._type_spec


def parts_of(leaf: Leaf) -> list[Tensor]:
    return [] if leaf is None else nest.flatten(leaf, expand_composites=True)


def as_leaf(
    value: TensorLike | Leaf, dtype: DType | None = None, hint: DType | None = None
) -> Leaf:
    if value is None or isinstance(value, Described):
        return value
    return convert_to_tensor(value, dtype, hint)


def is_spec(value: object) -> bool:
    """Whether a value describes something that is made of tensors."""
    return all(isinstance(x, TensorSpec) for x in nest.flatten(value, expand_composites=True))


def _parts(spec: Spec) -> tuple[list[TensorType], Callable[[Sequence[Tensor]], Leaf]]:
    """The types of the tensors in a value, and what makes the value of them."""
    if spec is None:
        return [], lambda _: None
    parts, structure = nest.split(spec, expand_composites=True)
    return [part.type for part in parts], structure.unflatten


def map_leaves(function: Callable[[Any], object], value: object, place: str = "") -> Any:
    """Applies a function to the leaves of an element. As in TensorFlow, a list is one of them."""
    items = None if isinstance(value, list) else nest.children(value)
    if items is not None:
        mapped = {key: map_leaves(function, x, f"{place}[{key!r}]") for key, x in items.items()}
        return nest.like(value, mapped, expand_composites=False)
    try:
        return function(value)
    except (TypeError, ValueError) as error:
        if place:
            error.add_note(f"This is about the part {place} of the element.")
        raise


class Layout:
    """A nest of specs, in which None stands for a part that is None."""

    def __init__(self, element_spec: object) -> None:
        self.specs, self.structure = nest.split(element_spec)
        self.is_dense = all(type(spec) is TensorSpec for spec in self.specs)

    @classmethod
    def of(cls, value: object) -> tuple[Layout, Element]:
        """Converts a nest to tensors, and takes it apart."""
        leaves, structure = nest.split(map_leaves(as_leaf, value))
        parts = tuple(x for leaf in leaves for x in parts_of(leaf))
        return cls(structure.unflatten(map(spec_of, leaves))), parts

    @property
    def element_spec(self) -> Any:
        return self.structure.unflatten(self.specs)

    @functools.cached_property
    def _forms(self) -> list[tuple[list[TensorType], Callable[[Sequence[Tensor]], Leaf]]]:
        return list(map(_parts, self.specs))

    @functools.cached_property
    def types(self) -> list[TensorType]:
        return [t for types, _ in self._forms for t in types]

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Where the tensors of each leaf are in an element."""
        ends = itertools.accumulate((len(types) for types, _ in self._forms), initial=0)
        return [slice(*bounds) for bounds in itertools.pairwise(ends)]

    def leaves(self, element: Sequence[Tensor]) -> Sequence[Any]:
        if self.is_dense:
            return element
        return [whole(element[at]) for (_, whole), at in zip(self._forms, self.spans, strict=True)]

    def pack(self, element: Sequence[Tensor]) -> Any:
        """The nest that users see."""
        return self.structure.unflatten(self.leaves(element))

    def arguments(self, element: Sequence[Tensor]) -> tuple[Any, ...]:
        """What a function of elements is called with. A plain tuple gives several arguments."""
        value = self.pack(element)
        return value if type(value) is tuple else (value,)

    def matched(self, value: object, what: str) -> list[Any]:
        """What a nest of this structure has in the place of each leaf."""
        if type(value) is list and self.structure.type is tuple:
            value = tuple(value)
        try:
            return self.structure.flatten_up_to(value)
        except ValueError as error:
            raise TypeError(f"{what} must have the structure of {self}: {error}") from None

    def with_specs(self, specs: Iterable[Spec]) -> Layout:
        return Layout(self.structure.unflatten(specs))

    def mapped(self, function: Callable[[Spec], Spec]) -> Layout:
        return self.with_specs(None if spec is None else function(spec) for spec in self.specs)

    def joined(self, other: Layout) -> Layout | None:
        """The layout that covers both, or None if they differ in more than shapes."""
        if self.structure != other.structure:
            return None
        specs = []
        for a, b in zip(self.specs, other.specs, strict=True):
            if type(a) is not type(b):
                return None
            specs.append(None if a is None else a.most_specific_common_supertype([b]))
            if a is not None and specs[-1] is None:
                return None
        return self.with_specs(specs)

    def covers(self, other: Layout) -> bool:
        """Whether every element of the other layout is one of this."""
        return self.joined(other) == self.joined(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (
            self.structure == other.structure and self.specs == other.specs
        )

    def __hash__(self) -> int:
        return hash(tuple(self.specs))

    def __repr__(self) -> str:
        return repr(self.element_spec)


def common_layout(layouts: Sequence[Layout]) -> Layout:
    """The layout of a dataset that takes its elements from several others."""
    common = layouts[0]
    for layout in layouts[1:]:
        if (joined := common.joined(layout)) is None:
            raise TypeError(
                "the datasets must have elements of one structure and the same dtypes, "
                f"but one has {common} and another {layout}"
            )
        common = joined
    return common
