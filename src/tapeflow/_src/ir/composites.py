"""Composite tensors: sparse and ragged tensors, as the layers below their own code see them.

A composite tensor is a few dense tensors, its *components*, and some static data. One component
holds its *entries*, and the others are integers that say where those lie: its *structure*. Graphs
hold only the components, so no primitive, rule or back end knows of composite tensors. Derivatives
are those of the entries.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from tapeflow._src._native import Tensor, TensorType, VariableBase
from tapeflow._src.ir import arrays
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorShape, TensorSpec
from tapeflow._src.ir.specs import Described, StructuredSpec, TypeSpec
from tapeflow._src.util import nest

_Leaf = TypeVar("_Leaf")


class StagedOp(Protocol):
    """An op, as it is called inside a trace."""

    function: Callable[..., Any]  # The Python function that it was made from.


class CompositeTensor(nest.Composite, Described):
    """The base of SparseTensor and RaggedTensor.

    `_take_apart` gives the components. `_put_together` must take anything in their place, since
    nests of shapes and dtypes are built with it, and it makes a spec of TensorSpecs.
    """

    __array_priority__ = 100  # Makes NumPy leave `array * x` to x.

    @property
    def dtype(self) -> DType:
        """The dtype of the elements."""
        return self._entries.dtype

    @property
    def shape(self) -> TensorShape:
        """The shape, with None for each size that is ragged or not known while tracing."""
        return self._type_spec.shape

    def get_shape(self) -> TensorShape:
        """Returns the shape, as the property `shape` does."""
        return self.shape

    @property
    def _type_spec(self) -> CompositeSpec:
        raise NotImplementedError

    @property
    def _entries(self) -> Tensor:
        raise NotImplementedError

    def _with_entries(self, entries: Any, /) -> CompositeTensor:
        """The same structure with other entries, which may be anything that converts."""
        raise NotImplementedError

    def _entries_of(self, other: CompositeTensor) -> Tensor:
        """The entries of `other`, which is checked to have this one's structure."""
        raise NotImplementedError

    def _apply(self, op: StagedOp, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Serves a call of an op that has this among its arguments. It runs in a trace."""
        raise NotImplementedError

    def _printed(self) -> list[str | Tensor]:
        """What `tf.print` shows: pieces of text, and the tensors between them."""
        raise NotImplementedError

    def _spec_for_rows(self, result: Tensor) -> CompositeSpec | None:
        """How to stack the dense results of a map over the rows, if they may differ in length."""
        return None

    def _row_count(self) -> int | Tensor:
        """The size of the first axis."""
        raise NotImplementedError

    def _row(self, index: int | Tensor) -> Tensor | CompositeTensor:
        """A slice along the first axis."""
        raise NotImplementedError


class CompositeSpec(StructuredSpec):
    """The spec of a composite tensor. It comes apart as its values do, into TensorSpecs.

    Rows that differ in shape are stacked by way of *pieces*: dense tensors for each row, such that
    those of all rows can be joined along their first axes.
    """

    _shape: TensorShape
    _dtype: DType

    @property
    def shape(self) -> TensorShape:
        """What is known of the shape."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The dtype of the elements."""
        return self._dtype

    @property
    def _component_types(self) -> list[TensorType]:
        return [spec.type for spec in self._take_apart()[0]]

    def _from_components(self, components: Sequence[Tensor]) -> Any:
        return self._put_together(self._take_apart()[1], components)

    def _as_row(self, value: Any) -> Any:
        """Like `_conform`, for one of the rows that are to be stacked."""
        return self._conform(value)

    @abc.abstractmethod
    def _batched(self, size: int | None) -> CompositeSpec:
        """The spec of `size` values, stacked."""

    @abc.abstractmethod
    def _unbatched(self) -> CompositeSpec:
        """The spec of a slice along the first axis."""

    @abc.abstractmethod
    def _pieces(self, row: Any) -> list[Tensor]:
        """The pieces of one value. The first has one element, so that it counts the rows."""

    @abc.abstractmethod
    def _from_pieces(self, joined: Sequence[Tensor]) -> CompositeTensor:
        """The stacked rows, from their joined pieces."""

    @abc.abstractmethod
    def _stack(self, rows: Sequence[Any]) -> CompositeTensor:
        """Stacks one or more values of this spec along a new first axis."""


def type_spec_from_value(value: object) -> TypeSpec | TensorSpec:
    """Describes a value.

    Args:
        value: A dense, sparse or ragged tensor, a dataset, or data that converts to a tensor.

    Returns:
        Its spec.

    Raises:
        TypeError: If the value is none of these.

    Examples:
        >>> tf.type_spec_from_value(tf.ragged.constant([[1], []]))
        RaggedTensorSpec(TensorShape([2, None]), tf.int32, 1, tf.int64)
    """
    if isinstance(value, Described):
        return value._type_spec
    if isinstance(value, Tensor | VariableBase):
        return TensorSpec(value.type.dims, value.type.dtype)
    try:
        array, dtype = arrays.read(value)
    except ValueError as error:
        raise TypeError(f"no spec describes a {type(value).__name__}: {error}") from None
    return TensorSpec(array.shape, dtype)


def first_composite(arguments: Sequence[object]) -> CompositeTensor | None:
    """The first composite tensor among the arguments of an op, or in a list among them."""
    for argument in arguments:
        # A list that a traced loop has appended to would refuse to be looped over.
        items = list.copy(argument) if isinstance(argument, list) else argument
        for item in items if isinstance(items, list | tuple) else (items,):
            if isinstance(item, CompositeTensor):
                return item
    return None


def holds_composite(structure: object) -> bool:
    """Whether a nest has a composite tensor, or the spec of one, among its leaves."""
    return any(isinstance(x, CompositeTensor | CompositeSpec) for x in nest.flatten(structure))


def general_types(structure: object, tensors: Sequence[Tensor | TensorSpec]) -> list[TensorType]:
    """The types of tensors in a nest. A component gets the one that its composite's spec gives it,
    which leaves the number of entries open."""
    general: dict[int, TensorType] = {}
    for leaf in nest.flatten(structure):
        if isinstance(leaf, CompositeTensor):
            components = map(id, leaf._take_apart()[0])
            general.update(zip(components, leaf._type_spec._component_types, strict=True))
    return [general.get(id(x), x.type) for x in tensors]


def relaxed_composites(structure: object, seen: dict[int, CompositeSpec]) -> Any:
    """A nest in which each composite knows only the sizes that earlier ones in its place shared.

    `seen` keeps their specs from call to call, by the number of the leaf.
    """
    leaves, containers = nest.split(structure)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, CompositeTensor):
            own = leaf._type_spec
            seen[i] = own.most_specific_common_supertype([seen.get(i, own)]) or own
            leaves[i] = seen[i]._from_components(leaf._take_apart()[0])
    return containers.unflatten(leaves)


