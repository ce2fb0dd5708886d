"""jit_scope and Defun."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import program

v1, jit_scope = tf.compat.v1, tf.xla.experimental.jit_scope


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as made:
        yield made


def attrs(op):
    return op.get_attr("_XlaCompile"), op.get_attr("_XlaScope")


def test_a_predicate_decides_for_each_op(session):
    with jit_scope(lambda node: node.op != "Exp" and node.name != "skipped"):
        x = tf.constant(1.0)
        made = [x, tf.exp(x), tf.sin(x), tf.sin(x, name="skipped")]
    assert [t.op.get_attr("_XlaCompile") for t in made] == [True, False, True, False]
    with pytest.raises(ValueError, match="No attr named '_XlaScope'"):
        tf.sin(x).op.get_attr("_XlaScope")


def test_a_scope_needs_a_graph_or_a_function():
    with pytest.raises(RuntimeError, match="eager"), jit_scope():
        pass


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("value", [3, 3.0])
def test_each_op_leaves_a_gradient_op_and_contributions_end_in_one_sum(session, separate, value):
    x = tf.constant(value)
    with jit_scope(separate_compiled_gradients=separate):
        doubled = tf.add(x, x, name="doubled")
    with jit_scope(False):
        y = tf.multiply(doubled, x, name="product")
    (g,) = tf.gradients(y, x, name="GA")
    assert (g.op.type, g.eval()) == ("AddN", 12)
    assert sorted((t.op.name, *attrs(t.op)) for t in g.op.inputs) == [
        *[("GA/doubled_grad/AddV2Grad", True, b"jit_scope_0" + b"_grad_GA" * separate)] * 2,
        ("GA/product_grad/MulGrad", False, b"jit_scope_1"),
    ]


def test_seeded_values_do_not_depend_on_the_scope():
    def draw(scope):
        with tf.Graph().as_default(), v1.Session(), scope:
            v1.set_random_seed(1)
            return (v1.random_uniform([5], seed=2) + v1.random_normal([5])).eval()

    plain = draw(tf.name_scope("plain"))
    np.testing.assert_allclose(draw(jit_scope()), plain, rtol=1e-6)
    np.testing.assert_allclose(draw(jit_scope(False)), plain, rtol=1e-6)


class TestSteering:
    """Four elementwise ops are one loop, unless scopes keep them apart."""

    @pytest.fixture
    def count_loops(self, monkeypatch):
        schedules, schedule = [], program.schedule
        monkeypatch.setattr(
            program, "schedule", lambda *a: schedules.append(schedule(*a)) or schedules[-1]
        )

        def count(function, in_graph):
            value = np.float32([0.5, 1, 2])
            if in_graph:
                with tf.Graph().as_default(), v1.Session():
                    x = v1.placeholder(tf.float32, [None])
                    found = function(x).eval({x: value})
            else:
                found = tf.function(function)(value)
            np.testing.assert_allclose(found, np.exp(np.sin(np.exp(np.sin(value)))), rtol=1e-5)
            return len(schedules[-1].steps)

        return count

    @pytest.mark.parametrize("in_graph", [True, False])
    @pytest.mark.parametrize(
        ("outer", "inner", "loops"),
        [
            (None, None, 1),
            (None, True, 2),
            (True, True, 1),
            (None, False, 4),
            (None, lambda node: node.op != "Exp", 4),
            (None, lambda node: node.op != "Tanh", 2),
        ],
    )
    def test_jit_scope(self, count_loops, in_graph, outer, inner, loops):
        def scope(compile_ops):
            return tf.name_scope("") if compile_ops is None else jit_scope(compile_ops)

        def function(x):
            with scope(outer):
                for _ in range(2):
                    with scope(inner):
                        x = tf.exp(tf.sin(x))
            return x

        assert count_loops(function, in_graph) == loops

    @pytest.mark.parametrize("in_graph", [True, False])
    @pytest.mark.parametrize(("noinline", "loops"), [(False, 1), (True, 2)])
    def test_noinline(self, count_loops, in_graph, noinline, loops):
        half = v1.Defun(compiled=True, noinline=noinline)(lambda x: tf.exp(tf.sin(x)))
        assert count_loops(lambda x: half(half(x)), in_graph) == loops


class TestDefun:
    @pytest.mark.parametrize("separate", [False, True])
    @pytest.mark.parametrize("enclosed", [False, True])
    def test_scope_names_and_values(self, session, enclosed, separate):
        @v1.Defun(compiled=True, noinline=True, separate_compiled_gradients=separate)
        def cubic(a, b):
            square = a * b
            return square * a + square

        with jit_scope() if enclosed else tf.name_scope(""):
            x = tf.constant(2.0)
            y = cubic(x, x)
            (g,) = tf.gradients(y, x, name="GA")
        name = b"jit_scope_0" if enclosed else b"function_cubic"
        (function,) = session.graph.as_graph_def().library.function
        assert (function.attr["_XlaCompile"].b, function.attr["_XlaScope"].s) == (True, name)
        assert (y.op.type, attrs(y.op)) == ("cubic", (True, name))
        (backward,) = [op for op in session.graph.get_operations() if "cubic_grad" in op.name]
        assert g.op.inputs[0].op is backward
        assert attrs(backward) == (True, name + b"_grad_GA" * separate)
        assert session.run([y, g]) == [12, 16]

    def test_declared_types(self, session):
        both = v1.Defun(tf.float64, tf.float64, func_name="Both")(lambda a, b: (a + b, a - b))
        total, difference = both(3, 1)
        assert total.dtype == tf.float64 and total.op is difference.op
        assert session.run([total, difference]) == [4, 2]
        assert not session.graph.as_graph_def().library.function[0].attr["_XlaCompile"].b
        with pytest.raises(ValueError, match="Both takes 2 arguments"):
            both(1)
        with pytest.raises(TypeError, match="float64"):
            both(tf.constant(1), 1)

    def test_outside_a_graph(self):
        square = v1.Defun(compiled=True)(lambda x: x * x)
        assert square(3.0) == tf.function(square)(tf.constant(3.0)) == 9
