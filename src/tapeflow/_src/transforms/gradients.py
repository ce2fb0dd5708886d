"""tf.gradients and tf.hessians: reverse mode over what a trace has already staged."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.autodiff.jvp import carries_derivatives
from tapeflow._src.autodiff.vjp import call_backward, node_vjp
from tapeflow._src.deferred.pending import Pending, defer, deferred, pending_of
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.graph import Call, Node, Origin, Symbol
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.primitive import executable_for
from tapeflow._src.ir.trace import reject
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import ones_like, zeros_like
from tapeflow._src.ops.array.indexed_slices import sparse_if_possible
from tapeflow._src.primitives.elementwise import accumulate, identity
from tapeflow._src.transforms import jacobians
from tapeflow._src.transforms.tape import UnconnectedGradients, conform, wants_zeros

# With the linear primitives, these make up the sums and products that integers have gradients in.
_RING = {
    "add",
    "sub",
    "neg",
    "mul",
    "mul_no_nan",
    "contract",
    "identity",
    "redirect_gradient",
    "accumulate",
}


@dataclasses.dataclass(frozen=True, slots=True)
class GradientOrigin(Origin):
    """The origin of what `tf.gradients(name=prefix)` staged for a `forward` node, if for any."""

    prefix: str = ""
    forward: Node | None = None
    summed: Any = None  # The tensor or variable whose shares the node adds up, if it does that.


def _gradient_origin(node: Node | None, prefix: str) -> GradientOrigin:
    origin = (node and node.origin) or Origin("gradients", "", 0)
    scope = origin.scope and origin.scope.for_gradient(prefix)
    return GradientOrigin(origin.op, origin.file, origin.line, origin.name, scope, prefix, node)


def _operands(node: Node) -> Sequence[Any]:
    """A node's inputs as its caller knew them: outside tensors and variables, not captures."""
    return node.output.trace.sources.get(node, node.inputs)  # type: ignore[no-any-return]


def _ancestors(targets: Sequence[Any], stops: set[int]) -> list[Node]:
    """The nodes that the targets come from, in this and enclosing traces, oldest first."""
    found, pending = set(), list(targets)
    while pending:
        x = pending.pop()
        if type(x) is Symbol and not x.trace.open:
            reject(x)
        if type(x) is Symbol and x.node and x.serial not in stops and x.node not in found:
            found.add(x.node)
            pending.extend(_operands(x.node))
    return sorted(found, key=lambda node: node.output.serial)


def _is_ring_node(node: Node) -> bool:
    primitive = node.primitive
    simple = primitive.linear or primitive.name in _RING or primitive is deferred
    return simple and all(x.dtype.is_integer for x in (*node.inputs, *node.outputs))


def _integer_backward(node: Node, call: Call, cotangents: list[Any], wanted: list[bool]) -> Any:
    """The backward pass of an integer node, which the cached ones take for a constant."""
    count, pending = len(call.inputs), pending_of(node)
    seeds = [
        zeros_like(y) if c is None else c for y, c in zip(call.outputs, cotangents, strict=True)
    ]

    def backward(*values: Tensor) -> list[Tensor]:
        inputs, seeds = values[:count], values[count:]
        if pending:
            outputs = replay(pending.graph(inputs), inputs)
            shares: Any = _differentiate(outputs, seeds, inputs, set(), "", integers=True)
        else:
            again = Call(inputs, node.primitive.bind_all(inputs, call.params), call.params)
            shares = node_vjp(node.primitive, again, seeds, wanted)
        return [zeros_like(x) if s is None else s for x, s in zip(inputs, shares, strict=True)]

    inputs, types = [*call.inputs, *seeds], [x.type for x in call.inputs]
    if pending:
        return defer(Pending(backward, types, [frozenset()] * count, pending.static), inputs)
    return replay(build(backward, [x.type for x in inputs]), inputs)


def _shares(node: Node, cotangents: list[Any], wanted: list[bool]) -> list[Any]:
    """What a node adds to the cotangent of each input. It stages at least one node for each."""
    pairs = zip(_operands(node), node.inputs, strict=True)
    inputs = [inside if isinstance(x, VariableBase) else x for x, inside in pairs]
    if carries_derivatives(node):
        executable = executable_for(node.primitive, inputs, node.params)
        shares = call_backward(executable, inputs, node.outputs, cotangents, wanted)
    else:
        shares = _integer_backward(
            node, Call(inputs, node.outputs, node.params), cotangents, wanted
        )
    shares = [share if w else None for share, w in zip(shares, wanted, strict=True)]
    return [identity(s) if s is not None and any(s is c for c in cotangents) else s for s in shares]


