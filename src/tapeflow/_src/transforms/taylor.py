"""Taylor mode: carrying the first few derivatives along a curve through a graph.

No primitive has a rule for it. The jvp of y = p(x) gives y' as a small graph of x, y and x', so y''
is the derivative of that graph, and so on. Nested forward mode does the same at a cost that doubles
with each order, for two reasons that are removed here:

- It computes one value many times over. Here equal calls are merged and each value is
  differentiated once, so the derivatives of `sin` lead back to `sin`, and those of `exp` to itself.
- It never collects the terms of a product. Here its k-th derivative is one sum, by Leibniz's rule.

A loop or a branch carries all the derivatives through its body at once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tapeflow._src._native import Executable
from tapeflow._src.autodiff.dependence import moved_outputs
from tapeflow._src.autodiff.jvp import forward_executable
from tapeflow._src.control_flow.bodies import Closure, propagate_until_stable, require
from tapeflow._src.control_flow.branch import branch, run_branch
from tapeflow._src.control_flow.loop import LoopParams, loop, run_loop
from tapeflow._src.ir.graph import Call, Graph, Node, Params, Rules, Symbol
from tapeflow._src.ir.interpreter import Values, attributed_to, replay, replay_node
from tapeflow._src.ir.primitive import executable_for, given
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import mul, mul_no_nan
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.layout import zeros

Series = Sequence[Tensor]  # The first, second and later derivatives. Those left out are zero.
# The primitives that are linear in each of two operands, with the product that their jvp uses.
_PRODUCTS: dict[Rules, Rules] = {mul: mul_no_nan, mul_no_nan: mul_no_nan, contract: contract}


class Taylor(NamedTuple):
    """The rule for one node, when the series of its inputs have certain lengths."""

    executable: Executable
    picks: tuple[int, ...]  # Its arguments' positions in (inputs, outputs, terms of the series).
    lengths: list[int]  # Those of the outputs' series, whose terms it returns.


def flattened(series: Iterable[Series]) -> list[Tensor]:
    return [term for terms in series for term in terms]


def grouped(terms: Iterable[Tensor], lengths: Iterable[int]) -> list[Series]:
    """The inverse of `flattened`."""
    rest = iter(terms)
    return [list(itertools.islice(rest, length)) for length in lengths]


def _padded(series: Series, like: Tensor, length: int) -> Series:
    return [*series, *(zeros(like.type) for _ in range(length - len(series)))]


class _Merging(Trace):
    """A trace in which a call that is made twice has one result."""

    def __init__(self) -> None:
        super().__init__(inherit=False)
        self._seen: dict[Hashable, Node] = {}

    def add(
        self, primitive: Rules[Params], inputs: Sequence[Tensor], params: Params
    ) -> Node[Params]:
        if primitive.dynamic or primitive.has_effects(params):
            return super().add(primitive, inputs, params)
        key = primitive, primitive.key(params), *inputs
        if key not in self._seen:
            self._seen[key] = super().add(primitive, inputs, params)
        return self._seen[key]


class _Curve:
    """Differentiates the values of a merging trace along one curve, each at most once."""

    def __init__(self) -> None:
        self._derivatives: dict[Tensor, Tensor | None] = {}
        # The values that are a derivative of a product: that product, and the order.
        self._products: dict[Tensor, tuple[Rules, Call, int]] = {}
        self._calls: dict[Tensor, tuple[Rules, Call]] = {}  # For results that have no node here.

    def follow(self, x: Tensor, series: Series) -> None:
        """Declares an input's derivatives."""
        self._derivatives.update(zip([x, *series], [*series, None], strict=True))

    def define(self, primitive: Rules, call: Call) -> None:
        """Declares that some inputs are the results of a call."""
        self._calls.update(dict.fromkeys(call.outputs, (primitive, call)))

    def series(self, x: Tensor, order: int) -> Series:
        terms = [x]
        while len(terms) <= order and (term := self._derivative(terms[-1])) is not None:
            terms.append(term)
        return terms[1:]

    def _derivative(self, x: Tensor) -> Tensor | None:
        if x not in self._derivatives and x.dtype.differentiable:
            if x in self._products:
                self._leibniz(x, *self._products[x])
            elif x in self._calls:
                self._differentiate(*self._calls[x])
            elif isinstance(x, Symbol) and x.node:
                self._differentiate(x.node.primitive, x.node)
        return self._derivatives.get(x)

    def _differentiate(self, primitive: Rules, call: Call) -> None:
        if primitive in _PRODUCTS:
            self._leibniz(call.output, _PRODUCTS[primitive], call, 0)
            return
        read = set().union(*primitive.depends(call))
        tangents = [self._derivative(x) if i in read else None for i, x in enumerate(call.inputs)]
        found: dict[int, Tensor] = {}
        if given(tangents):
            # The rule is made apart, since it may open a tape that merged values would mislead.
            executable = executable_for(primitive, call.inputs, call.params)
            jvp = forward_executable(executable, tuple(t is not None for t in tangents))
            arguments = given([(*call.inputs, *call.outputs, *tangents)[i] for i in jvp.picks])
            found = dict(zip(jvp.targets, replay(jvp.executable.graph, arguments), strict=True))
        self._derivatives.update((y, found.get(i)) for i, y in enumerate(call.outputs))

    def _leibniz(self, x: Tensor, product: Rules, call: Call, before: int) -> None:
        """Differentiates `x`, which is the derivative of order `before` of a product."""
        order = before + 1
        left, right = ([factor, *self.series(factor, order)] for factor in call.inputs)
        is_square = product is mul_no_nan and left[0] is right[0]
        by_weight: dict[int, list[Tensor]] = {}
        for i in reversed(range(max(0, order + 1 - len(right)), len(left))):
            if is_square and 2 * i < order:
                break
            weight = math.comb(order, i) * (2 if is_square and 2 * i > order else 1)
            term = product.bind(left[i], right[order - i], params=call.params)
            by_weight.setdefault(weight, []).append(term)
        sums = {weight: functools.reduce(add, terms) for weight, terms in by_weight.items()}
        parts = [part if weight == 1 else mul(part, float(weight)) for weight, part in sums.items()]
        total = self._derivatives[x] = functools.reduce(add, parts) if parts else None
        if total is not None:
            self._products.setdefault(total, (product, call, order))


