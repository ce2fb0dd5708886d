"""Making tensors of whatever users pass."""

from __future__ import annotations

import contextlib
from typing import TypeAlias, TypeGuard, TypeVar

from tapeflow._src._native import VariableBase, current_hooks
from tapeflow._src.dispatch import registered
from tapeflow._src.dispatch.aliases import DTypeLike, SupportsTensor, TensorLike
from tapeflow._src.dispatch.state import read_variable
from tapeflow._src.ir import arrays, dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import cast, identity
from tapeflow._src.util.errors import DTypeError


class Literal:
    """A Python number, list or NumPy array that an eager op takes as a run-time input.

    Like the value it stands for, it has no dtype until it meets a tensor or is converted.
    """

    def __init__(self, tensor: Tensor, default: DType) -> None:
        self.tensor, self.default = tensor, default


Operand: TypeAlias = TensorLike | Literal
_Value = TypeVar("_Value")
_NUMBERS = frozenset({float, int, bool})


class ConversionError(DTypeError, ValueError):
    """A tensor was asked to have another dtype."""


def is_wrapper(value: object) -> TypeGuard[SupportsTensor]:
    """Whether a value is no tensor or variable, but makes a tensor with `__tf_tensor__` or with a
    registered function."""
    if isinstance(value, (Tensor, VariableBase)):
        return False
    if hasattr(type(value), "__tf_tensor__"):
        return True
    return bool(registered.conversions and registered.functions_for(value))


def _made_by(wrapper: SupportsTensor, dtype: DType | None) -> TensorLike:
    for function in registered.functions_for(wrapper):
        if (made := function(wrapper, dtype=dtype, name=None, as_ref=False)) is not NotImplemented:
            return made
    if hasattr(type(wrapper), "__tf_tensor__"):
        return wrapper.__tf_tensor__(dtype, None)
    return constant(arrays.to_array(wrapper, dtype))


def _unwrap(wrapper: SupportsTensor, dtype: DType | None, hint: DType | None) -> Tensor:
    if dtype is None and hint is not None:
        with contextlib.suppress(TypeError, ValueError):
            return _unwrap(wrapper, hint, None)
    made = _made_by(wrapper, dtype)
    if is_wrapper(made) and type(made) is type(wrapper):
        raise TypeError(f"{type(wrapper).__name__}.__tf_tensor__ must return a tensor")
    return to_tensor(made, dtype)


def unwrapped(value: _Value) -> _Value | Tensor:
    """The tensor of a wrapper. Anything else stays as it is."""
    return to_tensor(value) if is_wrapper(value) else value


def wrapped_source(value: object) -> object:
    """The variable or tensor that a wrapper hands on unchanged. Anything else stays as it is.

    A derivative has to be taken in that, since each conversion of the wrapper is a new tensor.
    """
    if not is_wrapper(value):
        return value
    with Trace() as trace:
        trace.capture(to_tensor(value))
        sources = [source for source, _ in trace.captures.values()]
        unchanged = all(node.primitive is identity for node in trace.nodes)
    return sources[0] if unchanged and len(sources) == 1 else value


def stands_for_tensor(value: object) -> bool:
    """Whether a value becomes a tensor by running ops, which tapes have to see."""
    return isinstance(value, IndexedSlices) or is_wrapper(value)


def holds_tensor(value: Operand) -> bool:
    """Whether a value, or an item of nested lists, is more than plain data."""
    return _first_tensor(value) is not None


def _first_tensor(value: Operand) -> Operand | None:
    """The first item in nested lists that is more than plain data, or None."""
    if type(value) not in (list, tuple) and (
        isinstance(value, (Tensor, VariableBase, Literal, SymbolicSize)) or stands_for_tensor(value)
    ):
        return value
    if not isinstance(value, (list, tuple)) or _NUMBERS.issuperset(map(type, value)):
        return None
    return next((found for item in value if (found := _first_tensor(item)) is not None), None)


def default_dtype(value: Operand) -> DType:
    """The dtype that `value` gets when none is asked for."""
    found = _first_tensor(value)
    if found is None:
        return arrays.read(value)[1]
    if isinstance(found, Tensor | VariableBase):
        return found.type.dtype
    if isinstance(found, IndexedSlices):
        return found.dtype
    if isinstance(found, SymbolicSize):
        return dtypes.int32 if dtypes.int32.min <= found <= dtypes.int32.max else dtypes.int64
    return found.default if isinstance(found, Literal) else to_tensor(found).dtype


