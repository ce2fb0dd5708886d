"""The quick ways to a constant give what the general one does."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.ir import arrays

NUMBERS = [0, -7, 2**31, -(2**31), 2**53 + 1, 2**63, 2**70, 0.1, -0.0, 1e39, float("nan"), True]
LISTS = [[], [[]], [1, 2.5], [2.5, 1], [1, True], [1, 2**40], [0.5, 2**60 + 2**36 + 1], [1, None]]
NESTED = [((1, 2), [3, 4]), [[1.0], [2.0, 3.0]], [[1], 2], [1, [2]], [1.0, np.float64(2)]]
GRID = np.arange(6.0).reshape(2, 3)
ARRAYS = [GRID, GRID.T, GRID[:0], GRID.astype(">f4"), GRID > 1, np.array(3, np.int16)]
ARRAYS += [np.float32(0.1), np.float64(0.1), np.uint64(2**63), np.complex64(1j), np.True_]


def outcome(make):
    try:
        array = np.asarray(make())
    except (TypeError, ValueError) as error:
        return type(error)
    return array.dtype, array.shape, array.tobytes()


@pytest.mark.parametrize("make", [tf.constant, tf.convert_to_tensor])
@pytest.mark.parametrize("dtype", [None, tf.float32, tf.float64, tf.int32, tf.int64, tf.float16])
def test_every_value_converts_as_by_numpy(make, dtype):
    for value in NUMBERS + LISTS + NESTED + ARRAYS:
        expected = outcome(lambda value=value: arrays.to_array(value, dtype))
        assert outcome(lambda value=value: make(value, dtype)) == expected, value


@pytest.mark.parametrize("value", [1, 1.5, [[1, 2]], (0.5, 1), GRID, np.float32(2)])
def test_common_values_take_the_quick_way(value):
    np.testing.assert_array_equal(arrays.from_common(value, None), value)


def test_a_constant_is_a_copy():
    array = np.ones(3, np.float32)
    tensor = tf.constant(array)
    array[:] = 0
    assert tensor.numpy().tolist() == [1, 1, 1]


def test_a_list_that_holds_itself_is_refused():
    value = []
    value.append(value)
    with pytest.raises(ValueError, match="cannot convert"):
        tf.constant(value)
