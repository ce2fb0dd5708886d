"""Running a graph's nodes again: in a new trace, eagerly, or on NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tapeflow._src._native import current_trace
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.graph import Graph, Node, Options, Params, Rules, Symbol
from tapeflow._src.ir.primitive import as_list
from tapeflow._src.ir.sizes import UNKNOWN, is_unknown
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.util.collector import fewer_collections
from tapeflow._src.util.errors import OpError

Values = dict[Symbol, Tensor]
_FOLD_LIMIT = 1 << 16  # Elements. Larger values are not worth computing while tracing.
_SHAPE_LIMIT = 64  # Elements. A longer vector of integers is data, not a shape.


def build(
    function: Callable[..., Sequence[Tensor]],
    types: Sequence[TensorType],
    options: Options = Options(),  # noqa: B008
) -> Graph:
    """Traces a function that captures nothing into a graph that stands on its own."""
    with fewer_collections(), Trace(inherit=False) as trace:
        graph = trace.graph(function(*map(trace.placeholder, types)))
    assert len(graph.inputs) == len(types), "the function captured a tensor"
    graph.options = options
    return graph


class attributed_to:  # noqa: N801
    """Gives the nodes that a block stages the origin of `node`, and no effects that it lacks."""

    __slots__ = ("before", "trace", "node", "pure")

    def __init__(self, node: Node, pure: bool = False) -> None:
        self.trace, self.node, self.pure = current_trace(), node, pure

    def __enter__(self) -> None:
        if trace := self.trace:
            self.before = trace.origin, trace.pure
            own = self.node.origin
            trace.origin = own if own and own.line else trace.origin or own
            trace.pure = self.pure or trace.pure

    def __exit__(self, *_: object) -> None:
        if trace := self.trace:
            trace.origin, trace.pure = self.before


def replay_node(node: Node, values: Values, pure: bool = False) -> None:
    with attributed_to(node, pure or not node.effectful):
        results = node.primitive.rebind([values[x] for x in node.inputs], node.params)
    # Under a tape, the results may end with residuals.
    values.update(zip(node.outputs, results, strict=False))


def replay(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Calls a graph node by node, in the current trace or eagerly, where recorders see it."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        replay_node(node, values)
    return [values[x] for x in graph.outputs]


def recompute(graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None) -> Values:
    """Every value of a call that has already happened, without repeating its effects."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    known = {} if outputs is None else dict(zip(graph.outputs, outputs, strict=True))
    for node in graph.nodes:
        if not all(x in known for x in node.outputs):
            replay_node(node, values, pure=True)
        values.update((x, known[x]) for x in node.outputs if x in known)
    return values


def run_reference(
    primitive: Rules[Params],
    arrays: Sequence[np.ndarray],
    params: Params,
    types: Sequence[TensorType],
) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        results = as_list(primitive.reference(arrays, params))
        pairs = zip(results, types, strict=True)
        return [r if is_list(t) else np.asarray(r, t.dtype.numpy) for r, t in pairs]


