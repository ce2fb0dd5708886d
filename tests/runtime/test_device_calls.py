"""Calls on a device that update variables in place, and that return before their checks are in."""

import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf
from tapeflow._src.backends.xla.backlog import DEPTH
from tapeflow._src.runtime.devices import find_device

Invalid = tf.errors.InvalidArgumentError
sync = tf.test.experimental.sync_devices


@pytest.fixture
def scope(device):
    with tf.device(device):
        yield find_device(device).started()
    sync()


@pytest.fixture
def reads(scope, monkeypatch):
    """Makes the device seem never to have finished, and counts what the host waits to read."""
    found, get = [], scope.engine.get
    monkeypatch.setattr(scope.engine, "is_ready", lambda array: False)
    monkeypatch.setattr(scope.engine, "get", lambda array: found.append(1) or get(array))
    return found


class Model:
    """A step that adds a checked entry of a table to two variables, one of them by rows."""

    def __init__(self):
        self.dense, self.rows = tf.Variable([1.0, 2.0]), tf.Variable([[0.0], [0.0], [0.0]])
        self.last = tf.Variable(0.0)

    @tf.function
    def step(self, index):
        found = tf.gather([10.0, 20.0], index)
        self.dense.assign_add([found, found])
        self.rows.scatter_add(tf.IndexedSlices([[found]], [1]))
        self.last.assign(found)
        return found

    def state(self):
        return [*self.dense.numpy(), self.rows.numpy()[1, 0], self.last.numpy()]


@pytest.fixture
def model(scope, cache={}):  # noqa: B006 (Compiling is most of the cost.)
    made = cache.setdefault(scope, None) or Model()
    cache[scope] = made
    made.dense.assign([1.0, 2.0]), made.rows.assign(np.zeros((3, 1))), made.last.assign(0.0)
    return made


def address(variable):
    return variable._value._owner.array.unsafe_buffer_pointer()


def test_variables_are_updated_in_place(model):
    model.step(tf.constant(0))
    before = [address(v) for v in (model.dense, model.rows, model.last)]
    model.step(tf.constant(1))
    assert [address(v) for v in (model.dense, model.rows, model.last)] == before
    assert model.state() == [31, 32, 30, 20]


@pytest.mark.parametrize(
    "look",
    [
        lambda v: v.read_value(),
        lambda v: v.cpu(),
        lambda v: np.asarray(v.read_value()),
        lambda v: tf.Variable(v.read_value()),
        tf.function(lambda v: tf.identity(v)),
    ],
)
def test_an_update_leaves_earlier_values_alone(model, look):
    model.step(tf.constant(0))
    seen = look(model.dense)
    model.step(tf.constant(0))
    assert np.asarray(seen).tolist() == [11, 12] and model.state()[:2] == [21, 22]


def test_an_update_leaves_its_source_and_a_tape_alone(model):
    source = np.array([3.0, 4.0], np.float32)
    model.dense.assign(tf.experimental.dlpack.from_dlpack(source))
    model.step(tf.constant(0))
    with tf.GradientTape() as tape:
        y = model.dense * model.dense
    model.step(tf.constant(0))
    assert source.tolist() == [3, 4]
    assert tape.gradient(y, model.dense).numpy().tolist() == [26, 28]


def test_swaps_and_values_that_are_also_returned(scope):
    a, b = tf.Variable(1.0), tf.Variable(2.0)

    @tf.function
    def step():
        old = a.read_value()
        a.assign(b)
        b.assign(old + 10)
        return old, b.read_value()

    results = [step() for _ in range(3)]
    assert np.array(results).tolist() == [[1, 11], [2, 12], [11, 21]]
    assert (float(a), float(b)) == (12, 21)


def test_a_failed_call_changes_nothing(model):
    model.step(tf.constant(0))
    with pytest.raises(Invalid, match="index"):
        model.step(tf.constant(2))
        sync()
    assert model.state() == [11, 12, 10, 10]


def test_a_call_that_runs_out_of_memory_changes_nothing(model, device):
    rows = 2**14 if "GPU" in device else 2**23  # A host may promise memory that it lacks.

    @tf.function
    def too_large():
        model.dense.assign_add([1.0, 1.0])
        return tf.broadcast_to(model.dense[0], [rows, 2**23])

    model.step(tf.constant(0))
    with pytest.raises(tf.errors.OpError):
        too_large()
    model.step(tf.constant(0))
    assert model.state() == [21, 22, 20, 10]


def test_calls_do_not_wait_until_the_backlog_is_full(model, reads):
    index, total = tf.constant(0), 0.0
    for _ in range(DEPTH):
        total += model.step(index)
    assert not reads
    for _ in range(3):
        model.step(index)
    assert len(reads) == 3 and float(total) == 10 * DEPTH


@pytest.mark.parametrize(
    "notice",
    [
        lambda model, result: result.numpy(),
        lambda model, result: float(result + 1),
        lambda model, result: model.dense.numpy(),
        lambda model, result: model.last.assign(result),
        lambda model, result: model.last.assign(5.0),
        lambda model, result: tf.experimental.dlpack.to_dlpack(result),
        lambda model, result: sync(),
        lambda model, result: [model.step(tf.constant(0)) for _ in range(DEPTH)],
    ],
)
def test_a_late_error_is_raised_and_the_calls_behind_it_are_skipped(model, reads, notice):
    good = model.step(tf.constant(0))
    bad, line = model.step(tf.constant(7)), sys._getframe().f_lineno
    behind = model.step(tf.constant(1))
    with pytest.raises(Invalid, match=f"(?s)index.*test_device_calls.py:{line}"):
        notice(model, bad)
    assert model.state() == [11, 12, 10, 10] and float(good) == 10
    for use in (bad.numpy, behind.numpy, lambda: bad + 1):
        with pytest.raises(Invalid, match="index"):
            use()
    assert float(model.step(tf.constant(1))) == 20