def _through_branch(call: Call, series: Sequence[Series], order: int) -> list[Series]:
    lengths: list[list[int]] = []

    def expanded(arm: Graph) -> list[Tensor]:
        found = propagate(arm, call.inputs[1:], series[1:], order, pure=True)[1]
        lengths.append(list(map(len, found)))
        return flattened(found)

    closures = [Closure.of(functools.partial(expanded, arm)) for arm in call.params.arms]
    longest = list(map(max, zip(*lengths, strict=True)))

    def filled(number: int) -> list[Tensor]:
        own = grouped(closures[number](), lengths[number])
        return flattened(map(_padded, own, call.outputs, longest))

    arms = [functools.partial(filled, number) for number in range(len(closures))]
    return grouped(run_branch(call.inputs[0], arms), longest)


def _through_loop(call: Call[LoopParams], series: Sequence[Series], order: int) -> list[Series]:
    """The same loop again, with series beside the values."""
    body, signature = call.params
    (carries, stacks, constants), count = signature.split(call.inputs), signature.carries
    of_carries, of_stacks, of_constants = signature.split(series)
    # Each carry that moves has the whole series, which it would come to have after a few steps.
    moving = {i for i, terms in enumerate(of_carries) if terms}
    stacked: list[int] = []

    def lengths() -> list[int]:
        return [order if i in moving else 0 for i in range(count)]

    def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        inputs = [*state[:count], *slices[: len(stacks)], *constants]
        terms = [*state[count:], *slices[len(stacks) :]]
        varying = grouped(terms, [*lengths(), *map(len, of_stacks)])
        outputs, found = propagate(body, inputs, varying + of_constants, order, pure=True)
        require(moving, (i for i in range(count) if found[i]))
        stacked[:] = map(len, found[count:])
        carried = flattened(map(_padded, found, outputs, lengths()))
        return [*outputs[:count], *carried, *flattened(found[count:])]

    def attempt() -> list[Tensor]:
        start = carries + flattened(map(_padded, of_carries, carries, lengths()))
        sliced = stacks + flattened(of_stacks)
        return run_loop(step, start, sliced, signature.length, signature.reverse)

    results = propagate_until_stable(attempt)[count:]
    return grouped(results, lengths() + stacked)


def _through(primitive: Rules, call: Call, series: Sequence[Series], order: int) -> list[Series]:
    if primitive is loop or primitive is branch:
        return (_through_loop if primitive is loop else _through_branch)(call, series, order)
    curve = _Curve()
    for x, terms in zip(call.inputs, series, strict=True):
        curve.follow(x, terms)
    curve.define(primitive, call)
    return [curve.series(y, order) for y in call.outputs]


def _taylor(graph: Graph, node: Node, lengths: Sequence[int], order: int) -> Taylor:
    with _Merging() as trace:
        inputs = list(map(trace.placeholder, graph.input_types))
        call = Call(inputs, list(map(trace.placeholder, graph.output_types)), node.params)
        pairs = zip(inputs, lengths, strict=True)
        series = [[trace.placeholder(x.type) for _ in range(length)] for x, length in pairs]
        found = _through(node.primitive, call, series, order)
        rule, picks = trace.graph(flattened(found)).without_unused_inputs()
    return Taylor(Executable(rule), picks, list(map(len, found)))


def taylor_rule(node: Node, inputs: Sequence[Tensor], lengths: Sequence[int], order: int) -> Taylor:
    """The rule that gives the series of a node's outputs, up to `order`."""
    executable = executable_for(node.primitive, inputs, node.params)
    key = "taylor", tuple(lengths), order
    if key not in executable.derived:
        executable.derived[key] = _taylor(executable.graph, node, lengths, order)
    rule: Taylor = executable.derived[key]
    return rule


def node_series(node: Node, values: Values, series: Sequence[Series], order: int) -> list[Series]:
    """The series of a node's outputs, from those of its inputs and the values of both."""
    primals = [values[x] for x in (*node.inputs, *node.outputs)]
    rule = taylor_rule(node, primals[: len(node.inputs)], list(map(len, series)), order)
    arguments = [*primals, *flattened(series)]
    return grouped(rule.executable(*(arguments[i] for i in rule.picks)), rule.lengths)


def propagate(
    graph: Graph, inputs: Sequence[Tensor], series: Sequence[Series], order: int, pure: bool = False
) -> tuple[list[Tensor], list[Series]]:
    """Stages a graph, and the series of its outputs. With `pure`, its effects are left out."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    found = {x: terms for x, terms in zip(graph.inputs, series, strict=True) if terms}
    for node in graph.nodes:
        replay_node(node, values, pure)
        if moved_outputs(node, found):
            with attributed_to(node):
                results = node_series(node, values, [found.get(x, ()) for x in node.inputs], order)
            found.update(
                (y, terms) for y, terms in zip(node.outputs, results, strict=True) if terms
            )
    return [values[y] for y in graph.outputs], [found.get(y, ()) for y in graph.outputs]
