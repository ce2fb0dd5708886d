"""What users' code can tell AutoGraph."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, ParamSpec, TypeAlias, TypeVar, overload

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import Nest, ShapeLike, TensorLike

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., object])
ShapeInvariants: TypeAlias = Iterable[tuple[Nest[TensorLike], Nest[ShapeLike | None]]]


@overload
def do_not_convert(func: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]: ...
@overload
def do_not_convert(func: None = None) -> Callable[[_Function], _Function]: ...
def do_not_convert(func: Callable[..., object] | None = None) -> Callable[..., object]:
    """Makes AutoGraph leave a function as it is, with all that the function calls.

    Its `if`, `while` and `for` are then Python's, and cannot depend on traced tensors.

    Args:
        func: A function or method. Leave it out to get a decorator.

    Returns:
        A function that calls `func`.

    Examples:
        >>> @tf.autograph.experimental.do_not_convert
        ... def double(x):
        ...     return 2 * x
        >>> int(tf.function(double)(tf.constant(2)))
        4
    """
    if func is None:
        return do_not_convert

    # AutoGraph converts no code of this package, and so never sees the call of `func`.
    @functools.wraps(func)
    def unconverted(*args: object, **kwargs: object) -> object:
        return func(*args, **kwargs)

    return unconverted


class LoopOptions(NamedTuple):
    """The arguments of a loop's `set_loop_options`, which conversion takes out of its body."""

    parallel_iterations: int | None = None
    swap_memory: bool | None = None
    maximum_iterations: TensorLike | None = None
    shape_invariants: ShapeInvariants | None = None


def set_loop_options(
    parallel_iterations: int | None = None,
    swap_memory: bool | None = None,
    maximum_iterations: TensorLike | None = None,
    shape_invariants: ShapeInvariants | None = None,
) -> None:
    """Gives the options of `tf.while_loop` to the `while` or `for` whose first statement it is.

    They hold for a loop that depends on traced tensors, and are evaluated once, before it. A loop
    that Python runs, as every eager one is, ignores them.

    Args:
        parallel_iterations: Ignored. Steps run in order.
        swap_memory: Ignored.
        maximum_iterations: An integer scalar: the most steps to take.
        shape_invariants: A list of pairs of a variable and a `tf.TensorShape`, which has None for
            each size that may change from step to step.

    Raises:
        ValueError: If converted code calls it outside a loop's body, or under another name.
    """
    if (trace := current_trace()) and trace.autograph:
        raise ValueError("set_loop_options must be called by that name, at the start of a loop")
