"""Array-likes and containers as arguments of tf.function, and the calls of concrete functions."""

import array
import collections
import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest

import tapeflow as tf

SCALAR = tf.TensorSpec([])


class Column:
    def __init__(self, *items):
        self.data = np.array(items)

    def __array__(self, dtype=None, copy=None):
        return self.data


class Interface:
    def __init__(self, *items):
        self.data = np.array(items)

    @property
    def __array_interface__(self):
        return self.data.__array_interface__


class Table:
    """Like a pandas DataFrame: an array whose columns are found by name."""

    def __init__(self, **columns):
        self.columns = columns

    def keys(self):
        return self.columns.keys()

    def __getitem__(self, name):
        return self.columns[name]

    def __array__(self, dtype=None, copy=None):
        return np.array(list(self.columns.values()), object).T


class TestArrayLikes:
    @pytest.mark.parametrize("make", [Column, Interface, lambda *x: array.array("d", x)])
    def test_a_change_is_seen_and_no_change_is_no_new_trace(self, make):
        total, column = tf.function(lambda xs: tf.reduce_sum(xs[0])), make(1.0, 2.0)
        assert [float(total([column])) for _ in range(2)] == [3, 3]
        assert total.experimental_get_tracing_count() == 1
        getattr(column, "data", column)[0] = 7
        assert float(total([column])) == 9
        assert float(tf.function(lambda: total([column]))()) == 9

    def test_a_table_is_still_an_object(self):
        age, table = tf.function(lambda t: tf.reduce_sum(t["age"])), Table(age=[1, 2], n=[5, 6])
        assert int(age(table)) == 3
        table["age"][0] = 10
        assert int(age(table)) == 12
        table.columns = dict(zip(["n", "age"], table.columns.values(), strict=True))
        assert int(age(table)) == 11

    def test_a_function_that_needs_a_tensor_gets_one(self):
        double, column = tf.function(lambda x: 2 * x[1:]), Column(1, 2)
        assert double(column).numpy().tolist() == [4]
        column.data[1] = 5
        assert double(column).numpy().tolist() == [10]

    def test_a_function_that_fails_either_way_gives_its_first_error(self):
        with pytest.raises(AttributeError, match="'Column' object has no attribute 'missing'"):
            tf.function(lambda x: x.missing)(Column(1))

    def test_a_concrete_function_refuses_changed_contents(self):
        column = Column(1, 2)
        concrete = tf.function(lambda x: tf.reduce_sum(x)).get_concrete_function(column)
        assert int(concrete(column)) == 3
        column.data[0] = 9
        with pytest.raises(TypeError, match="has changed"):
            concrete(column)

    def test_it_is_not_kept_alive(self):
        total, column = tf.function(lambda x: tf.reduce_sum(x)), Column(1, 2)
        total(column)
        reference = weakref.ref(column)
        del column
        gc.collect()
        assert reference() is None


@dataclasses.dataclass(slots=True)
class State:
    total: object

    def __tf_flatten__(self):
        return (), (self.total,)

    @classmethod
    def __tf_unflatten__(cls, static, parts):
        return cls(*parts)


def assign(log, x):
    log["loss"], log["tag"] = {"value": 2 * x}, "train"


def append(log, x):
    log["history"].append(x + log["history"][-1])


def remove(log, x):
    log.pop("old", None)


def swap(log, x):
    log["old"], log["history"] = log["history"], log["old"]


def rotate(log, x):
    log["recent"].append(x)


def accumulate(log, x):
    log["state"].total += x


def conditional(log, x):
    if x > 1:
        log["old"] = log["old"] + x


def plain(value):
    return tf.nest.map_structure(lambda x: float(x) if tf.is_tensor(x) else x, value)


