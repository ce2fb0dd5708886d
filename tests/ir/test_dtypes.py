"""Dtypes, the conversion of outside data, and the rules of Python's operators."""

import array
import pickle

import numpy as np
import pytest

import tapeflow as tf

NUMERIC = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
NUMERIC = [tf.as_dtype(name) for name in f"{NUMERIC} complex64 complex128".split()]


@pytest.mark.parametrize("dtype", [*NUMERIC, tf.bool, tf.string], ids=repr)
def test_a_dtype_is_found_by_each_of_its_names(dtype):
    for name in (dtype.name, dtype.as_numpy_dtype, dtype.as_datatype_enum):
        assert tf.as_dtype(name) is dtype
        assert dtype == name
    assert pickle.loads(pickle.dumps(dtype)) is dtype


def test_what_a_dtype_says_of_itself():
    assert (tf.int8.min, tf.int8.max, tf.uint8.limits) == (-128, 127, (0, 255))
    assert float(tf.bfloat16.max) == 255 * 2.0**120
    assert tf.complex128.real_dtype is tf.float64
    assert tf.int8.most_specific_common_supertype([tf.int8, tf.int16]) is None
    with pytest.raises(TypeError, match="no smallest"):
        _ = tf.bool.max


@pytest.mark.parametrize("dtype", NUMERIC, ids=repr)
def test_arithmetic_keeps_every_dtype(dtype):
    x = tf.constant([1, 2, 3], dtype)
    y = tf.function(lambda: tf.reduce_sum(x * x + 2 - x) + tf.cumsum(x) ** 2)()
    assert y.dtype is dtype
    assert y.numpy().tolist() == [15, 23, 50]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=repr)
def test_narrow_floats_accumulate_in_float32(dtype):
    x = tf.cast(tf.ones([4096]) * 256, dtype)
    assert float(tf.reduce_sum(x / 256)) == float(tf.cumsum(x / 256)[-1]) == 4096
    assert float(tf.reduce_mean(x)) == 256
    assert float(tf.math.reduce_euclidean_norm(x)) == float(tf.linalg.global_norm([x])) == 16384
    assert float(tf.math.unsorted_segment_mean(x, tf.zeros([4096], tf.int32), 1)[0]) == 256


def test_a_mean_of_small_integers_does_not_overflow():
    assert int(tf.reduce_mean(tf.constant([100, 100, 101], tf.int8))) == 100


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, tf.int32),
        (-(2**31), tf.int32),
        (2**31, tf.int64),
        ([0] * 99 + [2**31], tf.int64),
        (1.5, tf.float32),
        ([1, 2.5], tf.float32),
        ([], tf.float32),
        (1j, tf.complex128),
        (True, tf.bool),
        (range(3), tf.int32),
        (np.float64(1), tf.float64),
        (np.int64(1), tf.int64),
        ([np.int64(1), 2], tf.int32),
        ([np.float64(2), 1.0], tf.float64),
        ([np.zeros(2, np.float32), [1.0, 2.0]], tf.float32),
        (array.array("d", [1, 2]), tf.float64),
        (np.arange(6, dtype=">i2").reshape(2, 3).T[::-1], tf.int16),
        (np.frombuffer(bytes(range(9)), np.int32, offset=1), tf.int32),
        (np.array([1, 2.5, True], object), tf.float64),
    ],
)
def test_data_keeps_its_values_and_gets_a_dtype(value, dtype):
    for x in (tf.constant(value), tf.identity(value)):
        assert x.dtype is dtype
        assert x.numpy().tolist() == np.asarray(value).tolist()


def test_text_becomes_bytes():
    assert tf.constant(["é", b"a\0"]).numpy().tolist() == ["é".encode(), b"a\0"]


def test_pandas_objects_convert():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"a": [1.5, 2.5], "b": [True, False], "c": pd.array([3, 4], "Int64")})
    assert tf.reduce_sum(table, 1).numpy().tolist() == [5.5, 6.5]
    assert (tf.constant([1, 2]) + table["c"]).numpy().tolist() == [4, 6]
    assert tf.constant(pd.Series(["x"])).numpy().tolist() == [b"x"]


def test_a_constant_is_a_copy():
    data = np.ones(3, np.float32)
    x = tf.constant(data)
    data[0] = 7
    assert x.numpy().tolist() == [1, 1, 1]


def test_large_python_integers_keep_their_value():
    assert float(tf.constant(2**70, tf.float32)) == 2.0**70
    assert tf.constant([1, 2**64 - 1], tf.uint64).numpy().tolist() == [1, 2**64 - 1]


def test_only_arrays_are_cast_to_an_earlier_kind():
    assert tf.constant(np.array([1.5]), tf.int32).numpy().tolist() == [1]
    assert tf.Variable([0]).assign(np.array([2.0])).numpy().tolist() == [2]
    for value, dtype in [(2.0, tf.int32), (1, tf.bool), ("1", tf.int32), (1j, tf.float32)]:
        with pytest.raises(TypeError, match="cannot convert"):
            tf.constant(value, dtype)


@pytest.mark.parametrize(
    "value", [None, {}, [1, None], [1, "a"], [[1], [1, 2]], 2**70, np.zeros(1, "M8[s]")], ids=repr
)
def test_what_is_no_tensor_is_refused(value):
    with pytest.raises(ValueError, match="cannot convert|no integer dtype|no tensor has"):
        tf.constant(value)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "compiled"])
def test_operators_follow_the_tensors_dtype(wrap):
    whole, double = tf.constant([3, -4]), tf.Variable(np.float64(1))
    assert float(wrap(lambda: 0.1 * double)()) == 0.1
    assert wrap(lambda: np.ones(2) * tf.ones([2]))().dtype is tf.float32
    assert wrap(lambda: whole / 2)().dtype is tf.float64
    assert wrap(lambda: tf.cast(whole, tf.int8) / 2)().dtype is tf.float32
    results = wrap(lambda: [whole // 3, 7 % whole, 2 ** abs(whole), whole & 1, ~whole])()
    assert np.array(results).tolist() == [[1, -2], [1, -1], [8, 16], [1, 0], [-4, 3]]
    for bad in (lambda: whole * 2.0, lambda: whole + double):
        with pytest.raises(TypeError):
            wrap(bad)()


def test_equality_has_an_answer_for_unlike_things():
    x = tf.constant([1, 2])
    assert (x == None, x != None) == (False, True)  # noqa: E711
    assert not x == tf.constant([1, 2, 3])  # noqa: SIM201
    assert x != [1, 2, 3]


def test_round_takes_digits():
    assert round(tf.constant([1.26, 2.5], tf.float64), 1).numpy().tolist() == [1.3, 2.5]
    assert round(tf.constant(2.5)).numpy() == 2
