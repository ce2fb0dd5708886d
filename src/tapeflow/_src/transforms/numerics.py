"""Modes that change every program: checks for NaN and infinity, and IEEE products.

Each is a rewrite of the graphs that are about to be compiled, so neither costs anything while off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tapeflow._src._native as _native
from tapeflow._src.control_flow.bodies import without_effects
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.composites import entries_of, in_form_of
from tapeflow._src.ir.graph import Graph, Node, Origin, Params, Symbol
from tapeflow._src.ir.interpreter import attributed_to, build
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.ops.effects.assertions import checked
from tapeflow._src.ops.math.factories import TensorOrSlices
from tapeflow._src.primitives.arithmetic import bitwise_or, equal, mul, mul_no_nan, not_equal, sub
from tapeflow._src.primitives.effects import barrier
from tapeflow._src.primitives.elementwise import Accumulate, Identity
from tapeflow._src.primitives.layout import Layout
from tapeflow._src.primitives.numerics import OriginParams, check_finite, check_product
from tapeflow._src.runtime import backend
from tapeflow._src.transforms.custom import custom_gradient

_Rewrite = Callable[[Graph], Graph]
_Stage = Callable[[Node[Params], list[Tensor], Params], Sequence[Tensor]]


def _rebuilt(graph: Graph, stage: _Stage, inner: _Rewrite) -> Graph:
    """The graph with `stage` run in place of each node, and `inner` applied to the graphs in it."""

    def staged(*inputs: Tensor) -> list[Tensor]:
        values: dict[Symbol, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            held = [inner(g if node.effectful else without_effects(g)) for g in node.graphs]
            params = node.primitive.with_graphs(node.params, held)
            results = stage(node, [values[x] for x in node.inputs], params)
            values.update(zip(node.outputs, results, strict=True))
        return [values[x] for x in graph.outputs]

    return build(staged, graph.input_types, graph.options)


def _repeat(
    node: Node[Params], inputs: list[Tensor], params: Params, primitive: Primitive | None = None
) -> Sequence[Tensor]:
    """Stages a node again, or another primitive in its place."""
    # A node that holds graphs is never marked pure, since those may have just gained checks.
    with attributed_to(node, not node.effectful and not node.graphs):
        return (primitive or node.primitive).bind_all(inputs, params)


def _with_ieee_products(graph: Graph) -> Graph:
    def stage(node: Node[Params], inputs: list[Tensor], params: Params) -> Sequence[Tensor]:
        return _repeat(node, inputs, params, mul if node.primitive is mul_no_nan else None)

    return _rebuilt(graph, stage, _with_ieee_products)


def _only_moves(node: Node) -> bool:
    primitive = node.primitive
    copies = isinstance(primitive, Layout | Identity) and not isinstance(primitive, Accumulate)
    return copies or primitive is barrier or not node.inputs


def _results_of_ops(graph: Graph) -> set[Symbol]:
    """The numbers that an op computes and hands on. Inside an op, infinities may be by design."""
    makers: dict[Symbol, Origin | None] = {}
    found: set[Symbol] = set()
    for node in graph.nodes:
        found.update(x for x in node.inputs if makers.get(x, node.origin) is not node.origin)
        if not _only_moves(node) or any(x in makers and x not in found for x in node.inputs):
            numbers = [y for y in node.outputs if y.dtype.kind in "fc" and not is_list(y.type)]
            makers.update(dict.fromkeys(numbers, node.origin))
    return found | (makers.keys() & set(graph.outputs))


def _is_finite(x: Tensor) -> Tensor:
    return equal(sub(x, x), 0)


def _with_checks(graph: Graph) -> Graph:
    results = _results_of_ops(graph)

    def stage(node: Node[Params], inputs: list[Tensor], params: Params) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = _repeat(node, inputs, params)
        source = node.origin or Origin(node.primitive.name, "", 0)
        origin = Origin(source.op, source.file, source.line)
        if node.primitive is mul_no_nan and node.output.dtype.kind in "fc":
            plain = bitwise_or(_is_finite(mul(*inputs)), not_equal(outputs[0], 0))
            check_product.bind(plain, params=OriginParams(origin))
        for old, new in zip(node.outputs, outputs, strict=True):
            if old in results:
                check_finite.bind(_is_finite(new), new, params=OriginParams(origin))
        return outputs

    return _rebuilt(graph, stage, _with_checks)


# In the order in which they apply. Products change first, so that the checks see what will run.
_REWRITES = (_with_ieee_products, _with_checks)


def _switch(rewrite: _Rewrite, on: bool) -> None:
    if on == (rewrite in backend.rewrites):
        return
    active = {*backend.rewrites, rewrite} if on else set(backend.rewrites) - {rewrite}
    backend.rewrites[:] = [one for one in _REWRITES if one in active]
    backend.watches_singular_points = _with_checks not in active
    backend.forget_programs()


def set_zero_factor_rule(enabled: bool) -> None:
    """Chooses whether, in the chain rule, 0 times an infinity or NaN is 0 or NaN.

    It applies to all threads, and programs compile again when they next run.

    Args:
        enabled: True, the default, gives 0, so that a branch which `tf.where` drops cannot spoil
            a gradient. A zero that is not from such a mask gives a RuntimeWarning too. False
            gives NaN, as IEEE arithmetic and TensorFlow do.
    """
    _switch(_with_ieee_products, not enabled)


def enable_check_numerics(stack_height_limit: int = 30, path_length_limit: int = 50) -> None:
    """Makes the first op or derivative that gives NaN or an infinity raise InvalidArgumentError.

    The error names the line that called the op, in eager and compiled code. Each product that the
    zero-factor rule suppresses gives a RuntimeWarning. The checks apply to all threads, until
    `disable_check_numerics`.

    Args:
        stack_height_limit: Has no effect, since one line is shown.
        path_length_limit: Has no effect.
    """
    _native.note_lines(True)
    _switch(_with_checks, True)


def disable_check_numerics() -> None:
    """Ends the checks of `enable_check_numerics`."""
    _native.note_lines(False)
    _switch(_with_checks, False)


def check_numerics(tensor: TensorLike, message: str, name: str | None = None) -> TensorOrSlices:
    """Checks that a tensor, and the gradient that flows back through it, are finite.

    Args:
        tensor: A float tensor.
        message: Text for the error.
        name: In a `tf.Graph`, the name of the operation.

    Returns:
        A tensor with the same value. Only gradients that pass through it are checked.

    Raises:
        InvalidArgumentError: If the tensor or its gradient has NaN or an infinity.

    Examples:
        >>> try:
        ...     tf.debugging.check_numerics(tf.math.log(0.0), "the loss")
        ... except tf.errors.InvalidArgumentError as error:
        ...     print("the loss" in str(error))
        True
    """

    def backward(upstream: Tensor) -> Tensor:
        return checked(upstream, f"Not a number (NaN) or infinity (Inf) in a gradient. {message}")

    watched = custom_gradient(lambda x: (checked(x, message), backward))(entries_of(tensor))
    return in_form_of(tensor, watched)


def assert_all_finite(x: TensorLike, message: str, name: str | None = None) -> Tensor:
    """Checks that a tensor is finite. Unlike `check_numerics`, it leaves the gradient unchecked.

    Args:
        x: A float tensor.
        message: Text for the error.
        name: In a `tf.Graph`, the name of the operation.

    Returns:
        A tensor with the same value.

    Raises:
        InvalidArgumentError: If `x` has NaN or an infinity.
    """
    return checked(x, message)