def _differentiate(
    targets: Sequence[Any],
    seeds: Sequence[Any],
    sources: Sequence[Any],
    stops: set[int],
    prefix: str,
    integers: bool,
) -> list[Any]:
    """The gradient in each source, or None. Nothing flows past the serial numbers in `stops`."""
    kinds = "iufc" if integers else "fc"
    active, nodes = {x.serial for x in sources if x.dtype.kind in kinds}, []
    for node in _ancestors(targets, stops):
        ring = integers and _is_ring_node(node)
        wanted = [x.serial in active and (ring or x.dtype.differentiable) for x in _operands(node)]
        if any(wanted) and (ring or carries_derivatives(node)):
            active.update(y.serial for y in node.outputs if ring or y.dtype.differentiable)
            nodes.append((node, wanted))

    sums: dict[int, Tensor] = {}

    def add(x: Any, share: Tensor) -> None:
        if x.serial in sums:
            origin, trace.origin = trace.origin, dataclasses.replace(trace.origin, summed=x)
            share, trace.origin = accumulate(sums[x.serial], share), origin
        sums[x.serial] = share

    trace = current_trace()
    before, trace.origin = trace.origin, _gradient_origin(None, prefix)
    try:
        for y, seed in zip(targets, seeds, strict=True):
            if y.serial in active:
                add(y, ones_like(y) if seed is None else conform(seed, y))
        for node, wanted in reversed(nodes):
            cotangents = [None if y.serial in stops else sums.get(y.serial) for y in node.outputs]
            if any(c is not None for c in cotangents):
                trace.origin = _gradient_origin(node, prefix)
                for x, share in zip(
                    _operands(node), _shares(node, cotangents, wanted), strict=True
                ):
                    if share is not None:
                        add(x, share)
    finally:
        trace.origin = before
    return [sums.get(x.serial) for x in sources]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _tensors(values: Any) -> list[Any]:
    return [x if isinstance(x, VariableBase) else to_tensor(x) for x in _listed(values)]


def _in_graph_mode(trace: Any) -> bool:
    while trace.parent is not None and not hasattr(trace, "integer_gradients"):
        trace = trace.parent
    return getattr(trace, "integer_gradients", False)


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    gate_gradients: bool = False,
    aggregation_method: Any = None,
    stop_gradients: Any = None,
    unconnected_gradients: Any = UnconnectedGradients.NONE,
) -> list[Any]:
    """Returns a list with the gradient of the sum of `ys` in each of `xs`. Needs a trace or Graph.

    `grad_ys` weights the elements of `ys`, and `stop_gradients` lists tensors to hold constant.
    `gate_gradients` and `aggregation_method` are hints, which the compiler has no use for.
    """
    trace, zeros = current_trace(), wants_zeros(unconnected_gradients)
    if trace is None:
        raise RuntimeError(
            "tf.gradients is not supported when eager execution is enabled; "
            "use tf.GradientTape, or call it inside tf.function"
        )
    targets, sources = _tensors(ys), _tensors(xs)
    seeds = [None] * len(targets) if grad_ys is None else _listed(grad_ys)
    if len(seeds) != len(targets):
        raise ValueError(f"there are {len(targets)} ys but {len(seeds)} grad_ys")
    stops = set() if stop_gradients is None else {x.serial for x in _tensors(stop_gradients)}
    integers = any(x.dtype.is_integer for x in sources) and _in_graph_mode(trace)
    found = _differentiate(targets, seeds, sources, stops, name or "gradients", integers)
    found = list(map(sparse_if_possible, found))
    return [
        zeros_like(x) if g is None and zeros else g for x, g in zip(sources, found, strict=True)
    ]


def hessians(
    ys: Any,
    xs: Any,
    gate_gradients: bool = False,
    aggregation_method: Any = None,
    name: str = "hessians",
) -> list[Tensor]:
    """Returns a list with the Hessian of the sum of `ys` in each of `xs`. Needs a trace or Graph.

    Each has the shape `x.shape + x.shape`.
    """
    sources, zero = _tensors(xs), UnconnectedGradients.ZERO

    def hessian(x: Any, slope: Any) -> Any:
        def backward(seed: Tensor) -> Any:
            return to_tensor(gradients(slope, x, seed, name, unconnected_gradients=zero)[0])

        return jacobians.jacobian(backward, slope, True, None)

    slopes = gradients(ys, sources, name=name, unconnected_gradients=zero)
    return [hessian(x, to_tensor(slope)) for x, slope in zip(sources, slopes, strict=True)]
