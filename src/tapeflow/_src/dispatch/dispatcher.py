"""The slow paths of the native dispatch cache: unusual arguments, and misses."""

import contextlib
import enum
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from tapeflow._src._native import Dispatcher, VariableBase, current_trace
from tapeflow._src.dispatch.aliases import SupportsTensor
from tapeflow._src.dispatch.cache_entries import Entry, Family, store, store_for_family
from tapeflow._src.dispatch.convert import (
    Literal,
    Operand,
    default_dtype,
    holds_tensor,
    is_wrapper,
    stands_for_tensor,
    to_tensor,
)
from tapeflow._src.dispatch.tracing import Traced, trace_function
from tapeflow._src.ir import arrays
from tapeflow._src.ir.composites import CompositeTensor, describe_composite
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.trace import Trace, active_trace, eagerly, reject
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives.constants import Frozen
from tapeflow._src.util import nest

_BY_VALUE = (bool, int, str, bytes, enum.Enum)
_OURS = Tensor | VariableBase | TensorShape | np.ndarray | np.generic | str | bytes
_MOST_SIZES = 128  # More integers than the paddings of any tensor are data.


class Role(enum.IntEnum):
    """How a parameter's value is treated. Mirrors the enum in native/dispatch/arguments.h."""

    STATIC = 0
    OPERAND = 1
    OPERANDS = 2
    NEST = 3
    LEAVES = 4
    INSTANCE = 5
    SIZES = 6


class ByIdentity:
    """A key for an object that does not keep it alive, and equals no other once it is gone."""

    def __init__(self, target: object) -> None:
        self._id = id(target)
        try:
            self.target: Callable[[], Any] = weakref.ref(target)
        except TypeError:
            self.target = lambda: target

    def __eq__(self, other: object) -> bool:
        alive = self.target()
        return isinstance(other, ByIdentity) and alive is not None and alive is other.target()

    def __hash__(self) -> int:
        return self._id


def is_array_like(value: object) -> bool:
    """Whether a value is another library's array, such as a pandas table or an `array.array`."""
    return not isinstance(value, _OURS) and not stands_for_tensor(value) and arrays.has_data(value)


def _elements(value: object) -> Hashable:
    """A key for the elements of an array-like, or of a list."""
    import hashlib  # It is slow to import.

    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None  # Nor can an op read it, so it serves as an object only.
    if array.dtype.hasobject:
        return array.shape, *map(static_key, array.ravel().tolist())
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _contents(value: Any) -> Hashable:
    """What an array-like holds now: its elements, and the labels that a pandas object has."""
    parts = [value]
    if hasattr(type(value), "keys"):
        labels = value.keys(), getattr(value, "index", None)
        parts += [x if arrays.has_data(x) else list(x) for x in labels if isinstance(x, Iterable)]
    return tuple(map(_elements, parts))


def _conversion(wrapper: SupportsTensor) -> Hashable:
    """How a wrapper becomes a tensor now: by which ops, and from which tensors and variables."""
    try:
        traced = trace_function(lambda: to_tensor(wrapper), [])
    except (TypeError, ValueError):
        return None  # It serves as an object only.
    return traced.graph.structure, *(source.serial for source in traced.captures)


def static_key(value: object) -> tuple[Any, ...] | ByIdentity:
    """What a static argument counts as: Python values go by value, and objects by identity.

    An array-like or a wrapper may be used as an object and as data, so it counts as both.
    """
    if value is None or isinstance(value, _BY_VALUE):
        return type(value), value
    if isinstance(value, float | complex):
        return type(value), repr(value)  # Tells -0.0 from 0.0, and finds NaN again.
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return type(value), Frozen(np.array(value))
    if isinstance(value, types.MethodType):
        return ByIdentity(value.__self__), ByIdentity(value.__func__)
    if isinstance(value, slice):
        return slice, *map(static_key, (value.start, value.stop, value.step))
    if isinstance(value, set | frozenset):
        return type(value), frozenset(map(static_key, value))
    if is_wrapper(value):
        return _object_key(value), _conversion(value)
    return (_object_key(value), _contents(value)) if is_array_like(value) else _object_key(value)


def _object_key(value: object) -> tuple[Any, ...] | ByIdentity:
    if type(value).__eq__ is not object.__eq__:
        with contextlib.suppress(TypeError, ValueError):  # What can change has no hash.
            return type(value), hash(value), value
    return ByIdentity(value)


# An argument's key in the signature, and then either the tensor that it gives the program, or its
# children and a function that rebuilds it from them.
Description = tuple[Hashable, Tensor | None, list[Any] | None, Callable[[Any], Any] | None]


