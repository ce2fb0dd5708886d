"""Asynchronous eager mode."""

import inspect
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf
from tapeflow._src.ir.primitive import Primitive
from tapeflow.errors import InvalidArgumentError
from tapeflow.experimental import async_clear_error, async_scope
from tapeflow.test.experimental import sync_devices


class Gate(Primitive):
    """The identity, which holds up the worker until the test opens it."""

    name = "gate"

    def __init__(self):
        self.opened = threading.Event()

    def infer(self, types, params):
        return types[0]

    def reference(self, arrays, params):
        (x,) = arrays
        assert self.opened.wait(60)
        return x


def out_of_range():
    return tf.gather(tf.ones(3), tf.constant(7))


def test_ops_return_before_they_have_run():
    gate = Gate()
    with async_scope():
        y = gate.bind(tf.constant(2.0)) * 3
        assert y.shape == ()
        gate.opened.set()
        assert float(y) == 6


def test_the_queue_is_bounded():
    gate, queued = Gate(), []

    def produce():
        with async_scope():
            x = gate.bind(tf.constant(0))
            for _ in range(2000):
                x += 1
                queued.append(x)

    tf.constant(0) + 1  # Compiled before the clock starts.
    producer = threading.Thread(target=produce)
    producer.start()
    producer.join(0.5)
    assert producer.is_alive() and len(queued) <= 256
    gate.opened.set()
    producer.join()
    assert list(map(int, queued)) == list(range(1, 2001))


def test_another_thread_may_use_a_pending_value():
    gate, found = Gate(), []

    def consume(y):
        with async_scope():
            found.append(float(y + 1))

    with async_scope():
        reader = threading.Thread(target=consume, args=[gate.bind(tf.constant(2.0))])
        reader.start()
        gate.opened.set()
        reader.join()
    assert found == [3]


def test_a_value_that_is_still_held_is_not_overwritten():
    with async_scope():
        first = tf.zeros(1000) + 1
        second = tf.tensor_scatter_nd_update(first, [[0]], [5.0])
        third = tf.tensor_scatter_nd_update(second + 0, [[1]], [7.0])
    assert [x.numpy()[:2].tolist() for x in (first, second, third)] == [[1, 1], [5, 1], [5, 7]]


def test_training_matches_synchronous_mode():
    def train():
        w = tf.Variable(np.linspace(-1, 1, 6).reshape(3, 2))
        loss = tf.function(lambda x: tf.reduce_sum(tf.tanh(tf.matmul(x, w)) ** 2))
        for step in range(100):
            with tf.GradientTape() as tape:
                value = loss(np.full((4, 3), step / 100)) * 0.5
            w.assign_sub(0.1 * tape.gradient(value, w))
        return w

    with async_scope():
        queued = train()
    assert_allclose(queued.numpy(), train().numpy(), 0)


def test_an_error_names_the_line_that_queued_the_op():
    with pytest.raises(InvalidArgumentError, match="index") as caught, async_scope():
        tf.gather(tf.ones(3), tf.constant(7))
        line = inspect.currentframe().f_lineno - 1
    assert f"{__file__}:{line}" in str(caught.value)
    with async_scope():
        assert float(tf.ones([]) + 1) == 2


def test_an_error_stays_until_it_is_cleared():
    with async_scope():
        before, failed, after = tf.ones([]) + 1, out_of_range(), tf.ones([]) + 2
        assert float(before) == 2
        for read in (failed.numpy, after.numpy, sync_devices):
            with pytest.raises(InvalidArgumentError):
                read()
        async_clear_error()
        assert float(before + 1) == 3
    for read in (failed.numpy, lambda: failed + 1):
        with pytest.raises(InvalidArgumentError):
            read()


def test_synchronizing_waits_for_the_ops_that_a_finalizer_queues():
    array = np.ones(4, np.float32)
    finalizer = weakref.finalize(array, out_of_range)
    gate = Gate()
    with async_scope():
        gate.bind(tf.constant(0.0))
        tf.experimental.dlpack.from_dlpack(array.__dlpack__()) + 1
        del array
        assert finalizer.alive  # The queue holds the array until it is drained.
        gate.opened.set()
        with pytest.raises(InvalidArgumentError):
            sync_devices()
        async_clear_error()


def test_a_variable_keeps_its_last_good_value():
    v = tf.Variable(1.0)
    with pytest.raises(InvalidArgumentError), async_scope():
        v.assign_add(1.0)
        v.assign_add(out_of_range())
        v.assign_add(1.0)
        v.numpy()
        pytest.fail("the read hid the error")
    assert float(v + 0) == 2


def test_effects_keep_their_order_and_stop_at_an_error(capsys):
    show = tf.function(lambda x: tf.print(x, output_stream=sys.stdout))
    with pytest.raises(InvalidArgumentError), async_scope():
        show(tf.constant(1) + 1)
        print(3)
        out_of_range()
        show(tf.constant(4))
    assert capsys.readouterr().out == "2\n3\n"


def test_ops_before_a_python_exception_still_run():
    v = tf.Variable(0)
    with pytest.raises(KeyError), async_scope(), async_scope():
        for _ in range(500):
            v.assign_add(1)
        raise KeyError
    assert int(v) == 500


def test_strings_and_sizes_that_depend_on_data():
    with async_scope():
        assert tf.gather(tf.constant(["a", "b"]), tf.constant(0) + 1).numpy() == b"b"
        assert tf.where(tf.range(5) * 2 > 3).shape == (3, 1)


SCRIPTS = {
    "a scope that is never left": "scope = async_scope(); scope.__enter__(); work()",
    "a daemon thread": """
def forever():
    with async_scope():
        while True:
            work()
            started.set()
started = threading.Event()
threading.Thread(target=forever, daemon=True).start()
started.wait()
""",
    "a daemon thread that runs on while the process exits": """
def forever():
    with async_scope():
        while True:
            results = [work() for _ in range(4)]
            started.set()
            results[-1].numpy()
started = threading.Event()
thread = threading.Thread(target=forever, daemon=True)
thread.start()
started.wait()
__import__("atexit")._run_exitfuncs()
thread.join(1)
""",
    "a fork": """
with async_scope():
    y = work()
    child = os.fork()
    assert float(y[0, 0]) == float(work()[0, 0]) == 1
if child:
    assert os.wait()[1] == 0
""",
    "an interrupt": """
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    with async_scope():
        while True:
            work()
except KeyboardInterrupt:
    assert float(work()[0, 0]) == 1
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_process_ends_cleanly_after(name):
    setup = """
import os, signal, threading
import tapeflow as tf
from tapeflow.experimental import async_scope
signal.signal(signal.SIGINT, signal.default_int_handler)
def work():
    x = tf.eye(200)
    for _ in range(50):
        x = tf.matmul(x, x)
    return x
work()
"""
    command = [sys.executable, "-W", "ignore", "-c", setup + SCRIPTS[name]]
    job = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (job.returncode, job.stderr) == (0, "")
