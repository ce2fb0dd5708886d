"""The arguments of a traced function: binding them, keying them, and checking them."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import Nest
from tapeflow._src.dispatch.convert import ConversionError, Literal, to_tensor
from tapeflow._src.dispatch.dispatcher import Role, is_array_like, static_key
from tapeflow._src.ir import sizes
from tapeflow._src.ir.composites import described
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.specs import StructuredSpec
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.types import Tensor, TensorType, common_type, is_list
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError

Types = tuple[TensorType, ...]
Specs = Nest[TensorSpec | StructuredSpec]
InputSignature = tuple[Specs, ...]


class Leaf(NamedTuple):
    """One leaf of a call's arguments."""

    key: Hashable  # Two leaves with different keys need different traces.
    description: str


Summary = dict[str, Leaf]  # By place, such as "batch['x']".


def parameters_of(function: Callable[..., object], see_through: bool) -> inspect.Signature:
    """The signature of a function or, with `see_through`, of the one that it wraps."""
    try:
        return inspect.signature(function, follow_wrapped=see_through)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


class Arguments:
    """The arguments of one call by parameter name, as tensors and a key for everything else.

    With `specs`, a TensorSpec among them stands for a tensor.
    """

    def __init__(self, named: Mapping[str, object], specs: bool = False) -> None:
        leaves, self.structure = nest.split(dict(named), expand_composites=True)
        data = Literal | np.ndarray | np.generic
        self.leaves = [to_tensor(x) if isinstance(x, data) else x for x in leaves]
        kinds = (Tensor, TensorSpec) if specs else Tensor
        self.is_input = [isinstance(x, kinds) for x in self.leaves]
        self.inputs: list[Any] = [x for x in self.leaves if isinstance(x, kinds)]
        self.types: Types = tuple(x.type for x in self.inputs)
        statics = (None if isinstance(x, kinds) else static_key(x) for x in self.leaves)
        self.key = self.structure, *statics

    def with_inputs(self, inputs: Sequence[Tensor | TensorSpec]) -> dict[str, Any]:
        """The arguments by name, with other values in place of the tensors."""
        rest, pairs = iter(inputs), zip(self.leaves, self.is_input, strict=True)
        named: dict[str, Any] = self.structure.unflatten([next(rest) if i else x for x, i in pairs])
        return named

    @property
    def spec_names(self) -> tuple[str | None, ...]:
        """For each input, its name if it is a spec that has one."""
        return tuple(x.name if isinstance(x, TensorSpec) else None for x in self.inputs)

    def summary(self) -> Summary:
        """Describes each leaf, for the warning about retracing. The result holds no tensors."""
        found = {}
        for path, x, key in zip(self.structure.paths(), self.leaves, self.key[1:], strict=True):
            plain = x is None or isinstance(x, int | float | str)
            text = repr(x)[:40] if plain else f"a {type(x).__name__} at {id(x):#x}"
            if is_array_like(x):
                text += ", whose contents count too"
            place = path[0] + "".join(f"[{step!r}]" for step in path[1:])
            found[place] = Leaf(x.type, str(x.type)) if key is None else Leaf(key, text)
        return found


def _alike(left: Types, right: Types) -> bool:
    """Whether two signatures differ at most in shapes."""
    pairs = zip(left, right, strict=True)
    return all(a.dtype is b.dtype and is_list(a) == is_list(b) for a, b in pairs)


def covers(general: Types, exact: Types) -> bool:
    """Whether a specialization for the `general` types serves tensors of the `exact` ones."""
    pairs = zip(general, exact, strict=True)
    return _alike(general, exact) and all(common_type(a, b) is a for a, b in pairs)


def require_fit(symbolic: Types, chosen: Types, rivals: Sequence[Types]) -> None:
    """Puts guards on symbolic sizes: they fit the `chosen` types, and none of the `rivals`."""
    differences = _differences(symbolic, chosen) or []
    if [size for size in differences if type(size) is SymbolicSize and size == 0]:
        raise ShapeError("these sizes are known")  # So the work starts again, with their values.
    for rival in rivals:
        found = _differences(symbolic, rival)
        if found is not None and not sum(size * size for size in found):
            raise ShapeError("another trace is more exact")


def _differences(exact: Types, general: Types) -> list[int] | None:
    """How far each size is from the one that `general` has, or None if it cannot fit at all."""
    pairs = [(a.dims, b.dims) for a, b in zip(exact, general, strict=True) if b.dims is not None]
    if not _alike(exact, general) or any(len(a) != len(b) for a, b in pairs):
        return None
    return [m - n for a, b in pairs for m, n in zip(a, b, strict=True) if n is not sizes.UNKNOWN]


