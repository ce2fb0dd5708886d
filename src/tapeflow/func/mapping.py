"""vmap: vectorization along any axes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.sizes import compatible, to_axis
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_or, equal, not_equal
from tapeflow._src.primitives.effects import check
from tapeflow._src.transforms.vectorized import Plan, map_at_once
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError
from tapeflow.func.parameters import arrays_as_tensors


def _axes_of(axes: Any, structure: Any, what: str) -> list[int | None]:
    """An axis for each leaf, from a nest in which one axis may stand for a whole part."""

    def walk(axes: Any, part: Any, path: list[Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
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
def _vmap(values: Any, axes: Any) -> list[Tensor]:
    """The arguments with their mapped axis first."""
    pairs = zip(map(to_tensor, values), axes, strict=True)
    batches = [layout.move_axis(x, to_axis(axis, len(x.dims)), 0) for x, axis in pairs]
    if not all(compatible(x.dims[0], batches[0].dims[0]) for x in batches):
        raise ShapeError(f"the mapped axes differ in size: {[x.dims[0] for x in batches]}")
    return batches


@op("batch")
def _vmap_result(batch: Any, axis: int | None) -> Tensor:
    if axis is not None:
        return layout.move_axis(batch, 0, to_axis(axis, len(batch.dims)))
    first = layout.narrow(batch, 0, 0, 1)
    same = bitwise_or(equal(batch, first), not_equal(batch, batch))
    check(same, "a result of vmap whose out_axes is None differs from example to example")
    return layout.reshape(first, batch.dims[1:])


def vmap(
    f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, chunk_size: int | None = None
) -> Any:
    """Returns a function that applies `f` to each slice of its arguments, all at once.

    `in_axes` is the axis to map, None for none, or a tuple with such a choice or a nest of them
    for each positional argument. Keyword arguments are not mapped. `out_axes` likewise places the
    new axis in the results. With `chunk_size`, only that many slices are in memory at a time.

    >>> tf.func.vmap(tf.reduce_sum, in_axes=1)(tf.ones([2, 3])).numpy()
    array([2., 2., 2.], dtype=float32)
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be None or positive, not {chunk_size}")

    @functools.wraps(f, updated=())
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = arrays_as_tensors((args, kwargs))
        leaves, spec = nest.split(args)
        axes = _axes_of(in_axes, args, "in_axes")
        moving = [i for i, axis in enumerate(axes) if axis is not None and leaves[i] is not None]
        if not moving:
            raise ValueError("vmap needs at least one argument to map")

        def one(*examples: Tensor) -> Any:
            given = dict(zip(moving, examples, strict=True))
            values = spec.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
            return with_autograph(f)(*values, **kwargs)

        def staged() -> Any:
            batches = _vmap([leaves[i] for i in moving], tuple(axes[i] for i in moving))
            result = map_at_once(one, batches, Plan(chunk_size))
            outputs, structure = nest.split(result)
            pairs = zip(outputs, _axes_of(out_axes, result, "out_axes"), strict=True)
            return structure.unflatten([y if y is None else _vmap_result(y, a) for y, a in pairs])

        return compiled(staged)

    return vectorized
