"""Taylor mode, against nested forward mode and known series.

TAPEFLOW_JET_OPS=all checks every differentiable op of the table, and not just a sample.
"""

import functools
import math
import os

import numpy as np
import pytest
from support import op_table
from support.comparisons import assert_close
from support.derivatives import directions

import tapeflow as tf
from tapeflow import func
from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import build, interpret, replay

SAMPLE = ("math.tanh", "math.sin", "math.log", "linalg.matmul", "linalg.inv")
TWICE_ONLY = ("math.igamma", "math.igammac")  # No mode has more derivatives in their shape.
X = np.array([0.3, -0.8, 1.1])


def merged(graph):
    """The graph with equal calls made once, without which order 6 takes minutes."""

    def call(*inputs):
        values, seen = dict(zip(graph.inputs, inputs, strict=True)), {}
        for node in graph.nodes:
            operands = [values[x] for x in node.inputs]
            key = node.primitive, node.primitive.key(node.params), *operands
            if key not in seen:
                seen[key] = node.primitive.bind_all(operands, node.params)
            values.update(zip(node.outputs, seen[key], strict=False))
        return [values[y] for y in graph.outputs]

    return build(call, graph.input_types)


def nested(f, primals, by_order):
    """The derivatives of a list of results, by forward mode over forward mode, and so on.

    Each is a function of the point and its derivatives, of which the tangents are the next ones.
    """
    inputs, count, found = [*primals, *(x for terms in by_order for x in terms)], len(primals), []
    traced = trace_function(lambda *xs: f(*xs[:count]), [x.type for x in inputs])
    graph = traced.graph.pruned(traced.graph.outputs[: len(traced.present)])
    operands = [*inputs, *traced.captured_values()]

    def tangents(lower, *xs):
        moved = [*xs[count : len(inputs)], *[None] * (len(xs) - len(inputs) + count)]
        pairs = zip(push_forward(lower, xs, None, moved), lower.output_types, strict=True)
        return [tf.zeros(y.dims, y.dtype) if t is None else t for t, y in pairs]

    for _ in by_order:
        graph = merged(build(functools.partial(tangents, graph), graph.input_types))
        if graph.dynamic:
            found.append(replay(graph, operands))
        else:
            found.append(interpret(graph, [x.numpy() for x in operands]))
    return traced(*inputs), [list(column) for column in zip(*found, strict=True)]


def check(f, arrays, order, tolerance=1e-8):
    primals = [tf.constant(x) for x in arrays]
    by_order = [[tf.constant(x) for x in directions(arrays, k)] for k in range(order)]
    tf.random.set_seed(0)
    found = func.jet(f, primals, list(zip(*by_order, strict=True)))
    tf.random.set_seed(0)
    assert_close(found, nested(f, primals, by_order), tolerance)


def table_entries():
    everything = os.environ.get("TAPEFLOW_JET_OPS") == "all"
    for entry in op_table.load():
        is_smooth = entry.derivatives >= 2 and entry.fixed_shapes
        if is_smooth and (everything or {entry.name, *entry.aliases} & {*SAMPLE}):
            arrays = entry.samples[0].arrays(f"{entry.name}-0")[0]
            if any(x.dtype in (np.float64, np.complex128) for x in arrays):
                yield pytest.param(entry, id=entry.name)


@pytest.mark.parametrize("entry", list(table_entries()))
def test_ops_to_order_six(entry):
    arrays, call = entry.samples[0].arrays(f"{entry.name}-0")
    moving = [i for i, x in enumerate(arrays) if x.dtype in (np.float64, np.complex128)]

    def f(*values):
        given = dict(zip(moving, values, strict=True))
        tensors = [given[i] if i in given else tf.constant(x) for i, x in enumerate(arrays)]
        results = tf.nest.flatten(call(entry.function(tf), tensors))
        smooth = [y for y in results if y.dtype in (tf.float64, tf.complex128)]
        return smooth or [tf.cast(y, values[0].dtype) * tf.reduce_sum(values[0]) for y in results]

    check(f, [arrays[i] for i in moving], 2 if entry.name in TWICE_ONLY else 6, 1e-7)


