"""The forward Laplacian.

Beside each value y go its derivatives J along all n input directions, and the sum L of its second
derivatives along them. For y = p(x), the chain rule gives

    J_y[k] = Dp(x) J_x[k]        L_y = Dp(x) L_x + sum over k of D²p(x)(J_x[k], J_x[k])

Taylor mode gives Dp and D²p along each direction, and the second derivatives are summed at once.
The last term vanishes where p is linear, so the costly ops carry n + 2 values instead of the 2n + 1
of Taylor mode alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tapeflow as tf
from tapeflow._src.autodiff.dependence import moved_outputs
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.deferred.closures import check_closures
from tapeflow._src.deferred.pending import Pending, apply, defer, repeated
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import Values, attributed_to, build, replay, replay_node
from tapeflow._src.ir.types import Tensor, TensorType, example_type, is_list
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import equal, mul_no_nan
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import Elementwise, accumulate, add, cast
from tapeflow._src.primitives.lists import sum_items
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.transforms.taylor import Series, flattened, grouped, node_series, taylor_rule
from tapeflow._src.util import nest
from tapeflow.func.jacobians import arranged, outputs_first, trace_with
from tapeflow.func.parameters import Argnums, Parameters, arrays_as_tensors, select, split_aux


class _Jets:
    """The values of a graph, with the J and L of those that have them."""

    def __init__(self, values: Values, first: Values, directions: int) -> None:
        self.values, self.first, self.directions = values, first, directions
        self.second: Values = {}

    def step(self, node: Node) -> None:
        replay_node(node, self.values)
        if moved_outputs(node, self.first):
            with attributed_to(node):
                if not self._scale(node):
                    self._differentiate(node)

    def _scale(self, node: Node) -> bool:
        """The cheaper way through a curved elementwise function of one value, if the node is one.

        Its two derivatives are found once, along a single unit direction, and then scale J.
        """
        (x, *others), y = {x for x in node.inputs if x in self.first}, node.outputs[0]
        plain = x.type is y.type and x.type.concrete and x.dtype.is_floating and not is_list(x.type)
        if others or not plain or not isinstance(node.primitive, Elementwise):
            return False
        unit = [layout.full(x.dims, 1, x.dtype)]
        (terms,) = node_series(node, self.values, [unit if v is x else () for v in node.inputs], 2)
        if len(terms) < 2:
            return False
        (slope, bend), slopes = terms, self.first[x]
        self.first[y] = mul_no_nan(slopes, slope)
        self.second[y] = mul_no_nan(self._summed(slopes * slopes), bend)
        if x in self.second:
            self._add(y, mul_no_nan(self.second[x], slope))
        return True

    def _differentiate(self, node: Node) -> None:
        lines, sums = (_series(node, known) for known in (self.first, self.second))
        for y, terms in zip(node.outputs, self._along_all(node, lines), strict=True):
            if terms:
                self.first[y] = terms[0]
            if terms[1:]:
                self._add(y, self._summed(terms[1]))
        if any(sums):
            for y, terms in zip(node.outputs, node_series(node, self.values, sums, 1), strict=True):
                if terms:
                    self._add(y, terms[0])

    def _along_all(self, node: Node, lines: Sequence[Series]) -> list[Series]:
        """The first two derivatives of a node's outputs, along a line for each row of J."""
        primals = [self.values[x] for x in (*node.inputs, *node.outputs)]
        rule = taylor_rule(node, primals[: len(node.inputs)], list(map(len, lines)), 2)
        arguments = [(*primals, *flattened(lines))[i] for i in rule.picks]
        batched = [i >= len(primals) for i in rule.picks]
        found = vectorize(rule.executable.graph, arguments, batched, self.directions)
        pairs = zip(*found, strict=True)
        terms = [y if has_axis else repeated(y, self.directions) for y, has_axis in pairs]
        return grouped(terms, rule.lengths)

    def _summed(self, along_directions: Tensor) -> Tensor:
        def summed(x: Tensor) -> Tensor:
            return sum_items(x, 0, self.directions) if is_list(x.type) else reduce_sum(x, [0])

        return apply(summed, [along_directions], example_type(along_directions.type))

    def _add(self, y: Symbol, term: Tensor) -> None:
        self.second[y] = accumulate(self.second[y], term) if y in self.second else term


def _series(node: Node, known: Values) -> list[Series]:
    return [[known[x]] if x in known else [] for x in node.inputs]


def _unit_directions(x: Tensor, start: int, count: int) -> Tensor:
    """The part in `x` of each of `count` directions, of which its own begin at `start`."""
    rows = layout.reshape(iota(count), (count, *[1] * len(x.dims)))
    return cast(equal(rows, add(layout.reshape(iota(x.type.size), x.dims), start)), x.dtype)


