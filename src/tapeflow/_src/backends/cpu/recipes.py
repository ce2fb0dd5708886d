"""Programs as bytes.

A program is native, so what is written is the calls that made it. The format is a pickle in which
one function alone may be named. It makes the objects that `_made_of` lists, and no others.
"""

import functools
import importlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from tapeflow._src._native import Program, prepare_instruction
from tapeflow._src.backends.cpu import jit
from tapeflow._src.backends.cpu.fingerprints import Fingerprint, NotPortableError, primitive_name
from tapeflow._src.backends.cpu.instructions import HostCall
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.types import Contents, ListType, TensorType
from tapeflow._src.primitives.effects import Effect
from tapeflow._src.templates.patterns import Later, packed
from tapeflow._src.util.nest import is_named_tuple

_Made = TypeVar("_Made")
# What a recipe may call, by position.
_FUNCTIONS: list[Callable[..., object]] = [
    Program,
    prepare_instruction,
    from_numpy,
    str.format,
    packed,
]


class Notebook:
    """Remembers the calls that made native objects."""

    def __init__(self) -> None:
        self.calls: dict[int, tuple[object, Later]] = {}  # By the id of the object.

    def call(self, function: Callable[..., _Made], *arguments: object) -> _Made:
        made = function(*arguments)
        self.calls[id(made)] = made, Later(function, *arguments)
        return made


def _make(kind: str, *parts: object) -> NoReturn:
    raise NotImplementedError("this is only a name, for which a reader puts `_made_of`")


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, graph: Fingerprint, notebook: Notebook) -> None:
        super().__init__(file, protocol=5)
        self.scope, self.calls = graph.scope, notebook.calls
        self.places = {id(value): i for i, value in enumerate(graph.bound)}

    def reducer_override(self, value: object) -> Any:
        """Is asked about all but Python's numbers, strings and plain containers."""
        return NotImplemented if value is _make else (_make, self._parts(value))

    def _parts(self, value: object) -> tuple[object, ...]:
        if id(value) in self.places:
            return "bound", self.places[id(value)]
        if id(value) in self.calls:
            return "call", self.calls[id(value)][1]
        match value:
            case Later() if value.function in _FUNCTIONS:
                return "later", _FUNCTIONS.index(value.function), *value.arguments
            case SymbolicSize() if value.scope is self.scope:
                return "size", value.terms
            case ListType():
                return "list", value.item, value.contents.name, value.room
            case TensorType():
                return "type", value.dtype, value.dims
            case dtypes.DType():
                return "dtype", value.name
            case jit.Address():
                return "address", value.library, value.name
            case jit.Library():
                return "library", value.code, value.names
            case np.ndarray() | np.generic():
                data = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
                shape = value.shape if isinstance(value, np.ndarray) else None
                return "array", dtypes.as_dtype(value.dtype), shape, data
            case complex():
                return "complex", value.real, value.imag
            case Primitive():
                return "primitive", primitive_name(value)
            # The parameters of an effect are no part of the key, so they have to be bound.
            case HostCall() if (
                not isinstance(value.primitive, Effect) or id(value.params) in self.places
            ):
                return "host", value.primitive, value.params, value.types
            case tuple() if is_named_tuple(value):
                name = f"{type(value).__module__}:{type(value).__name__}"
                if _loaded(name) is type(value):
                    return "record", name, *value
        raise NotPortableError(type(value).__name__)


def _loaded(name: str) -> object:
    """A variable of one of this package's modules."""
    module, variable = name.split(":")
    found = importlib.import_module(module) if module.startswith("tapeflow._src.") else None
    return vars(found).get(variable) if found else None


def _array(dtype: dtypes.DType, shape: Sequence[int] | None, data: Any) -> np.ndarray | np.generic:
    flat = np.array(data, object) if dtype is dtypes.string else np.frombuffer(data, dtype.numpy)
    return flat[0] if shape is None else flat.reshape(shape)


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, graph: Fingerprint | None) -> None:
        super().__init__(io.BytesIO(data))
        self.graph = graph

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if (module, name) != (__name__, _make.__name__) or self.graph is None:
            raise pickle.UnpicklingError(f"a recipe may not name {module}.{name}")
        return functools.partial(_made_of, self.graph)


def _made_of(graph: Fingerprint, *parts: Any) -> object:
    match parts:
        case "later", number, *arguments:
            return Later(_FUNCTIONS[number], *arguments)
        case "size", terms if graph.scope:
            return graph.scope.size(terms)
        case "bound", place:
            return graph.bound[place]
        case "call", Later() as call:
            return call.function(*call.arguments)
        case "list", item, contents, room:
            return ListType(item, Contents[contents], room)
        case "primitive", name if isinstance(primitive := _loaded(name), Primitive):
            return primitive
        case "record", name, *fields:
            record = _loaded(name)
            if isinstance(record, type) and issubclass(record, tuple):
                return tuple.__new__(record, fields)
    return _PLAIN_KINDS[parts[0]](*parts[1:])


_PLAIN_KINDS: dict[str, Callable[..., object]] = {
    "type": TensorType,
    "dtype": dtypes.as_dtype,
    "address": jit.Address,
    "library": jit.link,
    "array": _array,
    "complex": complex,
    "host": HostCall,
}


def write(value: object, graph: Fingerprint, notebook: Notebook) -> bytes:
    """Raises NotPortableError if the value holds something that cannot be written."""
    file = io.BytesIO()
    _Writer(file, graph, notebook).dump(value)
    return file.getvalue()


def read(data: bytes, graph: Fingerprint | None = None) -> Any:
    """What `write` was given, for another graph of that digest. With none, only plain data."""
    return _Reader(data, graph).load()
