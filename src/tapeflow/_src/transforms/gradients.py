"""tf.gradients and tf.hessians: reverse mode over what a trace has already staged."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.autodiff.dependence import anchors_of, moved_outputs
from tapeflow._src.autodiff.jvp import carries_derivatives
from tapeflow._src.autodiff.vjp import call_backward, node_vjp
from tapeflow._src.deferred.closures import check_closures
from tapeflow._src.deferred.pending import Pending, defer, deferred, pending_of
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, wrapped_source
from tapeflow._src.ir.composites import entries_for, entries_of, in_form_of
from tapeflow._src.ir.graph import Call, Node, Origin, Symbol
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.primitive import Tangents, executable_for
from tapeflow._src.ir.trace import active_trace, reject
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import ones_like, zeros_like
from tapeflow._src.ops.array.indexed_slices import sparse_if_possible
from tapeflow._src.primitives.arithmetic import mul, mul_no_nan, neg, sub
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import accumulate, add, identity, redirect_gradient
from tapeflow._src.transforms import jacobians
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.stand_ins import present_value
from tapeflow._src.transforms.tape import (
    Unconnected,
    UnconnectedGradients,
    conform,
    missing_derivative,
    wants_zeros,
)

# With the linear primitives, these make up the sums and products that integers have gradients in.
_INTEGER_ARITHMETIC = frozenset(
    {add, sub, neg, mul, mul_no_nan, contract, identity, redirect_gradient, accumulate}
)


@dataclasses.dataclass(frozen=True, slots=True)
class GradientOrigin(Origin):
    """The origin of a node that `tf.gradients` staged. A tf.Graph names its operations by it."""

    prefix: str = ""  # The `name` that `tf.gradients` was given.
    forward: Node | None = None  # The node that is differentiated. None for the first cotangents.
    summed: Source | None = None  # The value whose cotangents the node adds up, if it does that.


def _gradient_origin(node: Node | None, prefix: str) -> GradientOrigin:
    origin = (node and node.origin) or Origin("gradients", "", 0)
    scope = origin.scope and origin.scope.for_gradient(prefix)
    return GradientOrigin(origin.op, origin.file, origin.line, origin.name, scope, prefix, node)


def _operands(node: Node) -> Sequence[Source]:
    """A node's inputs as its caller knew them: outside tensors and variables, not captures."""
    return node.output.trace.sources.get(node, node.inputs)


def _ancestors(targets: Sequence[Source], stops: set[int]) -> list[Node]:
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


def _tied_to(targets: Sequence[Source], stops: set[int]) -> set[int]:
    """The serial numbers of the values from which a path to a target passes through a tie."""
    reached = {y.serial for y in targets}
    tied: set[int] = set()
    for node in reversed(_ancestors(targets, stops)):
        serials = [x.serial if x.type.dtype.differentiable else 0 for x in _operands(node)]
        anchors = [serials[i] for i in anchors_of(node)]
        for y, used in zip(node.outputs, node.primitive.depends(node), strict=True):
            if y.serial in reached and y.serial not in stops and y.dtype.differentiable:
                inputs = [*anchors, *(serials[i] for i in used)]
                reached.update(inputs)
                tied.update(inputs if y.serial in tied else anchors)
    return tied


def _is_integer_arithmetic(node: Node) -> bool:
    primitive = node.primitive
    simple = primitive.linear or primitive in _INTEGER_ARITHMETIC or primitive is deferred
    return simple and all(x.dtype.is_integer for x in (*node.inputs, *node.outputs))


def _integer_backward(node: Node, call: Call, cotangents: Tangents, wanted: list[bool]) -> Tangents:
    """The backward pass of an integer node. The usual, cached one would treat it as a constant."""
    count, pending = len(call.inputs), pending_of(node)
    seeds = [
        zeros_like(y) if c is None else c for y, c in zip(call.outputs, cotangents, strict=True)
    ]

    def backward(*values: Tensor) -> list[Tensor]:
        inputs, seeds = values[:count], values[count:]
        if pending:
            outputs = replay(pending.graph(inputs), inputs)
            found = _differentiate(outputs, seeds, inputs, set(), "", integers=True)
        else:
            again = Call(inputs, node.primitive.bind_all(inputs, call.params), call.params)
            found = node_vjp(node.primitive, again, seeds, wanted)
        return [zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]

    inputs, types = [*call.inputs, *seeds], [x.type for x in call.inputs]
    if pending:
        return defer(Pending(backward, types, [frozenset()] * count, pending.static), inputs)
    return replay(build(backward, [x.type for x in inputs]), inputs)


