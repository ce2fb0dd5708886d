"""Variables."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, TypeGuard, runtime_checkable

import numpy as np

from tapeflow._src._native import Hold, VariableBase, current_hooks, current_trace, placed
from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.lifting import lift
from tapeflow._src.dispatch.scopes import init_scope, inside_function
from tapeflow._src.dispatch.state import read_variable, write_variable
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.protocols import Operation, Session, TfGraph
from tapeflow._src.ir.shapes import TensorShape, dims_of
from tapeflow._src.ir.trace import active_trace, eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array import scatter
from tapeflow._src.ops.array.indexing import gather
from tapeflow._src.ops.array.slicing import Key, getitem
from tapeflow._src.ops.devices import OnDevice
from tapeflow._src.ops.operators import Operators
from tapeflow._src.runtime.tensor import Reference
from tapeflow._src.state import updates
from tapeflow._src.state.subscripts import make_assignable
from tapeflow._src.util.errors import OutOfRangeError, UnimplementedError


class VariableSynchronization(enum.Enum):
    """When the copies of a distributed variable are brought into agreement.

    A variable records this and does not act on it, except that `ON_READ` makes it not trainable by
    default.
    """

    AUTO = 0
    NONE = 1
    ON_WRITE = 2
    ON_READ = 3


class VariableAggregation(enum.Enum):
    """How the values that several replicas assign to a distributed variable are combined.

    A variable records this and does not act on it.
    """

    NONE = 0
    SUM = 1
    MEAN = 2
    ONLY_FIRST_REPLICA = 3


_scatter_nd_update = updates.updating(scatter.tensor_scatter_nd_update)
_scatter_nd_add = updates.updating(scatter.tensor_scatter_nd_add)
_scatter_nd_sub = updates.updating(scatter.tensor_scatter_nd_sub)
_scatter_nd_min = updates.updating(scatter.tensor_scatter_nd_min)
_scatter_nd_max = updates.updating(scatter.tensor_scatter_nd_max)

# What a pickle holds: the value, whether it is trainable, and the other attributes.
_Pickled = tuple[Tensor, bool, dict[str, Any]]


@runtime_checkable
class _DeclaringGraph(Protocol):
    """The trace behind a tf.Graph, whose sessions will hold a variable's values."""

    def declare(
        self, variable: Variable, make_value: Callable[[], Tensor], name: str | None
    ) -> None: ...


def _fits(value: TensorLike, wanted: TensorType) -> TypeGuard[Tensor]:
    """Whether a value can be assigned as it is."""
    if type(value) is Symbol:
        return value.type is wanted and wanted.concrete and value.trace is current_trace()
    return type(value) is Tensor and value.type is wanted


