"""Maps, folds and scans over the first axis of tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tapeflow._src.control_flow.staging import common_length
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import DTypeLike, Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.composites import CompositeSpec, CompositeTensor, holds_composite
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.shapes import concat
from tapeflow._src.ops.control_flow.branches import as_block, check_callable
from tapeflow._src.ops.control_flow.carries import Flat, StructureError
from tapeflow._src.ops.control_flow.loops import same_structure, sweep, without_gradient
from tapeflow._src.ops.control_flow.rows import map_rows
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError

Signature: TypeAlias = Nest[DTypeLike | TensorSpec | CompositeSpec]


def as_elements(elems: object) -> Any:
    """A nest of tensors. A list of Python numbers is one tensor."""
    leaves, structure = nest.split(elems)
    if all(isinstance(leaf, bool | int | float | complex) for leaf in leaves):
        return to_tensor(structure.unflatten(leaves))
    return nest.map_structure(to_tensor, elems)


def map_fn(
    fn: Callable[..., object],
    elems: Nest[TensorLike | CompositeTensor],
    dtype: Signature | None = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
    fn_output_signature: Signature | None = None,
) -> Any:
    """Applies a function to one slice of tensors after another, and stacks the results.

    The slices go in order, so `fn` may have effects. `vectorized_map` is faster where it applies.

    Args:
        fn: Takes a slice, in the structure of `elems`. Its results must have one shape for all
            slices.
        elems: A tensor, or a nest of tensors that have the same first size. They may be sparse or
            ragged.
        dtype: The older name of `fn_output_signature`.
        parallel_iterations: Ignored.
        back_prop: False stops the gradient at the result.
        swap_memory: Ignored.
        infer_shape: Ignored.
        name: Ignored.
        fn_output_signature: The dtypes or `TensorSpec`s of a result of `fn`, in its structure. It
            is checked if it is given. Unlike in TensorFlow it is needed only for sparse or ragged
            results of dense `elems`, which take a `SparseTensorSpec` or a `RaggedTensorSpec`.
            Without it, a result with the rank of a ragged row is stacked as a ragged tensor.

    Returns:
        The results of `fn`, each leaf stacked along a new first axis.

    Examples:
        >>> tf.map_fn(tf.reduce_sum, tf.constant([[1, 2], [3, 4]])).numpy()
        array([3, 7], dtype=int32)
    """
    check_callable(fn=fn)
    signature = dtype if fn_output_signature is None else fn_output_signature

    if holds_composite((elems, signature)):
        return without_gradient(_map_composites(as_block(fn), elems, signature), back_prop)

    def step(state: tuple[()], element: Nest[Tensor]) -> tuple[tuple[()], object]:
        result = as_block(fn)(element)
        return state, result if signature is None else conformed(result, signature)

    return without_gradient(sweep(step, (), as_elements(elems))[1], back_prop)


def _map_composites(fn: Callable[..., object], elems: object, signature: Signature | None) -> Any:
    """`map_fn` over sparse or ragged rows, or with such results."""
    specs = nest.flatten(signature)
    composites = [x for x in nest.flatten(elems) if isinstance(x, CompositeTensor)]

    def spec_of(position: int, x: Tensor) -> CompositeSpec | None:
        if signature is not None:
            return specs[position] if isinstance(specs[position], CompositeSpec) else None
        alike = (one for one in composites if one.shape[1:].rank == x.ndim)
        return next(filter(None, (one._spec_for_rows(x) for one in alike)), None)

    if signature is None:
        return map_rows(fn, elems, spec_of)
    rows = elems if composites else as_elements(elems)
    return map_rows(lambda row: conformed(fn(row), signature), rows, spec_of)


def conformed(result: object, signature: Signature) -> Any:
    """A function's result as tensors, given a nest of their dtypes or TensorSpecs."""
    specs, structure = nest.split(signature)
    if not nest.is_nested(signature) and isinstance(result, Sequence) and nest.is_nested(result):
        result = to_tensor(result)
    if not same_structure(result, signature):
        raise StructureError(f"the function returned {nest.split(result)[1]}, not {structure}")

    def convert(value: TensorLike | None, spec: DTypeLike | TensorSpec | CompositeSpec) -> object:
        if value is None:
            return None
        if isinstance(spec, CompositeSpec):
            return spec._as_row(value)
        spec = spec if isinstance(spec, TensorSpec) else TensorSpec(None, spec)
        return with_shape(to_tensor(value, spec.dtype), spec.type.dims)

    return structure.unflatten(map(convert, nest.flatten(result), specs))


