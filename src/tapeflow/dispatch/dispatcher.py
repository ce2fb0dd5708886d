"""The slow paths of the native dispatch cache: unusual arguments, and misses."""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tapeflow._native as _native
from tapeflow._native import Cell, Dispatcher, Routine
from tapeflow.core import arrays, dtypes, nest
from tapeflow.core.cache import remember
from tapeflow.core.frame import Frame, reject
from tapeflow.core.graph import Options, Symbol
from tapeflow.core.shapes import TensorShape, TensorSpec
from tapeflow.core.tensor import Tensor, TensorType
from tapeflow.dispatch.convert import Literal, converters, default_dtype
from tapeflow.dispatch.tracing import Traced
from tapeflow.primitives.constants import Frozen

_SIGNATURE_LIMIT = 1024  # For each op or function.
_BY_VALUE = (bool, int, str, bytes, range, frozenset, enum.Enum, np.dtype, TensorShape, TensorSpec)


class Role(enum.IntEnum):
    """How a parameter's value is treated. Mirrors the enum in native/dispatcher.cpp."""

    STATIC = 0
    OPERAND = 1
    OPERANDS = 2
    NEST = 3


class ByIdentity:
    """A key for an object that does not keep it alive, and equals no other once it is gone."""

    def __init__(self, target: Any) -> None:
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


def static_key(value: Any) -> Any:
    """What a static argument counts as: Python values go by value, and objects by identity."""
    if value is None or isinstance(value, _BY_VALUE):
        return type(value), value
    if isinstance(value, float | complex):
        return type(value), repr(value)  # Tells -0.0 from 0.0, and finds NaN again.
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return type(value), Frozen(np.array(value))
    if hasattr(value, "__self__") and hasattr(value, "__func__"):
        return ByIdentity(value.__self__), ByIdentity(value.__func__)
    return ByIdentity(value)


def _describe(value: Any, role: int) -> tuple[Any, Tensor | None, Any, Any]:
    """Answers the native walker with (key, input tensor, children, function to rebuild them)."""
    if isinstance(value, Symbol) or (isinstance(value, Cell) and value._value is None):
        reject(value)
    if role in (Role.OPERAND, Role.OPERANDS):
        if type(value) in converters and type(value) is not list:
            return "converted", None, [converters[type(value)](value, None)], lambda xs: xs[0]
        if not (isinstance(value, list | tuple) and type(value) not in (list, tuple)):
            array, default = arrays.read(value)
            return default, arrays.from_numpy(array), None, None
        return type(value), None, list(value), tuple
    if role == Role.NEST and isinstance(value, np.ndarray | np.generic):
        return None, arrays.from_numpy(np.asarray(value)), None, None
    if nest.is_nested(value):
        leaves, structure = nest.split(value)
        return structure, None, leaves, structure.unflatten
    return static_key(value), None, None, None


def _template(traced: Traced) -> Any:
    """How native code is to arrange the outputs: by a nest of their positions where it can."""

    def plain(value: Any) -> bool:
        return all(map(plain, value)) if type(value) in (list, tuple) else not nest.is_nested(value)

    positions = traced.pack(range(len(traced.graph.outputs)))
    return positions if plain(positions) else traced.pack


def _miss(
    dispatcher: Dispatcher, signature: Any, values: tuple[Any, ...], names: tuple[str, ...]
) -> tuple[Any, ...]:
    """Traces a call with a new signature, and caches what native code needs to repeat it."""
    with Frame() as frame:

        def replace(tensor: Tensor, original: Any) -> Any:
            symbol = frame.placeholder(tensor.type)
            is_tensor = isinstance(original, Tensor | Cell)
            return symbol if is_tensor else Literal(symbol, default_dtype(original))

        values = dispatcher.substitute(replace, values, names)
        args, kwargs = split_arguments(values, names)
        traced = Traced.of(frame, dispatcher.staged(*args, **kwargs))
    traced.graph.options = getattr(dispatcher, "options", Options)()
    entry = Routine(traced.graph), tuple(traced.captures), tuple(traced.writes), _template(traced)
    return remember(dispatcher.cache, signature, entry, _SIGNATURE_LIMIT)


def split_arguments(values: Sequence[Any], names: Sequence[str]) -> tuple[Sequence[Any], Any]:
    count = len(values) - len(names)
    return values[:count], dict(zip(names, values[count:], strict=True))


_native.hooks.update(
    describe=_describe,
    miss=_miss,
    float_type=TensorType(dtypes.float64, ()),
    int_type=TensorType(dtypes.int64, ()),
)
