"""Whole programs on disk: a graph is planned once, and never gets the program of another."""

import os
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import disk_cache, fingerprints, program, program_cache, target
from tapeflow._src.primitives.elementwise import Elementwise

X = np.random.default_rng(0).standard_normal((24, 20)).astype(np.float32)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Turns the cache on, and lists the graphs of functions that are planned."""
    monkeypatch.setenv("TAPEFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(program_cache, "VERIFY", False)
    monkeypatch.setattr(program_cache, "code_version", lambda: "one")
    graphs, optimize = [], program.optimize

    def noting(graph):
        if graph.options.specialize:
            graphs.append(graph)
        return optimize(graph)

    monkeypatch.setattr(program, "optimize", noting)
    return graphs


def run(function, x=X, **options):
    """Each call makes a new tf.function, which has only the disk in common with the others."""
    return tf.function(lambda x: function(x), **options)(x).numpy()


def with_loop(x):
    return tf.scan(lambda total, row: tf.cond(row[0] > 0, lambda: total + row, lambda: -total), x)


def per_example_norms(x):
    x = tf.tile(x, [1, 8])
    return tf.norm(tf.reshape(x[:, :, None] * x[:, None, :], [24, -1]), axis=1)


KINDS = {
    "product": lambda x: tf.nn.softmax(x @ tf.transpose(x)),
    "constants": lambda x: x * X[::-1] + tf.constant(X[0]),
    "gather": lambda x: tf.cumsum(tf.gather(x, tf.argmax(x, axis=0))),
    "loop": with_loop,
    "native": lambda x: tf.sort(tf.abs(tf.signal.fft(tf.complex(x, 1.0) * 2j))),
    "host": lambda x: tf.math.zeta(2.0, tf.math.igamma(2.0, x * x) + 1),
    "strings": lambda x: tf.where(x > 0, "up", tf.constant(["down"] * 20)),
    "reordered": per_example_norms,
}


@pytest.mark.parametrize("any_size", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_is_planned_once(planned, kind, any_size):
    known = {"constants", "reordered"}
    spec = tf.TensorSpec([24, 20] if not any_size or kind in known else [None, 20])
    first = run(KINDS[kind], input_signature=[spec])
    assert planned[-1].options.symbolic == (None in spec.shape.as_list())
    planned.clear()
    np.testing.assert_array_equal(run(KINDS[kind], input_signature=[spec]), first)
    assert not planned


def test_a_template_comes_back_with_its_guards(planned, monkeypatch):
    def results(rows):
        function = tf.function(
            lambda x: tf.reduce_sum(tf.exp(tf.transpose(x)) @ x[::-1], axis=0),
            input_signature=[tf.TensorSpec([None, 20])],
        )
        return [function(np.resize(X, (n, 20))).numpy() for n in rows]

    rows = [17, 20, 63, 64, 5, 300]
    results(rows)
    planned.clear()
    stored = results(rows[::-1])[::-1]
    assert not planned
    monkeypatch.setenv("TAPEFLOW_CACHE_DIR", "")
    np.testing.assert_array_equal(stored, results(rows))
    assert planned


def test_sizes_that_fail_the_stored_guards_get_their_own_template(planned):
    spec = [tf.TensorSpec([None, 20])]
    for rows in (17, 32, 33, 48):  # Their buckets are the same, and their slices are not.
        x = np.resize(X, (rows, 20))
        joined = run(lambda x: tf.concat([x, -x], 0)[20:31] * 2, x, input_signature=spec)
        np.testing.assert_array_equal(joined, np.concatenate([x, -x])[20:31] * 2)


def test_graphs_that_differ_a_little_get_their_own_programs(planned):
    other = X.copy()
    other[11, 7] += 1
    for table in (X, other):
        np.testing.assert_array_equal(run(lambda x, t=table: x + t), X + table)
    for fill in (0.0, -0.0):
        padded = run(lambda x, fill=fill: tf.pad(x, [[1, 0], [0, 0]], constant_values=fill))
        assert np.signbit(padded[0, 0]) == np.signbit(fill)
    np.testing.assert_array_equal(run(lambda x: x - x[0]), X - X[0])
    np.testing.assert_array_equal(run(lambda x: x[0] - x), X[0] - X)


def test_another_setting_plans_again(planned, monkeypatch):
    run(tf.exp)
    with target.overridden(target.like_host(16, 16, core_cache=1 << 12)):
        run(tf.exp)
    monkeypatch.setattr(target, "CORES", 77)
    run(tf.exp)
    monkeypatch.setattr(program_cache, "code_version", lambda: "two")
    run(tf.exp)
    assert len(planned) == 4


def test_a_users_primitive_is_not_taken_for_another_of_its_name(planned):
    for function in (np.sin, np.cos):
        np.testing.assert_array_equal(run(Elementwise("mine", function, "f")), function(X))


def test_messages_come_from_the_graph_at_hand(planned):
    def checked(x, message):
        tf.debugging.assert_positive(x, message=message)
        return x

    for message in ("first", "second"):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            run(lambda x, message=message: checked(x, message))
    assert len(planned) == 1


def test_warnings_and_profiles_name_the_line_at_hand(planned):
    def slope(f):
        return tf.func.grad(lambda x: tf.reduce_sum(f(x)))

    here = slope(lambda x: tf.sqrt(x * x) ** 2)
    there = slope(lambda x: tf.sqrt(x * x) ** 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(here, 0 * X)
        planned.clear()
        run(there, 0 * X)
    assert not planned
    assert [warning.lineno - caught[0].lineno for warning in caught] == [0, 1]
    run(tf.exp)
    with tf.profiler.Profile() as profile:
        run(tf.exp)
    assert [__file__ in row.kernel.source for row in profile.rows()] == [True]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_foreign_entry_costs_a_compilation_and_runs_nothing(planned, tmp_path, monkeypatch):
    keys, save = [], disk_cache.save
    monkeypatch.setattr(disk_cache, "save", lambda key, data: keys.append(key) or save(key, data))
    expected, trap = run(tf.tanh), pickle.dumps(Trap(str(tmp_path / "trap")))
    key = keys[-1]
    whole = disk_cache.load(key)
    for data in (
        trap,
        pickle.dumps((None, trap)),
        pickle.dumps((None, pickle.dumps(1))),
        whole[:99],
    ):
        save(key, data)
        planned.clear()
        np.testing.assert_array_equal(run(tf.tanh), expected)
        assert planned and disk_cache.load(key) != data
    assert not (tmp_path / "trap").exists()


def test_the_version_follows_the_sources(tmp_path, monkeypatch):
    (tmp_path / "_src").mkdir()
    monkeypatch.setattr(fingerprints, "PACKAGE", str(tmp_path))
    versions = []
    for text, imported_at in [("a = 1", np.inf), ("a = 2", np.inf), ("a = 3", 0)]:
        (tmp_path / "_src" / "module.py").write_text(text)
        monkeypatch.setattr(fingerprints, "IMPORTED_AT", imported_at)
        versions.append(fingerprints.code_version.__wrapped__())
    assert None not in versions[:2] and versions[0] != versions[1]
    assert versions[2] is None  # The file changed after the import.


def test_a_second_process_does_not_even_import_the_compiler(tmp_path):
    script = """
