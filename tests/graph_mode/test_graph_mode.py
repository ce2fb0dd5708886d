"""Graphs and sessions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf
from tapeflow._src.graph_mode import session as session_module

v1 = tf.compat.v1


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as made:
        yield made


def test_fetches_keep_their_nesting(session):
    x = v1.placeholder(tf.float32, [None], "x")
    found = session.run({"a": (x + 1, [tf.no_op()]), "b": "x:0"}, {"x:0": [1, 2]})
    assert found["a"][1] == [None]
    assert_array_equal(found["a"][0], np.float32([2, 3]), strict=True)
    assert_array_equal(found["b"], [1, 2])


def test_feeds_convert_and_may_be_nested(session):
    n, text = v1.placeholder(tf.int32, []), v1.placeholder(tf.string)
    assert session.run([n * 2, text], {(n, text): (np.float64(3), "é")}) == [6, "é".encode()]


def test_a_run_needs_only_what_its_fetches_do(session):
    x, y = v1.placeholder(tf.float32), v1.placeholder(tf.float32)
    middle = x * tf.Variable(2.0)
    tf.Assert(y > 0, ["never run"])
    assert (middle + 1).eval({middle: 5}) == 6


def test_a_run_compiles_once_for_each_signature(session, monkeypatch):
    plans, make_plan = [], session_module.make_plan
    monkeypatch.setattr(session_module, "make_plan", lambda *a: plans.append(a) or make_plan(*a))
    x = v1.placeholder(tf.float32)
    total = tf.reduce_sum(x)
    assert [total.eval({x: np.full(n, i)}) for i, n in enumerate([2, 2, 3, 2])] == [0, 2, 6, 6]
    assert len(plans) == 2


def test_a_default_gives_way_to_a_feed_of_any_allowed_shape(session):
    x = v1.placeholder_with_default([1, 2], [None])
    filled = tf.ones(x)
    assert x.shape.as_list() == [None]
    assert filled.eval().shape == (1, 2)
    assert filled.eval({x: [3, 1, 2]}).shape == (3, 1, 2)
    with pytest.raises(ValueError, match="does not fit"):
        v1.placeholder_with_default([1, 2], [3])


def test_ops_take_unknown_rank_lists_and_arrays(session):
    x, value = v1.placeholder(tf.float32), np.float32([[1, 2], [3, 4]])
    packed = tf.convert_to_tensor([[x[0, 0], 5.0], [np.float32(6), x[1][1]]])
    fetches = [packed, tf.gather(x, 1), tf.stack([x, value]), v1.diag(x[0]), value @ x]
    expected = [[[1, 5], [6, 4]], value[1], [value, value], np.diag(value[0]), value @ value]
    for found, wanted in zip(session.run(fetches, {x: value}), expected, strict=True):
        assert_array_equal(found, wanted)


class TestVariables:
    def test_an_assignment_happens_only_when_it_is_run(self, session):
        v = tf.Variable(1.0)
        step, doubled = v.assign_add(1.0), v * 2
        v.initializer.run()
        assert [doubled.eval(), step.eval(), step.eval(), doubled.eval(), v.eval()] == [
            2,
            2,
            3,
            6,
            3,
        ]

    def test_control_dependencies_run_first(self, session):
        v = tf.Variable(1.0)
        with tf.control_dependencies([v.assign_add(1.0)]):
            after = tf.identity(v)
            with tf.control_dependencies(None):
                alone = tf.identity(v)
        v1.global_variables_initializer().run()
        assert [after.eval(), alone.eval(), after.eval()] == [2, 2, 3]

    def test_an_assertion_guards_what_depends_on_it(self, session):
        x = v1.placeholder(tf.float32)
        with tf.control_dependencies([tf.Assert(x > 0, ["not positive"])]):
            root = tf.sqrt(x)
        assert root.eval({x: 4}) == 2
        with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
            root.eval({x: -4})

    def test_one_may_start_from_another(self, session):
        a = tf.Variable(tf.random.normal([3]))
        b = tf.Variable(a * 2, trainable=False)
        session.run(v1.global_variables_initializer())
        assert_array_equal(b.eval(), 2 * a.eval())
        assert [x.name for x in v1.global_variables()] == ["Variable:0", "Variable_1:0"]
        assert [x.name for x in v1.trainable_variables()] == ["Variable:0"]

    def test_each_session_has_its_own_values(self, session):
        v, other = tf.Variable(1.0), v1.Session()
        session.run(v.assign(5.0))
        other.run(v.initializer)
        assert (session.run(v), other.run(v)) == (5, 1)

    def test_functions_and_loops_assign_when_they_run(self, session):
        v = tf.Variable(0)

        @tf.function
        def count(x):
            v.assign_add(1)
            return x + 1

        @tf.function
        def reset():
            v.assign(0)

        first, second = count(tf.constant(1)), count(tf.constant(2))
        loop = tf.while_loop(lambda i: i < 3, lambda i: [count(i)], [0])
        session.run(reset())
        counts = [session.run([x, v])[1] for x in (first, [first, second], loop, [])]
        assert counts == [1, 3, 6, 6]

    def test_an_eager_variable_is_shared(self):
        v = tf.Variable(2.0)
        with tf.Graph().as_default(), v1.Session() as session:
            session.run(v.assign(v * 3))
        assert v.numpy() == 6

    def test_a_sparse_gradient_can_be_fetched(self, session):
        table = tf.Variable(np.float32([[1], [2], [3]]))
        (g,) = tf.gradients(tf.gather(table, [2, 2]) ** 2, table)
        table.initializer.run()
        found = session.run(g)
        assert (found.indices.tolist(), found.values.tolist()) == ([2, 2], [[6], [6]])


class TestRandom:
    @staticmethod
    def draws(seed, op_seed=None):
        with tf.Graph().as_default():
            v1.set_random_seed(seed)
            x = v1.random_uniform([4], seed=op_seed)
            sessions = v1.Session(), v1.Session()
        return [session.run(x).tobytes() for session in sessions for _ in range(2)]

    @pytest.mark.parametrize("seeds", [(3, None), (None, 4), (3, 4)])
    def test_each_session_restarts_a_seeded_sequence(self, seeds):
        found = self.draws(*seeds)
        assert found[0] != found[1]
        assert found[:2] == found[2:] == self.draws(*seeds)[:2]

    def test_unseeded_sessions_differ(self):
        assert len(set(self.draws(None))) == 4

    def test_a_run_draws_once_and_a_loop_once_for_each_iteration(self, session):
        x = v1.random_normal([])
        rows = tf.map_fn(lambda _: tf.stack([x, v1.random_normal([])]), tf.zeros([3]))
        value, rows = session.run([x, rows])
        assert_array_equal(rows[:, 0], [value] * 3)
        assert len(set(rows[:, 1])) == 3


class TestOperations:
    def test_names_types_and_inputs(self, session):
        x = v1.placeholder(tf.float32, [2, 2], name="x")
        for _ in range(2):
            with tf.name_scope("block"):
                y = tf.matmul(x, tf.constant([[1.0], [2.0]], name="w"))
        z = tf.reduce_sum(y + y, name="total")
        graph = session.graph
        assert [(op.name, op.type) for op in graph.get_operations()[3:]] == [
            ("block_1/w", "Const"),
            ("block_1/MatMul", "MatMul"),
            ("AddV2", "AddV2"),
            ("total", "Sum"),
        ]
        assert [t.name for t in y.op.inputs] == ["x:0", "block_1/w:0"]
        assert z.graph is graph and graph.get_tensor_by_name("total:0") is z
        assert x.op.get_attr("dtype") == tf.float32
        assert graph.as_graph_def().node[-1].input == ["AddV2"]

    def test_each_result_has_a_name(self, session):
        parts = tf.split(tf.ones([4]), 2, name="halves")
        assert [part.name for part in parts] == ["halves:0", "halves:1"]

    def test_collections(self, session):
        graph = session.graph
        with tf.name_scope("inner"):
            x = tf.constant(1)
        for item in (x, tf.constant(2), "text"):
            graph.add_to_collection("things", item)
        assert len(graph.get_collection("things")) == 3
        assert [t.name for t in graph.get_collection("things", "inner")] == ["inner/Const:0"]

    def test_integers_have_gradients_only_in_a_graph(self, session):
        x = tf.constant(3)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x * x + x
        assert tf.gradients(y, x)[0].eval() == 7
        assert tape.gradient(y, x) is None


class TestBadInput:
    def test_a_missing_or_misshapen_feed(self, session):
        x = v1.placeholder(tf.float32, [None, 2], "images")
        with pytest.raises(tf.errors.InvalidArgumentError, match="feed a value.*images"):
            session.run(x + 1)
        for value in ([1, 2], [[1, 2, 3]], [["a", "b"]], [[1, 2], [3]]):
            with pytest.raises(ValueError, match="images"):
                session.run(x, {x: value})
        with pytest.raises(TypeError, match="images"):
            session.run(x, {x: x})

    def test_an_uninitialized_variable(self, session):
        with pytest.raises(tf.errors.FailedPreconditionError, match="'slope:0'.*not initialized"):
            session.run(tf.Variable(1.0, name="slope") + 1)

    def test_a_failed_run_assigns_nothing(self, session):
        v, index = tf.Variable(1.0), v1.placeholder(tf.int32, [])
        v.initializer.run()
        with pytest.raises(tf.errors.InvalidArgumentError):
            session.run([v.assign(2.0), tf.gather([1, 2], index)], {index: 5})
        assert v.eval() == 1

    def test_a_tensor_from_another_graph(self, session):
        with tf.Graph().as_default():
            strangers = tf.constant(1.0, name="stranger"), tf.Variable(1.0, name="stranger")
        for stranger in strangers:
            for use in (session.run, tf.exp, tf.function(lambda x: x + 1), tf.group):
                with pytest.raises(ValueError, match="stranger"):
                    use(stranger)

    def test_bad_fetches(self, session):
        with pytest.raises(TypeError, match="None"):
            session.run([None])
        with pytest.raises(ValueError, match="absent"):
            session.run("absent:0")

    def test_no_graph_no_session_or_a_closed_one(self):
        with pytest.raises(RuntimeError, match="eager"):
            v1.placeholder(tf.float32)
        with tf.Graph().as_default():
            x = tf.constant(1)
            with v1.Session() as session:
                pass
        with pytest.raises(ValueError, match="no default session"):
            x.eval()
        with pytest.raises(RuntimeError, match="closed"):
            session.run(x)


def test_eager_execution_can_be_turned_off_and_on():
    v1.disable_eager_execution()
    try:
        old = tf.constant(1)
        v1.reset_default_graph()
        x = tf.constant(2)
        assert not tf.executing_eagerly() and not tf.inside_function()
        assert x.graph is v1.get_default_graph() is not old.graph
        assert v1.Session().run(x * x) == 4
    finally:
        v1.enable_v2_behavior()
        v1.reset_default_graph()
    assert (tf.constant(2) + 1).numpy() == 3


def test_threads_share_a_session(session):
    x = v1.placeholder(tf.float32, [None])
    total = tf.reduce_sum(x * x)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: session.run(total, {x: [n] * (n % 2 + 1)}), range(20)))
    assert_allclose(found, [n * n * (n % 2 + 1) for n in range(20)])


def test_a_constant_that_decided_a_shape_cannot_be_fed(session):
    size = tf.constant([2], name="size")
    with pytest.raises(ValueError, match="size.*may not be fed"):
        tf.ones(size).eval({size: [3]})


def test_a_variable_may_change_its_shape(session):
    v = tf.Variable([1.0], shape=[None])
    grow, total = v.assign(tf.concat([v, v], 0)), tf.reduce_sum(v)
    v.initializer.run()
    assert [session.run([grow, total])[1] for _ in range(3)] == [2, 4, 8]
