"""Gradients that users write: custom_gradient and grad_pass_through."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeGuard, TypeVar, overload

from tapeflow._src._native import (
    Executable,
    Hold,
    VariableBase,
    current_recorders,
    current_trace,
)
from tapeflow._src.deferred.barriers import hidden
from tapeflow._src.deferred.closures import Observer
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import StreamBase, read_if_variable, write_variable
from tapeflow._src.dispatch.tracing import Traced, trace_function
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.composites import CompositeTensor, entries_for, entries_of, in_form_of
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.primitive import NO_PARAMS, Tangents, executable_for, given
from tapeflow._src.ir.protocols import RandomStream, Recorder
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.sizes import Dims, compatible
from tapeflow._src.ir.trace import active_trace, recording, with_autograph
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.ops.effects.callbacks import py_function
from tapeflow._src.primitives import elementwise
from tapeflow._src.primitives.layout import broadcast
from tapeflow._src.primitives.reductions import sum_to
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.probes import Backward
from tapeflow._src.transforms.rule_derivatives import RecordedRule, apply_eagerly, filled
from tapeflow._src.transforms.rules import MarkerParams, apply_rule, custom
from tapeflow._src.transforms.stand_ins import stand_ins_for
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError, UnimplementedError

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_GradientFunction = Callable[..., Nest["TensorLike | None"]]


class _VariableWatcher(Observer):
    """Notes the trainable variables that are read."""

    def __init__(self) -> None:
        self.variables: dict[int, VariableBase] = {}

    def watches(self, inputs: Sequence[Source]) -> bool:
        self.variables.update(
            (x.serial, x) for x in inputs if isinstance(x, VariableBase) and x._trainable
        )
        return False


def _broadcasts(small: Dims, large: Dims) -> bool:
    return all(a == 1 or compatible(a, b) for a, b in zip(small[::-1], large[::-1], strict=False))


@op("gradient", "source", shape=lambda source: shape_rules.shape_of(source))
def _custom_gradient(gradient: TensorLike, source: TensorLike) -> Tensor:
    """A gradient in its source's shape. Axes that broadcasting added are summed."""
    x = to_tensor(source)
    found = to_tensor(gradient, x.dtype)
    if len(found.dims) <= len(x.dims) and _broadcasts(found.dims, x.dims):
        return broadcast(found, x.dims)
    if len(found.dims) >= len(x.dims) and _broadcasts(x.dims, found.dims):
        return sum_to(found, x.dims)
    raise ShapeError(f"a gradient of type {found.type} does not fit an argument of type {x.type}")


def _takes_variables(function: _GradientFunction) -> bool:
    parameters = inspect.signature(function).parameters
    return "variables" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _has_gradient(value: object) -> TypeGuard[Source]:
    return isinstance(value, Tensor | VariableBase) and value.type.dtype.differentiable


class _Rule:
    """A user's gradient function, as a map from flat cotangents to a gradient for each source."""

    def __init__(
        self,
        function: _GradientFunction,
        arguments: Sequence[object],
        variables: list[VariableBase],
        results: Sequence[Tensor | CompositeTensor | None],
    ) -> None:
        if variables and not _takes_variables(function):
            names = [v.name for v in variables]
            raise TypeError(
                "the gradient function of a custom_gradient must accept the keyword argument "
                f"'variables', since the function uses variables: {names}"
            )
        self.function, self.variables = function, variables
        self.returned, self.results = results, [entries_of(y) for y in results]
        self.given = [*arguments, *variables]
        self.sources = [
            read_if_variable(x) for x in map(entries_of, self.given) if _has_gradient(x)
        ]

    def __call__(self, cotangents: Tangents) -> Tangents:
        present = iter(filled(cotangents, [y for y in self.results if y is not None]))
        upstream = [None if y is None else in_form_of(y, next(present)) for y in self.returned]
        count = len(self.given) - len(self.variables)
        function = with_autograph(self.function)
        if self.variables:
            answer = function(*upstream, variables=list(self.variables))
            if not isinstance(answer, list | tuple) or len(answer) != 2:
                raise ValueError(
                    "a gradient function that is given variables must return a pair: "
                    "the gradients of the arguments, and a list with those of the variables"
                )
            gradients = _counted(answer[0], count, "argument")
            gradients += _counted(answer[1], len(self.variables), "variable")
        else:
            gradients = _counted(function(*upstream), count, "argument")
        wanted = [
            entries_for(x, g)
            for g, x in zip(gradients, self.given, strict=True)
            if _has_gradient(entries_of(x))
        ]
        pairs = zip(wanted, self.sources, strict=True)
        return [None if g is None else _custom_gradient(g, x) for g, x in pairs]


def _counted(gradients: Nest[TensorLike | None], count: int, what: str) -> list[TensorLike | None]:
    """The flat list of what a gradient function returned, which must have `count` items."""
    leaves = [] if gradients is None and not count else nest.flatten(gradients)
    if len(leaves) != count:
        raise ValueError(
            f"a custom_gradient is expected to return {count} gradients, one for each {what}, "
            f"but returned {len(leaves)}"
        )
    return leaves


