"""The decorator that turns a composition of primitives into an op."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from tapeflow._src._native import Dispatcher, VariableBase
from tapeflow._src.dispatch.convert import Literal, is_wrapper, to_tensor
from tapeflow._src.dispatch.dispatcher import Role, is_array_like, split_arguments
from tapeflow._src.dispatch.results import NotedCall, distinct, note_call
from tapeflow._src.dispatch.shape_rules import ShapeRule
from tapeflow._src.dispatch.state import read_if_variable
from tapeflow._src.ir.composites import first_composite
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Origin, Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import argument_value, partial_value
from tapeflow._src.ir.sizes import UNKNOWN, Dims
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.trace import Trace, active_trace, user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import DTypeError, ShapeError
from tapeflow._src.util.nest import flatten, is_named_tuple

Function = TypeVar("Function", bound=Callable[..., Any])
_PLAIN = {int, float, bool, str, type(None), SymbolicSize}
_TENSORS = Tensor, VariableBase
_STATIC = Role.STATIC, Role.SIZES


def op(
    *operands: str, sizes: Sequence[str] = (), shape: ShapeRule | None = None
) -> Callable[[Function], Function]:
    """Makes an op of a pure function, which is then written for known shapes only.

    `operands` names the parameters that take tensors, with a "*" before one that takes a list of
    them. The function must convert these with `to_tensor` before it looks at them. Every other
    parameter is static: a tensor passed there arrives as a Python value.

    Any size may be a SymbolicSize, so that one template serves many shapes. So may the bounds of
    slices among the operands, and the integers in the static parameters that `sizes` names.

    Eagerly, the op is one cached program and one tape entry. In a trace it stages its primitives,
    or one deferred node if a shape or a static value is not known yet. A call with a sparse or
    ragged argument is handed to that argument.

    The static shapes of a deferred call are proved from the function itself. `shape` is a rule for
    the calls where that fails, such as those with several unknown ranks.
    """
    roles = {name.lstrip("*"): Role.OPERANDS if "*" in name else Role.OPERAND for name in operands}
    roles |= dict.fromkeys(sizes, Role.SIZES)

    def decorate(function: Function) -> Function:
        code = function.__code__
        positional = [roles.get(name, Role.STATIC) for name in code.co_varnames[: code.co_argcount]]
        staged = _Staged(function, bytes([*positional, Role.STATIC]), roles, shape)
        dispatcher = Dispatcher(staged, staged.roles, dict(roles))
        return cast(Function, functools.update_wrapper(dispatcher, function))

    return decorate


def shortcut(wrapper: Function, inner: Any) -> Function:
    """`wrapper`, except that eager calls for which the op `inner` has a program run just that.

    The two must take the same arguments and agree on them. The wrapper's bytecode is then spared.
    """
    dispatcher = Dispatcher(wrapper, inner.staged.roles, dict(inner.staged.named), inner)
    return cast(Function, functools.update_wrapper(dispatcher, wrapper))


def _map_tensors(value: Any, static: bool, visit: Callable[[Any, bool], Any]) -> Any:
    """Rebuilds an argument with visit(tensor, is_static) in place of each tensor in it."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, (Tensor, Literal, VariableBase, _Slot)):
        return visit(value, static)
    if kind is slice:
        return slice(*(_map_tensors(v, True, visit) for v in (value.start, value.stop, value.step)))
    if is_wrapper(value) or (isinstance(value, IndexedSlices) and not static):
        return visit(to_tensor(value), static)
    if isinstance(value, list | tuple) and not set(map(type, value)) <= _PLAIN:
        items = [_map_tensors(item, static, visit) for item in value]
        return kind(*items) if is_named_tuple(value) else kind(items)
    return np.array(value) if static and is_array_like(value) else value


def _unshared(value: Any) -> Any:
    """An argument to keep for later, by which time the user may have changed the original."""
    if type(value) in (list, tuple):
        return type(value)(map(_unshared, value))
    return np.array(value) if isinstance(value, np.ndarray) or is_array_like(value) else value


def _map_sizes(value: Any, visit: Callable[[int], int]) -> Any:
    """Rebuilds an argument with visit(size) in place of each symbolic or unknown size in it."""
    if value is UNKNOWN or type(value) is SymbolicSize:
        return visit(value)
    if type(value) is slice:
        return slice(*_map_sizes((value.start, value.stop, value.step), visit))
    if type(value) in (list, tuple):
        return type(value)([_map_sizes(item, visit) for item in value])
    return value


def _known_part(x: Tensor) -> object:
    """A static argument as a shape rule sees it."""
    if not x.type.concrete or x.type.symbolic:
        return UNKNOWN
    known = partial_value(x)
    return (np.full(x.dims, UNKNOWN) if known is None else known).tolist()


def noted(function: Function) -> Function:
    """Has an op's traced results remember their call, for `results.call_behind`."""
    cast(Dispatcher, function).staged.is_noted = True  # type: ignore[attr-defined]
    return function


class _Slot:
    """The place of an input among the arguments of a deferred call."""

    def __init__(self, index: int, default: DType | None) -> None:
        self.index, self.default = index, default

    def fill(self, inputs: Sequence[object]) -> object:
        value = inputs[self.index]
        return Literal(value, self.default) if self.default and isinstance(value, Tensor) else value


class _NotYet(Exception):
    """The call has to be deferred."""


