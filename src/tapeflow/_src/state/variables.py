"""Variables."""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase, current_trace, placed
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.lifting import lift
from tapeflow._src.dispatch.scopes import init_scope, inside_function
from tapeflow._src.dispatch.state import read_variable, write_variable
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.shapes import TensorShape, dims_of
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array import scatter
from tapeflow._src.ops.array.indexing import gather
from tapeflow._src.ops.array.slicing import getitem
from tapeflow._src.runtime.tensor import Reference
from tapeflow._src.state import updates
from tapeflow._src.util.errors import OutOfRangeError, UnimplementedError


class VariableSynchronization(enum.Enum):
    """When the copies of a distributed variable are brought into agreement."""

    AUTO = 0
    NONE = 1
    ON_WRITE = 2
    ON_READ = 3


class VariableAggregation(enum.Enum):
    """How the values that several replicas assign to a distributed variable are combined."""

    NONE = 0
    SUM = 1
    MEAN = 2
    ONLY_FIRST_REPLICA = 3


def _scatter_method(how: str) -> Callable[..., "Variable"]:
    def method(
        self: "Variable", sparse_delta: Any, use_locking: bool = False, name: Any = None
    ) -> "Variable":
        if not isinstance(sparse_delta, IndexedSlices):
            raise TypeError(f"expected IndexedSlices, got a {type(sparse_delta).__name__}")
        return updates.scatter_rows(self, sparse_delta.indices, sparse_delta.values, how)

    method.__name__ = f"scatter_{how}"
    method.__doc__ = f"Combines the rows in an IndexedSlices with the variable's, by {how}."
    return method


def _scatter_nd_method(how: str) -> Callable[..., "Variable"]:
    combine = updates.updating(getattr(scatter, f"tensor_scatter_nd_{how}"))

    def method(self: "Variable", indices: Any, updates: Any, name: Any = None) -> "Variable":
        return combine(self, indices, updates)

    method.__name__ = f"scatter_nd_{how}"
    method.__doc__ = f"Combines `updates` with the slices at the coordinates `indices`, by {how}."
    return method


class Variable(VariableBase):
    """A tensor that can be assigned. Tapes watch the trainable ones by themselves.

    `initial_value` is a value or a function that returns one. Inside `tf.function` it is computed
    once, while tracing. The shape is fixed, except for sizes that `shape` gives as None.
    `constraint` is a function that optimizers apply to the variable after each step.
    `validate_shape` and `caching_device` are hints that change nothing.
    """

    __array_priority__ = 100

    def __init__(
        self,
        initial_value: Any = None,
        trainable: bool | None = None,
        validate_shape: bool = True,
        caching_device: Any = None,
        name: str | None = None,
        variable_def: Any = None,
        dtype: Any = None,
        import_scope: Any = None,
        constraint: Callable[[Tensor], Tensor] | None = None,
        synchronization: Any = VariableSynchronization.AUTO,
        aggregation: Any = VariableAggregation.NONE,
        shape: Any = None,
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
        dtype = None if dtype is None else dtypes.as_dtype(dtype)
        if inside_function() and isinstance(initial_value, list | tuple):
            initial_value = to_tensor(initial_value, dtype)  # It may hold traced tensors.

        def first_value() -> Tensor:
            given = initial_value() if callable(initial_value) else initial_value
            return to_tensor(lift(given), dtype)

        with init_scope():
            if graph := current_trace():
                graph.declare(self, first_value, name)
            else:
                self._value = placed(first_value())
                self.type, self.name = self._value.type, f"{current_prefix()}{name or 'Variable'}:0"
        if shape is not None:
            self.shape.assert_is_compatible_with(shape)
            self.type = TensorType(self.dtype, dims_of(shape))
        if inside_function():
            current_trace().created.append(self)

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
        """Returns `shape`."""
        return self.shape

    def set_shape(self, shape: Any) -> None:
        """Adds to what is known of the shape, which all later values must then have."""
        if self._value is not None:
            self._value.shape.assert_is_compatible_with(shape)
        self.type = TensorType(self.dtype, dims_of(self.shape.merge_with(shape)))

    def read_value(self) -> Tensor:
        """Returns the present value, which later assignments do not change."""
        return read_variable(self)

    value = read_value

    def numpy(self) -> Any:
        """Returns a copy of the present value, for NumPy."""
        return read_variable(self).numpy()

    def ref(self) -> Reference:
        """Returns a stand-in that sets and dicts can hold."""
        return Reference(self)

    def sparse_read(self, indices: Any, name: Any = None) -> Tensor:
        """Returns the rows at `indices`."""
        return gather(self, indices)

    def gather_nd(self, indices: Any, name: Any = None) -> Tensor:
        """Returns the slices at the coordinates in the last axis of `indices`."""
        return scatter.gather_nd(self, indices)

    def assign(
        self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Sets the value. Returns the variable, or None without `read_value`."""
        if type(value) is not Tensor or value.type is not self.type:
            value = updates.fitted(value, self.type.dtype, self.type.dims)
        result = write_variable(self, value)
        return result if read_value or result is not self else None

    def assign_add(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Adds `delta`, which has the variable's shape."""
        return self.assign(updates.assign_add(self, delta), read_value=read_value)

    def assign_sub(
        self, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        """Subtracts `delta`, which has the variable's shape."""
        return self.assign(updates.assign_sub(self, delta), read_value=read_value)

    scatter_update, scatter_add, scatter_sub, scatter_mul, scatter_div, scatter_min, scatter_max = (
        map(_scatter_method, ("update", "add", "sub", "mul", "div", "min", "max"))
    )
    scatter_nd_update, scatter_nd_add, scatter_nd_sub, scatter_nd_min, scatter_nd_max = map(
        _scatter_nd_method, ("update", "add", "sub", "min", "max")
    )

    def batch_scatter_update(
        self, sparse_delta: Any, use_locking: bool = False, name: Any = None
    ) -> Any:
        """Like `scatter_update`, where all but the last axis of the indices are batch axes."""
        return self.assign(updates.batched_rows(self, sparse_delta.indices, sparse_delta.values))

    def count_up_to(self, limit: int) -> Tensor:
        """Adds one and returns the value before, which must be below `limit`."""
        before = read_variable(self)
        if before >= limit:
            raise OutOfRangeError(f"{self.name} has reached its limit of {limit}")
        self.assign(before + 1)
        return before

    def __getitem__(self, key: Any) -> Tensor:
        """Returns a part of the value. Its `assign` method writes to that part."""
        part = getitem(self, key)
        updates.make_assignable(part, self, key)
        return part

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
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

    def _refuse_in_place(self, other: Any) -> Any:
        raise RuntimeError(
            "`variable += x` and its kin would replace the variable by a tensor; "
            "use `variable.assign_add(x)`, or write `variable = variable + x`"
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse_in_place

    def __getstate__(self) -> tuple[Any, ...]:
        with eagerly():
            attributes = {**vars(self), "type": self.shape}
            return read_variable(self), self._trainable, attributes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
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
    return VariableBase.__new__(cls)
