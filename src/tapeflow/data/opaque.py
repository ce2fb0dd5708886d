"""What datasets, iterators and optionals share: in a graph, each is one handle."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.trace import reject
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.control_flow.forms import Composite, Form, Leaf
from tapeflow.data.handles import HANDLE, handle_for, target_of
from tapeflow.data.layouts import Described, Layout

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
        self._held = target_of(held) if type(held) is Tensor else held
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
    def _put_together(cls, static: Layout, parts: Sequence[Tensor]) -> Self:
        return cls._of(static, parts[0])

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


class OpaqueSpec:
    """Stands for all datasets, or all iterators, whose elements fit a nest of specs."""

    def __init__(self, element_spec: object) -> None:
        self._layout = Layout(element_spec)

    @property
    def element_spec(self) -> Any:
        """The spec of each part of an element, in a nest like the element."""
        return self._layout.element_spec

    def _types(self) -> list[TensorType]:
        return [HANDLE]

    def _whole(self, parts: Sequence[Tensor]) -> Any:
        return self.value_type._of(self._layout, parts[0])

    def most_specific_common_supertype(self, others: Any) -> Any:
        """Returns it."""
        layout = self._layout.joined(others[0]._layout)
        return layout and type(self)(layout.element_spec)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._layout == other._layout

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._layout})"