def _seeded(
    elems: Nest[TensorLike], initializer: object, reverse: bool
) -> tuple[object, Nest[Tensor]]:
    """The first accumulator and the elements to fold into it."""
    elems = as_elements(elems)
    if initializer is not None:
        return initializer, elems
    if common_length(nest.flatten(elems)) == 0:
        raise ShapeError("elems is empty, so an initializer is needed")
    first, rest = (-1, slice(None, -1)) if reverse else (0, slice(1, None))
    return tuple(nest.map_structure(lambda x, k=key: x[k], elems) for key in (first, rest))


def _fold(
    fn: Callable[..., object],
    elems: Nest[TensorLike],
    initializer: object,
    back_prop: bool,
    reverse: bool,
) -> Any:
    check_callable(fn=fn)
    start, rest = _seeded(elems, initializer, reverse)
    last, _ = sweep(lambda a, x: (as_block(fn)(a, x), ()), start, rest, reverse)
    return without_gradient(last, back_prop)


def foldl(
    fn: Callable[..., object],
    elems: Nest[TensorLike],
    initializer: object = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """Folds the slices of tensors into an accumulator, from the first slice to the last.

    Args:
        fn: Takes the accumulator and a slice, and returns the next accumulator. In a trace, that
            must keep its structure, dtypes and shapes.
        elems: A tensor, or a nest of tensors that have the same first size.
        initializer: The first accumulator, which may be a nest. None takes the first slice.
        parallel_iterations: Ignored.
        back_prop: False stops the gradient at the result.
        swap_memory: Ignored.
        name: Ignored.

    Returns:
        The last accumulator.

    Raises:
        ValueError: If `elems` is empty and there is no `initializer`.

    Examples:
        >>> int(tf.foldl(lambda number, digit: 10 * number + digit, tf.constant([1, 2, 3])))
        123
    """
    return _fold(fn, elems, initializer, back_prop, False)


def foldr(
    fn: Callable[..., object],
    elems: Nest[TensorLike],
    initializer: object = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """Folds the slices of tensors into an accumulator, from the last slice to the first.

    Args:
        fn: Takes the accumulator and a slice, and returns the next accumulator. In a trace, that
            must keep its structure, dtypes and shapes.
        elems: A tensor, or a nest of tensors that have the same first size.
        initializer: The first accumulator, which may be a nest. None takes the last slice.
        parallel_iterations: Ignored.
        back_prop: False stops the gradient at the result.
        swap_memory: Ignored.
        name: Ignored.

    Returns:
        The last accumulator.

    Raises:
        ValueError: If `elems` is empty and there is no `initializer`.

    Examples:
        >>> int(tf.foldr(lambda number, digit: 10 * number + digit, tf.constant([1, 2, 3])))
        321
    """
    return _fold(fn, elems, initializer, back_prop, True)


def scan(
    fn: Callable[..., object],
    elems: Nest[TensorLike],
    initializer: object = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """Folds the slices of tensors into an accumulator, and stacks its value after each slice.

    Args:
        fn: Takes the accumulator and a slice, and returns the next accumulator. In a trace, that
            must keep its structure, dtypes and shapes.
        elems: A tensor, or a nest of tensors that have the same first size.
        initializer: The first accumulator, which may be a nest. None takes the slice that comes
            first.
        parallel_iterations: Ignored.
        back_prop: False stops the gradient at the result.
        swap_memory: Ignored.
        infer_shape: Ignored.
        reverse: Whether to go from the last slice to the first.
        name: Ignored.

    Returns:
        The accumulators, each at the position of the slice that it took in last.

    Raises:
        ValueError: If `elems` is empty and there is no `initializer`.

    Examples:
        >>> tf.scan(tf.add, tf.constant([1, 2, 3])).numpy()
        array([1, 3, 6], dtype=int32)
        >>> tf.scan(tf.add, tf.constant([1, 2, 3]), initializer=10, reverse=True).numpy()
        array([16, 15, 13], dtype=int32)
    """
    check_callable(fn=fn)
    start, rest = _seeded(elems, initializer, reverse)

    def step(before: object, element: Nest[Tensor]) -> tuple[object, object]:
        result = as_block(fn)(before, element)
        after = Flat(result, Flat(before), "the accumulator before and after a step")
        return after.value, nest.pack_sequence_as(before, after.leaves)

    rows = sweep(step, start, rest, reverse)[1]
    if initializer is None:
        order = -1 if reverse else 1
        rows = nest.map_structure(lambda x, ys: concat([x[None], ys][::order], 0), start, rows)
    return without_gradient(rows, back_prop)
