"""Branching on the value of a tensor."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tapeflow._src._native import current_hooks, current_trace
from tapeflow._src.control_flow.staging import stage_branch
from tapeflow._src.deferred.barriers import refreshed
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import read_variable, write_variable
from tapeflow._src.dispatch.tracing import Traced, trace_function
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import active_trace, with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.carries import Flat
from tapeflow._src.primitives.arithmetic import bitwise_and, less, less_equal, not_equal
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.util.errors import DTypeError, ShapeError

Result = TypeVar("Result")
Thunk = Callable[[], Result]


@op("value", shape=shape_rules.of_rank(0))
def predicate(value: TensorLike) -> Tensor:
    """A tensor of one element as a scalar bool."""
    x = to_tensor(value)
    if x.type.concrete and x.type.size != 1:
        raise ShapeError("a condition must have one element; use tf.reduce_any or tf.where")
    x = reshape(x, ())
    return x if x.dtype is dtypes.bool else not_equal(x, 0)


def check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be callable, not a {type(function).__name__}")


def as_block(function: Callable[..., Result]) -> Callable[..., Result]:
    """A user's function as a branch or a step, which in a trace warns of objects it changes."""
    if current_trace() is None:
        return function
    return current_hooks().watch_block(function)


def _choose(index: Tensor, functions: Sequence[Thunk[Result]], names: Sequence[str]) -> Result:
    """Stages functions[index](), with the variables that any of them assigns."""
    results: list[Flat] = []

    def flat(function: Thunk[Result]) -> list[Tensor]:
        results.append(Flat(as_block(function)(), results[0] if results else None, "the branches"))
        return results[-1].tensors()

    traces = [trace_function(functools.partial(flat, function), []) for function in functions]
    first, forms = results[0], results[0].forms
    for result, name in zip(results[1:], names[1:], strict=True):
        forms = first.joined(forms, result, "the result", (f"in {names[0]}", f"in {name}"))
    written = list({id(v): v for traced in traces for v in traced.writes}.values())
    before = list(map(read_variable, written))

    def arm(traced: Traced, result: Flat, captures: list[Tensor]) -> list[Tensor]:
        outputs, count = replay(traced.graph, captures), sum(traced.present)
        new = dict(zip(map(id, traced.writes), outputs[count:], strict=True))
        parts = (
            outputs[:count] if result.forms == forms else Flat(result.pack(outputs)).tensors(forms)
        )
        # A callback in this arm may assign what only other arms write.
        kept = refreshed(written, before) if traced.graph.has_barrier else before
        return parts + [new.get(id(v), x) for v, x in zip(written, kept, strict=True)]

    arms = [
        functools.partial(arm, traced, result, traced.captured_values())
        for traced, result in zip(traces, results, strict=True)
    ]
    outputs = stage_branch(index, arms)
    for variable, value in zip(written, outputs[len(outputs) - len(written) :], strict=True):
        write_variable(variable, value)
    # A tf.Graph needs something to fetch, where the branches only have effects.
    packed: Any = active_trace().handle() if first.value is None else first.pack(outputs, forms)
    return packed


def cond(
    pred: TensorLike,
    true_fn: Thunk[Result] | None = None,
    false_fn: Thunk[Result] | None = None,
    name: str | None = None,
) -> Result:
    """Calls one of two functions, according to the value of a tensor.

    Only the chosen function runs, so the effects of the other do not happen. In a trace both are
    traced, and their results must agree in structure and dtype. The static shape of a result is
    what the two have in common.

    Args:
        pred: A bool, or a tensor of one element, which is true unless it is zero.
        true_fn: The function to call if `pred` is true. It takes no arguments.
        false_fn: The function to call if it is false.
        name: Ignored.

    Returns:
        What the chosen function returns. In a trace, numbers and arrays become tensors.

    Raises:
        TypeError: If a function is missing, or the results differ in structure or dtype.

    Examples:
        >>> x = tf.constant(-3.0)
        >>> float(tf.cond(x < 0, lambda: -x, lambda: x))
        3.0
    """
    check_callable(true_fn=true_fn, false_fn=false_fn)
    assert true_fn is not None and false_fn is not None
    if isinstance(pred, bool):
        return with_autograph(true_fn if pred else false_fn)()
    if current_trace() is None:
        return true_fn() if predicate(pred) else false_fn()
    index = select(with_shape(predicate(pred), ()), _index(0), _index(1))
    return _choose(index, [true_fn, false_fn], ["the true branch", "the false branch"])


def _index(number: int) -> Tensor:
    return constant(number, dtypes.int32)