def vagueness(types: Types) -> tuple[int, int]:
    """Orders signatures, from the most exact."""
    ranked = [t.dims for t in types if t.dims is not None]
    return -len(ranked), sum(dims.count(sizes.UNKNOWN) for dims in ranked)


def relaxed(types: Types, seen: Sequence[Types]) -> Types:
    """The most exact types that cover `types`, and all in `seen` that differ only in shapes."""
    alike = [one for one in seen if _alike(one, types)]
    return tuple(
        functools.reduce(common_type, column) for column in zip(types, *alike, strict=True)
    )


def check_input_signature(input_signature: Sequence[Specs]) -> InputSignature:
    if not isinstance(input_signature, list | tuple):
        raise TypeError(f"input_signature must be a list or a tuple, not {input_signature!r}")
    for leaf in nest.flatten(input_signature):
        if not isinstance(leaf, TensorSpec | StructuredSpec):
            raise TypeError(f"input_signature may hold only TensorSpecs, in nests, not {leaf!r}")
    return tuple(input_signature)


def role_for(specs: Specs) -> Role:
    """How native code is to treat an argument: plain data given for a spec becomes an input."""
    if isinstance(specs, TensorSpec):
        return Role.OPERAND
    return Role.LEAVES if all(isinstance(x, TensorSpec) for x in nest.flatten(specs)) else Role.NEST


class _Deleted:
    def __repr__(self) -> str:
        return "<deleted object>"


_DELETED = _Deleted()


class Bound:
    """An argument that is no tensor, as a trace was made for it. It may be `weak`ly held."""

    def __init__(
        self, value: object, key: Hashable, weak: Mapping[int, weakref.ref[object]]
    ) -> None:
        self.key = key
        self._get: Callable[[], object] | None = weak.get(id(value))
        if inspect.ismethod(value) and id(value.__self__) in weak:
            self._get = weakref.WeakMethod(value)
        self._held = value if self._get is None else _DELETED

    @property
    def value(self) -> object:
        """The argument, or a stand-in if it no longer exists. The graph does not need it."""
        alive = None if self._get is None else self._get()
        return self._held if alive is None else alive

    def __repr__(self) -> str:
        return repr(self.value)


@dataclasses.dataclass
class Conformer:
    """Checks an argument of the function `name` against a nest of specs and `Bound` values.

    What is given for a spec is converted to a tensor of that type.
    """

    name: str

    def __call__(self, expected: object, value: object, place: str) -> object:
        if isinstance(expected, StructuredSpec):
            return self._composite(expected, value, place)
        wanted = nest.children(expected, expand_composites=True)
        if wanted is None:
            return self._leaf(expected, value, place)
        given = nest.children(value, expand_composites=True)
        if given is None or given.keys() != wanted.keys():
            raise self._mismatch(place, expected, "has another structure")
        if nest.flattens_itself(type(expected)) and _outermost(value) != _outermost(expected):
            raise self._mismatch(place, expected, "has another class or other metadata")
        items = {key: self(one, given[key], f"{place}[{key!r}]") for key, one in wanted.items()}
        return nest.like(expected, items, expand_composites=True)

    def _composite(self, expected: StructuredSpec, value: object, place: str) -> object:
        if isinstance(value, StructuredSpec) and expected.is_compatible_with(value):
            return expected
        try:
            return expected._conform(value)
        except (TypeError, ValueError):
            raise self._mismatch(place, expected, f"is {described(value)}") from None

    def _leaf(self, expected: object, value: Any, place: str) -> object:
        if not isinstance(expected, TensorSpec):
            key = expected.key if isinstance(expected, Bound) else static_key(expected)
            if static_key(value) != key:
                raise self._mismatch(place, expected, "is another value, or has changed")
            return value
        try:
            tensor = value if isinstance(value, TensorSpec) else to_tensor(value, expected.dtype)
        except (TypeError, ValueError) as error:
            raise self._mismatch(place, expected, f"does not convert: {error}") from None
        if not expected.is_compatible_with(tensor):
            raise self._mismatch(place, expected, f"is {tensor.type}")
        return tensor if isinstance(tensor, TensorSpec) else with_shape(tensor, expected.type.dims)

    def _mismatch(self, place: str, expected: object, problem: str) -> ConversionError:
        return ConversionError(
            f"argument `{place}` of {self.name} must match {expected!r}, but {problem}"
        )


def _outermost(container: object) -> object:
    return nest.split(container)[1].one_level()


def differences(before: Summary, after: Summary) -> Iterator[str]:
    """Says how two results of `Arguments.summary` differ."""
    missing = Leaf(None, "absent")
    for place in {**before, **after}:
        (old, was), (new, now) = before.get(place, missing), after.get(place, missing)
        if old != new:
            yield f"`{place}` was {was} and is now {now}"