class _Staged:
    """What an op does inside a trace."""

    is_noted = False

    def __init__(
        self,
        function: Callable[..., Any],
        roles: bytes,
        named: dict[str, Role],
        shape_rule: ShapeRule | None,
    ) -> None:
        self.function, self.roles, self.named = function, roles, named
        self.name, self.shape_rule = function.__name__.strip("_"), shape_rule
        places = [*enumerate(roles), *named.items()]
        self._operands = {place for place, role in places if role not in _STATIC}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = active_trace()
        values, names = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        ready = self._is_ready(values, names)
        if trace.origin is not None:
            return self.function(*args, **kwargs) if ready else self._stage(trace, values, names)
        scope = trace.scope and trace.scope.of(self.name, kwargs.get("name"))
        file, line = ("", 0) if trace.shared else user_line()
        trace.origin = Origin(self.name, file, line, kwargs.get("name"), scope)
        try:
            result = self.function(*args, **kwargs) if ready else self._stage(trace, values, names)
            if result is None:
                return trace.handle()
            if trace.shared:
                return result
            result = distinct(result, values, trace.origin)
            if self.is_noted and isinstance(result, Symbol):
                note_call(result, self._note(values, names))
            return result
        except (ShapeError, DTypeError) as error:
            found = [v.tensor if isinstance(v, Literal) else v for v in flatten(values)]
            types = ", ".join(str(v.type) for v in found if isinstance(v, Tensor | VariableBase))
            operands = f" (operands: {types})" if types else ""
            error.args = (f"{self.name}: {error}{operands}",)
            raise
        finally:
            trace.origin = None

    def _note(self, values: Sequence[object], names: Sequence[str]) -> NotedCall:
        """A variable may be assigned later, so its present value stands for it."""
        read = [to_tensor(x) if isinstance(x, VariableBase) or is_wrapper(x) else x for x in values]
        return NotedCall(self.name, *split_arguments(read, names))

    def _map(
        self, values: Sequence[Any], names: Sequence[str], visit: Callable[[Any, bool], Any]
    ) -> list[Any]:
        """Applies visit(tensor, is_static) to every tensor in the arguments."""
        count, last = len(values) - len(names), len(self.roles) - 1
        roles = [self.roles[min(i, last)] for i in range(count)]
        roles += [self.named.get(name, Role.STATIC) for name in names]
        return [
            _map_tensors(v, role in _STATIC, visit) for v, role in zip(values, roles, strict=True)
        ]

    def _is_ready(self, values: Sequence[object], names: Sequence[str]) -> bool:
        """Whether the arguments can go to the function as they are, as most can."""
        count = len(values) - len(names)
        for i, value in enumerate(values):
            if isinstance(value, _TENSORS):
                key = i if i < count else names[i - count]
                if key not in self._operands or not value.type.concrete:
                    return False
            elif type(value) not in _PLAIN and type(value) is not DType:
                return False
        return True

    def _stage(self, trace: Trace, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        if (composite := first_composite(values)) is not None:
            return composite._apply(self, *split_arguments(values, names))

        def resolve(value: Tensor | VariableBase | Literal, static: bool) -> Any:
            tensor = value.tensor if isinstance(value, Literal) else value
            if not static:
                if not tensor.type.concrete:
                    raise _NotYet
                return value
            known = None if isinstance(tensor, VariableBase) else argument_value(tensor)
            if known is None:
                raise _NotYet
            return known.tolist()

        try:
            args, kwargs = split_arguments(self._map(values, names, resolve), names)
        except _NotYet:
            pass
        else:
            return self.function(*args, **kwargs)
        return self._defer(trace, values, names)

    def _defer(self, trace: Trace, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        # These would slow `import tapeflow`, as they bring derivatives and batching with them.
        from tapeflow._src.deferred.pending import DeferredParams, Pending, deferred
        from tapeflow._src.dispatch.inference import Unknowns, infer

        inputs: list[Tensor] = []
        static: set[int] = set()

        def to_slot(value: Tensor | VariableBase | Literal, is_static: bool) -> _Slot:
            inputs.append(value.tensor if isinstance(value, Literal) else read_if_variable(value))
            if is_static:
                static.add(len(inputs) - 1)
            return _Slot(len(inputs) - 1, value.default if isinstance(value, Literal) else None)

        slots = _unshared(self._map(values, names, to_slot))

        def filled(slots: object, given: Sequence[object]) -> tuple[Sequence[Any], dict[str, Any]]:
            return split_arguments(_map_tensors(slots, False, lambda s, _: s.fill(given)), names)

        def flat(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = filled(slots, tensors)
            return [leaf for leaf in flatten(self(*args, **kwargs)) if leaf is not None]

        def on_unknowns(given: Sequence[object], unknowns: Unknowns) -> object:
            args, kwargs = filled(_map_sizes(slots, unknowns.integer), given)
            return self.function(*args, **kwargs)

        def declared() -> Dims | None:
            if self.shape_rule is None:
                return None
            given = [_known_part(x) if i in static else x for i, x in enumerate(inputs)]
            args, kwargs = filled(slots, given)
            bound = inspect.signature(self.function).bind(*args, **kwargs)
            bound.apply_defaults()
            wanted = inspect.signature(self.shape_rule).parameters
            return self.shape_rule(*(bound.arguments[name] for name in wanted))

        flat.__name__ = self.name
        found = infer(on_unknowns, inputs, frozenset(static), declared)
        pending = Pending(
            flat, found.types, found.depends, frozenset(static), found.effectful, reentrant=True
        )
        outputs = deferred.bind_all(inputs, DeferredParams(pending))
        trace.known.update(zip(outputs, found.values, strict=True))
        return found.traced.pack(outputs)