def _propagate(
    graph: Graph, results: int, positions: list[int | None], *operands: Tensor
) -> list[Tensor]:
    """The graph's outputs, then the Laplacians of its results, then their Jacobians by source.

    It is given the graph's inputs, and then the sources, which are at `positions` among those.
    """
    inputs, sources = operands[: len(graph.inputs)], operands[len(graph.inputs) :]
    if graph.dynamic:
        general = graph
        graph = build(lambda *values: replay(general, values), [x.type for x in inputs])
    starts = [sum(x.type.size for x in sources[:i]) for i in range(len(sources) + 1)]
    first = {
        graph.inputs[position]: _unit_directions(x, start, starts[-1])
        for x, position, start in zip(sources, positions, starts, strict=False)
        if position is not None
    }
    jets = _Jets(dict(zip(graph.inputs, inputs, strict=True)), first, starts[-1])
    for node in graph.nodes:
        jets.step(node)

    outputs, ys = [jets.values[y] for y in graph.outputs], graph.outputs[:results]
    zeros = [tf.zeros_like(y) for y in outputs[:results]]
    found = outputs + [jets.second.get(y, zero) for y, zero in zip(ys, zeros, strict=True)]
    for x, start in zip(sources, starts, strict=False):
        for y, zero in zip(ys, zeros, strict=True):
            rows = jets.first[y] if y in jets.first else tf.repeat(zero[None], starts[-1], 0)
            block = rows[start : start + x.type.size]
            shape = tf.concat([tf.shape(x), tf.shape(zero)], 0)
            found.append(outputs_first(tf.reshape(block, shape), x))
    return found


def _block_type(y: TensorType, x: TensorType) -> TensorType:
    return TensorType(y.dtype, None if y.dims is None or x.dims is None else (*y.dims, *x.dims))


def _staged(chosen: Parameters, call: Callable[[], TensorNest], full_output: bool) -> Any:
    traced, positions = trace_with(chosen, lambda: split_aux(call(), False)[0])
    sources, count = [tf.convert_to_tensor(x) for x in chosen.leaves], sum(traced.present)
    operands, own = [*traced.captured_values(), *sources], traced.graph.output_types
    types = [*own, *own[:count], *(_block_type(y, x.type) for x in sources for y in own[:count])]
    moving = frozenset(i for i, x in enumerate(operands) if x.dtype.differentiable)
    depends = [moving if t.dtype.differentiable else frozenset() for t in types]
    function = functools.partial(_propagate, traced.graph, count, positions)
    effectful, barrier = traced.graph.effectful, traced.graph.has_barrier
    pending = Pending(
        function, types, depends, effectful=effectful, barrier=barrier, name="laplacian"
    )
    found = defer(pending, operands)
    check_closures(found[:count], chosen.leaves)
    value, rest = traced.finish(found[: len(own)]), found[len(own) :]
    total = nest.split(value)[1].unflatten(rest[:count])
    if not full_output:
        return total
    blocks = [rest[i : i + count] for i in range(count, len(rest), count)]
    return value, arranged(value, chosen, blocks), total


def laplacian(
    f: Callable[..., TensorNest], argnums: Argnums = 0, full_output: bool = False
) -> Callable[..., Any]:
    """Makes a function that gives the Laplacian of `f`: the trace of its Hessian.

    One forward pass carries the value, the Jacobian and the Laplacian together, and no Hessian is
    formed. `f` is traced at every call, so put the call inside `tf.function` where speed matters.

    Args:
        f: A function of tensors, or of nests of them. Its results may be complex.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of real tensors, arrays and variables, or a module, which stands for
            the list of its trainable variables. The sum runs over all their elements.
        full_output: Whether to return the value and the Jacobian too, which cost no more.

    Returns:
        A function of the arguments of `f`. It returns a nest like the result of `f`, with the
        Laplacian of each element, or with `full_output` `(value, jacobian, laplacian)`. The
        Jacobian is laid out as by `jacrev`. It raises TypeError for a complex argument.

    Examples:
        >>> float(tf.func.laplacian(lambda x: tf.reduce_sum(x**3))(tf.constant([1.0, 2.0])))
        18.0
    """

    @functools.wraps(f, updated=())
    def trace_of_hessian(*args: object, **kwargs: object) -> Any:
        chosen, call = select(f, argnums, *arrays_as_tensors((args, kwargs)))
        if any(x.dtype.is_complex for x in chosen.leaves):
            raise TypeError("a Laplacian needs real inputs")
        return compiled(lambda: _staged(chosen, call, full_output))

    return trace_of_hessian