def to_tensor(value: Operand, dtype: DType | None = None, hint: DType | None = None) -> Tensor:
    """Converts to `dtype`, or else to `hint` if the value is plain data that allows it."""
    if isinstance(value, VariableBase):
        value = read_variable(value)
    if isinstance(value, Tensor):
        if dtype is not None and value.dtype is not dtype:
            raise ConversionError(f"expected a tensor of dtype {dtype.name}, got {value.type}")
        return value
    if is_wrapper(value):
        return _unwrap(value, dtype, hint)
    if dtype is None and hint is not None and not _has_dtype(value):
        dtype = hint if arrays.converts(default_dtype(value), hint) else None
    if isinstance(value, Literal):
        dtype = dtype or value.default
        # A Python float arrives wider than its default. NumPy's floats may become any real dtype.
        is_numpy_float = value.default.is_floating and value.tensor.dtype is value.default
        allowed = arrays.converts(value.default, dtype) or (is_numpy_float and dtype.kind in "biu")
        if value.tensor.type.size and not allowed:
            raise DTypeError(f"cannot convert {value.default.name} data to dtype {dtype.name}")
        return cast(value.tensor, dtype)
    if isinstance(value, SymbolicSize):
        return constant(value, dtype or default_dtype(value))
    if isinstance(value, list | tuple):
        if _first_tensor(value) is not None:
            return current_hooks().stack(to_tensors(*value, dtype=dtype))
    elif isinstance(value, IndexedSlices):
        return to_tensor(current_hooks().densify(value), dtype)
    return constant(arrays.to_array(value, dtype))


def _has_dtype(value: Operand) -> bool:
    if isinstance(value, Tensor | VariableBase) or stands_for_tensor(value):
        return True
    return isinstance(value, list | tuple) and holds_tensor(value) and any(map(_has_dtype, value))


def to_tensors(*values: Operand, dtype: DType | None = None) -> list[Tensor]:
    """Converts operands that must share a dtype. Plain data takes that of the tensors."""
    if dtype is None and values and isinstance(values[0], Tensor):
        dtype = values[0].dtype
        alike = [x for x in values if isinstance(x, Tensor) and x.dtype is dtype]
        if len(alike) == len(values):
            return alike
    elif dtype is None:
        typed = next((value for value in values if _has_dtype(value)), None)
        if typed is not None:
            dtype = (
                to_tensor(typed).dtype if isinstance(typed, list | tuple) else default_dtype(typed)
            )
        else:
            dtype = default_dtype(values[0])
            for other in map(default_dtype, values[1:]):
                dtype = dtype if arrays.converts(other, dtype) else other
    return [to_tensor(value, dtype) for value in values]


def convert_to_tensor(
    value: TensorLike,
    dtype: DTypeLike | None = None,
    dtype_hint: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Makes a tensor of a value, as every op does with its operands.

    Python's floats become float32, and its ints int32, or int64 if they need it. NumPy data keeps
    its dtype. A tensor is never cast, and Python data only moves up the order bool, integer, float,
    complex.

    Args:
        value: A tensor, a variable, an IndexedSlices, an array, a number, a string, or nested lists
            of these. An object with the method `__tf_tensor__(dtype, name)` gives what that
            returns, and gradients flow through it.
        dtype: The dtype that the result must have.
        dtype_hint: The dtype to prefer if `dtype` is None and `value` is plain data that allows it.
        name: Ignored.

    Returns:
        `value` itself if it is a tensor, and otherwise a tensor with a copy of its data.

    Raises:
        TypeError: If the value cannot have that dtype.
        ValueError: If it is ragged, or holds something that is neither a number nor a string.

    Examples:
        >>> tf.convert_to_tensor([1, 2], dtype_hint=tf.float64)
        <tf.Tensor: shape=(2,), dtype=float64, numpy=array([1., 2.])>
    """
    if type(value) is Tensor and (dtype is None or dtype is value.dtype):
        return value
    if dtype_hint is None and (tensor := arrays.from_common(value, dtype)) is not None:
        return tensor
    dtype, hint = (None if d is None else dtypes.as_dtype(d) for d in (dtype, dtype_hint))
    return to_tensor(value, dtype, hint)