def _switch(index: Tensor, functions: Sequence[Thunk[Result]]) -> Result:
    for number, function in enumerate(functions):
        check_callable(**{f"branch {number}": function})
    if current_trace() is None:
        return functions[int(index)]()
    return _choose(index, functions, [f"branch {number}" for number in range(len(functions))])


@op("value", shape=shape_rules.of_rank(0))
def _in_range(value: TensorLike, count: int) -> Tensor:
    """An index as an int32 scalar, with the last position in place of one that is out of range."""
    index = to_tensor(value)
    if not index.dtype.is_integer:
        raise DTypeError(f"branch_index must be an integer, not {index.dtype.name}")
    index = cast(reshape(index, ()), dtypes.int64)
    inside = bitwise_and(less_equal(0, index), less(index, count))
    return cast(select(inside, index, count - 1), dtypes.int32)


def switch_case(
    branch_index: TensorLike,
    branch_fns: Iterable[Thunk[Result] | tuple[int, Thunk[Result]]] | Mapping[int, Thunk[Result]],
    default: Thunk[Result] | None = None,
    name: str = "switch_case",
) -> Result:
    """Calls one of several functions, by its number.

    In a trace all are traced, and their results must agree as those of `cond` do.

    Args:
        branch_index: An integer scalar.
        branch_fns: Functions of no arguments: a list, or a dict or pairs whose keys are 0, 1, 2 and
            so on, in any order.
        default: The function to call if `branch_index` is out of range. None means the last one.
        name: Ignored.

    Returns:
        What the chosen function returns.

    Raises:
        ValueError: If there is no function, or the keys have a gap or a repeat.

    Examples:
        >>> branches = [lambda: tf.constant(10), lambda: tf.constant(20)]
        >>> int(tf.switch_case(tf.constant(0), branches))
        10
        >>> int(tf.switch_case(tf.constant(7), branches, default=lambda: tf.constant(-1)))
        -1
    """
    given = branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns
    pairs = [(number, x) if callable(x) else x for number, x in enumerate(given)]
    if not pairs or sorted(key for key, _ in pairs) != list(range(len(pairs))):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the branches must be numbered from 0 on without gaps, not {keys}")
    functions = [function for _, function in sorted(pairs)]
    if default is not None:
        functions.append(default)
    return _switch(with_shape(_in_range(branch_index, len(functions)), ()), functions)


def case(
    pred_fn_pairs: Iterable[tuple[TensorLike, Thunk[object]]] | Mapping[TensorLike, Thunk[object]],
    default: Thunk[object] | None = None,
    exclusive: bool = False,
    strict: bool = False,
    name: str = "case",
) -> Any:
    """Calls the function of the first predicate that is true.

    In a trace all the functions are traced, and their results must agree as those of `cond` do.

    Args:
        pred_fn_pairs: Pairs of a scalar predicate and a function of no arguments, or a dict of
            them.
        default: The function to call if no predicate is true. Without one, that is an error.
        exclusive: Whether it is an error for two predicates to be true.
        strict: If false, a list or tuple of one result stands for that result.
        name: Ignored.

    Returns:
        What the chosen function returns.

    Raises:
        InvalidArgumentError: If no predicate is true and there is no `default`, or several are and
            `exclusive` is set. A traced function raises it when it runs.

    Examples:
        >>> x = tf.constant(5)
        >>> int(tf.case([(x < 0, lambda: -x), (x < 10, lambda: 2 * x)], default=lambda: x))
        10
    """
    pairs = list(pred_fn_pairs.items() if isinstance(pred_fn_pairs, Mapping) else pred_fn_pairs)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("pred_fn_pairs must hold pairs of a predicate and a function")
    functions = [function for _, function in pairs]
    if default is not None:
        functions.append(default)
    if not functions:
        raise ValueError("case needs at least one pair or a default")
    index, true = _index(len(functions) - 1), _index(0)
    for number, (pred, function) in reversed(list(enumerate(pairs))):
        check_callable(**{f"branch {number}": function})
        holds = with_shape(predicate(pred), ())
        index, true = select(holds, _index(number), index), add(true, cast(holds, dtypes.int32))
    if default is None:
        check(less(0, true), "case: no condition is true, and there is no default")
    if exclusive:
        check(less(true, 2), "case: more than one condition is true, although exclusive=True")
    return _switch(index, functions if strict else [_unwrapping(f) for f in functions])


def _unwrapping(function: Thunk[object]) -> Thunk[object]:
    def call() -> object:
        result = as_block(function)()
        if (type(result) is list or type(result) is tuple) and len(result) == 1:
            return result[0]
        return result

    return call
