"""Subscripts, and what the op table cannot show of the array ops."""

import itertools

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.dispatch import tracing

DATA = np.arange(24.0).reshape(4, 3, 2)
INDEX = tf.TensorSpec([], tf.int32)
S = np.s_
KEYS = [S[1], S[-1, 2], S[1:3], S[::-1, :, 1], S[..., None, 0], S[3:1], S[-9:9:2, None, 2:0:-1], ()]


def same(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=isinstance(expected, np.ndarray))


def graph_of(function, *specs):
    return tracing.trace_function(function, [spec.type for spec in specs]).graph


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_subscripts_match_numpy(key):
    same(tf.constant(DATA)[key], DATA[key])
    for shape in (DATA.shape, [None] * 3, None):
        same(tf.function(lambda x: x[key], [tf.TensorSpec(shape, tf.float64)])(DATA), DATA[key])


def test_masks_tensor_indices_and_strings():
    x = tf.constant(DATA)
    same(x[tf.Variable(1) : 3], DATA[1:3])
    same(x[x > 20], DATA[DATA > 20])
    same(x[DATA[:, 0, 0] > 5], DATA[1:])
    same(x[tf.constant(-1), np.int64(1), tf.constant(1, tf.int64) :], DATA[-1, 1, 1:])
    same(tf.constant([["a", "b"], ["c", "d"]])[1, ::-1], [b"d", b"c"])


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (4, tf.errors.InvalidArgumentError),
        (S[0, -4], tf.errors.InvalidArgumentError),
        (S[0, 0, 0, 0], tf.errors.InvalidArgumentError),
        (S[..., ...], tf.errors.InvalidArgumentError),
        (S[::0], tf.errors.InvalidArgumentError),
        ([True, False], TypeError),
        (1.0, TypeError),
        (S[0.5:2], TypeError),
        ("a", TypeError),
        (np.array([0, 1]), TypeError),
    ],
    ids=str,
)
def test_bad_subscripts_are_refused(key, error):
    with pytest.raises(error):
        tf.constant(DATA)[key]


def test_traced_bounds_are_clamped_as_in_python():
    x = tf.constant(DATA)
    pieces = tf.function(
        lambda a, b: (x[a:b], x[..., a:, None, :], x[:b:2], x[a : a + 2]), [INDEX] * 2
    )
    for a, b in itertools.product([-5, -1, 1, 3], [-2, 0, 9]):
        expected = DATA[a:b], DATA[..., a:, None, :], DATA[:b:2], DATA[a : a + 2]
        for piece, array in zip(pieces(a, b), expected, strict=True):
            same(piece, array)


@pytest.mark.parametrize(
    ("take", "expected"),
    [
        (lambda x, i: x[:, (j := tf.clip_by_value(i, 0, 2)) : j + 1], DATA[:, 1:2]),
        (lambda x, i: x[(j := i % 2) * 2 : (j + 1) * 2], DATA[2:4]),
        (lambda x, i: tf.slice(x, [i, 0, 1], [3, -1, 1]), DATA[1:, :, 1:]),
        (lambda x, i: tf.slice(x, tf.stack([0, i, 0]), [-1, 2, -1]), DATA[:, 1:]),
        (lambda x, i: tf.roll(x, i, 0), np.roll(DATA, 1, 0)),
    ],
)
def test_a_moving_slice_of_known_size_stays_one_program(take, expected):
    assert not graph_of(take, tf.TensorSpec(DATA.shape, tf.float64), INDEX).dynamic
    compiled = tf.function(take)
    same(compiled(tf.constant(DATA), tf.constant(1)), expected)


def test_strided_slice_takes_bounds_of_unknown_length():
    specs = [tf.TensorSpec(None, tf.float64), tf.TensorSpec([None], tf.int32)]
    corner = tf.function(lambda x, begin: tf.strided_slice(x, begin, begin + 2), specs)
    same(corner(DATA, [1, 2]), DATA[1:3, 2:4])


def test_a_slice_with_a_traced_start_is_checked():
    take = tf.function(lambda i: tf.slice(DATA, [i, 0, 0], [2, -1, -1]), [INDEX])
    for start in (-1, 3):
        with pytest.raises(tf.errors.InvalidArgumentError):
            take(start)


@pytest.mark.parametrize(
    "take",
    [
        lambda m, x, i: x[i],
        lambda m, x, i: x[1, i - 100],
        lambda m, x, i: x[i : i + 7],
        lambda m, x, i: x[..., None, i : i + 3],
        lambda m, x, i: m.roll(x, i, 1),
        lambda m, x, i: tf.slice(x, [i, 2], [4, -1]) if m is tf else x[i : i + 4, 2:],
        lambda m, x, i: tf.range(i, i + 5) if m is tf else np.arange(i, i + 5, dtype=np.int32),
        lambda m, x, i: tf.fill([2], i / 2) if m is tf else np.full(2, i / 2, np.float32),
        lambda m, x, i: m.pad(x, [[1, 0], [0, 0]], constant_values=i),
    ],
)
def test_new_eager_indices_and_scalars_are_not_traced(take, monkeypatch):
    data = np.arange(10000, dtype=np.int32).reshape(100, 100)
    x = tf.constant(data)
    for i in range(20):
        take(tf, x, i)
    monkeypatch.setattr(tracing.Traced, "of", None)
    for i in range(20, 90, 3):
        same(take(tf, x, i), take(np, data, i))


