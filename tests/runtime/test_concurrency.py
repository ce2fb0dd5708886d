"""Many threads use the executor, the pool, the allocator and the same state at once."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapeflow as tf
from tapeflow.config import threading as settings
from tests.support.scripts import check_script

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


SIZE = 100_000  # Programs of this size run without the GIL.


def test_every_kind_of_update_is_atomic_against_the_others():
    v, ones = tf.Variable(tf.zeros([2, SIZE])), tf.ones([2, SIZE])
    optimizer = tf.optimizers.SGD(1.0)
    with tf.Graph().as_default():
        session, step = tf.compat.v1.Session(), v.assign_add(ones).op

    def queued():
        with tf.experimental.async_scope():
            v.assign_add(ones)

    @tf.function
    def with_a_callback():
        v.assign_add(ones * 3)
        tf.py_function(lambda: v.assign_sub(ones), [], [])
        v.assign_sub(ones)

    updates = [
        lambda: v.assign_add(ones),
        lambda: v.assign_sub(-ones),
        lambda: v.scatter_add(tf.IndexedSlices(ones, tf.range(2))),
        tf.function(lambda: v.assign(v + ones)),
        lambda: tf.vectorized_map(lambda x: (v.assign_add(ones), x)[1], tf.zeros([2])),
        lambda: optimizer.apply_gradients([(-ones, v)]),
        lambda: session.run(step),
        queued,
        with_a_callback,
    ]
    together(lambda i: [updates[(i + k) % len(updates)]() for k in range(5 * len(updates))])
    assert set(v.numpy().ravel()) == {THREADS * 5 * len(updates)}
    assert int(optimizer.iterations) == THREADS * 5


def test_calls_that_write_variables_in_other_orders_keep_them_equal():
    a, b = tf.Variable(tf.zeros([SIZE])), tf.Variable(tf.zeros([SIZE]))
    step = tf.function(lambda x, y: y.assign(x.assign(y + 1)))
    together(lambda i: [step(*((a, b) if i % 2 else (b, a))) for _ in range(25)])
    assert set(a.numpy()) == set(b.numpy()) == {100}


def test_a_plain_assignment_is_not_overwritten_by_a_call_that_began_before_it():
    v, stop = tf.Variable(tf.zeros([SIZE])), threading.Event()
    copy = tf.function(lambda: v.assign(tf.sqrt(v * v)))

    def work(i):
        while i and not stop.is_set():
            copy()
        try:
            for k in range(0 if i else 30):
                v.assign(tf.fill([SIZE], float(k)))
                copy()
                assert float(v[0]) == k
        finally:
            stop.set()

    together(work)


@pytest.mark.parametrize("source", ["global", "generator"])
def test_no_draw_is_handed_out_twice(source):
    sampler = tf.random if source == "global" else tf.random.Generator.from_seed(1)

    def draw(_=None):
        return sampler.normal([SIZE], dtype=tf.float64)

    ways = [
        draw,
        tf.function(draw),
        tf.function(lambda: tf.map_fn(draw, tf.zeros([2], tf.float64))),
        lambda: tf.vectorized_map(draw, tf.zeros([2])),
        tf.function(lambda: [draw(), tf.py_function(draw, [], tf.float64)]),
    ]
    found = together(lambda i: [np.reshape(way(), (-1, SIZE))[:, 0] for way in ways * 4])
    assert len({x for rows in found for row in rows for x in row}) == THREADS * 4 * 8


def test_threads_that_share_a_session_lose_nothing():
    with tf.Graph().as_default():
        draw, count = tf.random.normal([SIZE], dtype=tf.float64), tf.Variable(0)
        step, session = count.assign_add(1), tf.compat.v1.Session()
        session.run(tf.compat.v1.global_variables_initializer())
    seen = together(lambda i: [session.run([draw, step])[0][0] for _ in range(25)])
    assert (len(set(np.ravel(seen))), session.run(count)) == (100, 100)


class Meeting:
    """An output stream that is only written once several calls are printing at the same time."""

    def __init__(self, count):
        self.barrier = threading.Barrier(count, timeout=60)

    def write(self, text):
        if text:
            self.barrier.wait()

    def flush(self):
        pass


def test_calls_that_read_draw_or_write_other_variables_run_at_once(monkeypatch):
    shared, own = tf.Variable(1.0), [tf.Variable(0.0) for _ in range(THREADS)]

    @tf.function
    def f(v):
        v.assign(shared + tf.random.normal([]))
        tf.print("inside")

    monkeypatch.setattr("sys.stderr", Meeting(THREADS))
    together(lambda i: f(own[i]))
    assert len({float(v) for v in own}) == THREADS


def test_a_callback_may_wait_for_a_thread_that_writes_the_same_state():
    v = tf.Variable(0.0)
    other = tf.function(lambda: v.assign_add(10 + 0 * tf.random.normal([])))

    def callback():
        together(lambda i: other())

    @tf.function
    def f(fails):
        v.assign_add(1 + 0 * tf.random.normal([]))
        tf.py_function(callback, [], [])
        tf.debugging.assert_equal(fails, False)
        v.assign_add(1.0)

    f(tf.constant(False))
    assert float(v) == 42
    with pytest.raises(tf.errors.InvalidArgumentError):
        f(tf.constant(True))
    assert float(v) == 83  # Putting it back would lose the other threads' updates.


def test_updates_that_would_wait_for_each_other_are_an_error():
    meeting = threading.Barrier(2, timeout=60)

    def constraint(i, value):
        meeting.wait()
        variables[1 - i].assign(value)
        return value

    variables = [tf.Variable(0.0, constraint=functools.partial(constraint, i)) for i in range(2)]

    def work(i):
        try:
            tf.optimizers.SGD(1.0).apply_gradients([(1.0, variables[i])])
        except tf.errors.FailedPreconditionError as error:
            return str(error)[:8]
        return ""

    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(work, range(2))) == ["", "deadlock"]


BUSY_VARIABLE = """
    inside, finish = threading.Event(), threading.Event()
    v = tf.Variable(0.0, constraint=lambda x: (inside.set(), finish.wait(), x)[2])
    step = lambda: tf.optimizers.SGD(1.0).apply_gradients([(-1.0, v)])
    thread = threading.Thread(target=step, daemon=True)
    thread.start()
    inside.wait()
"""


def test_a_wait_for_a_variable_can_be_interrupted_before_the_process_ends(tmp_path):
    script = """
    v.read_value()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        v.assign(50.0)
        sys.exit("it did not wait")
    except KeyboardInterrupt:
        finish.set()
    v.assign_add(1.0)
    assert float(v) == 2
    """
    check_script(tmp_path, BUSY_VARIABLE + script)


def test_a_variable_is_free_in_a_forked_child_and_when_the_process_ends(tmp_path):
    script = """
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(int(v.assign_add(6.0)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    class Last:
        def __del__(self, assign=v.assign, value=tf.constant(1.0)):
            assign(value)

    sys.last = Last()
    """
    check_script(tmp_path, BUSY_VARIABLE + script)
