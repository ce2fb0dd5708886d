"""What datasets, iterators and optionals share: in a graph, each is one handle."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.specs import Described, StructuredSpec, TypeSpec
from tapeflow._src.ir.trace import reject
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.control_flow.forms import Composite, Form, Leaf
from tapeflow._src.util import nest
from tapeflow.data.handles import HANDLE, handle_for, target_of
from tapeflow.data.layouts import Layout

Target = TypeVar("Target")


class Opaque(Generic[Target], Composite, Described):
    """A Python object that holds elements or, while a function is traced, a symbol for one."""

    dtype = dtypes.string  # That of its handle, which loops and branches compare.
    _layout: Layout
    _held: Target | Symbol

    @classmethod
    def _of(cls, layout: Layout, held: Target | Tensor) -> Self:
        self = object.__new__(cls)
        self._layout = layout
        if isinstance(held, Symbol) or not isinstance(held, Tensor):
            self._held = held
        else:
            self._held = target_of(held)
        return self

    @property
    def element_spec(self) -> Any:
        """The spec of each part of an element, in a nest like the element."""
        return self._layout.element_spec

    @property
    def _target(self) -> Target:
        if isinstance(self._held, Symbol):
            reject(self._held)
        return self._held

    def _handle(self) -> Tensor:
        return self._held if isinstance(self._held, Symbol) else handle_for(self._held)

    def _take_apart(self) -> tuple[Sequence[Tensor], Layout]:
        return (self._handle(),), self._layout

    @classmethod
    def _put_together(cls, static: Layout, parts: Sequence[Tensor | TensorSpec]) -> nest.Composite:
        if isinstance(handle := parts[0], TensorSpec):
            return cls._spec_class()(static.element_spec)
        return cls._of(static, handle)

    @classmethod
    def _spec_class(cls) -> type[OpaqueSpec]:
        raise NotImplementedError

    @property
    def _type_spec(self) -> OpaqueSpec:
        return self._spec_class()(self.element_spec)

    def _tensors(self) -> Sequence[Tensor]:
        return [self._held] if isinstance(self._held, Symbol) else []

    def _carried_form(self) -> Form:
        return _HandleForm(type(self), self._layout)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} element_spec={self._layout}>"


@dataclasses.dataclass(frozen=True)
class _HandleForm:
    kind: type[Opaque[Any]]
    layout: Layout

    def types(self) -> list[TensorType]:
        return [HANDLE]

    def parts(self, leaf: Leaf) -> list[Tensor]:
        assert isinstance(leaf, Opaque)
        return [leaf._handle()]

    def whole(self, parts: Sequence[Tensor]) -> Leaf:
        return self.kind._of(self.layout, parts[0])

    def joined(self, other: Form) -> Form | None:
        if not isinstance(other, _HandleForm) or other.kind is not self.kind:
            return None
        layout = self.layout.joined(other.layout)
        return None if layout is None else _HandleForm(self.kind, layout)

    def holds(self, other: Form) -> bool:
        return self.joined(other) == self


class OpaqueSpec(StructuredSpec):
    """Stands for all datasets, or all iterators, whose elements fit a nest of specs."""

    def __init__(self, element_spec: object) -> None:
        self._layout = Layout(element_spec)

    @property
    def element_spec(self) -> Any:
        """The spec of each part of an element, in a nest like the element."""
        return self._layout.element_spec

    @classmethod
    def _value_class(cls) -> type[Opaque[Any]]:
        raise NotImplementedError

    @property
    def value_type(self) -> type:
        """The class of the values that this spec describes."""
        return self._value_class()

    def is_compatible_with(self, spec_or_value: object) -> bool:
        """Tells whether one value could fit both this spec and another.

        Args:
            spec_or_value: A spec, or a value that stands for its own spec.

        Returns:
            True if they are of one kind, and so are the parts of their elements.
        """
        other = spec_or_value._type_spec if isinstance(spec_or_value, Described) else spec_or_value
        if not isinstance(other, type(self)) or self._layout.joined(other._layout) is None:
            return False
        pairs = zip(self._layout.specs, other._layout.specs, strict=True)
        return all(a is None or a.is_compatible_with(b) for a, b in pairs)

    def most_specific_common_supertype(self, others: Iterable[TypeSpec]) -> Self | None:
        """Finds the narrowest spec that covers this one and others.

        Args:
            others: The other specs.

        Returns:
            A spec, or None if they differ in more than the shapes of their elements.
        """
        layout = self._layout
        for other in others:
            if not isinstance(other, type(self)) or not (joined := layout.joined(other._layout)):
                return None
            layout = joined
        return type(self)(layout.element_spec)

    def _conform(self, value: object) -> Opaque[Any]:
        if not isinstance(value, Opaque) or not self.is_compatible_with(value):
            raise TypeError(f"expected a value of {self!r}, got {value!r}")
        return value._of(self._layout, value._held)

    def _serialize(self) -> tuple[Hashable, ...]:
        return (self._layout,)

    def _take_apart(self) -> tuple[Sequence[TensorSpec], Layout]:
        return (TensorSpec([], HANDLE.dtype),), self._layout

    @classmethod
    def _put_together(cls, static: Layout, parts: Sequence[Tensor | TensorSpec]) -> nest.Composite:
        return cls._value_class()._put_together(static, parts)

    def __reduce__(self) -> tuple[type[Self], tuple[Hashable, ...]]:
        return type(self), (self.element_spec,)
