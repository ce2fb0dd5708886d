"""Loops that run while a condition holds, or along the first axis of tensors."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tapeflow._src._native import current_trace
from tapeflow._src.control_flow.ranges import Counters, over_items
from tapeflow._src.control_flow.stacks import COUNT, item_type
from tapeflow._src.control_flow.staging import common_length, stack_items, stage_loop
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import Nest, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.state import write_variable
from tapeflow._src.dispatch.tracing import trace_function, trace_step
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.shapes import TensorShape, TensorSpec, dims_of
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.control_flow.branches import as_block, check_callable, predicate
from tapeflow._src.ops.control_flow.branches import cond as branch_on
from tapeflow._src.ops.control_flow.carries import (
    Flat,
    State,
    StructureError,
    check_structure,
    converted,
)
from tapeflow._src.ops.control_flow.counters import Counter, is_int32
from tapeflow._src.ops.control_flow.forms import TensorForm
from tapeflow._src.primitives.arithmetic import bitwise_and, less
from tapeflow._src.primitives.elementwise import add, cast, redirect_gradient, stop_gradient
from tapeflow._src.primitives.layout import zeros
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError

Invariants: TypeAlias = Nest[ShapeLike | TensorSpec | None]
_PLACES = "before a step of the loop", "after it"
_BOOL = TensorType(dtypes.bool, ())


def _stage(
    step: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
    carries: list[Tensor],
    types: list[TensorType],
    stacks: Sequence[Tensor] = (),
    reverse: bool = False,
) -> list[Tensor]:
    """Stages a loop whose step may use variables. Those that it assigns become carries."""
    count = len(carries)
    counters, all_types = Counters(carries), types + [item_type(x.type) for x in stacks]

    def flat_step(*values: Tensor) -> list[Tensor]:
        return step(list(values[:count]), list(values[count:]))

    function = over_items(flat_step, stacks) if stacks else counters.around(flat_step)
    traced = trace_step(function, all_types)
    if counters.found:
        traced = trace_step(function, all_types)
    captures, results = traced.captured_values(), sum(traced.present)
    position = {id(value): i for i, value in enumerate(traced.captures)}
    written = [position[id(variable)] for variable in traced.writes]

    def pure_step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        # As outside a loop, the gradient of a read goes to the variable, and none through a write.
        latest = {
            i: redirect_gradient(x, captures[i])
            for i, x in zip(written, state[count:], strict=True)
        }
        outside = [latest.get(i, x) for i, x in enumerate(captures)]
        outputs = replay(traced.graph, [*state[:count], *slices, *outside])
        return outputs[:count] + outputs[results:] + outputs[count:results]

    start = carries + [stop_gradient(captures[i]) for i in written]
    types = types + [variable.type for variable in traced.writes]
    outputs = list(stage_loop(pure_step, start, stacks, reverse, types))
    for variable, value in zip(traced.writes, outputs[count:], strict=False):
        write_variable(variable, value)
    return outputs[:count] + outputs[len(start) :]


class _Widened(Exception):
    """A step gave a value that its form does not hold, so the loop has to be staged again."""


class _Carried:
    """The carries of a traced loop, which must keep their structure, dtypes and shapes."""

    def __init__(self, start: Flat, name: str, fix: str, invariants: Invariants) -> None:
        self.start, self.name, self.fix = start, name, fix
        self.forms = list(start.forms)
        for i, dims in enumerate(_invariant_dims(start, invariants)):
            if isinstance(leaf := start.leaves[i], Tensor):
                self.forms[i] = TensorForm(TensorType(leaf.dtype, dims))
        self._final_forms = self.forms

    @property
    def types(self) -> list[TensorType]:
        return [t for form in self.forms for t in form.types()]

    def tensors(self, flat: Flat) -> list[Tensor]:
        parts = flat.tensors(self.forms)
        return [with_shape(x, t.dims) for x, t in zip(parts, self.types, strict=True)]

    def pack(self, tensors: Sequence[Tensor]) -> Any:
        return self.start.pack(tensors, self.forms)

    def advanced(self, before: Sequence[Tensor], after: object) -> list[Tensor]:
        """Checks what a step returned against what it was given."""
        old = Flat(self.pack(before))
        new = Flat(after, old, f"{self.name} before and after a step of the loop")
        joined = old.joined(self.forms, new, self.name, _PLACES)
        old.check_shapes(new, self.name, _PLACES, self.fix)
        held = [form.holds(other) for form, other in zip(self.forms, new.forms, strict=True)]
        if not all(held):
            self.forms = [
                a if kept else b for a, b, kept in zip(self.forms, joined, held, strict=True)
            ]
            raise _Widened
        self._final_forms = joined  # They know the shape of what the step wrote to an array.
        return self.tensors(new)

    def final(self, tensors: Sequence[Tensor]) -> Any:
        return self.start.pack(tensors, self._final_forms)


def _until_stable(stage: Callable[[], State]) -> State:
    while True:
        with contextlib.suppress(_Widened):
            return stage()


def _invariant_dims(start: Flat, invariants: Invariants) -> list[Dims | None]:
    if invariants is None:
        return []
    given = nest.flatten(invariants)
    if len(given) != len(start.leaves):
        raise StructureError("shape_invariants must have a TensorShape for each loop variable")
    shapes: list[Dims | None] = []
    for leaf, shape in zip(start.leaves, given, strict=True):
        shape = shape.shape if isinstance(shape, TensorSpec) else shape
        if not isinstance(leaf, Tensor):
            shapes.append(None)
        elif shape is None:
            shapes.append(leaf.dims)
        elif TensorShape(shape).is_compatible_with(leaf.shape):
            shapes.append(dims_of(shape))
        else:
            raise ShapeError(
                f"a loop variable starts as {leaf.type}, against its invariant {shape}"
            )
    return shapes


def _as_sequence(result: object, like: Sequence[object]) -> object:
    """The body of a loop with one variable may return it bare."""
    if len(like) == 1 and not same_structure(result, like):
        return [result]
    return result


def same_structure(a: object, b: object) -> bool:
    return nest.split(a)[1].paths() == nest.split(b)[1].paths()


def _stage_while(
    cond: Callable[..., TensorLike],
    body: Callable[..., object],
    start: Flat,
    invariants: Invariants,
    limit: Tensor | None,
) -> Any:
    fix = "keep its shape, or put None in shape_invariants for each size that changes"
    state = _Carried(start, "loop_vars", fix, invariants)
    cond, body = as_block(cond), as_block(body)

    def stage() -> list[Tensor]:
        holds = trace_function(
            lambda *xs: with_shape(predicate(cond(*state.pack(xs))), ()), state.types
        )

        def goes_on(steps: Tensor, tensors: Sequence[Tensor]) -> Tensor:
            if limit is None:
                return holds(*tensors)
            if holds.graph.effectful or holds.writes:  # At the limit, it must not be called.
                return branch_on(
                    less(steps, limit), lambda: holds(*tensors), lambda: to_tensor(False)
                )
            return bitwise_and(less(steps, limit), holds(*tensors))

        def step(carries: list[Tensor], _: list[Tensor]) -> list[Tensor]:
            before, steps = carries[2:], add(carries[1], 1)
            after = state.advanced(before, _as_sequence(body(*state.pack(before)), start.value))
            return [goes_on(steps, after), steps, *after]

        tensors = state.tensors(start)
        carries = [goes_on(zeros(COUNT), tensors), zeros(COUNT), *tensors]
        return _stage(step, carries, [_BOOL, COUNT, *state.types])

    return state.final(_until_stable(stage)[2:])


def _run_while(
    cond: Callable[..., TensorLike],
    body: Callable[..., object],
    loop_vars: Sequence[object],
    limit: float,
) -> Any:
    """The eager loop. A Python int gets no dtype until it meets a tensor, or the loop ends."""

    def carried(leaf: TensorLike, before: object = None) -> object:
        if isinstance(leaf, int) and is_int32(leaf) and not isinstance(before, Tensor):
            return Counter(leaf)
        return converted(leaf, before)

    leaves, structure = nest.split(loop_vars)
    leaves = list(map(carried, leaves))
    state = structure.unflatten(leaves)
    while limit > 0 and predicate(cond(*state)):
        result = _as_sequence(body(*state), state)
        check_structure(state, result, "loop_vars before and after a step of the loop")
        results, latest = nest.split(result)
        leaves = list(map(carried, results, leaves))
        state, limit = latest.unflatten(leaves), limit - 1
    return structure.unflatten(map(converted, leaves))


def without_gradient(value: State, back_prop: bool) -> State:
    if back_prop:
        return value

    def stopped(leaf: object) -> object:
        if isinstance(leaf, IndexedSlices):
            return IndexedSlices(
                stop_gradient(to_tensor(leaf.values)), leaf.indices, leaf.dense_shape
            )
        if isinstance(leaf, CompositeTensor):
            return leaf._with_entries(stop_gradient(leaf._entries))
        return stop_gradient(leaf) if isinstance(leaf, Tensor) else leaf

    return nest.map_structure(stopped, value)


def iteration_limit(maximum_iterations: TensorLike | None) -> Tensor | None:
    if maximum_iterations is None:
        return None
    limit = to_tensor(maximum_iterations)
    if not limit.dtype.is_integer:
        raise DTypeError(f"maximum_iterations must be an integer, not {limit.type}")
    if limit.dims:
        raise ShapeError(f"maximum_iterations must be a scalar, not {limit.type}")
    return cast(with_shape(limit, ()), dtypes.int64)


def while_loop(
    cond: Callable[..., TensorLike],
    body: Callable[..., object],
    loop_vars: Sequence[object],
    shape_invariants: Invariants = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    maximum_iterations: TensorLike | None = None,
    name: str | None = None,
) -> Any:
    """Repeats `loop_vars = body(*loop_vars)` while `cond(*loop_vars)` is true.

    In a trace, the loop is one node that needs no bound to be differentiated, and each variable
    must keep its structure, dtype and shape, except for the sizes that are None in
    `shape_invariants`.

    Eagerly, a Python int among them takes the dtype of the tensors that it meets.

    Args:
        cond: Takes the loop variables, and returns a scalar.
        body: Takes the loop variables, and returns their next values. A single one may come bare.
        loop_vars: A list or tuple of the first values: nests of tensors, `TensorArray`s,
            `IndexedSlices`, sparse and ragged tensors, None, and what converts to tensors.
        shape_invariants: A `TensorShape` or `TensorSpec` for each leaf of `loop_vars`, which holds
            at every step. None means the first shape.
        parallel_iterations: Ignored, but must be positive. Steps run in order.
        back_prop: False stops the gradient at the results.
        swap_memory: Ignored.
        maximum_iterations: An integer scalar: the most steps to take, whatever `cond` says.
        name: Ignored.

    Returns:
        The last values, in the structure of `loop_vars`, with numbers and arrays as tensors.

    Examples:
        >>> i, n = tf.while_loop(lambda i, _: i < 5, lambda i, n: (i + 1, n + i), (0, 0))
        >>> int(i), int(n)
        (5, 10)
    """
    check_callable(cond=cond, body=body)
    if not isinstance(loop_vars, list | tuple):
        raise TypeError(f"loop_vars must be a list or a tuple, not a {type(loop_vars).__name__}")
    if parallel_iterations < 1:
        raise TypeError(f"parallel_iterations must be positive, not {parallel_iterations}")
    limit = iteration_limit(maximum_iterations)
    if current_trace():
        result = _stage_while(cond, body, Flat(loop_vars), shape_invariants, limit)
    else:
        result = _run_while(cond, body, loop_vars, float("inf") if limit is None else int(limit))
    return without_gradient(result, back_prop)


def _row(value: object, like: Flat | None = None) -> Flat:
    """What a step gives to be stacked, which an IndexedSlices can only be as a tensor."""
    leaves, structure = nest.split(value)
    if any(isinstance(x, CompositeTensor) for x in leaves):
        raise TypeError(
            "to stack sparse or ragged results, use tf.map_fn with their spec as its "
            "fn_output_signature"
        )
    dense = [to_tensor(x) if isinstance(x, IndexedSlices) else x for x in leaves]
    return Flat(structure.unflatten(dense), like, "the results of all steps")


def sweep(
    function: Callable[[State, Any], tuple[State, object]],
    start: State,
    elems: Nest[TensorLike],
    reverse: bool = False,
    invariants: Invariants = None,
) -> tuple[State, Any]:
    """Runs `state, row = function(state, element)` along the first axis of the nest `elems`.

    Returns the last state, and the rows stacked.
    """
    leaves, structure = nest.split(elems)
    stacks, first = [to_tensor(leaf) for leaf in leaves], Flat(start)
    if not stacks:
        raise ValueError("elems must hold at least one tensor")
    if current_trace() is None and (length := common_length(stacks)):
        return _sweep_eagerly(function, first, stacks, structure, range(length), reverse)
    fix = "give the initializer the shape that fn returns"
    state = _Carried(first, "the accumulator", fix, invariants)
    rows: list[Flat] = []

    def step(carries: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        after, row = function(state.pack(carries[1:]), structure.unflatten(slices))
        rows[:] = [_row(row)]
        return [carries[0], *state.advanced(carries[1:], after), *rows[0].tensors()]

    def stage() -> list[Tensor]:
        carries = [zeros(COUNT), *state.tensors(first)]
        return _stage(step, carries, [COUNT, *state.types], stacks, reverse)

    outputs = _until_stable(stage)[1:]
    return state.final(outputs), rows[0].pack(outputs[len(state.types) :])


def _sweep_eagerly(
    function: Callable[[State, Any], tuple[State, object]],
    state: Flat,
    stacks: Sequence[Tensor],
    structure: nest.Structure,
    positions: range,
    reverse: bool,
) -> tuple[State, Any]:
    rows: list[Flat] = []
    for position in reversed(positions) if reverse else positions:
        after, row = function(state.value, structure.unflatten([x[position] for x in stacks]))
        state = Flat(after, state, "the accumulator before and after a step")
        rows.append(_row(row, rows[0] if rows else None))
    columns = zip(*(row.tensors() for row in (rows[::-1] if reverse else rows)), strict=True)
    return state.value, rows[0].pack([stack_items(items, items[0].type) for items in columns])
