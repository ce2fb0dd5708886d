"""Variables and modules."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf

TABLE = np.arange(1.0, 13.0, dtype=np.float32).reshape(4, 3)


@pytest.fixture(params=["eager", "traced"])
def run(request):
    return lambda f: f() if request.param == "eager" else tf.function(f)()


def test_assignments_return_the_variable_and_leave_earlier_reads_alone(run):
    v = tf.Variable([1.0, 2.0])

    def steps():
        before = v.read_value()
        assert v.assign([3.0, 4.0]).assign_add([1.0, 1.0]).assign_sub([2.0, 0.0]) is v
        return before

    assert_array_equal(run(steps), [1.0, 2.0])
    assert_array_equal(v, [2.0, 5.0])


@pytest.mark.parametrize("method", ["assign", "assign_add", "assign_sub"])
@pytest.mark.parametrize("bad", [1.0, [1.0, 2.0, 3.0], tf.constant([1, 2])])
def test_a_value_that_does_not_fit_is_refused(method, bad):
    v = tf.Variable([1.0, 2.0])
    with pytest.raises(ValueError, match="fit|dtype"):
        getattr(v, method)(bad)
    assert_array_equal(v, [1.0, 2.0])


@pytest.mark.parametrize(
    ("how", "ufunc"),
    [
        ("add", np.add),
        ("sub", np.subtract),
        ("mul", np.multiply),
        ("div", np.divide),
        ("min", np.minimum),
        ("max", np.maximum),
    ],
)
def test_scatters_combine_repeated_rows(how, ufunc):
    v, expected = tf.Variable(TABLE), TABLE.copy()
    indices, values = [2, 0, 2], TABLE[::-1][:3]
    getattr(v, f"scatter_{how}")(tf.IndexedSlices(values, indices))
    ufunc.at(expected, indices, values)
    assert_allclose(v, expected, rtol=1e-6)


def test_scatter_nd_checks_each_coordinate(run):
    v, expected = tf.Variable(TABLE), TABLE.copy()
    run(
        lambda: v.scatter_nd_update([[0, 1], [3, 2]], [-1.0, -2.0]).scatter_nd_add([[1]], [[1] * 3])
    )
    expected[0, 1], expected[3, 2], expected[1] = -1, -2, expected[1] + 1
    assert_array_equal(v, expected)
    assert_array_equal(v.gather_nd([[3, 2]]), [-2.0])
    for outside in ([0, 3], [-1, 2], [1, -1]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            v.scatter_nd_update([outside], [0.0])


def test_a_subscript_can_be_assigned(run):
    v, expected = tf.Variable(TABLE), TABLE.copy()
    run(lambda: v[tf.constant(-3), ::-2].assign([-1.0, -2.0])[..., 1].assign(0.0))
    expected[1, ::-2], expected[..., 1] = [-1, -2], 0
    assert_array_equal(v, expected)
    assert_array_equal(run(lambda: v[3].assign(9.0)), [*expected[:3], [9.0] * 3])
    assert tf.Variable(["a", "b"])[1].assign("c").numpy().tolist() == [b"a", b"c"]
    assert not hasattr(v[0] + 1, "assign")


def address(v):
    return np.asarray(v.read_value()).ctypes.data


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_change_in_place_unless_the_value_is_shared(run, dtype):
    v, expected = tf.Variable(TABLE.astype(dtype)), TABLE.astype(dtype)

    def step():
        v.scatter_sub(tf.IndexedSlices(tf.gather(v, [0, 0]), [3, 3]))
        v.scatter_nd_update([[1, 1]], [0.0])

    earlier = v.read_value()
    run(step)
    own = address(v)
    run(step)
    expected[3], expected[1, 1] = expected[3] - 4 * expected[0], 0
    assert_array_equal(v, expected)
    assert_array_equal(earlier, TABLE)
    assert address(v) == own


def test_a_bad_row_leaves_every_variable_as_it_was():
    v, w, count = tf.Variable(TABLE), tf.Variable(TABLE), tf.Variable(0)

    @tf.function
    def step(rows):
        count.assign_add(1)
        w.scatter_add(tf.IndexedSlices(TABLE[:2], [0, 1]))
        v.scatter_add(tf.IndexedSlices(TABLE[:2], rows))
        w.scatter_add(tf.IndexedSlices(TABLE[:2], [0, 1]))

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"4 is not in \[0, 4\)"):
        step(tf.constant([0, 4]))
    assert_array_equal([v, w], [TABLE, TABLE])
    assert int(count) == 0


def test_a_sizeless_variable_takes_values_of_any_size():
    v = tf.Variable([1.0], shape=[None])
    assert_array_equal(v.assign([1.0, 2.0]) * 2, [2.0, 4.0])
    assert v.shape.as_list() == [None]
    with pytest.raises(ValueError, match="fit"):
        v.assign(1.0)
    v.set_shape([2])
    with pytest.raises(ValueError, match="fit"):
        v.assign([1.0])


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))]
)
def test_a_copy_is_another_variable(clone):
    v = tf.Variable([1, 2], name="v", trainable=False)
    w = clone(v)
    v.assign([0, 0])
    assert repr(w) == "<tf.Variable 'v:0' shape=(2,) dtype=int32, numpy=array([1, 2], dtype=int32)>"
    assert not w.trainable


def test_python_reads_a_variable():
    v = tf.Variable([3, 0])
    assert [int(x) for x in v] == [3, 0]
    assert (float(tf.Variable(2.5)), bool(tf.Variable(0))) == (2.5, False)
    with pytest.raises(RuntimeError, match="assign_add"):
        v += 1


def test_an_initial_value_is_lifted_out_of_a_trace():
    held, scale = [], tf.Variable(3.0)

    @tf.function
    def step():
        if not held:
            held.extend([tf.Variable(tf.ones([2]) * scale), tf.Variable(lambda: tf.zeros([2]))])
        return held[1].assign_add(held[0])

    assert_array_equal([step(), step()], [[3.0, 3.0], [6.0, 6.0]])


def test_init_scope_runs_once_and_eagerly():
    count = tf.Variable(0)

    @tf.function
    def f():
        assert tf.inside_function() and not tf.executing_eagerly()
        with tf.init_scope():
            assert tf.executing_eagerly() and not tf.inside_function()
            count.assign_add(1)

    f(), f()
    assert int(count) == 1


def test_a_module_lists_its_own_variables_by_name_before_those_of_submodules():
    class MLPBlock(tf.Module):
        def __init__(self, *children):
            super().__init__()
            self.children = list(children)
            with self.name_scope:
                self.w = tf.Variable(1.0, name="w")
            self.extra = {"z": tf.Variable(2.0, trainable=False), "a": self.w}

    leaf = MLPBlock()
    middle, other = MLPBlock(leaf), MLPBlock(leaf)
    root = MLPBlock(middle, other)
    leaf.root = root
    assert root.submodules == (middle, other, leaf)
    expected = [v for m in (root, middle, leaf, other) for v in (m.w, m.extra["z"])]
    assert [v.ref() for v in root.variables] == [v.ref() for v in expected]
    assert [v.ref() for v in root.trainable_variables] == [v.ref() for v in expected[::2]]
    assert root.w.name == "mlp_block/w:0"
