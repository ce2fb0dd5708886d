"""State, callbacks, closures, rewrites and stored data. Each test asserts the right behaviour."""

import collections
import functools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import tapeflow as tf


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def in_threads(work, count=4):
    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


# Callbacks under a derivative


@pytest.mark.parametrize("form", ["for", "cond", "map_fn"])
def test_a_gradient_does_not_call_numpy_function_again(form):
    """An environment's step in a compiled episode."""
    calls, w = [], tf.Variable(1.0)

    def env():
        calls.append(None)
        return np.float32(len(calls))

    def reward(_=None):
        return w * tf.reshape(tf.numpy_function(env, [], tf.float32), [])

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            total = 0.0
            if form == "for":
                for _ in tf.range(3):
                    total += reward()
            elif form == "cond":
                total = tf.cond(w > 0, reward, lambda: 0.0)
            else:
                total = tf.reduce_sum(tf.map_fn(reward, tf.ones([3])))
        return total, tape.gradient(total, w)

    total, gradient = step()
    assert (float(gradient), len(calls)) == (float(total), 1 if form == "cond" else 3)


def test_the_gradient_of_a_py_function_uses_the_same_draws():
    @tf.function
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.py_function(lambda u: tf.nn.dropout(u, 0.5), [x], tf.float32)
        return y, tape.gradient(y, x)

    y, gradient = f(tf.ones([64]))
    np.testing.assert_array_equal(gradient, y)


# Reassociation


def ranking_loss(w, candidates):
    scores = tf.linalg.matvec(tf.tanh(candidates @ w), normal(128, seed=1))
    return -tf.nn.log_softmax(scores)[0]


def test_clipping_is_finite_when_an_example_has_duplicate_rows():
    w, batch = tf.constant(normal(128, 128) / 11), np.repeat(normal(32, 1, 128, seed=2), 3, 1)
    assert np.isfinite(tf.func.per_example_gradients(ranking_loss, w, batch)).all()
    assert np.isfinite(tf.func.clipped_gradient(ranking_loss, w, batch, 1.0)).all()


def test_the_compiled_norm_of_a_low_rank_difference():
    u, v = normal(300, 8), normal(8, 300, seed=1)
    left = np.concatenate([u, -(u + 1e-5 * normal(300, 8, seed=2))], 1)
    right = np.concatenate([v, v])
    exact = np.linalg.norm(left.astype(float) @ right)
    assert float(tf.function(lambda a, b: tf.norm(a @ b))(left, right)) == pytest.approx(
        exact, 0.01
    )


def test_reassociation_does_not_overflow_float16():
    a, b = (10 * normal(8, 784)).astype(np.float16), (1e-3 * normal(8, 150)).astype(np.float16)
    f = tf.function(lambda a, b: tf.reduce_sum(tf.square(tf.einsum("bi,bj->bij", a, b)), [1, 2]))
    assert np.isfinite(f(a, b)).all()  # About 11.


# State that is read on entry and written on exit


@pytest.mark.parametrize("source", ["global", "generator"])
def test_threads_that_call_one_function_draw_different_numbers(source):
    sampler = tf.random if source == "global" else tf.random.Generator.from_seed(1)
    draw, seen = tf.function(lambda: sampler.normal([200_000], dtype=tf.float64)), []
    draw()
    in_threads(lambda: seen.extend([float(draw()[0]) for _ in range(25)]))
    assert len(set(seen)) == 100


def test_a_failed_call_does_not_repeat_its_draws_for_ever():
    @tf.function
    def sample():
        tf.debugging.assert_greater(tf.random.uniform([]), 0.5)

    def succeeds():
        try:
            sample()
        except tf.errors.InvalidArgumentError:
            return False
        return True

    tf.random.set_seed(0)
    assert any([succeeds() for _ in range(100)][50:])


def test_a_py_function_draws_other_numbers_than_its_caller():
    @tf.function
    def f():
        return tf.random.normal([4]), tf.py_function(lambda: tf.random.normal([4]), [], tf.float32)

    assert not np.array_equal(*f())


def test_a_py_function_sees_an_earlier_assignment():
    v = tf.Variable(0.0)

    @tf.function
    def f():
        v.assign(5.0)
        return tf.py_function(lambda: v * 1, [], tf.float32)

    assert float(f()) == 5


def test_use_locking_loses_no_update():
    v, one = tf.Variable(tf.zeros([200_000])), tf.ones([200_000])
    in_threads(lambda: [v.assign_add(one, use_locking=True) for _ in range(100)])
    assert float(v[0]) == 400


