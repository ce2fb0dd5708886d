"""Hashes that tell graphs, and versions of this package, apart from one process to the next."""

import dataclasses
import enum
import functools
import hashlib
import os
import sys
from collections.abc import Hashable
from typing import NamedTuple

import llvmlite
import numpy as np

import tapeflow._src._native as _native
from tapeflow._src.compiler.passes.matching import may_fuse
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.protocols import CompileScope
from tapeflow._src.ir.symbolic_sizes import Scope, SymbolicSize
from tapeflow._src.ir.trace import IMPORTED_AT, PACKAGE
from tapeflow._src.ir.types import ListType, TensorType
from tapeflow._src.primitives.constants import Frozen
from tapeflow._src.primitives.effects import Effect

_SMALL_CONSTANT = 256  # Bytes.
_OURS = "tapeflow._src."
_primitive_names: dict[Primitive, str] = {}


class NotPortableError(Exception):
    """A value has no meaning in another process, as a user's object has none."""


@functools.cache
def code_version() -> str | None:
    """A hash of the code that compiles. None if the files may not be the ones that are running."""
    sources = []
    for folder, inner, names in os.walk(os.path.join(PACKAGE, "_src")):
        inner[:] = [name for name in inner if name != "__pycache__"]
        sources += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    digest = hashlib.sha256(f"{sys.version} {np.__version__} {llvmlite.__version__}".encode())
    try:
        for path in [*sorted(sources), _native.__file__]:
            with open(path, "rb", buffering=0) as file:
                data = file.read()
                if os.fstat(file.fileno()).st_ctime >= IMPORTED_AT:
                    return None
            digest.update(f"{os.path.basename(path)} {len(data)}".encode() + data)
    except OSError:
        return None
    return digest.hexdigest() if sources else None


def primitive_name(primitive: Primitive) -> str:
    """The module and the variable that hold one of this package's primitives."""
    if primitive not in _primitive_names:
        # Modules are listed as their imports end, so the one that defines it comes first.
        for name, module in sys.modules.copy().items():
            for variable, value in vars(module).copy().items() if name.startswith(_OURS) else ():
                if isinstance(value, Primitive):
                    _primitive_names.setdefault(value, f"{name}:{variable}")
    if primitive not in _primitive_names:
        raise NotPortableError(primitive.name)
    return _primitive_names[primitive]


class Fingerprint(NamedTuple):
    """Graphs with one `digest` compile to one program, but for what that takes from `bound`."""

    digest: str
    # What a program refers to and does not copy: large constants, and the parameters of effects.
    # The compiler never reads those parameters, which hold messages, origins and callbacks.
    bound: list[object]
    scope: Scope | None  # Of its symbolic sizes, which the digest spells in that scope's unknowns.


class _Speller:
    """Writes a graph as numbers, most of which stand for the texts of values."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self.bound: list[object] = []
        self.scope: Scope | None = None
        self._places: dict[int, int] = {}  # In `bound`, by id.
        self._numbers: dict[int, int] = {}  # In `texts`, by the id of a value that the graph holds.
        self._scopes: dict[CompileScope, int] = {}
        self._kinds: dict[Hashable, int] = {}

    def graph(self, graph: Graph) -> str:
        values = {x: i for i, x in enumerate(graph.inputs)}
        words, kinds = [self._number(x.type) for x in graph.inputs], self._kinds
        for node in graph.nodes:
            results, origin = node.outputs, node.origin
            key: tuple[Hashable, ...]
            key = node.primitive, id(node.params), node.effectful, *[y.type for y in results]
            if origin:  # This is all that the compiler reads of it.
                key += bool(origin.line), origin.scope
            if (kind := kinds.get(key)) is None:
                kind = kinds[key] = self._intern(self._kind(node))
            words.append(~kind)
            for x in node.inputs:
                words.append(values[x])
            for y in results:
                values[y] = len(values)
        outputs = [values[y] for y in graph.outputs]
        return f"graph({words}, {outputs}, {self._text(graph.options)})"

    def _intern(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def _number(self, value: object) -> int:
        if (number := self._numbers.get(id(value))) is None:
            number = self._numbers[id(value)] = self._intern(self._text(value))
        return number

    def _bind(self, value: object) -> str:
        if id(value) not in self._places:
            self._places[id(value)] = len(self.bound)
            self.bound.append(value)
        return f"bound({self._places[id(value)]})"

    def _kind(self, node: Node) -> str:
        """A node, but for its inputs."""
        is_effect, origin = isinstance(node.primitive, Effect), node.origin
        params = self._bind(node.params) if is_effect else self._number(node.params)
        results = [self._number(y.type) for y in node.outputs]
        text = f"{self._number(node.primitive)} {params} {node.effectful} {results}"
        if origin and (scope := origin.scope) is not None:
            text += f" scope {self._scopes.setdefault(scope, len(self._scopes))} {may_fuse(scope)}"
        return f"{text} {origin and bool(origin.line)}"

    def _text(self, value: object) -> str:
        if value is None or type(value) in (int, bool, str, bytes, range):
            return repr(value)
        match value:
            case tuple() | list():
                return f"{type(value).__name__}({', '.join(map(self._text, value))})"
            case Frozen():
                return self._constant(value)
            case float() | complex() | np.generic():
                return f"{type(value).__name__}({np.asarray(value).tobytes().hex()})"
            case SymbolicSize() if self.scope in (None, value.scope):
                self.scope = value.scope
                return f"size{value.terms}"
            case DType():
                return value.name
            case ListType():
                return f"list{self._text((value.item, value.contents, value.room))}"
            case TensorType() if value.concrete:
                return f"{value.dtype.name} {self._text(value.dims)}"
            case TensorType() if value.dims is None:
                return value.dtype.name + " of any shape"
            case Primitive():
                return primitive_name(value)
            case Graph():
                return self.graph(value)
        return self._record(value)

    def _record(self, value: object) -> str:
        kind = type(value)
        if kind.__module__.partition(".")[0] == "tapeflow":
            if isinstance(value, enum.Enum):
                return f"{kind.__name__}.{value.name}"
            if dataclasses.is_dataclass(value) and isinstance(value, Hashable):
                fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
                return f"{kind.__name__} {self._text(fields)}"
        raise NotPortableError(kind.__name__)

    def _constant(self, value: Frozen) -> str:
        array = value.array
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        if len(data) <= _SMALL_CONSTANT:
            return f"constant({self._number(value.type)}, {data.hex()})"
        digest = hashlib.sha256(data).hexdigest()
        return f"constant({self._number(value.type)}, {self._bind(array)}, {digest})"


def fingerprint(graph: Graph) -> Fingerprint | None:
    """None if the graph holds something that only this process knows."""
    speller = _Speller()
    try:
        text = speller.graph(graph)
    except NotPortableError:
        return None
    digest = hashlib.sha256(f"{text} {list(speller.texts)}".encode()).hexdigest()
    return Fingerprint(digest, speller.bound, speller.scope)
