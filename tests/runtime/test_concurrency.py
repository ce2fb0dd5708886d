"""Many threads use the executor, the pool and the allocator at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapeflow as tf
from tapeflow.config import threading as settings

THREADS = 4


@pytest.fixture(autouse=True)
def a_pool_on_any_machine():
    before = settings.get_intra_op_parallelism_threads()
    settings.set_intra_op_parallelism_threads(3)
    yield
    settings.set_intra_op_parallelism_threads(before)


def together(work):
    """Runs work(i) on each thread, all starting at once."""
    barrier = threading.Barrier(THREADS)

    def start(i):
        barrier.wait()
        return work(i)

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(start, range(THREADS)))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "compiled"])
def test_each_thread_has_its_own_tapes(wrap):
    rng = np.random.default_rng(0)
    w = tf.Variable(rng.normal(size=(96, 96)) / 10)
    inputs = rng.normal(size=(THREADS, 700, 96))

    @wrap
    def gradient(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(x @ w))
        return tape.gradient(loss, w)

    results = together(lambda i: [gradient(tf.constant(inputs[i])) for _ in range(10)])
    for x, repeats in zip(inputs, results, strict=True):
        np.testing.assert_allclose(repeats[0], x.T @ np.cos(x @ w.numpy()), atol=1e-9)
        assert all(np.array_equal(repeats[0], other) for other in repeats)


def test_threads_run_one_loop_with_their_own_state():
    @tf.function
    def count_up(x, steps):
        for _ in tf.range(steps):
            x += 1.0
        return x

    start = tf.zeros([200_000])
    results = together(lambda i: count_up(start, tf.constant(50 + i)).numpy())
    assert [set(x) for x in results] == [{50 + i} for i in range(THREADS)]
    assert not start.numpy().any()


def test_a_reader_never_sees_half_an_update():
    table = tf.Variable(tf.zeros([300_000]))
    step = tf.function(lambda: table.assign_add(tf.ones([300_000])))

    def work(i):
        for _ in range(40):
            if i == 0:
                step()
                table.assign_add(tf.ones([300_000]))
            else:
                seen = table.read_value()
                assert float(tf.reduce_min(seen)) == float(tf.reduce_max(seen))

    together(work)
    assert set(table.numpy()) == {80}


def test_an_error_in_one_thread_leaves_the_others_alone():
    data = tf.range(100_000)

    def work(i):
        for _ in range(20):
            if i % 2:
                with pytest.raises(tf.errors.InvalidArgumentError):
                    tf.gather(data, data + 1)
            else:
                assert int(tf.gather(data, data[::-1])[0]) == 99_999

    together(work)


def test_the_pool_may_be_resized_while_it_works():
    x = tf.ones([400_000])

    def work(i):
        for step in range(40):
            if i == 0:
                settings.set_intra_op_parallelism_threads(1 + step % 5)
            assert float(tf.reduce_sum(x * 2)) == 800_000

    together(work)
