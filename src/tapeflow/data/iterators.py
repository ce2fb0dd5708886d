"""Reading a dataset, eagerly or in a graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import convert_to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.trace import Trace, eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.ragged.tensor import RaggedTensor
from tapeflow._src.state.checkpoint.resumable import Resumable
from tapeflow._src.state.variables import Variable
from tapeflow._src.transforms.autograph.datasets import Reader
from tapeflow._src.util.errors import (
    InvalidArgumentError,
    OperatorNotAllowedInGraphError,
    OutOfRangeError,
)
from tapeflow.data.cursors import Cursor
from tapeflow.data.handles import HANDLE, call, handle_for
from tapeflow.data.layouts import Element, Layout, Leaf
from tapeflow.data.opaque import Opaque, OpaqueSpec

_BOOL = TensorType(dtypes.bool, ())
_UNROLL_LIMIT = 1000  # Calls of `next` in one trace. More are surely a loop that waits for the end.
_NOT_CONVERTED = (
    "while tracing, Python cannot know where a dataset ends; loop over it with a `for` statement, "
    "with AutoGraph on, or use Dataset.reduce"
)


class Optional(Opaque[Element | None]):
    """An element or nothing, as `Iterator.get_next_as_optional` gives it.

    Examples:
        >>> some = tf.experimental.Optional.from_value(7)
        >>> bool(some.has_value()), int(some.get_value())
        (True, 7)
    """

    def __init__(self) -> None:
        raise TypeError("make an Optional with Optional.from_value or Optional.empty")

    @staticmethod
    def from_value(value: object) -> Optional:
        """Wraps a value.

        Args:
            value: A nest of tensors, or of what converts to them.

        Returns:
            An optional that has the value.
        """
        layout, element = Layout.of(value)
        [handle] = call(lambda *parts: [handle_for(parts)], element, [HANDLE], "from_value")
        return Optional._of(layout, handle)

    @staticmethod
    def empty(element_spec: object) -> Optional:
        """Makes an optional without a value.

        Args:
            element_spec: The nest of specs that a value would have.

        Returns:
            The optional.
        """
        return Optional._of(Layout(element_spec), None)

    def has_value(self, name: str | None = None) -> Tensor:
        """Tells whether there is a value.

        Args:
            name: Ignored.

        Returns:
            A bool scalar.
        """
        return call(_has_value, [self], [_BOOL], "has_value")[0]

    def get_value(self, name: str | None = None) -> Any:
        """Unwraps the value.

        Args:
            name: Ignored.

        Returns:
            The nest of tensors.

        Raises:
            InvalidArgumentError: If there is none.
        """
        return self._layout.pack(call(_value, [self], self._layout.types, "get_value"))

    @classmethod
    def _spec_class(cls) -> type[OptionalSpec]:
        return OptionalSpec


def _has_value(optional: Optional) -> list[Tensor]:
    return [convert_to_tensor(optional._target is not None)]


def _value(optional: Optional) -> Element:
    if (element := optional._target) is None:
        raise InvalidArgumentError("the optional has no value")
    return element


class _Position(Variable):
    """How far a cursor has read, for a checkpoint."""

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(np.array(cursor.position, np.uint64), trainable=False, name="iterator")
        self._cursor = cursor

    def read_value(self) -> Tensor:
        return convert_to_tensor(np.array(self._cursor.position, np.uint64))

    def assign(
        self,
        value: TensorLike,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self:
        self._cursor.move_to(np.asarray(value).tolist())
        return self


class Iterator(Opaque[Cursor], Reader, Resumable):
    """One pass through a dataset, as `iter(dataset)` starts it.

    It works eagerly and inside `tf.function`, which is traced once for all iterators with the same
    `element_spec`. Threads may share it, and each element goes to one of them. After an element has
    raised an error, it goes on with the next. Its own threads stop when it is dropped.

    A `Checkpoint` saves how far it has read, and what decides its random choices. The first read
    after a restore goes through the earlier elements again, to get to that place.

    Examples:
        >>> @tf.function
        ... def add_two(iterator):
        ...     return next(iterator) + next(iterator)
        >>> numbers = iter(tf.data.Dataset.range(4))
        >>> int(add_two(numbers)), int(add_two(numbers))
        (1, 5)
    """

    _reads: tuple[Trace | None, int] = None, 0  # The last trace that read it, and how often.
    _position: _Position | None = None

    def __init__(self) -> None:
        raise TypeError("make an Iterator with iter(dataset)")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if current_trace() is None:
            if (element := self._target.take()) is None:
                raise StopIteration
            return self._layout.pack(element)
        trace, count = self._reads
        self._reads = current_trace(), count + 1 if trace is current_trace() else 1
        if self._reads[1] > _UNROLL_LIMIT:
            raise OperatorNotAllowedInGraphError(_NOT_CONVERTED)
        return self.get_next()

    def get_next(self) -> Any:
        """Reads the next element, as `next` does.

        Returns:
            A nest of tensors like `element_spec`.

        Raises:
            OutOfRangeError: At the end. So does `next` inside a `tf.function`.
        """
        return self._layout.pack(call(_next, [self], self._layout.types, "get_next", effects=True))

    def get_next_as_optional(self) -> Optional:
        """Reads the next element, if there is one.

        Returns:
            A `tf.experimental.Optional`, which is empty at the end.
        """
        [handle] = call(_next_or_none, [self], [HANDLE], "get_next_as_optional", effects=True)
        return Optional._of(self._layout, handle)

    def _as_variable(self) -> Variable:
        if self._position is None:
            with eagerly():
                self._position = _Position(self._target)
        return self._position

    def _has_next(self) -> Tensor:
        return call(_has_next, [self], [_BOOL], "has_next", effects=True)[0]

    @classmethod
    def _spec_class(cls) -> type[IteratorSpec]:
        return IteratorSpec


def _next(iterator: Iterator) -> Element:
    if (element := iterator._target.take()) is None:
        raise OutOfRangeError("End of sequence")
    return element


def _next_or_none(iterator: Iterator) -> list[Tensor]:
    return [handle_for(iterator._target.take())]


def _has_next(iterator: Iterator) -> list[Tensor]:
    return [convert_to_tensor(iterator._target.has_next())]


class NumpyIterator(Resumable):
    """An iterator whose elements are NumPy data, as `Dataset.as_numpy_iterator` makes it.

    Args:
        dataset: The dataset to read.
    """

    def __init__(self, dataset: Iterable[object]) -> None:
        if not isinstance(iterator := iter(dataset), Iterator):
            raise TypeError(f"expected a dataset, got a {type(dataset).__name__}")
        self._iterator = iterator

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        layout = self._iterator._layout
        if (element := self._iterator._target.take()) is None:
            raise StopIteration
        leaves = layout.leaves(element)
        return layout.structure.unflatten(map(_as_numpy, leaves))

    def next(self) -> Any:
        """Returns the next element, as the built-in `next` does."""
        return next(self)

    def _as_variable(self) -> Variable:
        return self._iterator._as_variable()


def _as_numpy(leaf: Leaf) -> object:
    """NumPy has no form for a sparse tensor, which stays as it is."""
    return leaf.numpy() if isinstance(leaf, Tensor | RaggedTensor) else leaf


class IteratorSpec(OpaqueSpec):
    """Stands for any iterator whose elements fit some specs, as in an `input_signature`.

    Args:
        element_spec: A nest of specs.
    """

    @classmethod
    def _value_class(cls) -> type[Iterator]:
        return Iterator


class OptionalSpec(OpaqueSpec):
    """Stands for any `tf.experimental.Optional` whose value fits some specs.

    Args:
        element_spec: A nest of specs.
    """

    @classmethod
    def _value_class(cls) -> type[Optional]:
        return Optional