def record(
    recorders: Sequence[Recorder],
    backward: Backward,
    sources: Sequence[Source],
    outputs: Sequence[Tensor],
    aliases: Sequence[tuple[Tensor, Tensor]] = (),
) -> None:
    """Tells recorders that `backward` gives the gradient of an eager call.

    Each pair of `aliases` is an output and a tensor of the same value, which is recorded as a copy
    of that output, so that its derivatives follow the rule too.
    """
    for recorder in recorders:
        if recorder.watches(sources):
            recorder.record_rule(backward, sources, outputs)
            for output, alias in aliases:
                if recorder.watches([output]):
                    same = executable_for(elementwise.identity, [output], NO_PARAMS)
                    recorder.record(same, [output], [alias], None)


def _attach_eagerly(rule: _Rule, results: list[Tensor], own: list[bool]) -> Sequence[Tensor]:
    with recording(()):
        outputs = list(map(identity, results))
    aliases = [(out, y) for out, y, is_own in zip(outputs, results, own, strict=True) if is_own]
    recorded = RecordedRule(rule, functools.partial(_for_tapes, rule))
    record(current_recorders(), recorded, rule.sources, outputs, aliases)
    return outputs


def _for_tapes(rule: _Rule, cotangents: Tangents) -> Tangents:
    """Applies a rule that was recorded eagerly. A Jacobian does so in a trace."""
    if current_trace() is None:
        return apply_eagerly(rule, cotangents)
    upstream = filled(cotangents, given(rule.results))
    traced = trace_function(lambda *values: rule(values), [c.type for c in upstream])
    inputs = [*upstream, *traced.captured_values()]
    if traced.writes:
        return traced.finish(replay(traced.graph, inputs))
    return traced.finish(apply_rule(traced.graph, inputs, range(len(upstream))))


def _captured(value: Source) -> list[Tensor]:
    """The operands that give a traced rule one of its captures: see `_chosen`."""
    early = read_if_variable(value)
    if isinstance(value, RandomStream):  # A backward pass cannot advance it, so it gets its own.
        state = value.split_stream(early, 1)[0]
        value.advance_stream()
        return [state]
    # In a tf.Graph a variable is read when a session runs, and reads have no order.
    if not isinstance(value, VariableBase) or active_trace().base is not None:
        return [early]
    fixed = value.type.concrete and value.type.dtype is not dtypes.string
    return [early, *stand_ins_for(value)] if fixed else [early]


def _chosen(early: Tensor, *stand_ins: Tensor) -> Tensor:
    """The value of a capture, given its operands."""
    return elementwise.select(*stand_ins, early) if stand_ins else early