def test_a_traced_custom_gradient_reads_variables_when_it_runs():
    scale = tf.Variable(2.0, trainable=False)

    @tf.custom_gradient
    def scaled(x):
        return x * 1, lambda upstream: upstream * scale

    @tf.function
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = scaled(x)
        scale.assign(7.0)
        return tape.gradient(y, x)

    assert float(f(tf.constant(1.0))) == 7  # As it is eagerly.


# AutoGraph


@pytest.mark.parametrize(
    "wrap", [lambda f: f, functools.partial, "grad"], ids=["alias", "partial", "grad"]
)
def test_a_wrapped_closure_sees_what_a_loop_assigns(wrap):
    wrap = tf.func.grad if wrap == "grad" else wrap

    def train(n):
        target, w = tf.constant(1.0), tf.constant(0.0)

        def loss(w):
            return (w - target) ** 2

        slope = wrap(loss)
        for i in tf.range(n):
            w -= 0.1 * slope(w)
            target = tf.cast(i, tf.float32) + 5
        return w

    assert float(tf.function(train)(tf.constant(3))) == pytest.approx(float(train(3)))


def test_a_stacked_rnn_keeps_its_states_or_is_refused():
    """The statement itself assigns the item, which docs/function.md allows. TensorFlow errs too."""

    def f(steps):
        h, out = [tf.constant(1.0), tf.constant(2.0)], 0.0
        for _ in tf.range(steps):
            out = 1.0
            for layer in range(2):
                h[layer] = h[layer] + out
                out = h[layer]
        return out

    try:
        result = tf.function(f)(tf.constant(3))
    except (TypeError, ValueError):
        return
    assert float(result) == float(f(3)) == 11


def test_a_numpy_array_updated_in_both_arms():
    @tf.function
    def f(n):
        a = np.zeros(2, np.float32)
        if n > 0:
            a += 1
        else:
            a += 2
        return a

    assert f(tf.constant(3)).numpy().tolist() == [1, 1]


def test_eager_recompute_grad_of_a_closure_over_a_loop_variable():
    """Right in a tf.function. TensorFlow errs too."""
    x, weights = tf.constant(1.0), [tf.Variable(2.0), tf.Variable(3.0)]
    with tf.GradientTape() as tape:
        tape.watch(x)
        h = x
        for w in weights:
            h = tf.recompute_grad(lambda u: u * w)(h)  # noqa: B023
    assert [g if g is None else float(g) for g in tape.gradient(h, [x, *weights])] == [6, 3, 2]


# Checkpoints


def test_restored_slots_go_to_their_own_variables(tmp_path):
    """Two heads are trained in turn, and the run resumes at the second."""

    def fresh():
        heads = [tf.Variable([1.0]), tf.Variable([1.0])]
        return tf.train.Checkpoint(heads=heads, optimizer=tf.optimizers.SGD(0.1, momentum=0.9))

    def train(run, steps):
        for i in steps:
            run.optimizer.apply_gradients([([[1.0], [-100.0]][i % 2], run.heads[i % 2])])
        return [float(v[0]) for v in run.heads]

    whole, resumed = fresh(), fresh()
    train(whole, range(3))
    resumed.restore(whole.save(tmp_path / "run"))
    assert train(resumed, [3, 4]) == train(whole, [3, 4])


@pytest.mark.parametrize("kind", ["OrderedDict", "list in a tuple"])
def test_deferred_restoration_into_other_containers(tmp_path, kind):
    def build(module, value):
        if kind == "OrderedDict":
            module.parts = collections.OrderedDict()
            module.parts["a"] = tf.Variable(value)
            return module.parts["a"]
        module.parts = ([],)
        module.parts[0].append(tf.Variable(value))
        return module.parts[0][0]

    saved, fresh = tf.Module(), tf.Module()
    build(saved, 1.0)
    checkpoint = tf.train.Checkpoint(m=fresh)
    checkpoint.read(tf.train.Checkpoint(m=saved).write(str(tmp_path / "a")))
    assert float(build(fresh, 5.0)) == 1


def test_no_flipped_bit_restores_other_values(tmp_path):
    pair = [tf.Variable(1.0), tf.Variable(2.0)]
    prefix = tf.train.Checkpoint(l=pair).write(tmp_path / "a")
    file = tmp_path / "a.safetensors"
    whole = file.read_bytes()
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        fresh = [tf.Variable(0.0), tf.Variable(0.0)]
        try:
            tf.train.Checkpoint(l=fresh).read(prefix)
        except (tf.errors.OpError, ValueError):
            continue
        assert [float(v) for v in fresh] == [1, 2], f"byte {at}"


# Keys of traces