def evaluate_node(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return run_reference(node.primitive, arrays, node.params, [x.type for x in node.outputs])


def interpret(graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a graph with the NumPy reference of each node. This is the oracle for back ends."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        results = evaluate_node(node, [values[x] for x in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [values[x] for x in graph.outputs]


def _foldable(node: Node) -> bool:
    simple = node.primitive.cacheable and not node.effectful and not node.dynamic
    return simple and all(_has_at_most(x, _FOLD_LIMIT) for x in node.outputs)


def _has_at_most(x: Tensor, elements: int) -> bool:
    plain = x.type.concrete and not x.type.symbolic and not is_list(x.type)
    return plain and x.type.size <= elements


def _captured_value(symbol: Symbol) -> np.ndarray | None:
    outside = (value for value, inside in symbol.trace.captures.values() if inside is symbol)
    source = next(outside, None)
    return partial_value(source) if isinstance(source, Tensor) else None


def holds_sizes(x: Tensor) -> bool:
    """Whether a tensor could be a shape, whose elements are worth following one by one."""
    return _has_at_most(x, _SHAPE_LIMIT) and x.dtype.is_integer


def is_partial(value: np.ndarray | None, like: Tensor) -> bool:
    return value is None or (value.dtype == object and like.dtype.is_integer)


def as_partial_value(value: np.ndarray | Sequence[object], like: Tensor) -> np.ndarray | None:
    """An array of sizes of any kind, in the form that `partial_value` returns."""
    value = np.asarray(value, object)
    if symbolic := [x for x in value.ravel() if isinstance(x, SymbolicSize)]:
        # Arithmetic on sizes does not wrap around, as that on tensors does.
        dtype = like.dtype
        return (
            value
            if dtype.is_integer
            and all(is_unknown(x) or dtype.min <= x <= dtype.max for x in symbolic)
            else None
        )
    unknown = sum(x is UNKNOWN for x in value.ravel())
    return (
        value.astype(like.dtype.numpy) if not unknown else value if unknown < value.size else None
    )


def _partial_results(node: Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
    """Runs a reference on objects: arithmetic passes UNKNOWN on, and whatever reads it fails."""
    filled = [
        np.full(x.dims, UNKNOWN) if array is None else array
        for x, array in zip(node.inputs, arrays, strict=True)
    ]
    try:
        is_cast = node.primitive.name == "cast"
        results = filled if is_cast else as_list(node.primitive.reference(filled, node.params))
        return list(map(as_partial_value, results, node.outputs))
    except (ArithmeticError, AttributeError, IndexError, OpError, TypeError, ValueError):
        return [None] * len(node.outputs)


def _is_decided(value: np.ndarray | None) -> bool:
    """Whether each element is a number or a symbolic size."""
    return value is not None and (
        value.dtype != object or all(x is not UNKNOWN for x in value.flat)
    )


def _follows_sizes(
    node: Node, gaps: Sequence[Tensor], known: Mapping[Tensor, np.ndarray | None]
) -> bool:
    """Whether to evaluate a node although `gaps` are no numbers. Symbolic sizes can be compared."""
    compares = all(_is_decided(known[x]) for x in gaps) and node.output.dtype.is_bool
    return all(map(holds_sizes, gaps if compares else (*gaps, *node.outputs)))


def partial_value(tensor: Tensor) -> np.ndarray | None:
    """Like `static_value`, but a shape may be an array of objects, with UNKNOWN in its gaps."""
    if is_list(tensor.type):
        return None
    if not isinstance(tensor, Symbol):
        return to_numpy(tensor)
    if not tensor.trace.open:
        return None
    known, pending = tensor.trace.known, [tensor]
    while pending:
        symbol = pending[-1]
        node = symbol.node
        if symbol in known:
            pending.pop()
        elif node is None:
            known[symbol] = _captured_value(symbol)
        elif not _foldable(node):
            known[symbol] = None
        else:
            gaps = [x for x in node.inputs if x in known and is_partial(known[x], x)]
            if gaps and not _follows_sizes(node, gaps, known):
                known[symbol] = None
            elif missing := [x for x in node.inputs if x not in known]:
                pending.append(missing[0])
            else:
                arrays = [known[x] for x in node.inputs]
                results: Sequence[np.ndarray | None]
                if gaps or node.primitive.yields_sizes:
                    results = _partial_results(node, arrays)
                else:
                    results = evaluate_node(node, [x for x in arrays if x is not None])
                known.update(zip(node.outputs, results, strict=True))
    value: np.ndarray | None = known[tensor]
    return value


def static_value(tensor: Tensor) -> np.ndarray | None:
    """The value of a tensor if it is already decided, as by constants and known sizes."""
    value = partial_value(tensor)
    return None if is_partial(value, tensor) else value


def argument_value(tensor: Tensor) -> np.ndarray | None:
    """Like `static_value`, for a static argument of an op, which may hold symbolic sizes."""
    value = partial_value(tensor)
    return value if not is_partial(value, tensor) or _is_decided(value) else None