def _input_cotangents(node: Node, cotangents: Tangents, wanted: list[bool]) -> Tangents:
    """What a node adds to the cotangent of each input.

    A cotangent that passes through unchanged is copied, so that in a tf.Graph each gradient comes
    from an operation of its own.
    """
    pairs = zip(_operands(node), node.inputs, strict=True)
    inputs = [inside if isinstance(x, VariableBase) else x for x, inside in pairs]
    found: Tangents
    if carries_derivatives(node):
        executable = executable_for(node.primitive, inputs, node.params)
        found = call_backward(
            executable, list(map(present_value, inputs)), node.outputs, cotangents, wanted
        )
    else:
        found = _integer_backward(node, Call(inputs, node.outputs, node.params), cotangents, wanted)
    found = [g if w else None for g, w in zip(found, wanted, strict=True)]
    return [identity(g) if g is not None and any(g is c for c in cotangents) else g for g in found]


def _active_nodes(
    targets: Sequence[Source], sources: Sequence[Source], stops: set[int], integers: bool
) -> tuple[set[int], list[tuple[Node, list[bool]]]]:
    """The serial numbers of the values that depend on a source, and the nodes that make them.

    Each node comes with a flag for each input, which is set if that input needs a cotangent.
    """
    kinds = "iufc" if integers else "fc"
    active, nodes = {x.serial for x in sources if x.type.dtype.kind in kinds}, []
    for node in _ancestors(targets, stops):
        integral = integers and _is_integer_arithmetic(node)
        wanted = [
            x.serial in active and (integral or x.type.dtype.differentiable)
            for x in _operands(node)
        ]
        moving = set(itertools.compress(node.inputs, wanted))
        if moved := node.outputs if integral and moving else moved_outputs(node, moving):
            active.update(y.serial for y in moved)
            nodes.append((node, wanted))
    return active, nodes


def _differentiate(
    targets: Sequence[Source],
    seeds: Sequence[TensorLike | None],
    sources: Sequence[Source],
    stops: set[int],
    prefix: str,
    integers: bool,
) -> Tangents:
    """The gradient in each source, or None. Nothing flows past the serial numbers in `stops`."""
    active, nodes = _active_nodes(targets, sources, stops, integers)
    sums: dict[int, Tensor] = {}
    trace = active_trace()

    def contribute(x: Source, cotangent: Tensor, origin: GradientOrigin) -> None:
        if x.serial in sums:
            trace.origin = dataclasses.replace(origin, summed=x)
            cotangent = accumulate(sums[x.serial], cotangent)
            trace.origin = origin
        sums[x.serial] = cotangent

    before = trace.origin
    trace.origin = origin = _gradient_origin(None, prefix)
    try:
        for y, seed in zip(targets, seeds, strict=True):
            if y.serial in active:
                contribute(y, ones_like(y) if seed is None else conform(seed, y), origin)
        for node, wanted in reversed(nodes):
            cotangents = [None if y.serial in stops else sums.get(y.serial) for y in node.outputs]
            if any(c is not None for c in cotangents):
                trace.origin = origin = _gradient_origin(node, prefix)
                found = _input_cotangents(node, cotangents, wanted)
                for x, cotangent in zip(_operands(node), found, strict=True):
                    if cotangent is not None:
                        contribute(x, cotangent, origin)
    finally:
        trace.origin = before
    return [sums.get(x.serial) for x in sources]


def _listed(values: Nest[TensorLike | None]) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _tensors(values: TensorLike) -> list[Source]:
    pairs = [(wrapped_source(x), x) for x in map(entries_of, _listed(values))]
    return [own if isinstance(own, Tensor | VariableBase) else to_tensor(x) for own, x in pairs]


