"""tf.test, whose assertions have to fail as well as pass."""

import collections
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tapeflow as tf

Point = collections.namedtuple("Point", "x y")
X = tf.constant([1.0, 2.0])

# An assertion, arguments for which it holds, and arguments for which it does not.
ASSERTIONS = [
    ("assertAllClose", (X, [1, 2 + 1e-7]), (X, [1, 2.001])),
    ("assertAllClose", ([X, 3], [[1, 2], 3]), (tf.ones([2]), 1.0)),
    ("assertAllClose", (Point(X, 1), {"y": 1, "x": X}), ({"x": X}, {"x": X, "y": X})),
    ("assertAllCloseAccordingToType", (np.float16(1), 1.0005), (np.float32(1), 1.0005)),
    ("assertAllEqual", (tf.constant(["a"]), ["a"]), (tf.Variable([1, 2]), [1, 3])),
    ("assertNotAllClose", (X, X + 1), (X, X)),
    ("assertNotAllEqual", (X, [1, 3]), (X, X)),
    ("assertAllGreater", (X, 0), (X, 1)),
    ("assertAllGreaterEqual", (X, 1), (X, 2)),
    ("assertAllLess", (X, 3), (X, 2)),
    ("assertAllLessEqual", (X, 2), ([np.nan], 2)),
    ("assertAllInRange", (X, 1, 2), (X, 1, 2, False, True)),
    ("assertAllInSet", (X, {1, 2, 3}), (X, {1})),
    ("assertNear", (X[0], 1.1, 0.2), (X[0], 1.3, 0.2)),
    ("assertArrayNear", (X, [1.1, 2], 0.2), (X, [1.3, 2], 0.2)),
    ("assertNDArrayNear", (X, X + 0.1, 0.2), (X, X + 0.15, 0.2)),
    ("assertShapeEqual", (np.ones(2), X), (np.ones(3), X)),
    ("assertDTypeEqual", (X, np.float32), (X, tf.float64)),
]


@pytest.mark.parametrize(("name", "true", "false"), ASSERTIONS)
def test_an_assertion_tells_true_from_false(name, true, false):
    assertion = getattr(tf.test.TestCase(), name)
    assertion(*true)
    with pytest.raises(AssertionError):
        assertion(*false)


class TestInUse(tf.test.TestCase):
    def test_graphs_run_in_the_cached_session(self):
        with tf.Graph().as_default():
            v = tf.Variable(2.0)
            with self.cached_session():
                self.evaluate(tf.compat.v1.global_variables_initializer())
            with self.cached_session():
                self.assertAllClose(v * 3, 6)

    def test_errors_are_matched_by_their_text(self):
        with self.assertRaisesOpError("not invertible"):
            tf.linalg.inv([[0.0]])
        with self.assertRaises(AssertionError), self.assertRaisesOpError("something else"):
            tf.linalg.inv([[0.0]])

    def test_a_test_has_one_directory_and_the_same_seeds(self):
        self.assertTrue(os.path.samefile(self.get_temp_dir(), self.get_temp_dir()))
        first = tf.random.normal([2])
        self.setUp()
        self.assertAllEqual(tf.random.normal([2]), first)


def test_compute_gradient_gives_real_jacobians_of_complex_functions():
    exact, numerical = tf.test.compute_gradient(tf.multiply, [np.array(1 + 2j), np.array([3j])])
    np.testing.assert_array_equal(exact, [[[0, -3], [3, 0]], [[1, -2], [2, 1]]])
    np.testing.assert_allclose(numerical, exact)


def test_compute_gradient_shows_a_wrong_gradient():
    exact, numerical = tf.test.compute_gradient(lambda x: x * tf.stop_gradient(x), [X], 0.5)
    np.testing.assert_array_equal([exact[0], numerical[0]], [np.diag([1, 2]), np.diag([2, 4])])


SCRIPT = """
import tapeflow as tf

class Speed(tf.test.Benchmark):
    def benchmark_sum(self):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            self.run_op_benchmark(session, tf.ones([2]) + 1, min_iters=3)

class Truth(tf.test.TestCase):
    def test_sum(self):
        self.assertAllEqual(tf.add(1, 1), 3)

tf.test.main()
"""


def test_main_runs_either_the_tests_or_the_benchmarks():
    tests, benchmarks = (
        subprocess.run([sys.executable, "-c", SCRIPT, *flags], capture_output=True, text=True)
        for flags in ([], ["--benchmarks=Speed"])
    )
    assert tests.returncode == 1 and "FAIL: test_sum" in tests.stderr and not tests.stdout
    report = json.loads(benchmarks.stdout)
    assert (benchmarks.returncode, report["name"], report["iters"]) == (0, "Speed.benchmark_sum", 3)


class TestEagerAndGraph(tf.test.TestCase):
    def test_the_cached_session_leaves_eager_code_eager(self):
        with self.cached_session() as session:
            self.assertTrue(tf.executing_eagerly())
            self.assertEqual(session.run({"x": tf.constant(2) + 1}), {"x": 3})

    def test_eager_values_and_strings_are_compared_in_a_graph(self):
        eager = tf.constant([b"a"])
        with tf.Graph().as_default():
            self.assertAllEqual(eager, ["a"])
            self.assertAllEqual(tf.constant(["a"]), [b"a"])
            self.assertNotAllEqual([b"a"], [b"b"])

    def test_gradients_are_checked_in_a_graph(self):
        with tf.Graph().as_default(), self.cached_session():
            scale = tf.Variable(2.0, dtype=tf.float64)
            self.evaluate(scale.initializer)
            points = [tf.constant([1.0, 3.0], tf.float64), tf.constant(5.0, tf.float64)]
            for found in tf.test.compute_gradient(lambda x, y: scale * x * x * y, points):
                self.assertAllClose(found[0], [[20, 0], [0, 60]])
                self.assertAllClose(found[1], [[2], [18]])