def test_a_changed_array_module_array_is_a_new_shape():
    import array

    shape = array.array("i", [2, 3])
    tf.zeros(shape)
    shape[0] = 9
    assert tf.zeros(shape).shape == [9, 3]


def test_an_array_like_argument_is_data():
    """Stands for a pandas Series or DataFrame, which did the same."""

    class Column:
        def __init__(self):
            self.data = np.ones(2)

        def __array__(self, dtype=None, copy=None):
            return self.data

    total, column = tf.function(lambda x: tf.reduce_sum(x)), Column()
    total(column)
    column.data[:] = 7
    assert float(total(column)) == 14


def test_threads_that_share_a_session_lose_nothing():
    with tf.Graph().as_default():
        draw, count = tf.random.normal([200_000], dtype=tf.float64), tf.Variable(0)
        step, session = count.assign_add(1), tf.compat.v1.Session()
        session.run(tf.compat.v1.global_variables_initializer())
    seen = []
    in_threads(lambda: seen.extend([session.run([draw, step])[0][0] for _ in range(25)]))
    assert (len(set(seen)), session.run(count)) == (100, 100)


# Loud failures


def test_a_growing_array_before_another_loop_falls_back_to_a_loop():
    @tf.function
    def f(x, k):
        items, total = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[]), 0.0
        for i in tf.range(k):
            items = items.write(i, x)
        for _ in tf.range(k):
            total += x
        return total + tf.reduce_sum(items.stack())

    found = tf.vectorized_map(lambda a: f(*a), (tf.ones([3]), tf.constant([1, 3, 2])), warn=False)
    assert found.numpy().tolist() == [2, 6, 4]


def test_compiling_near_the_memory_cap_does_not_abort():
    script = """
import resource, sys, tapeflow as tf
tf.ones(3) + 1
used = int(open('/proc/self/statm').read().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[1]) << 20),) * 2)
try:
    tf.function(lambda x: tf.reduce_sum(tf.tanh(x @ x)))(tf.ones([300, 300]))
except (MemoryError, tf.errors.OpError):
    pass
"""
    env = {**os.environ, "TAPEFLOW_CACHE_DIR": ""}
    for megabytes in "213":
        command = [sys.executable, "-c", script, megabytes]
        assert subprocess.run(command, env=env, timeout=30).returncode == 0


# Derivatives that are quietly zero


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_forward_mode_through_a_rule_that_iterates(wrap):
    """The rule is linear in its argument, but takes no step at 0."""
    matrix = np.diag([1.0, 2, 3]) + 0.1

    def iterate(b):
        def step(x, r):
            return x + 0.4 * r, r - 0.4 * tf.linalg.matvec(tf.constant(matrix), r)

        return tf.while_loop(
            lambda x, r: tf.reduce_sum(r * r) > 1e-24, step, (tf.zeros_like(b), b)
        )[0]

    solve = tf.custom_gradient(lambda b: (iterate(b), iterate))

    def forward(b, v):
        with tf.autodiff.ForwardAccumulator(b, v) as accumulator:
            x = solve(b)
        return accumulator.jvp(x)

    found = wrap(forward)(tf.constant([1.0, 2, 4], tf.float64), tf.ones([3], tf.float64))
    np.testing.assert_allclose(found, np.linalg.inv(matrix).sum(1), rtol=1e-8)


@pytest.mark.parametrize("method", ["eigh", "trace", "solve"])
def test_the_results_of_a_curvature_operator_have_derivatives(method):
    x, w = normal(10, 3).astype(float), tf.constant([[1.0], [2.0], [-1.0]], tf.float64)

    def f(w):
        hessian = tf.curvature.Hessian(lambda w, b: tf.reduce_mean((b @ w) ** 4), w, [x])
        if method == "solve":
            return tf.reduce_sum(hessian.solve(w, 0.1))
        return hessian.trace() if method == "trace" else hessian.eigh(1)[0][0]

    slope = float(f(w * (1 + 1e-4)) - f(w * (1 - 1e-4))) / 2e-4
    assert float(tf.reduce_sum(tf.func.grad(f)(w) * w)) == pytest.approx(slope, rel=1e-3)


def test_adam_minimizes_over_complex_numbers():
    v, optimizer = (
        tf.Variable(np.array([1 + 1j, -2 + 0.5j], np.complex64)),
        tf.optimizers.Adam(0.05),
    )
    for _ in range(300):
        optimizer.apply_gradients([(tf.func.grad(lambda v: tf.reduce_sum(tf.abs(v) ** 2))(v), v)])
    assert np.abs(v.numpy()).max() < 1e-2