import sys
import tapeflow as tf
from tapeflow._src.backends.cpu import fingerprints

fingerprints.IMPORTED_AT += 60
total = float(tf.reduce_sum(tf.eye(8) @ tf.ones([8, 5])))
print(total, "tapeflow._src.compiler.pipeline" in sys.modules)
"""
    settings = os.environ | {"TAPEFLOW_CACHE_DIR": str(tmp_path), "TAPEFLOW_VERIFY": ""}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=settings) for _ in range(2)]
    assert [run.split() for run in runs] == [[b"40.0", b"True"], [b"40.0", b"False"]]


def test_a_second_process_plans_nothing(tmp_path):
    script = """
import tapeflow as tf
from tapeflow._src.backends.cpu import fingerprints, program

def model(x):
    for _ in range(30):
        x = tf.tanh(x @ x + 0.1)
    return x

fingerprints.IMPORTED_AT += 60  # The package may have been installed just now.
x, planned, schedule = tf.eye(8), [], program.schedule
program.schedule = lambda *args: planned.append(1) or schedule(*args)
print(tf.function(model, autograph=False)(x).numpy().tobytes().hex(), len(planned))
"""
    settings = os.environ | {"TAPEFLOW_CACHE_DIR": str(tmp_path), "TAPEFLOW_VERIFY": ""}
    command = [sys.executable, "-c", script]
    first, second = (subprocess.check_output(command, env=settings).split() for _ in range(2))
    assert first[0] == second[0] and (first[1], second[1]) == (b"1", b"0")