def _call_assigning(traced: Traced, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Stages a rule that assigns variables as a callback, since a backward graph holds no state."""
    if active_trace().base is not None:
        raise UnimplementedError("in a tf.Graph, a custom gradient cannot assign variables")
    count, executable = sum(traced.present), Executable(traced.graph)
    assigned = {i: v for i, v in enumerate(traced.writes, count) if not isinstance(v, RandomStream)}
    ids, first = set(map(id, assigned.values())), len(inputs) - len(traced.captures)
    live = {i: x for i, x in enumerate(traced.captures, first) if id(x) in ids}

    def custom_gradient(*values: Tensor) -> Sequence[Tensor]:
        with Hold(*assigned.values()):
            outputs = executable(*(live.get(i, x) for i, x in enumerate(values)))
            for i, variable in assigned.items():
                write_variable(variable, outputs[i])
        return outputs[:count]

    specs = tuple(TensorSpec(y.shape, y.dtype) for y in traced.graph.outputs[:count])
    results = py_function(custom_gradient, inputs, specs)
    return results if count else []


def _backward_graph(
    rule: _Rule, results: list[Tensor], own: list[bool]
) -> tuple[Graph, list[Tensor]]:
    """The graph that a `custom` node holds, and that node's inputs after the results."""
    types, count = [y.type for y in results], len(results)
    traced = trace_function(lambda *cotangents: rule(cotangents), types)
    sources = [x for x, present in zip(rule.sources, traced.present, strict=True) if present]
    # A captured tensor that is one of the results is read from the node's outputs instead.
    position = {y.serial: i for i, y in enumerate(results) if own[i]}
    rest, picks = list(sources), []
    for operands in map(_captured, traced.captures):
        picks.append([position.get(x.serial, i) for i, x in enumerate(operands, count + len(rest))])
        rest += operands

    def backward(*values: Tensor) -> Sequence[Tensor]:
        captures = [_chosen(*(values[i] for i in group)) for group in picks]
        inputs = [*values[count + len(rest) :], *captures]
        with hidden(traced.graph, [x for x in traced.captures if isinstance(x, StreamBase)]):
            if all(isinstance(variable, RandomStream) for variable in traced.writes):
                return replay(traced.graph, inputs)[: len(sources)]
            return _call_assigning(traced, inputs)

    return build(backward, [*types, *(x.type for x in rest), *types]), rest


def _attach_in_trace(rule: _Rule, results: list[Tensor], own: list[bool]) -> Sequence[Tensor]:
    graph: Graph | Exception
    try:
        graph, rest = _backward_graph(rule, results, own)
    except Exception as error:  # It only matters if a derivative is asked for.
        graph, rest = error, rule.sources
    return custom.bind_all([*results, *rest], MarkerParams(graph, len(results)))


def _call(
    function: Callable[..., tuple[_Result, _GradientFunction]],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> _Result:
    watcher = _VariableWatcher()
    # Serial numbers only grow, so a tensor with a later one than this was made by the function.
    start = Symbol(TensorType(dtypes.bool, ()), None).serial
    with recording((*current_recorders(), watcher)):
        answer = with_autograph(function)(*args, **kwargs)
        if not isinstance(answer, list | tuple) or len(answer) != 2 or not callable(answer[1]):
            raise TypeError("a custom_gradient must return its result and a gradient function")
        leaves, spec = nest.split(answer[0])
        leaves = [
            y if y is None or isinstance(y, CompositeTensor) else to_tensor(y) for y in leaves
        ]
    arguments = nest.flatten(args)
    passed = {x.serial for x in arguments if isinstance(x, VariableBase)}
    variables = [v for serial, v in watcher.variables.items() if serial not in passed]
    rule = _Rule(answer[1], arguments, variables, leaves)
    results = [y for y in rule.results if y is not None]
    # Where the rule reads a result that the function made, higher orders follow the rule too.
    own = [y.serial > start and _has_gradient(y) for y in results]
    attach = _attach_in_trace if current_trace() else _attach_eagerly
    outputs = iter(attach(rule, results, own) if results else ())
    return spec.unflatten([None if y is None else in_form_of(y, next(outputs)) for y in leaves])


class _CustomGradient(Generic[_Result]):
    """A decorated function. As a method it binds first, so that `self` needs no gradient."""

    def __init__(self, function: Callable[..., tuple[_Result, _GradientFunction]]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> "_CustomGradient[_Result]":
        binds = instance is not None and hasattr(self._function, "__get__")
        return _CustomGradient(self._function.__get__(instance, owner)) if binds else self

    def __call__(self, /, *args: object, **kwargs: object) -> _Result:
        return _call(self._function, args, kwargs)


@overload
def custom_gradient(
    f: Callable[_Params, tuple[_Result, _GradientFunction]],
) -> Callable[_Params, _Result]: ...
@overload
def custom_gradient(
    f: None = None,
) -> Callable[
    [Callable[_Params, tuple[_Result, _GradientFunction]]], Callable[_Params, _Result]
]: ...
def custom_gradient(
    f: Callable[..., tuple[_Result, _GradientFunction]] | None = None,
) -> Callable[..., Any]:
    """Decorates a function that returns its result and the function that gives its gradient.

    The gradient function takes an upstream gradient for each result, and returns a gradient or
    None for each positional argument. If `f` reads trainable variables, it also takes `variables`
    and returns a pair: those gradients, and a list with one for each variable. Forward mode,
    vectorization and higher orders all follow the rule.

    The gradient function reads and assigns variables when it runs, in a trace too. Forward mode
    and higher orders run it more than once unless its ops are all linear in the upstream gradients.

    Args:
        f: A function that returns `(result, gradient_function)`. Its keyword arguments, and the
            `self` of a method, get no gradient.

    Returns:
        A function that returns only the result. Without `f`, the decorator itself.

    Examples:
        >>> @tf.custom_gradient
        ... def rounded(x):
        ...     return tf.round(x), lambda upstream: upstream
        >>> x = tf.Variable(0.3)
        >>> with tf.GradientTape() as tape:
        ...     y = rounded(x)
        >>> float(tape.gradient(y, x))
        1.0
    """
    return custom_gradient if f is None else _CustomGradient(f)


def grad_pass_through(f: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Gives a function the gradient of the identity, as a straight-through estimator does.

    Args:
        f: A function with one result for each positional argument, of the same shape.

    Returns:
        A function that computes `f`, and hands each upstream gradient to the matching argument.
        Variables that `f` reads get no gradient.

    Examples:
        >>> x = tf.Variable(1.4)
        >>> with tf.GradientTape() as tape:
        ...     y = 3 * tf.grad_pass_through(tf.floor)(x)
        >>> float(y), float(tape.gradient(y, x))
        (3.0, 3.0)
    """

    def unchanged(*upstream: Tensor, variables: Sequence[VariableBase] = ()) -> Nest[Tensor | None]:
        return (upstream, [None] * len(variables)) if variables else upstream

    def passing(*args: _Params.args, **kwargs: _Params.kwargs) -> tuple[_Result, _GradientFunction]:
        return with_autograph(f)(*args, **kwargs), unchanged

    return functools.update_wrapper(_CustomGradient(passing), f, updated=())