def entries_of(leaf: _Leaf | CompositeTensor) -> _Leaf | Tensor:
    """What derivatives are taken of, and in: a composite's entries, or else the leaf itself."""
    return leaf._entries if isinstance(leaf, CompositeTensor) else leaf


def entries_in(structure: object) -> Any:
    """A nest with the entries in place of each composite tensor."""
    leaves, containers = nest.split(structure)
    return containers.unflatten(map(entries_of, leaves))


def in_form_of(leaf: object, derivative: _Leaf) -> _Leaf | CompositeTensor:
    """A derivative that belongs to `entries_of(leaf)`, with the leaf's structure if it has one."""
    if derivative is None or not isinstance(leaf, CompositeTensor):
        return derivative
    return leaf._with_entries(derivative)


def entries_for(leaf: object, given: _Leaf | CompositeTensor) -> _Leaf | Tensor:
    """Undoes `in_form_of` for a user's tangent or cotangent, which may also be the bare entries."""
    if not isinstance(given, CompositeTensor):
        return given
    if not isinstance(leaf, type(given)):
        raise TypeError(f"a {type(given).__name__} is no derivative of a {type(leaf).__name__}")
    return leaf._entries_of(given)


def describe_composite(
    value: CompositeTensor,
) -> tuple[Hashable, None, list[Any], Callable[[Sequence[Any]], Any]]:
    """A composite argument for the native dispatcher: its components are the program's inputs."""
    (components, static), cls = value._take_apart(), type(value)
    key: Hashable = (cls, static)  # type: ignore[assignment]  # A class is hashable.
    return key, None, list(components), lambda parts: cls._put_together(static, parts)


def described(value: object) -> str:
    """A value in a message about specs."""
    if isinstance(value, Described):
        return f"one of {value._type_spec!r}"
    return str(value.type) if isinstance(value, Tensor) else f"a {type(value).__name__}"
