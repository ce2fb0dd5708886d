"""tf.function: when it traces, what it accepts, and what it keeps alive."""

import collections
import copy
import dataclasses
import gc
import pickle
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf
from tapeflow._src.dispatch.op import op, shortcut

Pair = collections.namedtuple("Pair", "a b")
VECTOR = tf.TensorSpec([None], tf.float32)


def traces(f):
    return f.experimental_get_tracing_count()


class Scale(tf.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.w = factor, None

    @tf.function
    def __call__(self, x):
        if self.w is None:
            self.w = tf.Variable(tf.ones_like(x) * self.factor)
        return self.w * x

    @tf.function(input_signature=[VECTOR])
    def total(self, x):
        return tf.reduce_sum(x) * self.factor


@tf.function
def twice(x):
    return 2 * x


def test_every_spelling_of_a_call_shares_one_trace():
    f = tf.function(lambda x, y, scale=2, *, shift=0.0: (x - y) * scale + shift)
    x, y = tf.constant(5.0), tf.constant(3.0)
    results = [f(x, y), f(y=y, x=x), f(x, y, 2), f(x, shift=0.0, y=y), f(np.float32(5), y)]
    assert_array_equal(results, [4.0] * 5)
    assert traces(f) == 1


def test_nests_come_and_go_in_their_own_containers():
    class Table(dict):
        pass

    f = tf.function(lambda p, d: {"z": Pair(p.b, None), "a": Table(k=[d["x"] - d["y"], 1])})
    one, two = tf.constant(1.0), tf.constant(2.0)
    for d in ({"x": one, "y": two}, {"y": two, "x": one}, Table(y=two, x=one)):
        result = f(Pair(one, two), d)
        assert list(result) == ["z", "a"] and type(result["a"]) is Table
        assert (float(result["z"].a), result["z"].b, float(result["a"]["k"][0])) == (2, None, -1)


def test_values_count_by_value_and_objects_by_identity():
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        n: int

    class Plain:
        n = 1

    f, plain = tf.function(lambda config: tf.constant(getattr(config, "n", 0))), Plain()
    values = [1, 1.0, True, "1", Frozen(1), Frozen(2), plain, Plain(), {1}]
    with warnings.catch_warnings(action="ignore"):
        assert [int(f(value)) for value in values] == [0, 0, 0, 0, 1, 2, 1, 1, 0]
        for value in (1, Frozen(2), plain, {1}):
            f(value)
    assert traces(f) == len(values)


def test_a_new_object_at_an_old_address_is_traced_anew():
    f = tf.function(lambda holder: tf.constant(holder.factor))
    with warnings.catch_warnings(action="ignore"):
        assert [int(f(Scale(i))) for i in range(20)] == list(range(20))


def test_arguments_and_instances_are_not_kept_alive():
    f = tf.function(lambda v, m: v.assign_add(m(v)))
    v, m = tf.Variable([1.0]), Scale(3.0)
    f(v, m)
    assert_array_equal(f(v, m), [16.0])
    references = [weakref.ref(x) for x in (v, m, m.w)]
    del v, m
    gc.collect()
    assert [r() for r in references] == [None] * 3


def test_each_instance_makes_its_own_variables_from_its_first_argument():
    a, b = Scale(2.0), Scale(3.0)
    assert_array_equal(a(tf.ones([2])), [2.0, 2.0])
    assert_array_equal(b(tf.ones([1])), [3.0])
    assert float(Scale(4.0).total([1.0, 2.0])) == 12.0
    assert float(a.total.get_concrete_function()(tf.ones([3]))) == 6.0


def test_a_variable_may_start_from_an_argument_or_a_draw():
    held = []

    @tf.function
    def f(x):
        if not held:
            held.extend(
                tf.Variable(v) for v in (x + 1, tf.random.normal([4]), tf.random.normal([4]))
            )
        return held[0] + 0, tf.random.normal([4])

    _, draw = f(tf.constant(1.0))
    assert float(f(tf.constant(7.0))[0]) == 2.0
    assert len({tuple(x.numpy()) for x in (draw, *held[1:])}) == 3


def test_variables_after_the_first_call_are_refused():
    with pytest.raises(ValueError, match="created on the first call"):
        tf.function(lambda: tf.Variable(1.0) + 1)()


def test_an_input_signature_takes_plain_data_as_inputs():
    signature = [tf.TensorSpec([], tf.float64), {"v": VECTOR, "n": [tf.TensorSpec([], tf.int64)]}]

    @tf.function(input_signature=signature)
    def f(rate, batch):
        return rate * tf.cast(tf.reduce_sum(batch["v"]), tf.float64), batch["n"][0]

    for i in range(1, 6):
        y, n = f(0.1 * i, batch={"n": (i,), "v": [1.0, 2.0]})
        assert (float(y), int(n), n.dtype) == (0.1 * i * 3, i, tf.int64)
    assert (traces(f), len(f.cache)) == (1, 1)


@pytest.mark.parametrize("bad", [tf.ones([2, 2]), tf.ones([2], tf.int32), "text", None])
def test_an_argument_that_does_not_fit_the_signature_is_named(bad):
    with pytest.raises(TypeError, match="`x` of <lambda> must match"):
        tf.function(lambda x: x, input_signature=[VECTOR])(x=bad)


def test_reduce_retracing_relaxes_sizes_and_then_ranks():
    seen = []

    @tf.function(reduce_retracing=True)
    def f(x):
        seen.append(x.shape)
        return tf.reduce_sum(x)

    shapes = [(2, 3), (4, 3), (5, 3), (2,), (1, 1, 2)]
    assert [float(f(tf.ones(shape))) for shape in shapes] == [np.prod(s) for s in shapes]
    assert seen == [[2, 3], [None, 3], None]


def test_a_concrete_function_describes_itself_and_serves_later_calls():
    w = tf.Variable(2.0)
    f = tf.function(lambda x, power=2: {"y": w * x**power, "none": None})
    concrete = f.get_concrete_function(VECTOR, 3)
    assert concrete is f.get_concrete_function(VECTOR, power=3)
    assert concrete.structured_input_signature == ((tf.TensorSpec([None], name="x"), 3), {})
    assert concrete.output_shapes == {"y": [None], "none": None}
    assert concrete.structured_outputs["y"].dtype == tf.float32
    assert concrete.trainable_variables[0] is w
    assert repr(concrete).startswith("<ConcreteFunction <lambda>(x=float32[None], power=3) -> ")
    assert_array_equal(concrete([1.0, 2.0])["y"], [2.0, 16.0])
    assert_array_equal(f(tf.ones([3]), 3)["y"], [2.0] * 3)
    assert traces(f) == 1
    with pytest.raises(TypeError, match="`power`"):
        concrete(tf.ones([1]), 2)
    with pytest.raises(TypeError, match="missing the argument `x`"):
        concrete()


def test_frequent_retracing_names_the_argument_once():
    f = tf.function(lambda x, options: x * options["rate"])
    with pytest.warns(RuntimeWarning, match=r"`options\['rate'\]` was 3 and is now 4") as record:
        for rate in range(12):
            f(tf.constant(1), {"rate": rate})
    assert [w.filename for w in record] == [__file__]


def test_occasional_retracing_is_no_cause_for_a_warning():
    f = tf.function(lambda n: tf.constant(n))
    with warnings.catch_warnings(action="error"):
        assert [int(f(i // 4)) for i in range(28)][-1] == 6


def test_recursion_ends_on_python_values_or_says_why_not():
    power = tf.function(lambda x, n: x * power(x, n - 1) if n else tf.ones_like(x))
    assert float(power(tf.constant(2.0), 6)) == 64.0
    endless = tf.function(lambda x: endless(x - 1))
    with pytest.raises(RecursionError, match="calls itself"):
        endless(tf.constant(1))


def test_threads_share_one_trace():
    f, results = tf.function(lambda x: x * x), {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: int(f(tf.constant(i)))}))
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, traces(f)) == ({i: i * i for i in range(4)}, 1)


def test_functions_and_ops_can_be_copied_and_pickled():
    holder = tf.Module()
    holder.parts = [twice, tf.function(tf.negative), tf.nn.relu]
    for clone in (copy.deepcopy(holder), pickle.loads(pickle.dumps(holder))):
        assert [float(f(tf.constant(-1.0))) for f in clone.parts] == [-2.0, 1.0, 0.0]


def test_a_leaked_tensor_says_where_it_was_made():
    leaked = []
    tf.function(lambda x: leaked.extend([x, tf.sin(x)]))(tf.constant(1.0))
    with pytest.raises(TypeError, match="input of the tf.function <lambda>.*leaked.*return it"):
        leaked[0] + 1
    with pytest.raises(TypeError, match=r"sin at .*test_function.py:\d+.*leaked"):
        twice(leaked[1])


def test_a_result_that_is_no_tensor_is_refused():
    with pytest.raises(TypeError, match="returned a object"):
        tf.function(lambda: object())()


def static_shape(f, *shapes, dtype=tf.float32):
    specs = [tf.TensorSpec(shape, dtype) for shape in shapes]
    return tf.function(f).get_concrete_function(*specs).output_shapes


def test_the_known_part_of_a_shape_gives_static_shapes():
    assert static_shape(lambda x: tf.zeros([tf.shape(x)[1] + 1]), [None, 2]) == [3]
    assert static_shape(lambda x: tf.ones(tf.shape(x)), [None, 2]) == [None, 2]
    wider = static_shape(lambda x: tf.zeros(tf.concat([tf.shape(x), [4]], 0)), [None, 2])
    assert wider == [None, 2, 4]


def test_no_static_size_is_claimed_by_coincidence():
    assert static_shape(lambda x: x[100:], [None]) == [None]
    assert static_shape(lambda x, i: x[i : i + 2], [None], [], dtype=tf.int32) == [None]
    assert static_shape(lambda x, i: x[i:], [None], [], dtype=tf.int32) == [None]


def test_an_unknown_rank_is_inferred_only_where_one_fits():
    assert static_shape(lambda x: tf.transpose(x, [1, 0]), None).rank == 2
    assert static_shape(lambda x: tf.reduce_sum(x, axis=4), None).rank is None
    assert static_shape(lambda x: tf.reduce_sum(x, axis=7), None).rank is None
    assert static_shape(lambda x: tf.squeeze(x), [None, 2]).rank is None


def test_only_an_eager_tensor_has_numpy():
    assert not tf.function(lambda x: hasattr(x, "numpy"))(tf.constant(1))
    with pytest.raises(TypeError, match="numpy: .* has no value while tracing"):
        tf.function(lambda x: x.numpy())(tf.constant(1))


def test_indexed_slices_pass_through_as_their_parts():
    f = tf.function(lambda s: tf.IndexedSlices(s.values * 2, s.indices, s.dense_shape))
    for value in (1.0, 2.0):
        result = f(tf.IndexedSlices(tf.constant([[value]]), tf.constant([1]), tf.constant([3, 1])))
        assert_array_equal(result.values, [[2 * value]])
    assert traces(f) == 1


def test_set_shape_adds_knowledge_and_is_checked():
    @tf.function(input_signature=[tf.TensorSpec(None)])
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x * x
            y.set_shape([None, 2])
            x.set_shape([3, None])
            assert (x + y).shape == [3, 2]
            z = y @ tf.ones([2, 1])
        return tape.gradient(z, x)

    assert_array_equal(f(tf.ones([3, 2])), np.full([3, 2], 2.0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        f(tf.ones([3, 3]))


@pytest.mark.parametrize("use_pfor", [True, False])
def test_a_jacobian_is_traced_once_at_unknown_rank(use_pfor):
    @tf.function(input_signature=[tf.TensorSpec(None, tf.float64)])
    def jacobian(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(x) * tf.reduce_sum(x * x)
        return tape.jacobian(y, x, experimental_use_pfor=use_pfor)

    for shape in [(), (3,), (2, 1, 2), (0, 2)]:
        x = np.random.default_rng(0).normal(size=shape)
        flat = np.ravel(x)
        expected = np.diag(np.cos(flat) * (flat @ flat)) + np.outer(np.sin(flat), 2 * flat)
        assert_allclose(jacobian(x), expected.reshape(shape + shape), strict=True)
    assert traces(jacobian) == 1


def python_calls(run):
    """The Python functions that the second call of `run` enters, besides itself."""
    run()
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        run()
    finally:
        sys.setprofile(None)
    return [code.co_qualname for code in entered[1:]]


def test_repeated_ops_and_their_tape_entries_run_no_python():
    x, v = tf.ones([2, 2]), tf.Variable(tf.ones([2, 2]))

    def ops():
        return tf.reduce_sum(tf.tanh(2.0 * x @ v + 1), axis=0)

    assert python_calls(ops) == []
    with tf.GradientTape():
        assert python_calls(ops) == []


def test_a_shortcut_runs_its_wrapper_only_until_the_op_has_a_program():
    inner = op("x")(lambda x, n: x * n)
    outer, x = shortcut(lambda x, n: inner(x, n) if n else x, inner), tf.constant(2)
    assert python_calls(lambda: outer(x, 3)) == []
    assert int(outer(x, 3)) == 6 and outer(x, 0) is x


def test_repeated_function_calls_run_no_python():
    x, v, m = tf.ones([2]), tf.Variable([0.0, 0.0]), Scale(2.0)
    f = tf.function(lambda p, d, v, m, n: {"out": Pair(v.assign_add(m(p.a)), d["k"] * n)})
    pair, array = Pair(x, None), np.ones(2, np.float32)
    assert python_calls(lambda: (f(pair, {"k": x}, v, m, n=3), m(x), m.total(array))) == []


def test_a_variable_of_changing_size_is_captured_at_its_present_size():
    v = tf.Variable([1.0], shape=[None])
    grow = tf.function(lambda: v.assign(tf.concat([v, v * 2], 0)))
    grow(), grow()
    assert_array_equal(v, [1.0, 2.0, 2.0, 4.0])