def looping(x):
    def step(total, row):
        return tf.cond(row > 0, lambda: tf.sin(total) * row, lambda: total + x[0])

    halved = tf.while_loop(lambda y: y[2] > 0.3, lambda y: [y * y / 2], [x])[0]
    return [tf.scan(step, x, tf.constant(1, x.dtype)), halved]


@tf.custom_gradient
def opaque_sine(x):
    return tf.stop_gradient(tf.sin(x)), lambda upstream: upstream * tf.cos(x)


def test_loops_and_branches():
    check(looping, [X], 3)


def test_a_custom_gradient():
    check(lambda x: [opaque_sine(x)], [X], 3)


def test_a_root():
    def square_root(a):
        return func.root(lambda x: x * x - a, np.float64(2))

    terms = func.jet(square_root, (np.float64(1),), ([1, 0, 0],))[1]
    np.testing.assert_allclose(terms, [1 / 2, -1 / 4, 3 / 8], 1e-9)


def test_taylor_coefficients_of_a_nest():
    def f(x):
        return {"inverse": 1 / (1 - x["a"]), "fixed": x["b"].shape.rank * tf.ones([])}

    series = [{"a": a, "b": 0.0} for a in (1.0, 1.0, 0.0, 0.0, 0.0)]
    value, terms = func.jet(f, ({"a": 0.0, "b": 1.0},), (series,), factorial_scaled=False)
    assert value["inverse"] == 1 and not np.any(terms["fixed"])
    np.testing.assert_allclose(terms["inverse"], [1, 2, 3, 5, 8], 1e-6)  # Fibonacci's numbers.


def test_coefficients_whose_factorials_overflow():
    _, terms = func.jet(lambda t: t * t + t, (0.0,), ([1.0] * 36,), factorial_scaled=False)
    np.testing.assert_allclose(terms, np.arange(1, 37), 1e-5)


def test_the_gradient_of_a_loss_on_a_derivative_under_a_map_at_unknown_sizes():
    rate = tf.Variable(np.float64(0.7))

    def fourth(x):
        return func.jet(lambda x: tf.exp(rate * x), (x,), ([1, 0, 0, 0],))[1][-1]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float64)])
    def gradient(xs):
        with tf.GradientTape() as tape:
            whole = func.jet(tf.sin, (rate * xs,), ([xs, tf.zeros_like(xs)],))[1][1]
            loss = tf.reduce_sum(func.vmap(fourth)(xs) + whole)
        return tape.gradient(loss, rate)

    expected = (4 * 0.7**3 + X * 0.7**4) * np.exp(0.7 * X) - X**3 * np.cos(0.7 * X)
    np.testing.assert_allclose(gradient(X), expected.sum(), 1e-10)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.tanh(tf.sin(x) / tf.sqrt(x)) ** 2.5,
        lambda x: tf.linalg.cholesky(x[:, None] * x),
        lambda x: tf.foldl(lambda total, row: tf.tanh(total * row), x),
    ],
)
def test_the_size_of_the_graph_is_polynomial_in_the_order(f):
    def nodes(order):
        expand = tf.function(lambda x: func.jet(f, (x,), ([x] * order,)))
        return expand.get_concrete_function(X).graph.node_count

    assert math.log2(nodes(8) / nodes(4)) < 3.5


def test_bad_input():
    for error, message, primals, series in [
        (TypeError, "must be tuples", 1.0, ([1.0],)),
        (TypeError, "must be a sequence", (1.0,), (1.0,)),
        (ValueError, "2 primals but 1 series", (1.0, 2.0), ([1.0],)),
        (ValueError, "one length", (1.0, 2.0), ([1.0], [1.0, 0.0])),
        (ValueError, "at least 1", (1.0,), ([],)),
        (ValueError, "terms of order 2", (X,), ([X, X[:2]],)),
        (TypeError, "only floats", (1,), ([1],)),
    ]:
        with pytest.raises(error, match=message):
            func.jet(lambda *xs: xs, primals, series)
