"""Branches, loops and scans.

Keras's nests include its own containers, such as a layer's tracked lists, so values are flattened
by Keras before they go through a loop of ours.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from keras.src import tree

import tapeflow as tf
from keras_tapeflow.src.aliases import Nest, TensorLike
from keras_tapeflow.src.tensors import convert_to_tensor, is_tensor, shape
from tapeflow._src.ops.control_flow.loops import sweep

Result = TypeVar("Result")
State = TypeVar("State")


def _tensors(values: object) -> list[tf.Tensor | None]:
    return [None if x is None else convert_to_tensor(x) for x in tree.flatten(values)]


def _loop_variables(values: object) -> list[tf.Tensor | int | None]:
    """An int stays one, so that it takes the dtype of the tensors that it meets."""
    return [
        x if x is None or type(x) is int else convert_to_tensor(x) for x in tree.flatten(values)
    ]


def cond(pred: TensorLike, true_fn: Callable[[], Result], false_fn: Callable[[], Result]) -> Result:
    known = tf.get_static_value(convert_to_tensor(pred)) if is_tensor(pred) else pred
    if known is None:
        return tf.cond(pred, true_fn, false_fn)
    return true_fn() if known else false_fn()


def switch(
    index: TensorLike, branches: Sequence[Callable[..., Result]], *operands: object
) -> Result:
    nearest = tf.clip_by_value(convert_to_tensor(index, "int32"), 0, len(branches) - 1)

    def applied(branch: Callable[..., Result]) -> Callable[[], Result]:
        return lambda: branch(*operands)

    return tf.switch_case(nearest, [applied(branch) for branch in branches])


def while_loop(
    cond: Callable[..., TensorLike],
    body: Callable[..., State],
    loop_vars: State,
    maximum_iterations: TensorLike | None = None,
) -> State:
    several = isinstance(loop_vars, tuple | list)
    state = tuple(loop_vars) if isinstance(loop_vars, tuple | list) else (loop_vars,)
    last = tf.while_loop(
        lambda *leaves: cond(*tree.pack_sequence_as(state, leaves)),
        lambda *leaves: _loop_variables(body(*tree.pack_sequence_as(state, leaves))),
        _loop_variables(state),
        maximum_iterations=maximum_iterations,
    )
    result = tree.pack_sequence_as(state, last)
    return result if several else result[0]


def fori_loop(
    lower: TensorLike,
    upper: TensorLike,
    body_fun: Callable[[tf.Tensor | int, State], State],
    init_val: State,
) -> State:
    if isinstance(lower, int) and isinstance(upper, int) and tf.executing_eagerly():
        value = tree.pack_sequence_as(init_val, _tensors(init_val))
        for index in range(lower, upper):
            value = body_fun(index, value)
        return value
    first = convert_to_tensor([lower, upper])[0]

    def step(index: tf.Tensor, value: State) -> tuple[tf.Tensor, State]:
        return index + 1, body_fun(index, value)

    return while_loop(lambda index, _: index < upper, step, (first, init_val))[1]


def scan(
    f: Callable[..., tuple[State, Result]],
    init: State,
    xs: Nest[TensorLike] | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: bool | int = 1,
) -> tuple[State, Result]:
    """`unroll` is a hint to a compiler, which ours does not need."""
    if not callable(f):
        raise TypeError(f"`f` should be a callable, not {f!r}")
    if not isinstance(unroll, bool) and not (isinstance(unroll, int) and unroll > 0):
        raise ValueError(f"`unroll` must be an positive integer or boolean, not {unroll!r}")
    if xs is not None:
        stacks = [convert_to_tensor(x) for x in tree.flatten(xs)]
    elif length is not None:
        stacks = [tf.range(length)]
    else:
        raise ValueError("Got no `xs` to scan over and `length` not provided.")
    if length is not None and stacks[0].shape[0] not in (None, length):
        raise ValueError(f"`length` is {length}, but `xs` has {stacks[0].shape[0]} items")
    rows: list[Result] = []

    def step(carry: list[tf.Tensor | None], slices: list[tf.Tensor]) -> tuple[list, list]:
        element = None if xs is None else tree.pack_sequence_as(xs, slices)
        after, row = f(tree.pack_sequence_as(init, carry), element)
        rows[:] = [row]
        return _tensors(after), _tensors(row)

    last, stacked = sweep(step, _tensors(init), stacks, reverse)
    return tree.pack_sequence_as(init, last), tree.pack_sequence_as(rows[0], stacked)


def map(f: Callable[..., Result], xs: Nest[TensorLike]) -> Result:
    return scan(lambda nothing, x: (nothing, f(x)), (), xs)[1]


def vectorized_map(function: Callable[..., Result], elements: Nest[TensorLike]) -> Result:
    return tf.vectorized_map(function, tree.map_structure(convert_to_tensor, elements))


def associative_scan(
    f: Callable[..., object], elems: Nest[TensorLike], reverse: bool = False, axis: int = 0
) -> Nest[tf.Tensor]:
    if not callable(f):
        raise TypeError(f"`f` should be a callable, not {f!r}")
    items = [convert_to_tensor(x) for x in tree.flatten(elems)]
    if len({x.shape[axis] for x in items} - {None}) > 1:
        raise ValueError(
            "Array inputs to associative_scan must have the same first dimension, "
            f"not the shapes {[x.shape for x in items]}"
        )

    def combine(earlier: list[tf.Tensor], later: list[tf.Tensor]) -> list[tf.Tensor]:
        return tree.flatten(f(*(tree.pack_sequence_as(elems, x) for x in (earlier, later))))

    def ordered(values: list[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.reverse(x, [axis]) for x in values] if reverse else values

    return tree.pack_sequence_as(elems, ordered(_prefixes(combine, ordered(items), axis)))


def _prefixes(
    combine: Callable[[list[tf.Tensor], list[tf.Tensor]], list[tf.Tensor]],
    items: list[tf.Tensor],
    axis: int,
) -> list[tf.Tensor]:
    """Hillis and Steele's scan: each round doubles how far back the items reach."""
    length = shape(items[0])[axis]
    positions = tf.range(length)

    def widen(reach: tf.Tensor, values: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        earlier = [tf.gather(x, tf.maximum(positions - reach, 0), axis=axis) for x in values]
        widened = []
        for old, new in zip(values, combine(earlier, values), strict=True):
            along_axis = [1] * len(old.shape)
            along_axis[axis] = -1
            widened.append(tf.where(tf.reshape(positions >= reach, along_axis), new, old))
        return 2 * reach, widened

    return tf.while_loop(lambda reach, _: reach < length, widen, (tf.constant(1), items))[1]
