"""Placement and copies. They run on XLA's CPU device everywhere, and on a GPU if there is one."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"


def on(device, value, dtype=None):
    with tf.device(device):
        return tf.constant(value, dtype)


@pytest.mark.parametrize("name", ["CPU", "CPU:0", "/cpu:0", "/device:CPU:*", HOST, "", None])
def test_the_usual_spellings(name):
    with tf.device(name):
        assert (tf.ones(2) + 1).device == HOST


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("CPU:1", tf.errors.NotFoundError, "this machine has"),
        ("GPU:99", tf.errors.NotFoundError, "pip install|this machine has"),
        ("/device:ABACUS:0", tf.errors.NotFoundError, "the kinds are"),
        ("/job:worker/cpu:0", ValueError, "not the name of a local device"),
        ("cpu:-1", ValueError, "not the name"),
        (0, TypeError, "string"),
    ],
)
def test_bad_names(name, error, message):
    with pytest.raises(error, match=message), tf.device(name):
        pass


def test_listed_devices_can_be_used():
    assert tf.config.list_physical_devices("CPU") == [("/physical_device:CPU:0", "CPU")]
    for listed in tf.config.list_logical_devices():
        with tf.device(listed):
            assert tf.constant(1.0).device.endswith(listed.name)


def test_ops_follow_their_operands_unless_a_scope_says_otherwise(device):
    x = on(device, [1.0, 2.0])
    y = x * tf.constant([3.0, 4.0]) + 1
    assert (x.device, y.device, y.cpu().device) == (device, device, HOST)
    with tf.device("CPU:0"):
        z = y * 2
        with tf.device(None):
            assert (y * 2).device == device
    assert z.device == HOST
    assert [v.numpy().tolist() for v in (y, y.cpu(), z)] == [[4, 9], [4, 9], [8, 18]]


@pytest.mark.parametrize("dtype", ["bool", "uint64", "bfloat16", "float64", "complex64"])
def test_data_survives_the_trip(device, dtype):
    for shape in ((), (0, 2), (2, 3)):
        array = np.arange(np.prod(shape)).reshape(shape).astype(tf.as_dtype(dtype).as_numpy_dtype)
        x = on(device, array)
        for copy in (x.numpy(), np.asarray(x), x.cpu(), pickle.loads(pickle.dumps(x))):
            assert_array_equal(copy, array, strict=True)


def test_the_copy_that_memory_outside_the_host_needs(device, monkeypatch):
    x = on(device, [1.5, 2.5], tf.bfloat16) * 2
    monkeypatch.setattr(x._device.engine, "dlpack_location", (2, 0))
    assert x.numpy().tolist() == [3, 5]


def test_strings_stay_on_the_host(device):
    with tf.device(device):
        words = tf.gather(tf.constant(["a", "b"]), tf.constant(1))
    assert (words.device, words.numpy()) == (HOST, b"b")


def test_variables_stay_where_they_were_made(device):
    with tf.device(device):
        there = tf.Variable([1.0, 2.0])
    here = tf.Variable([1.0, 2.0])
    with tf.device(device):
        assert tf.Variable(on(HOST, 1.0)).device == device

    @tf.function
    def step():
        there.assign_add(here)
        here.assign(there * 2)

    step()
    there.assign(there.numpy() + 1)
    assert (there.device, here.device) == (device, HOST)
    assert (there.numpy().tolist(), here.numpy().tolist()) == ([3, 5], [4, 8])


def test_copies_are_differentiable(device):
    x = on(device, 3.0)
    with tf.GradientTape() as outer, tf.autodiff.ForwardAccumulator(x, on(device, 1.0)) as forward:
        outer.watch(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = (x * x).cpu() ** 2
        slope = tape.gradient(y, x)
    assert (y.device, slope.device) == (HOST, device)
    assert_allclose([slope, forward.jvp(y), outer.gradient(slope, x)], [108, 108, 108])
    assert tf.vectorized_map(lambda row: row.cpu(), on(device, [[1.0], [2.0]])).shape == (2, 1)


def test_a_result_is_never_its_operand(device):
    x = on(device, 3.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.stop_gradient(x) * tf.identity(x)
    assert float(tape.gradient(y, x)) == 3


def test_random_ops_do_not_stay_on_a_device(device):
    tf.random.set_seed(5)
    with tf.device(device):
        there = tf.random.uniform([3], seed=len(device))
    assert (there.device, tf.random.uniform([3], seed=len(device)).device) == (device, HOST)


def test_gpu_copies():
    if not tf.config.list_physical_devices("GPU"):
        with pytest.raises(tf.errors.NotFoundError, match="pip install"):
            tf.ones(2).gpu()
    else:
        assert tf.ones(2).gpu().device.endswith("GPU:0")


def test_a_function_runs_where_its_caller_or_its_body_says(device):
    plain = tf.function(lambda x: x + 1)

    @tf.function
    def placed(x):
        with tf.device(device):
            y = x + 1
        return y, (y * 2).cpu()

    assert [plain(x).device for x in (tf.ones(2), on(device, [1.0, 1.0]))] == [HOST, device]
    y, z = placed(tf.ones(2))
    assert (y.device, z.device, z.numpy().tolist()) == (device, HOST, [4, 4])


def test_eager_ops_compile_once(device, monkeypatch):
    from tapeflow._src.backends.xla.pjrt import Engine

    tf.ones([76]) * 2.0  # The template of a size that no other test has.
    x = on(device, [2.0] * 77) * 2.0
    monkeypatch.setattr(Engine, "compile", lambda *_: pytest.fail("compiled again"))
    assert (x * 5.0).numpy().tolist() == [20] * 77


def test_host_ops_and_errors_on_a_device(device):
    values = tf.linalg.eigvals(on(device, np.diag([4.0, 9.0])))
    assert values.device == device and values.numpy().tolist() == [4, 9]
    with pytest.raises(tf.errors.InvalidArgumentError, match="index"):
        tf.gather(values, 2)


def test_devices_inside_an_asynchronous_scope(device):
    with tf.experimental.async_scope():
        y = (tf.ones(2) * 2 + on(device, 1.0)).cpu() + 1
    assert y.numpy().tolist() == [4, 4]


def test_a_forked_child_gets_an_error_and_not_a_hang(device):
    code = f"""
import os, tapeflow as tf
with tf.device({device!r}):
    x = tf.constant(1.0) + 1
if not os.fork():
    assert float(tf.constant(1.0) + 1) == 2
    try:
        x + 1
    except tf.errors.FailedPreconditionError:
        os._exit(7)
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 7


def test_digamma_has_its_pole_at_zero(device):
    with tf.device(device):
        found = tf.math.digamma([0.0, -0.0, 1.0])
    np.testing.assert_allclose(found, [-np.inf, np.inf, -np.euler_gamma], rtol=1e-5)