class TestChangedContainers:
    @pytest.mark.parametrize("nested", [False, True])
    @pytest.mark.parametrize(
        "change", [assign, append, remove, swap, rotate, accumulate, conditional]
    )
    def test_the_caller_sees_what_it_would_eagerly(self, change, nested):
        one = tf.constant(1.0)
        recent = collections.deque([one, one], 2)
        wanted = {"old": one, "history": [one], "recent": recent, "state": State(one)}
        found, inner = copy.deepcopy(wanted), tf.function(change)
        compiled = tf.function(lambda log, x: inner(log, x)) if nested else inner
        for x in tf.unstack([1.0, 2.0, 3.0]):
            change(wanted, x)
            assert compiled(found, x=x) is None
            assert plain(found) == plain(wanted)

    def test_other_items_stay_the_same_objects(self):
        data, inner = np.ones(2), [1]
        items = [data, inner]
        tf.function(lambda xs: xs.reverse())(items)
        assert items[0] is inner and items[1] is data

    def test_a_cached_call_changes_its_own_argument_and_has_gradients(self):
        record, x = tf.function(assign), tf.Variable(3.0)
        for log in {}, {}:
            with tf.GradientTape() as tape:
                record(log, x)
            assert float(tape.gradient(log["loss"]["value"], x)) == 2
        assert record.experimental_get_tracing_count() == 1

    def test_keywords_may_be_popped(self):
        assert int(tf.function(lambda **kw: kw.pop("a") + 1)(a=tf.constant(1))) == 2

    def test_a_method_and_a_concrete_function_change_theirs(self):
        class Model:
            @tf.function
            def step(self, log, x):
                log.append(x + 1)
                return -x

        model, log = Model(), []
        concrete = model.step.get_concrete_function([], SCALAR)
        assert concrete.output_dtypes == tf.float32 and len(concrete.outputs) == 1
        assert float(concrete(log, tf.constant(1.0))) == -1
        model.step(log, tf.constant(5.0))
        assert plain(log) == [2, 6]


class TestConcreteCalls:
    five, two = tf.constant(5.0), tf.constant(2.0)

    @pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "traced"])
    def test_tensors_alone_come_in_the_order_of_the_parameters(self, mode):
        f = tf.function(lambda z, k, p: z + k * (p["a"] - p["b"]))
        concrete = f.get_concrete_function(SCALAR, 10.0, {"b": SCALAR, "a": SCALAR})
        one = tf.Variable(1.0)
        assert float(mode(lambda: concrete(one, self.five, self.two))()) == 31
        assert float(mode(lambda: concrete(one, p_1=self.two, p=self.five))()) == 31

    def test_specs_give_their_names(self):
        f = tf.function(lambda x, y: x - y)
        f.get_concrete_function(SCALAR, SCALAR)
        concrete = f.get_concrete_function(tf.TensorSpec([], name="b"), tf.TensorSpec([], name="a"))
        assert float(concrete(a=self.two, b=self.five)) == 3
        assert float(concrete(y=self.two, x=self.five)) == 3
        assert concrete.structured_input_signature[0][0].name == "b"

    def test_an_input_signature_gives_its_names(self):
        f = tf.function(lambda x: -x, input_signature=[tf.TensorSpec([], name="pixels")])
        assert float(f.get_concrete_function()(pixels=self.two)) == -2

    def test_a_python_value_is_not_taken_for_a_missing_tensor(self):
        concrete = tf.function(lambda k, x: k * x).get_concrete_function(3.0, SCALAR)
        assert float(concrete(self.two)) == 6
        with pytest.raises(TypeError, match="missing"):
            concrete(3.0)

    def test_it_outlives_the_object_that_it_was_traced_for(self):
        class Model:
            def __init__(self):
                self.scale = tf.Variable(3.0)

        concrete = tf.function(lambda m, x: m.scale * x).get_concrete_function(Model(), SCALAR)
        gc.collect()
        assert float(concrete(self.two)) == float(concrete(x=self.two)) == 6
        assert "deleted" in repr(concrete)
        with pytest.raises(TypeError, match="another value"):
            concrete(Model(), self.two)

    def test_a_wrong_dtype_is_both_kinds_of_error(self):
        concrete = tf.function(lambda x: x).get_concrete_function(SCALAR)
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            concrete(tf.constant(1))
        assert isinstance(caught.value, TypeError)