def describe_argument(value: Any, role: int) -> Description:
    """Reads an argument that the native walker does not know."""
    if isinstance(value, Symbol) or (isinstance(value, VariableBase) and value._value is None):
        reject(value)
    if isinstance(value, CompositeTensor):
        return describe_composite(value)
    if role in (Role.OPERAND, Role.OPERANDS) or (role == Role.LEAVES and not nest.is_nested(value)):
        return _describe_operand(value)
    if role == Role.NEST and isinstance(value, np.ndarray | np.generic):
        return None, arrays.from_numpy(np.asarray(value)), None, None
    if role == Role.SIZES and (numbers := _plain_sizes(value)) is not None:
        return _in_place_of_it(numbers)
    if type(value) is TensorShape:
        return (TensorShape, value._sizes), None, None, None
    leaves, structure = nest.split(value, expand_composites=role == Role.NEST)
    if not structure.is_leaf():
        return structure, None, leaves, structure.unflatten
    if role in (Role.STATIC, Role.SIZES) and (data := _static_data(value)) is not value:
        return _in_place_of_it(data)
    return static_key(value), None, None, None


def _plain_sizes(value: object) -> int | list[int] | None:
    """A shape or a size in another form, as Python's ints."""
    if isinstance(value, TensorShape):
        return value.as_list() if value.is_fully_defined() else None
    if not isinstance(value, Tensor | np.ndarray | np.integer):
        return None
    array = np.asarray(value)
    return array.tolist() if array.dtype.kind in "iu" and array.size <= _MOST_SIZES else None


def _in_place_of_it(replacement: object) -> Description:
    return "converted", None, [replacement], operator.itemgetter(0)


def _describe_operand(value: Any) -> Description:
    is_subclass = type(value) not in (list, tuple) and isinstance(value, list | tuple)
    if is_subclass and not is_wrapper(value):
        return "sequence", None, list(value), tuple
    try:
        if holds_tensor(value):
            return _in_place_of_it(_converted(value))
        array, default = arrays.read(value)
    except (TypeError, ValueError):
        # A key that equals no other makes the call miss. Its Python code then raises the error,
        # unless it has a use for the value, as an operator has for one with a reflected method.
        return object(), None, None, None
    return default, arrays.from_numpy(array), None, None


def _converted(value: Any) -> Any:
    """Nested lists, with a tensor for each item that stands for one."""
    if stands_for_tensor(value):
        # A miss walks the arguments again inside its trace, where nothing is to be staged yet.
        with eagerly() if current_trace() else contextlib.nullcontext():
            return to_tensor(value)
    if not isinstance(value, list | tuple):
        return value
    return [_converted(item) for item in value]


def _static_data(value: object) -> object:
    """What an op reads from a static argument that may change while it stays the same object."""
    if isinstance(value, type):  # `np.int32` has the protocols of its instances, and no data
        return value
    if is_wrapper(value):
        return _converted(value)
    if is_array_like(value):
        return np.array(value)
    if not isinstance(value, Tensor | VariableBase | np.ndarray) and (
        isinstance(_object_key(value), ByIdentity)
    ):
        if isinstance(value, Sequence):
            return list(value)
        if isinstance(value, SupportsIndex) and value is not UNKNOWN:
            return operator.index(value)
    return value


def with_placeholders(
    dispatcher: Dispatcher,
    values: tuple[Any, ...],
    names: tuple[str, ...],
    sizes: Sequence[int] | None = None,
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments of an eager call, with placeholders of the current trace for its inputs.

    `sizes` take the places of the sizes that `Dispatcher.family` finds.
    """
    trace, rest = active_trace(), iter(sizes or ())

    def resized(exact: TensorType) -> TensorType:
        if sizes is None or is_list(exact):
            return exact
        return TensorType(exact.dtype, tuple([n if n < 2 else next(rest) for n in exact.dims]))

    def replace(tensor: Tensor | int, original: Operand) -> Tensor | Literal | int:
        if isinstance(tensor, int):
            return next(rest) if tensor > 0 else -next(rest)
        symbol = trace.placeholder(resized(tensor.type))
        trace.arguments[symbol] = tensor
        is_tensor = isinstance(original, Tensor | VariableBase)
        return symbol if is_tensor else Literal(symbol, default_dtype(original))

    return split_arguments(dispatcher.substitute(replace, values, names, sizes is not None), names)


class DispatcherMethods(Dispatcher):
    """An op: a function that runs a cached program for each signature of its arguments."""

    def _miss(self, signature: Hashable, values: tuple[Any, ...], names: tuple[str, ...]) -> Entry:
        """Traces a call with a new signature, and caches what native code needs to repeat it."""

        def traced_at(sizes: Sequence[int] | None) -> tuple[Traced, list[object]]:
            with Trace() as trace:
                trace.shared = True
                args, kwargs = with_placeholders(self, values, names, sizes)
                traced = Traced.of(trace, self.staged(*args, **kwargs), expand_composites=True)
            # A variable that is an operand is an input. Any other counts by identity.
            return traced, [x for x in traced.captures if any(x is value for value in values)]

        entry = store_for_family(self, signature, Family.of(self, values, names), traced_at)
        return entry or store(self, signature, *traced_at(None))

    def __reduce__(self) -> str:
        """Pickles and copies an op as a Python function would be: by its name."""
        return str(vars(self).get("__qualname__"))

    def __repr__(self) -> str:
        name = vars(self).get("__name__")
        return f"<function {name}>" if name else object.__repr__(self)


def split_arguments(
    values: Sequence[Any], names: Sequence[str]
) -> tuple[Sequence[Any], dict[str, Any]]:
    count = len(values) - len(names)
    return values[:count], dict(zip(names, values[count:], strict=True))
