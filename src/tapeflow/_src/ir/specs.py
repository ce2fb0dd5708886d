"""TypeSpec: what the descriptions of tensors, of composite tensors and of datasets share."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Self

from tapeflow._src.ir.shapes import TensorShape, TensorSpec
from tapeflow._src.util import nest


class TypeSpec(abc.ABC):
    """The base of the classes that describe a kind of value, such as `tf.RaggedTensorSpec`.

    A spec is immutable, and compares by value. A subclass defines `value_type`, and a method
    `_serialize` that returns the arguments of its constructor. The shapes among those may be partly
    known, and all else must be equal for two specs to be compatible.

    Examples:
        >>> spec = tf.SparseTensorSpec([None, 3])
        >>> isinstance(spec, tf.TypeSpec), spec.is_compatible_with(tf.sparse.eye(3))
        (True, True)
    """

    @property
    @abc.abstractmethod
    def value_type(self) -> type:
        """The class of the values that this spec describes."""

    @abc.abstractmethod
    def _serialize(self) -> tuple[Hashable, ...]:
        """The arguments from which the constructor makes an equal spec."""

    def _paired(self, other: TypeSpec) -> Iterator[tuple[Hashable, Hashable]]:
        return zip(self._serialize(), other._serialize(), strict=True)

    def is_compatible_with(self, spec_or_value: object) -> bool:
        """Tells whether one value could fit both this spec and another.

        Args:
            spec_or_value: A spec, or a value that stands for its own spec.

        Returns:
            True if they are of one kind, and nothing that they say is in contradiction.
        """
        other = spec_or_value._type_spec if isinstance(spec_or_value, Described) else spec_or_value
        if not isinstance(other, type(self)):
            return False
        return all(
            a.is_compatible_with(b)
            if isinstance(a, TensorShape) and isinstance(b, TensorShape)
            else a == b
            for a, b in self._paired(other)
        )

    def is_subtype_of(self, other: TypeSpec) -> bool:
        """Tells whether every value that fits this spec fits `other`.

        Args:
            other: Another spec.

        Returns:
            A bool.
        """
        return self.most_specific_common_supertype([other]) == other

    def most_specific_common_supertype(self, others: Iterable[TypeSpec]) -> Self | None:
        """Finds the narrowest spec that covers this one and others.

        Args:
            others: The other specs.

        Returns:
            A spec, or None if they differ in more than their shapes.
        """
        common = self
        for other in others:
            if type(other) is not type(self):
                return None
            fields: list[Hashable] = []
            for a, b in common._paired(other):
                if isinstance(a, TensorShape) and isinstance(b, TensorShape):
                    fields.append(a.most_specific_compatible_shape(b))
                elif a == b:
                    fields.append(a)
                else:
                    return None
            common = type(self)(*fields)
        return common

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._serialize() == other._serialize()

    def __hash__(self) -> int:
        return hash(self._serialize())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._serialize()))})"

    def __reduce__(self) -> tuple[type[Self], tuple[Hashable, ...]]:
        return type(self), self._serialize()


TypeSpec.register(TensorSpec)


class StructuredSpec(TypeSpec, nest.Composite):
    """A spec that comes apart as its values do, into TensorSpecs. It may be in a signature."""

    @abc.abstractmethod
    def _conform(self, value: Any) -> Any:
        """`value` with exactly this static data. What is not known yet is checked when it runs."""


class Described:
    """A value that is no tensor, and has a spec."""

    __slots__ = ()

    @property
    def _type_spec(self) -> TypeSpec:
        raise NotImplementedError
