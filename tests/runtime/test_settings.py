"""The switches of `tf.config`, the global generator and the clock."""

import time

import pytest

import tapeflow as tf
from tapeflow._src.ops.random import streams
from tapeflow._src.runtime import devices
from tapeflow._src.runtime.settings import settings
from tapeflow._src.state import generator
from tapeflow._src.wiring.backends import DEVICE_KINDS


@pytest.fixture
def gpus(monkeypatch):
    found = [devices.Accelerator("GPU", i) for i in range(3)]
    monkeypatch.setitem(DEVICE_KINDS, "GPU", devices.DeviceKind(lambda: found, ""))
    monkeypatch.setattr(devices, "_hidden", set())
    monkeypatch.setattr(devices, "accelerators_in_use", [])
    return found


def test_visible_devices_are_numbered_anew(gpus):
    physical = tf.config.list_physical_devices("GPU")
    tf.config.set_visible_devices(physical[2], "GPU")
    assert tf.config.list_physical_devices("GPU") == physical
    assert tf.config.get_visible_devices("GPU") == physical[2:]
    assert [d.name for d in tf.config.list_logical_devices("GPU")] == ["/device:GPU:0"]
    assert devices.find_device("GPU:0") is devices.find_device(gpus[2].name) is gpus[2]
    with pytest.raises(tf.errors.NotFoundError, match="set_visible_devices"):
        devices.find_device("GPU:1")
    tf.config.set_visible_devices(physical, "GPU")
    assert [devices.find_device(f"GPU:{i}") for i in range(3)] == gpus


def test_a_refused_choice_of_devices_changes_nothing(gpus):
    physical = tf.config.list_physical_devices("GPU")
    devices.accelerators_in_use.append(gpus[1])
    with pytest.raises(RuntimeError, match="in use"):
        tf.config.set_visible_devices(physical[1:], "GPU")
    with pytest.raises(ValueError, match="list_physical_devices"):
        tf.config.set_visible_devices("GPU:0")
    assert tf.config.get_visible_devices("GPU") == physical


def test_memory_always_grows(gpus):
    gpu, experimental = tf.config.list_physical_devices("GPU")[0], tf.config.experimental
    with pytest.warns(RuntimeWarning, match="as it needs"):
        experimental.set_memory_growth(gpu, False)
    assert experimental.get_memory_growth(gpu)
    with pytest.raises(ValueError, match="GPUs"):
        experimental.set_memory_growth(tf.config.list_physical_devices("CPU")[0], True)


def test_determinism_refuses_draws_without_a_seed(monkeypatch):
    monkeypatch.setattr(settings, "deterministic", False)
    monkeypatch.setattr(streams, "_process_seeds", streams.Seeds())
    monkeypatch.setattr(generator, "_global_generator", None)
    tf.config.experimental.enable_op_determinism()
    for draw in (lambda: tf.random.normal([]), tf.random.get_global_generator):
        with pytest.raises(RuntimeError, match="needs a seed"):
            draw()
    tf.random.set_seed(1)
    assert 0 <= tf.random.uniform([]) < 1
    assert tf.function(lambda x: x + 1, backend="xla")(tf.constant(1)) == 2


def test_the_global_generator_lasts_until_it_is_replaced(monkeypatch):
    monkeypatch.setattr(generator, "_global_generator", None)
    draw = tf.function(lambda: tf.random.get_global_generator().normal([]))
    assert draw() != draw()
    tf.random.get_global_generator().reset_from_seed(3)
    assert draw() == tf.random.Generator.from_seed(3).normal([])
    tf.random.set_global_generator(mine := tf.random.Generator.from_seed(4))
    assert tf.random.get_global_generator() is mine


def test_a_compiled_function_reads_the_clock_at_every_call():
    now = tf.function(tf.timestamp)
    readings = [float(read()) for read in (now, time.time, now, time.time)]
    assert readings == sorted(readings)
