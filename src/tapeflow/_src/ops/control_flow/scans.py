"""Maps, folds and scans over the first axis of tensors."""

from collections.abc import Callable
from typing import Any

from tapeflow._src.control_flow.staging import common_length
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ops.array.shapes import concat
from tapeflow._src.ops.control_flow.branches import check_callable
from tapeflow._src.ops.control_flow.carries import Flat, StructureError
from tapeflow._src.ops.control_flow.loops import same_structure, sweep, without_gradient
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError


def as_elements(elems: Any) -> Any:
    """A nest of tensors. A list of Python numbers is one tensor."""
    plain = all(isinstance(leaf, bool | int | float | complex) for leaf in nest.flatten(elems))
    return to_tensor(elems) if plain else nest.map_structure(to_tensor, elems)


def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
    fn_output_signature: Any = None,
) -> Any:
    """Applies `fn` to one slice of `elems` after another, and stacks the results.

    `fn_output_signature` (or `dtype`) gives the dtypes or TensorSpecs of a result. It is checked
    if given, but never needed. `parallel_iterations`, `swap_memory` and `infer_shape` are hints.
    """
    check_callable(fn=fn)
    signature = dtype if fn_output_signature is None else fn_output_signature

    def step(state: Any, element: Any) -> tuple[Any, Any]:
        result = with_autograph(fn)(element)
        return state, result if signature is None else conformed(result, signature)

    return without_gradient(sweep(step, (), as_elements(elems))[1], back_prop)


def conformed(result: Any, signature: Any) -> Any:
    """A function's result as tensors, given a nest of their dtypes or TensorSpecs."""
    specs, structure = nest.split(signature)
    if not nest.is_nested(signature) and nest.is_nested(result):
        result = to_tensor(result)
    if not same_structure(result, signature):
        raise StructureError(f"the function returned {nest.split(result)[1]}, not {structure}")

    def convert(value: Any, spec: Any) -> Any:
        if value is None:
            return None
        spec = spec if isinstance(spec, TensorSpec) else TensorSpec(None, spec)
        return with_shape(to_tensor(value, spec.dtype), spec.type.dims)

    return structure.unflatten(map(convert, nest.flatten(result), specs))


def _seeded(elems: Any, initializer: Any, reverse: bool) -> tuple[Any, Any]:
    """The first accumulator and the elements to fold into it."""
    elems = as_elements(elems)
    if initializer is not None:
        return initializer, elems
    if common_length(nest.flatten(elems)) == 0:
        raise ShapeError("elems is empty, so an initializer is needed")
    first, rest = (-1, slice(None, -1)) if reverse else (0, slice(1, None))
    return tuple(nest.map_structure(lambda x, k=key: x[k], elems) for key in (first, rest))


def _fold(fn: Any, elems: Any, initializer: Any, back_prop: bool, reverse: bool) -> Any:
    check_callable(fn=fn)
    start, rest = _seeded(elems, initializer, reverse)
    last, _ = sweep(lambda a, x: (with_autograph(fn)(a, x), ()), start, rest, reverse)
    return without_gradient(last, back_prop)


def foldl(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """Runs `accumulator = fn(accumulator, element)` from the first slice of `elems` to the last.

    Without an `initializer`, the first slice is one.
    """
    return _fold(fn, elems, initializer, back_prop, False)


def foldr(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """Like `foldl`, from the last slice to the first."""
    return _fold(fn, elems, initializer, back_prop, True)


def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """Like `foldl`, or `foldr` with `reverse`, but stacks the accumulator after every slice."""
    check_callable(fn=fn)
    start, rest = _seeded(elems, initializer, reverse)

    def step(before: Any, element: Any) -> tuple[Any, Any]:
        result = with_autograph(fn)(before, element)
        after = Flat(result, Flat(before), "the accumulator before and after a step")
        return after.value, nest.pack_sequence_as(before, after.leaves)

    rows = sweep(step, start, rest, reverse)[1]
    if initializer is None:
        order = -1 if reverse else 1
        rows = nest.map_structure(lambda x, ys: concat([x[None], ys][::order], 0), start, rows)
    return without_gradient(rows, back_prop)
