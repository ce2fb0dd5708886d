"""vmap: vectorization along any axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tapeflow._src.batching.vectorize import Fallback
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.composites import holds_composite
from tapeflow._src.ir.sizes import compatible, to_axis
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.rows import from_pieces, in_pieces, map_composites
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_or, equal, not_equal
from tapeflow._src.primitives.effects import check
from tapeflow._src.transforms.vectorized import Plan, map_at_once
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError
from tapeflow.func.parameters import arrays_as_tensors

# An axis, None for no axis, or a nest of such choices.
Axes: TypeAlias = "int | None | Sequence[Axes] | Mapping[Any, Axes]"


def _axes_of(axes: Axes, structure: object, what: str) -> list[int | None]:
    """An axis for each leaf, from a nest in which one axis may stand for a whole part."""

    def walk(
        axes: Axes, part: object, path: list[Hashable]
    ) -> Iterator[tuple[tuple[Hashable, ...], int | None]]:
        ours, theirs = nest.children(axes), nest.children(part)
        if ours is None:
            if axes is not None and not isinstance(axes, int):
                raise TypeError(f"{what} must hold integers and None, not {axes!r}")
            yield from (((*path, *rest), axes) for rest in nest.split(part)[1].paths())
        elif theirs is None or list(ours) != list(theirs):
            found = "one value" if theirs is None else f"the items {list(theirs)}"
            raise ValueError(f"{what} has the items {list(ours)} at path {path}, for {found}")
        else:
            for key, item in ours.items():
                yield from walk(item, theirs[key], [*path, key])

    by_path = dict(walk(axes, structure, []))
    return [by_path[path] for path in nest.split(structure)[1].paths()]


@op("*values")
def _vmap(values: Sequence[TensorLike], axes: Sequence[Any]) -> list[Tensor]:
    """The arguments with their mapped axis first."""
    pairs = zip(map(to_tensor, values), axes, strict=True)
    batches = [layout.move_axis(x, to_axis(axis, len(x.dims)), 0) for x, axis in pairs]
    if not all(compatible(x.dims[0], batches[0].dims[0]) for x in batches):
        raise ShapeError(f"the mapped axes differ in size: {[x.dims[0] for x in batches]}")
    return batches


@op("batch")
def _vmap_result(batch: Tensor, axis: int | None) -> Tensor:
    """Moves the mapped axis into place. For None, checks that all slices agree and keeps one."""
    if axis is not None:
        return layout.move_axis(batch, 0, to_axis(axis, len(batch.dims)))
    first = layout.narrow(batch, 0, 0, 1)
    same = bitwise_or(equal(batch, first), not_equal(batch, batch))
    check(same, "a result of vmap whose out_axes is None differs from example to example")
    return layout.reshape(first, batch.dims[1:])


def vmap(
    f: Callable[..., Any], in_axes: Axes = 0, out_axes: Axes = 0, chunk_size: int | None = None
) -> Callable[..., Any]:
    """Makes a function that applies `f` to every slice of its arguments, all at once.

    Args:
        f: A function of one slice. It is traced, and may return any nest of tensors.
        in_axes: The axis to map over, or a tuple with a choice for each positional argument: an
            axis, None for an argument that is not mapped, or a nest of these. Keyword arguments are
            never mapped.
        out_axes: Where the mapped axis goes in the results, likewise. None is for a result that is
            the same for all slices, which is checked.
        chunk_size: How many slices are in memory at a time. By default all are.

    Returns:
        A function of the whole arguments, which returns the stacked results.

    Examples:
        >>> tf.func.vmap(tf.reduce_sum, in_axes=1)(tf.ones([2, 3])).numpy()
        array([2., 2., 2.], dtype=float32)
        >>> tf.func.vmap(tf.multiply, in_axes=(0, None))(tf.range(3), 10).numpy()
        array([ 0, 10, 20], dtype=int32)
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be None or positive, not {chunk_size}")

    @functools.wraps(f, updated=())
    def vectorized(*args: object, **kwargs: object) -> Any:
        args, kwargs = arrays_as_tensors((args, kwargs))
        leaves, spec = nest.split(args)
        axes = _axes_of(in_axes, args, "in_axes")
        mapped_at = [i for i, axis in enumerate(axes) if axis is not None and leaves[i] is not None]
        if not mapped_at:
            raise ValueError("vmap needs at least one argument to map")

        def one(*examples: Tensor) -> Any:
            given = dict(zip(mapped_at, examples, strict=True))
            values = spec.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
            return with_autograph(f)(*values, **kwargs)

        if holds_composite(rows := [leaves[i] for i in mapped_at]):
            if out_axes != 0 or any(axes[i] != 0 for i in mapped_at):
                raise ValueError("with sparse or ragged arguments, vmap maps the first axes only")
            Fallback().announce("a map over sparse or ragged rows")
            return map_composites(lambda row: one(*row), rows)

        def dense(*examples: Tensor) -> Any:
            result = one(*examples)
            if out_axes != 0 and holds_composite(result):
                raise ValueError("with sparse or ragged results, out_axes must be 0")
            return in_pieces(result)

        def staged() -> Any:
            batches = _vmap([leaves[i] for i in mapped_at], tuple(axes[i] for i in mapped_at))
            result = map_at_once(dense, batches, Plan(chunk_size))
            outputs, structure = nest.split(result)
            pairs = zip(outputs, _axes_of(out_axes, result, "out_axes"), strict=True)
            return structure.unflatten([y if y is None else _vmap_result(y, a) for y, a in pairs])

        return from_pieces(compiled(staged, [leaves[i] for i in mapped_at]))

    return vectorized