def gradients(
    ys: TensorLike,
    xs: Source | Sequence[Source],
    grad_ys: TensorLike | Sequence[TensorLike | None] | None = None,
    name: str = "gradients",
    gate_gradients: bool = False,
    aggregation_method: int | None = None,
    stop_gradients: Source | Sequence[Source] | None = None,
    unconnected_gradients: Unconnected = UnconnectedGradients.NONE,
) -> list[Any]:
    """Differentiates what a `tf.function` or a `tf.Graph` has already staged, with no tape.

    In a `tf.Graph`, sums and products of integers have gradients too.

    Args:
        ys: A tensor, or a list of them. The sum of all their elements is differentiated.
        xs: A tensor or variable, or a list of them.
        grad_ys: The cotangent of each of `ys`, which weights its elements. None stands for ones.
        name: In a `tf.Graph`, the prefix of the new operations' names.
        gate_gradients: Has no effect.
        aggregation_method: Has no effect.
        stop_gradients: Tensors to treat as constants: no gradient flows on to their inputs.
        unconnected_gradients: What to give for an `x` that `ys` do not depend on: None for "none",
            or zeros for "zero".

    Returns:
        A list with the gradient in each of `xs`, even if there is only one. A gradient may be an
        IndexedSlices if its source was only read by `gather`.

    Raises:
        RuntimeError: In eager code, where `tf.GradientTape` serves instead.

    Examples:
        >>> @tf.function
        ... def slopes(a, b):
        ...     return tf.gradients(a * b + a, [a, b])
        >>> [float(g) for g in slopes(tf.constant(2.0), tf.constant(5.0))]
        [6.0, 2.0]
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
    seeds = list(map(entries_for, _listed(ys), seeds))
    stops = set() if stop_gradients is None else {x.serial for x in _tensors(stop_gradients)}
    # As in TensorFlow 1, integers have gradients only inside a tf.Graph.
    integers = trace.base is not None and any(x.type.dtype.is_integer for x in sources)
    check_closures(targets, sources)
    found = _differentiate(targets, seeds, sources, stops, name or "gradients", integers)
    tied = _tied_to(targets, stops) if any(g is None for g in found) else set()
    results = [
        missing_derivative(x, targets if x.serial in tied else (), zeros)
        if g is None
        else sparse_if_possible(g)
        for x, g in zip(sources, found, strict=True)
    ]
    return [in_form_of(x, g) for x, g in zip(_listed(xs), results, strict=True)]


def hessians(
    ys: TensorLike,
    xs: Source | Sequence[Source],
    gate_gradients: bool = False,
    aggregation_method: int | None = None,
    name: str = "hessians",
) -> list[Tensor]:
    """Computes second derivatives inside a `tf.function` or a `tf.Graph`.

    Args:
        ys: A tensor, or a list of them. The sum of all their elements is differentiated.
        xs: A tensor or variable, or a list of them.
        gate_gradients: Has no effect.
        aggregation_method: Has no effect.
        name: In a `tf.Graph`, the prefix of the new operations' names.

    Returns:
        A list with a Hessian of shape `x.shape + x.shape` for each of `xs`, which is zero if `ys`
        do not depend on it. Derivatives across two of `xs` are not computed.

    Examples:
        >>> curvature = tf.function(lambda x: tf.hessians(x * x * x, x)[0])
        >>> curvature(tf.constant([1.0, 2.0])).numpy().tolist()
        [[6.0, 0.0], [0.0, 12.0]]
    """
    sources, zero = _tensors(xs), UnconnectedGradients.ZERO

    def hessian(x: Source, slope: Tensor) -> Tensor:
        def backward(seed: Tensor) -> Tensor:
            return to_tensor(gradients(slope, x, seed, name, unconnected_gradients=zero)[0])

        return jacobians.jacobian(backward, slope, True, None)

    slopes = gradients(ys, sources, name=name, unconnected_gradients=zero)
    return [hessian(x, to_tensor(slope)) for x, slope in zip(sources, slopes, strict=True)]