def test_static_shapes_keep_what_is_known():
    def shapes(x, n):
        results = [
            x[:, 1:, None],
            tf.zeros(tf.shape(x)),
            tf.reshape(x, [tf.shape(x)[0], 2, 3]),
            tf.tile(x, [1, 2]),
            tf.repeat(x, [1, 2, 0, 0, 3, 1], 1),
            tf.repeat(x, tf.fill([6], n), 1),
            tf.pad(x, [[1, 1], [1, 1]], "REFLECT"),
            tf.boolean_mask(x, x[:, 0] > 0),
            tf.where(x > 0),
            tf.one_hot(tf.range(n), 4),
            tf.ensure_shape(x, [5, None]),
            tf.nn.top_k(x, 2).values,
        ]
        assert [y.shape.as_list() for y in results] == [
            [None, 5, 1],
            [None, 6],
            [None, 2, 3],
            [None, 12],
            [None, 7],
            [None, None],
            [None, 8],
            [None, 6],
            [None, 2],
            [None, 4],
            [5, 6],
            [None, 2],
        ]
        assert tf.get_static_value(tf.shape(x)) is None
        assert tf.get_static_value(tf.shape(x), partial=True).tolist() == [None, 6]
        assert tf.get_static_value(tf.rank(x)) == 2
        with pytest.raises(ValueError, match="num"):
            tf.unstack(x)
        traces.append(x.shape)

    traces = []
    graph_of(shapes, tf.TensorSpec([None, 6]), INDEX)
    assert traces


def test_ensure_shape_checks_when_the_function_runs():
    f = tf.function(lambda x: tf.ensure_shape(x, [2]), [tf.TensorSpec(None)])
    same(f([1.0, 2.0]), [1, 2])
    with pytest.raises(tf.errors.InvalidArgumentError):
        f([1.0])


def test_static_questions():
    variable = tf.Variable(1.0)
    values = [variable, variable + 1, 1.0, np.ones(1), [variable]]
    assert list(map(tf.is_tensor, values)) == [True, True, False, False, False]
    assert [tf.get_static_value(x) for x in values[:3]] == [None, 2, 1]
    assert tf.broadcast_static_shape([None, 1, None], [3, 4]).as_list() == [None, 3, 4]
    with pytest.raises(ValueError, match="broadcast"):
        tf.broadcast_static_shape([2], [3])


def test_coordinates_out_of_range_may_be_ignored():
    table, places = [[1, 2], [3, 4]], [[0, 2], [1, 0], [-1, 1]]
    same(tf.gather_nd(table, places, bad_indices_policy="IGNORE"), [0, 3, 0])
    same(tf.tensor_scatter_nd_add(table, places, [5, 6, 7], "IGNORE"), [[1, 2], [9, 4]])


def test_strings_and_bools_are_data():
    same(tf.pad(["a"], [[1, 0]]), [b"", b"a"])
    same(tf.pad(["a"], [[0, 1]], constant_values="z"), [b"a", b"z"])
    same(tf.one_hot(1, 2, "yes", "no"), [b"no", b"yes"])
    same(tf.tile(tf.where([True, False], "a", ["b", "c"]), [2]), [b"a", b"c"] * 2)
    same(tf.tensor_scatter_nd_update(tf.fill([2], "a"), [[1]], ["b"]), [b"a", b"b"])
    same(tf.scatter_nd([[1], [1]], [True, False], [2]), [False, True])


def test_empty_tensors():
    x, none = tf.zeros([0, 3]), tf.zeros([0], tf.int32)
    results = {
        (0, 3): [
            tf.reshape(x, [0, -1]),
            tf.sort(x, 0),
            tf.roll(x, 1, 0),
            tf.reverse(x, [0]),
            x[1:],
        ],
        (0, 2): [tf.where(x > 0), tf.one_hot(none, 2), tf.nn.top_k(x, 2).values],
        (0,): [*tf.unique_with_counts(none), x[x > 0], tf.gather_nd(x, tf.zeros([0, 2], tf.int32))],
        (0, 0): [tf.sequence_mask(none), tf.eye(0), tf.slice(x, [0, 3], [-1, -1])],
    }
    for shape, tensors in results.items():
        assert [y.shape for y in tensors] == [shape] * len(tensors)
    same(tf.concat([tf.TensorShape([]), [3]], 0), np.int32([3]))
    same(tf.searchsorted(none, [1, 2]), [0, 0])
    same(tf.dynamic_stitch([none], [x]), np.zeros((0, 3), np.float32))


def test_a_bad_coordinate_is_not_reported_in_a_flattened_shape():
    x = tf.zeros([7, 13])
    for call in (tf.gather_nd, lambda x, at: tf.tensor_scatter_nd_add(x, at, [1.0])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="a coordinate is out of range"):
            call(x, [[0, 15]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="index 70 is not"):
        tf.Variable([1.0, 2.0]).scatter_nd_add([[70]], [1.0])