class Variable(VariableBase, Operators, OnDevice):
    """A tensor that can be assigned. Tapes watch the trainable ones without being asked.

    Any op takes a variable in place of a tensor, and reads its present value. No gradient flows
    through an assignment. A compiled function assigns its variables only once it has succeeded.
    Each assignment, and each compiled call, is atomic against other threads that assign it.
    Like a tensor, a variable is not hashable: use `ref()` as a key.

    Args:
        initial_value: The first value, or a function that returns it. Inside `tf.function` it is
            computed once, while tracing.
        trainable: Whether tapes watch it. By default they do, unless `synchronization` is
            `ON_READ`.
        validate_shape: Ignored.
        caching_device: Ignored.
        name: A name for messages, which gets the present name scope before it and ":0" after it.
        variable_def: Must be None.
        dtype: The dtype to convert `initial_value` to.
        import_scope: Must be None.
        constraint: A function that optimizers apply to the value after each step.
        synchronization: A `tf.VariableSynchronization`.
        aggregation: A `tf.VariableAggregation`.
        shape: The shape that all values must have, by default that of the first. Sizes that are
            None may change from one assignment to the next.
        experimental_enable_variable_lifting: Must be True.

    Examples:
        >>> v = tf.Variable([1.0, 2.0])
        >>> with tf.GradientTape() as tape:
        ...     loss = tf.reduce_sum(v * v)
        >>> v.assign_sub(0.25 * tape.gradient(loss, v)).numpy()
        array([0.5, 1. ], dtype=float32)
    """

    __array_priority__ = 100  # Makes NumPy leave `array + variable` to the variable.
    name: str
    # Only a variable of a tf.Graph has these, which the graph sets when it declares the variable.
    graph: TfGraph
    op: Operation
    initial_value: Tensor
    initializer: Operation | None = None

    def __init__(
        self,
        initial_value: TensorLike | Callable[[], TensorLike] | None = None,
        trainable: bool | None = None,
        validate_shape: bool = True,
        caching_device: str | None = None,
        name: str | None = None,
        variable_def: None = None,
        dtype: DTypeLike | None = None,
        import_scope: None = None,
        constraint: Callable[[Tensor], Tensor] | None = None,
        synchronization: VariableSynchronization | int = VariableSynchronization.AUTO,
        aggregation: VariableAggregation | int = VariableAggregation.NONE,
        shape: ShapeLike | None = None,
        experimental_enable_variable_lifting: bool = True,
    ) -> None:
        if variable_def is not None or import_scope or not experimental_enable_variable_lifting:
            raise UnimplementedError("a variable can only be made from an initial value")
        if initial_value is None:
            raise ValueError("a variable needs an initial value")
        if constraint is not None and not callable(constraint):
            raise ValueError(f"a constraint must be callable, not {constraint!r}")
        self.constraint = constraint
        self.synchronization = VariableSynchronization(synchronization)
        self.aggregation = VariableAggregation(aggregation)
        on_read = self.synchronization is VariableSynchronization.ON_READ
        self._trainable = not on_read if trainable is None else bool(trainable)
        wanted = None if dtype is None else dtypes.as_dtype(dtype)
        if inside_function() and isinstance(initial_value, list | tuple):
            initial_value = to_tensor(initial_value, wanted)  # It may hold traced tensors.

        def first_value() -> Tensor:
            given = initial_value() if callable(initial_value) else initial_value
            return to_tensor(lift(given) if isinstance(given, Tensor) else given, wanted)

        with init_scope():
            if graph := current_trace():
                assert isinstance(graph, _DeclaringGraph)
                graph.declare(self, first_value, name)
            else:
                self._value = placed(first_value())
                self.type, self.name = self._value.type, f"{current_prefix()}{name or 'Variable'}:0"
        if shape is not None:
            self.shape.assert_is_compatible_with(shape)
            self.type = TensorType(self.dtype, dims_of(shape))
        if inside_function():
            active_trace().created.append(self)

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the elements."""
        return self.type.dtype

    @property
    def shape(self) -> TensorShape:
        """The shape that every value of the variable has."""
        return TensorShape._of(self.type)

    @property
    def trainable(self) -> bool:
        """Whether tapes watch the variable without being asked."""
        return self._trainable

    def get_shape(self) -> TensorShape:
        """Gives the shape, as the property `shape` does.

        Returns:
            A `tf.TensorShape`.
        """
        return self.shape

    def set_shape(self, shape: ShapeLike) -> None:
        """Adds to what is known of the shape, which all later values must then have.

        Args:
            shape: A shape that is compatible with the present value's.
        """
        if self._value is not None:
            self._value.shape.assert_is_compatible_with(shape)
        self.type = TensorType(self.dtype, dims_of(self.shape.merge_with(shape)))

    def read_value(self) -> Tensor:
        """Reads the variable. `value` is another name for this method.

        Returns:
            The present value, as a tensor that later assignments do not change.
        """
        return read_variable(self)

    value = read_value

    def numpy(self) -> Any:
        """Copies the present value to NumPy.

        Returns:
            An array, or a scalar if the variable has no axes.
        """
        return read_variable(self).numpy()

    def eval(self, feed_dict: dict[Any, Any] | None = None, session: Session | None = None) -> Any:
        """Reads the value that a variable of a `tf.Graph` has in a session.

        Args:
            feed_dict: Values for tensors of the graph, as `Session.run` takes them.
            session: The session, if it is not the default one.

        Returns:
            An array, or a scalar if the variable has no axes.
        """
        return current_hooks().evaluate(self, feed_dict, session)

    def ref(self) -> Reference:
        """Makes a key for sets and dicts, which cannot hold a variable itself.

        Returns:
            A hashable object that is equal only to other references to this variable. Its `deref()`
            gives the variable back.
        """
        return Reference(self)

    def sparse_read(self, indices: TensorLike, name: str | None = None) -> Tensor:
        """Reads some rows, as `tf.gather` does.

        Args:
            indices: Integer positions along the first axis.
            name: Ignored.

        Returns:
            A tensor of shape `indices.shape + shape[1:]`.
        """
        return gather(self, indices)

    def gather_nd(self, indices: TensorLike, name: str | None = None) -> Tensor:
        """Reads the slices at some coordinates, as `tf.gather_nd` does.

        Args:
            indices: Integer coordinates, which run along the last axis.
            name: Ignored.

        Returns:
            One slice for each coordinate.
        """
        return scatter.gather_nd(self, indices)

    def assign(
        self,
        value: TensorLike,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> Any:
        """Replaces the value. To replace a part of it, write `variable[key].assign(value)`.

        Args:
            value: The new value, of the variable's dtype and shape. It is not broadcast.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.
            read_value: Whether to return the variable.

        Returns:
            The variable, or None without `read_value`. In a `tf.Graph`, what a session runs to
            assign.

        Examples:
            >>> v = tf.Variable([1, 2, 3])
            >>> v.assign([4, 5, 6]).numpy()
            array([4, 5, 6], dtype=int32)
            >>> v[1:].assign([0, 0]).numpy()
            array([4, 0, 0], dtype=int32)
        """
        if not _fits(value, self.type):
            value = updates.fitted(value, self.type.dtype, self.type.dims)
        result = write_variable(self, value)
        return result if read_value or result is not self else None

    def assign_add(
        self,
        delta: TensorLike,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> Any:
        """Adds to the value.

        Args:
            delta: A tensor of the variable's dtype and shape. It is not broadcast.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.
            read_value: Whether to return the variable.

        Returns:
            What `assign` returns.
        """
        if current_trace():
            return self.assign(updates.assign_add(self, delta), read_value=read_value)
        with Hold(self):
            self._value = updates.assign_add(self, delta)
        return self if read_value else None

    def assign_sub(
        self,
        delta: TensorLike,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> Any:
        """Subtracts from the value.

        Args:
            delta: A tensor of the variable's dtype and shape. It is not broadcast.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.
            read_value: Whether to return the variable.

        Returns:
            What `assign` returns.
        """
        if current_trace():
            return self.assign(updates.assign_sub(self, delta), read_value=read_value)
        with Hold(self):
            self._value = updates.assign_sub(self, delta)
        return self if read_value else None

    def scatter_update(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Replaces some rows.

        Args:
            sparse_delta: The numbers of the rows, and a value for each row or one scalar for all.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.
        """
        return self._scatter_rows(sparse_delta, "update")

    def scatter_add(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Adds to some rows. A row that is named twice gets both additions.

        Args:
            sparse_delta: The numbers of the rows, and a value for each row or one scalar for all.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.

        Examples:
            >>> v = tf.Variable([0, 0, 0])
            >>> v.scatter_add(tf.IndexedSlices(tf.constant([1, 2]), tf.constant([2, 2]))).numpy()
            array([0, 0, 3], dtype=int32)
        """
        return self._scatter_rows(sparse_delta, "add")

    def scatter_sub(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Subtracts from some rows. A row that is named twice gets both subtractions.

        Args:
            sparse_delta: The numbers of the rows, and a value for each row or one scalar for all.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.
        """
        return self._scatter_rows(sparse_delta, "sub")

    def scatter_mul(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Multiplies some rows. A row that is named twice gets both factors.

        Args:
            sparse_delta: The numbers of the rows, and a value for each row or one scalar for all.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.
        """
        return self._scatter_rows(sparse_delta, "mul")

    def scatter_div(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Divides some rows. A row that is named twice gets both divisors.

        Args:
            sparse_delta: The numbers of the rows, and a value for each row or one scalar for all.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.
        """
        return self._scatter_rows(sparse_delta, "div")

    def scatter_min(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Lowers the elements of some rows to the given values, where those are smaller.

        Args:
            sparse_delta: The numbers of the rows, and a value for each row or one scalar for all.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.
        """
        return self._scatter_rows(sparse_delta, "min")

    def scatter_max(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Raises the elements of some rows to the given values, where those are larger.

        Args:
            sparse_delta: The numbers of the rows, and a value for each row or one scalar for all.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.
        """
        return self._scatter_rows(sparse_delta, "max")

    def _scatter_rows(self, sparse_delta: IndexedSlices, how: str) -> Variable:
        if not isinstance(sparse_delta, IndexedSlices):
            raise TypeError(f"expected IndexedSlices, got a {type(sparse_delta).__name__}")
        return updates.scatter_rows(self, sparse_delta.indices, sparse_delta.values, how)

    def scatter_nd_update(
        self, indices: TensorLike, updates: TensorLike, name: str | None = None
    ) -> Variable:
        """Replaces the slices at some coordinates.

        Args:
            indices: Integer coordinates, which run along the last axis.
            updates: One slice for each coordinate.
            name: Ignored.

        Returns:
            The variable.
        """
        return _scatter_nd_update(self, indices, updates)

    def scatter_nd_add(
        self, indices: TensorLike, updates: TensorLike, name: str | None = None
    ) -> Variable:
        """Adds to the slices at some coordinates, which may repeat.

        Args:
            indices: Integer coordinates, which run along the last axis.
            updates: One slice for each coordinate.
            name: Ignored.

        Returns:
            The variable.
        """
        return _scatter_nd_add(self, indices, updates)

    def scatter_nd_sub(
        self, indices: TensorLike, updates: TensorLike, name: str | None = None
    ) -> Variable:
        """Subtracts from the slices at some coordinates, which may repeat.

        Args:
            indices: Integer coordinates, which run along the last axis.
            updates: One slice for each coordinate.
            name: Ignored.

        Returns:
            The variable.
        """
        return _scatter_nd_sub(self, indices, updates)

    def scatter_nd_min(
        self, indices: TensorLike, updates: TensorLike, name: str | None = None
    ) -> Variable:
        """Lowers the slices at some coordinates to `updates`, where those are smaller.

        Args:
            indices: Integer coordinates, which run along the last axis.
            updates: One slice for each coordinate.
            name: Ignored.

        Returns:
            The variable.
        """
        return _scatter_nd_min(self, indices, updates)

    def scatter_nd_max(
        self, indices: TensorLike, updates: TensorLike, name: str | None = None
    ) -> Variable:
        """Raises the slices at some coordinates to `updates`, where those are larger.

        Args:
            indices: Integer coordinates, which run along the last axis.
            updates: One slice for each coordinate.
            name: Ignored.

        Returns:
            The variable.
        """
        return _scatter_nd_max(self, indices, updates)

    def batch_scatter_update(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Variable:
        """Replaces some rows in each member of a batch.

        With indices of two axes, it sets `variable[i, indices[i, j]]` to `values[i, j]`.

        Args:
            sparse_delta: The indices, all but the last of whose axes are batch axes, and a value
                for each.
            use_locking: Ignored, since every update is atomic.
            name: Ignored.

        Returns:
            The variable.
        """
        with Hold(self):
            rows = updates.batched_rows(self, sparse_delta.indices, sparse_delta.values)
            return self.assign(rows)

    def count_up_to(self, limit: int) -> Tensor:
        """Adds one to a scalar counter, unless it has reached a limit.

        Args:
            limit: The value at which the counter stops.

        Returns:
            The value before the addition.

        Raises:
            OutOfRangeError: If the value is not below `limit`.
        """
        with Hold(self):
            before = read_variable(self)
            if before >= limit:
                raise OutOfRangeError(f"{self.name} has reached its limit of {limit}")
            self.assign(before + 1)
        return before

    def __getitem__(self, key: Key) -> Tensor:
        """Returns a part of the value. Its `assign` method writes to that part."""
        part = getitem(self, key)
        make_assignable(part, functools.partial(updates.assign_slice, self, key))
        return part

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return read_variable(self).__array__(dtype, copy)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(read_variable(self))

    def __bool__(self) -> bool:
        return bool(read_variable(self))

    def __int__(self) -> int:
        return int(read_variable(self))

    def __float__(self) -> float:
        return float(read_variable(self))

    def __complex__(self) -> complex:
        return complex(read_variable(self))  # type: ignore[call-overload, no-any-return]

    def _refuse_in_place(self, other: TensorLike) -> NoReturn:
        raise RuntimeError(
            "`variable += x` and its kin would replace the variable by a tensor; "
            "use `variable.assign_add(x)`, or write `variable = variable + x`"
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse_in_place

    def __getstate__(self) -> _Pickled:
        with eagerly():
            attributes = {**vars(self), "type": self.shape}
            return read_variable(self), self._trainable, attributes

    def __setstate__(self, state: _Pickled) -> None:
        value, self._trainable, attributes = state
        vars(self).update(attributes, type=TensorType(value.dtype, dims_of(attributes["type"])))
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self),), self.__getstate__()

    def __repr__(self) -> str:
        head = f"<tf.Variable {self.name!r} shape={self.shape} dtype={self.dtype.name}"
        if current_trace() or self._value is None:
            return f"{head}>"
        return f"{head}, numpy={repr(self._value).partition('numpy=')[2]}"


def _blank(cls: type[Variable]) -> Variable:
    """A variable for a pickle to fill in."""
    return VariableBase.__new__(cls)
