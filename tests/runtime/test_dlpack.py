"""DLPack, with NumPy on the other side."""

import ctypes
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tapeflow as tf
from tapeflow.experimental.dlpack import from_dlpack, to_dlpack


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_memory_is_shared_both_ways(dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    tensor = from_dlpack(array)
    back = np.from_dlpack(tensor)
    assert_array_equal(back, array, strict=True)
    assert np.shares_memory(back, array) or not array.size
    assert not back.flags.writeable


def test_a_capsule_is_used_once():
    x = tf.constant([1.5, 2.5], tf.bfloat16)
    capsule = to_dlpack(x)
    y = from_dlpack(capsule)
    assert y.dtype == tf.bfloat16 and np.shares_memory(np.asarray(x), np.asarray(y))
    for used in (capsule, [1.0]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="capsule"):
            from_dlpack(used)


def test_other_layouts_are_copied():
    array = np.arange(24.0).reshape(2, 3, 4)
    for view in (array.T, array[:, ::-1, ::2], np.broadcast_to(array[0, 0], (2, 4))):
        assert_array_equal(from_dlpack(view), view)


def test_the_owner_lives_as_long_as_the_tensor():
    array = np.ones(3)
    owner, tensor = weakref.ref(array), from_dlpack(array)
    capsule = to_dlpack(tensor)
    del array, tensor
    assert owner() is not None
    del capsule
    assert owner() is None


def test_no_op_writes_over_shared_memory():
    array, variable = np.zeros(1000), tf.Variable(np.zeros(1000))
    exported = np.from_dlpack(variable.read_value())
    variable[0].assign(1.0)
    tf.Variable(from_dlpack(array))[0].assign(1.0)
    assert not exported.any() and not array.any()


@pytest.mark.parametrize(("copy", "flags"), [(None, 1), (False, 1), (True, 2)])
def test_a_capsule_is_flagged_as_read_only_or_as_a_copy(copy, flags):
    capsule = tf.ones([3]).__dlpack__(max_version=(1, 0), copy=copy)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(address + 24).value == flags


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_copy_can_be_written(shape):
    x = tf.ones(shape)
    array = np.from_dlpack(x, copy=True)
    array += 1
    assert (array == 2).all() and (x.numpy() == 1).all()


def test_a_list_is_refused():
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, 1.0)
    parts = tf.nest.flatten(array, expand_composites=True)
    with pytest.raises(BufferError):
        list(map(to_dlpack, parts))


def test_copies_and_refusals():
    x = tf.ones(3)
    assert not np.shares_memory(np.from_dlpack(x, copy=True), np.asarray(x))
    with pytest.raises(BufferError, match="string"):
        to_dlpack(tf.constant("text"))
    with pytest.raises(BufferError, match="device"):
        x.__dlpack__(dl_device=(2, 0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="list"):
        to_dlpack([1.0])
    with pytest.raises(TypeError, match="tracing"):
        tf.function(to_dlpack, autograph=False)(x)


def test_values_that_are_queued_or_on_a_device():
    with tf.experimental.async_scope():
        assert np.from_dlpack(tf.ones(2) + 1).tolist() == [2, 2]
    for device in tf.config.list_logical_devices():
        with tf.device(device):
            assert np.from_dlpack(tf.ones(2) + 1, device="cpu").tolist() == [2, 2]
