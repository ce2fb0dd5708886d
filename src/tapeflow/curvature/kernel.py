"""The empirical neural tangent kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow import distribute, func
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest
from tapeflow.curvature.matrices import (
    converted,
    example_count,
    for_each_shape,
    on_one_example,
    read_only,
)
from tapeflow.curvature.progress import progress_bar
from tapeflow.func.parameters import arrays_as_tensors, mapped


def ntk(
    model: Callable[[Any, Any], Any],
    params: Any,
    x1: Any,
    x2: Any = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Tensor:
    """Returns J(x1) J(x2)ᵀ, for the Jacobian J of `model(params, batch)` in `params`.

    If one example's output has shape S, the kernel has shape `[len(x1), len(x2)] + S + S`. `x2` is
    `x1` unless given. With `batch_size`, it is computed in square blocks of that many examples,
    which ranks share under MPI.
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be None or positive, not {batch_size}")
    params, x1, x2 = arrays_as_tensors((params, x1, x1 if x2 is None else x2))

    def output(params: Any, example: Any) -> Any:
        y = on_one_example(converted(model))(params, example)
        if nest.is_nested(y):
            raise TypeError("the model must return one tensor")
        return y[0]

    def block(a: Any, b: Any) -> Tensor:
        jacobians = func.vmap(func.jacrev(output), (None, 0))
        rank = len(output(params, mapped(lambda x: x[0], a)).dims)
        pairs = zip(*(nest.flatten(jacobians(params, x)) for x in (a, b)), strict=True)
        shares = [tf.tensordot(j, k, 2 * [list(range(rank + 1, len(j.dims)))]) for j, k in pairs]
        order = [0, rank + 1, *range(1, rank + 1), *range(rank + 2, 2 * rank + 2)]
        return tf.transpose(tf.add_n(shares), order)

    def staged(a: Any, b: Any) -> Tensor:
        return read_only(lambda: block(a, b))  # type: ignore[no-any-return]

    if batch_size is None:
        return compiled(lambda: staged(x1, x2))  # type: ignore[no-any-return]
    return _in_blocks(for_each_shape(staged), x1, x2, batch_size, progress)


def _in_blocks(block: Any, x1: Any, x2: Any, size: int, progress: bool) -> Tensor:
    def cut(batch: Any) -> list[Any]:
        starts = range(0, example_count(batch), size)
        return [mapped(lambda x, i=i: x[i : i + size], batch) for i in starts]  # type: ignore[misc]

    rows, columns, rank = cut(x1), cut(x2), distribute.rank()
    # Every rank has a row of blocks, if need be an empty one, since all take part in the gather.
    shares = np.array_split(np.arange(len(rows)), distribute.size())
    lengths = [sum(example_count(rows[i]) for i in share) for share in shares]
    mine, parts = [rows[i] for i in shares[rank]] or rows[:1], []
    with progress_bar("ntk", "block", len(mine) * len(columns), progress) as bar:
        for a in mine:
            parts.append(tf.concat([block(a, b) for b in columns], 1))
            bar.update(len(columns))
    return distribute.all_gather(tf.concat(parts, 0)[: lengths[rank]], sizes=lengths)
