"""Mapping a function over the first axis of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from tapeflow.core import nest
from tapeflow.core.errors import ShapeError, UnimplementedError
from tapeflow.core.sizes import UNKNOWN
from tapeflow.core.tensor import Tensor
from tapeflow.derive.batch import vectorize
from tapeflow.derive.deferred import Pending, batch_type, defer, dependencies, example_type
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.dispatch.state import write_variable
from tapeflow.dispatch.tracing import compiled, trace
from tapeflow.ops.shapes import stack
from tapeflow.primitives.layout import broadcast, reshape


@op("x")
def _repeated(x: Any, size: int) -> Tensor:
    x = to_tensor(x)
    return broadcast(x, (size, *x.dims))


def _batch_size(batches: Sequence[Tensor]) -> Any:
    """The first size of the arguments. One whose first size is 1 serves every example."""
    if not batches or any(x.dims == () for x in batches):
        raise ShapeError("a map needs arguments that have at least one axis")
    sizes = {UNKNOWN if x.dims is None else x.dims[0] for x in batches}
    known = sizes - {1, UNKNOWN}
    if len(known) > 1:
        raise ShapeError(f"mapped tensors differ in their first size: {[x.type for x in batches]}")
    return known.pop() if known else UNKNOWN if UNKNOWN in sizes else 1


def map_at_once(function: Callable[..., Any], batches: Sequence[Tensor]) -> Any:
    """Stages function(*examples) for a whole batch as one pass. Call it in a trace."""
    size = _batch_size(batches)
    traced = trace(function, list(map(example_type, batches)))
    graph, count, results = traced.graph, len(batches), sum(traced.present)
    # Each example gets a random stream of its own.
    streams = {i: x for i, x in enumerate(traced.captures, count) if hasattr(x, "split_stream")}
    plain = [i for i, x in enumerate(traced.writes, results) if not hasattr(x, "split_stream")]

    def batched(*inputs: Tensor) -> list[Tensor]:
        values, size = list(inputs), _batch_size(inputs[:count])
        mapped = [i in streams or (i < count and x.dims[0] == size) for i, x in enumerate(inputs)]
        for i, x in enumerate(inputs):
            if i in streams:
                values[i] = streams[i].split_stream(x, size)
            elif i < count and not mapped[i]:
                values[i] = reshape(x, x.dims[1:])
        outputs, varying = vectorize(graph, values, mapped, size)
        if any(varying[i] for i in plain):
            raise UnimplementedError("a vectorized function assigns a variable per example")
        stacked = [
            y if v else _repeated(y, size) for y, v in zip(outputs[:results], varying, strict=False)
        ]
        return stacked + [outputs[i] for i in plain]

    types, depends = graph.output_types, dependencies(graph)
    types = [batch_type(t, size) for t in types[:results]] + [types[i] for i in plain]
    pending = Pending(
        batched, types, depends[:results] + [depends[i] for i in plain], effectful=graph.effectful
    )
    outputs = defer(pending, [*batches, *traced.captured_values()])
    for i, value in zip(plain, outputs[results:], strict=True):
        write_variable(traced.writes[i - results], value)
    for stream in streams.values():
        stream.advance_stream()
    return traced.pack(outputs)


def map_in_turn(function: Callable[..., Any], batches: Sequence[Tensor]) -> Any:
    """Calls function(*examples) for one example after another, and stacks the results."""
    rows = [function(*(x[i] for x in batches)) for i in range(_batch_size(batches))]
    if not rows:
        return map_at_once(function, batches)
    return nest.map_structure(lambda *ys: None if ys[0] is None else stack(ys), *rows)


def vectorized_map(
    fn: Callable[[Any], Any], elems: Any, fallback_to_while_loop: bool = True, warn: bool = True
) -> Any:
    """Applies `fn` to each slice of `elems` along its first axis, all at once."""
    leaves, spec = nest.split(elems)
    batches = [to_tensor(leaf) for leaf in leaves]
    return compiled(lambda: map_at_once(lambda *one: fn(spec.unflatten(one)), batches))