def test_a_late_error_shows_the_values_of_its_own_call(reads):
    count = tf.Variable(0)

    @tf.function
    def step():
        tf.Assert(count < 1, ["the count is", count])
        count.assign_add(1)

    for _ in range(3):
        step()
    with pytest.raises(Invalid, match=r"the count is\] \[1\]"):
        sync()
    assert int(count) == 1


def test_no_loop_or_effect_runs_on_a_failed_result(model, reads, capsys):
    # The failed call leaves 20 in its result, from which this loop would never end.
    count_down = tf.function(lambda x: tf.while_loop(lambda x: x != 0, lambda x: [x - 7], [x])[0])
    with pytest.raises(Invalid):
        count_down(model.step(tf.constant(7))).numpy()
    model.step(tf.constant(7))
    with pytest.raises(Invalid):
        tf.function(lambda: tf.print("reached", output_stream=sys.stdout))()
    assert capsys.readouterr().out == ""


def test_what_cannot_be_undone_waits(scope, reads):
    with tf.device("CPU:0"):
        on_host = tf.Variable(0)

    @tf.function
    def step(index):
        on_host.assign(5)
        return tf.gather([1, 2], index)

    for call in (step, lambda i: tf.gather([1, 2], i), tf.function(lambda i: tf.Assert(i < 0, []))):
        with pytest.raises(Invalid):
            call(tf.constant(7))
    assert int(on_host) == 0


def test_random_streams_do_not_wait_for_the_device(scope, reads):
    with tf.device("CPU:0"):
        generator = tf.random.Generator.from_seed(1)
        expected = tf.random.Generator.from_seed(1).uniform_full_int([2], tf.uint32).numpy()
    found = tf.function(lambda: generator.uniform_full_int([2], tf.uint32))()
    assert not reads and found.numpy().tolist() == expected.tolist()


def test_threads_update_and_read_whole_values(scope, device):
    a, b = tf.Variable(0), tf.Variable(0)
    step = tf.function(lambda: (a.assign_add(1), b.assign_sub(1), None)[2])
    total, sums = tf.function(lambda: a + b), []
    step(), total()

    def read():
        for _ in range(200):
            held = a.read_value()
            sums.append(int(total()) + int(held + 0) - int(held))

    threads = [threading.Thread(target=f) for f in (read, lambda: [step() for _ in range(200)])]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for _ in range(200):
            step()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert (int(a), int(b), sums) == (401, -401, [0] * 200)


def test_an_interrupt_loses_no_variable(model):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        raise Interrupt

    index, before = tf.constant(0), signal.signal(signal.SIGALRM, interrupt)
    model.step(index)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 100):
            with pytest.raises(Interrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(10_000):
                    model.step(index)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    first, second, row, _ = model.state()
    assert first - 1 == second - 2 == row


def test_an_error_that_nobody_asks_for_is_shown_at_exit(device):
    code = f"""
import tapeflow as tf
from tapeflow._src.backends.xla.pjrt import Engine
Engine.is_ready = lambda *_: False
with tf.device({device!r}):
    tf.function(lambda i: 7 // i, autograph=False)(tf.constant(0))
print("returned")
"""
    job = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert job.stdout == "returned\n" and "InvalidArgumentError" in job.stderr


@pytest.mark.parametrize(
    ("loss", "warns"),
    [
        (lambda w: tf.sqrt(w * w) ** 2 + w, True),  # The step leaves the singular point.
        (lambda w: tf.where(w > 0, tf.sqrt(w), 0), False),
    ],
)
def test_a_step_at_a_singular_point_warns_without_a_wait(reads, loss, warns):
    w = tf.Variable(0.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            y = loss(w)
        w.assign_sub(tape.gradient(y, w))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step.get_concrete_function()
        reads.clear()
        step()
        assert not reads
        sync()
    assert ["singular point" in str(w.message) for w in caught] == [True] * warns


def test_an_optimizer_trains_in_place_without_a_wait(reads):
    x, labels = np.random.default_rng(0).normal(size=(4, 3)).astype("f"), np.array([0, 1, 1, 0])

    def trained():
        w, optimizer = tf.Variable(tf.zeros([3, 2])), tf.optimizers.Adam(0.1)

        @tf.function
        def step(x, labels):
            with tf.GradientTape() as tape:
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ w)
            optimizer.apply_gradients([(tape.gradient(loss, w), w)])

        step(x, labels)
        return w, step

    w, step = trained()
    before, count = address(w), len(reads)
    step(x, labels), step(x, labels)
    assert (address(w), len(reads)) == (before, count)
    with tf.device("CPU:0"):
        expected, step = trained()
        step(x, labels), step(x, labels)
    assert_allclose(w, expected, rtol=1e-5)


def test_slots_are_beside_their_variables(device):
    with tf.device(device):
        w = tf.Variable(1.0)
    optimizer = tf.optimizers.Adam()
    optimizer.build([w])
    assert {slot.device for slot in tf.nest.flatten(optimizer.slots)} == {device}


def test_jax_can_start_its_gpu_after_ours():
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("this machine has no GPU device")
    pytest.importorskip("jax")
    ours = "import tapeflow as tf; assert tf.linalg.det(tf.eye(2).gpu()) == 1"
    theirs = "import jax.numpy as j; x = j.linalg.det(j.eye(4)); assert x.device.platform == 'gpu'"
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for code in (f"{ours}\n{theirs}", f"{theirs}\n{ours}"):
        subprocess.run([sys.executable, "-c", code], check=True, env=environment, timeout=240)
