"""Objects of other libraries as operands and static arguments, and tensors as Python objects."""

import array
import collections.abc
import gc
import operator
import weakref

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src import _native
from tapeflow._src.dispatch.convert import wrapped_source
from tapeflow._src.ir.types import Contents, ListType

MODES = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "traced"])


class Boxed:
    """Offers both protocols, as a Keras variable does. Only the first keeps the gradient."""

    def __init__(self, value):
        self.value = value

    def __tf_tensor__(self, dtype=None, name=None):
        return self.value.__tf_tensor__(dtype, name)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value.numpy(), dtype)


class Column:
    def __init__(self, *items):
        self.data = np.array(items)

    def __array__(self, dtype=None, copy=None):
        return self.data


USES = {
    "convert": tf.convert_to_tensor,
    "constant": tf.constant,
    "unary": tf.square,
    "right": lambda x: tf.constant([3.0, 4.0]) * x,
    "left": lambda x: x / tf.constant([3.0, 4.0]),
    "exponent": lambda x: tf.constant(2.0) ** x,
    "with a number": lambda x: tf.multiply(2, x),
    "operands": lambda x: tf.concat([x, [5, 6], x], 0),
    "nested list": lambda x: tf.square([[x], [x]]),
    "add_n": lambda x: tf.add_n(y for y in (x, x)),
    "einsum": lambda x: tf.einsum("i,i->", x, x),
    "slice": lambda x: tf.slice(x, Boxed(tf.constant([1])), Boxed(tf.constant([1]))),
    "bounds": lambda x: tf.square(x)[Boxed(tf.constant(1)) : Boxed(tf.constant(2))],
    "gather": lambda x: tf.gather(x, [1, 1]),
    "argument": tf.function(lambda x: tf.sin(x)),
    "result": tf.function(lambda x: x),
    "signature": tf.function(lambda x: x * x, input_signature=[tf.TensorSpec([None])]),
    "loop": lambda x: tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * y), (0, x))[1],
    "branch": lambda x: tf.square(tf.cond(tf.constant(True), lambda: x, lambda: x)),
    "map": lambda x: tf.map_fn(tf.square, x),
    "vectorized": lambda x: tf.vectorized_map(tf.square, x),
}


class TestWrappers:
    @MODES
    @pytest.mark.parametrize("use", USES)
    def test_a_wrapper_acts_as_its_variable_does(self, use, mode):
        v = tf.Variable([1.0, 2.0])

        def value_and_gradient(x):
            with tf.GradientTape() as tape:
                y = tf.reduce_sum(USES[use](x))
            return y, tf.convert_to_tensor(tape.gradient(y, v))

        boxed, run = Boxed(v), mode(value_and_gradient)
        for _ in range(2):
            for found, wanted in zip(run(boxed), value_and_gradient(v), strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-6)
            v.assign_add([0.5, 1.0])

    def test_a_function_sees_what_its_argument_wraps_now(self):
        square, boxed = tf.function(lambda x: tf.square(x)), Boxed(tf.Variable(2.0))
        assert float(square(boxed)) == 4
        boxed.value.assign(3.0)
        assert float(square(boxed)) == 9 and square.experimental_get_tracing_count() == 1
        for other in tf.constant(4.0), tf.constant(5.0), tf.Variable(6.0):
            boxed.value = other
            assert float(square(boxed)) == float(other) ** 2

    def test_a_function_sees_the_data_that_its_argument_converts_now(self):
        class Data(Column):
            def __tf_tensor__(self, dtype=None, name=None):
                return tf.constant(self.data, dtype)

        total, data = tf.function(lambda x: tf.reduce_sum(x)), Data(1, 2)
        assert int(total(data)) == 3
        data.data[0] = 5
        assert int(total(data)) == 7

    @MODES
    def test_a_wrapper_is_a_source_and_a_target(self, mode):
        def slopes(x, v):
            with tf.GradientTape() as tape:
                tape.watch(Boxed(x))
                y = x * x * v
            return tape.gradient(Boxed(y), [Boxed(x), Boxed(v)])

        assert list(map(float, mode(slopes)(tf.constant(3.0), tf.Variable(2.0)))) == [12, 9]

    def test_a_wrapper_of_unknown_size_defers_its_op(self):
        f = tf.function(lambda x: tf.cumsum(Boxed(x)), input_signature=[tf.TensorSpec([None])])
        assert f([1.0, 2.0]).numpy().tolist() == [1, 3]

    @MODES
    def test_a_wrapper_as_a_static_argument_is_read_each_time(self, mode):
        shape = Boxed(tf.Variable([2, 3]))
        zeros = mode(lambda: tf.zeros(shape))
        assert zeros().shape == [2, 3]
        shape.value.assign([4, 1])
        assert zeros().shape == [4, 1]

    @MODES
    def test_a_wrapper_is_asked_for_the_dtype(self, mode):
        class Tenth:
            def __tf_tensor__(self, dtype=None, name=None):
                return tf.constant(0.1, dtype)

        one = tf.constant(1, tf.float64)
        assert float(mode(lambda: tf.convert_to_tensor(Tenth(), tf.float64))()) == 0.1
        assert float(mode(lambda: one * Tenth())()) == float(mode(lambda: Tenth() * one)()) == 0.1

    def test_a_wrapper_that_returns_itself_is_refused(self):
        class Endless:
            def __tf_tensor__(self, dtype=None, name=None):
                return self

        with pytest.raises(TypeError, match="must return a tensor"):
            tf.square(Endless())

    def test_the_source_is_found_only_if_it_is_unchanged(self):
        class Doubled(Boxed):
            def __tf_tensor__(self, dtype=None, name=None):
                return 2 * self.value

        for source in tf.Variable(1.0), tf.constant(1.0):
            assert wrapped_source(Boxed(source)) is source
            assert isinstance(wrapped_source(Doubled(source)), Doubled)


class TestStaticArguments:
    class Sizes(collections.abc.Sequence):
        def __init__(self, *items):
            self.data = list(items)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, i):
            return self.data[i]

    @pytest.mark.parametrize(
        "shape",
        [array.array("i", [2, 3]), memoryview(array.array("q", [2, 3])), Column(2, 3), Sizes(2, 3)],
        ids=lambda x: type(x).__name__,
    )
    def test_a_changed_shape_is_a_new_shape(self, shape):
        assert tf.zeros(shape).shape == [2, 3]
        getattr(shape, "data", shape)[0] = 9
        assert tf.zeros(shape).shape == [9, 3]

    def test_a_changed_index_is_a_new_axis(self):
        class Axis:
            value = 0

            def __index__(self):
                return self.value

        axis = Axis()
        assert tf.expand_dims([1, 2], axis).shape == [1, 2]
        axis.value = 1
        assert tf.expand_dims([1, 2], axis).shape == [2, 1]

    @pytest.mark.parametrize("make", [list, np.array, lambda x: array.array("i", x)])
    def test_a_deferred_op_keeps_the_argument_that_it_was_given(self, make):
        @tf.function(input_signature=[tf.TensorSpec([None])])
        def f(x):
            shape = make([-1, 2])
            y = tf.reshape(x, shape)
            shape[1] = 3
            return y

        assert f(tf.zeros([6])).shape == [3, 2]


ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and_ or_ xor"
REFLECTED = {name: f"__r{name.strip('_')}__" for name in ARITHMETIC.split()}
REFLECTED |= {"lt": "__gt__", "le": "__ge__", "gt": "__lt__", "ge": "__le__", "eq": "__eq__"}


class TestOperators:
    @MODES
    @pytest.mark.parametrize("name", REFLECTED)
    def test_a_foreign_operand_gets_its_turn(self, name, mode):
        foreign = type("Foreign", (), {REFLECTED[name]: lambda self, left: -left})()
        for x in tf.constant([[2]]), tf.Variable([[2]]):
            assert mode(lambda x=x: getattr(operator, name)(x, foreign))().numpy() == -2

    def test_one_that_refuses_to_convert_gets_its_turn(self):
        class Placeholder:
            def __tf_tensor__(self, dtype=None, name=None):
                raise ValueError("it has no value")

            def __radd__(self, left):
                return "sum"

        assert tf.constant(1.0) + Placeholder() == "sum"

    @pytest.mark.parametrize("other", [object(), None, [[1], [2, 3]]])
    def test_the_error_stands_if_nobody_answers(self, other):
        with pytest.raises(ValueError, match="cannot convert"):
            tf.constant(2) * other

    def test_a_wrong_dtype_is_not_left_to_numpy(self):
        with pytest.raises(TypeError):
            tf.constant([1]) + np.array([1j])

    def test_indexed_slices_in_a_list_keep_their_gradient(self):
        rows = tf.Variable([3.0])
        with tf.GradientTape() as tape:
            y = tf.square([tf.IndexedSlices(rows, tf.constant([1]), [2])])
        assert tape.gradient(y, rows).numpy().tolist() == [6]

    def test_indexed_slices_act_as_their_dense_tensor(self):
        slices = tf.IndexedSlices(tf.constant([1.0, 2.0]), tf.constant([2, 2]), [3])
        assert (slices + 1).numpy().tolist() == [1, 1, 4]
        assert (np.float32([1, 2, 3]) - slices).numpy().tolist() == [1, 2, 0]
        assert float(slices[2]) == 3 and slices.ndim == 1


class TestAttributes:
    def test_they_belong_to_one_tensor(self):
        x = tf.constant(1.0)
        x.note = "mine"
        assert vars(x) == {"note": "mine"} and not hasattr(x + 0, "note")
        del x.note
        assert not hasattr(x, "note")

    def test_a_tensor_without_them_is_no_work_for_the_collector(self):
        assert not gc.is_tracked(tf.constant(1.0) + 1)

    @pytest.mark.parametrize("through", ["itself", "vars", "tape", "function", "symbol"])
    def test_a_cycle_is_collected(self, through):
        def cycle():
            x = tf.constant([1.0, 2.0])
            if through == "tape":
                with tf.GradientTape() as x.tape:
                    x.tape.watch(x)
                    x.square = x * x
            elif through == "function":
                x.double = tf.function(lambda: 2 * x)
                x.double()
            elif through == "symbol":
                x.mark = tf.function(lambda y: setattr(y, "owner", x) or y + 1)
                x.mark(tf.ones([]))
            elif through == "vars":
                vars(x)["me"] = x
            else:
                x.me = x
            return weakref.ref(x)

        reference = cycle()
        gc.collect()
        assert reference() is None

    def test_a_long_chain_is_freed_without_recursion(self):
        last = tf.constant(0)
        first = weakref.ref(last)
        for _ in range(200_000):
            previous, last = last, tf.constant(0)
            last.previous = previous
        del last, previous
        assert first() is None


def test_strings_give_out_no_pointers():
    words = tf.constant(["a", "bc"])
    for read in memoryview, bytearray, lambda x: np.frombuffer(x, np.uint8):
        with pytest.raises((BufferError, TypeError)):
            read(words)
    assert np.asarray(words).tolist() == [b"a", b"bc"]


def test_lists_give_out_no_pointers():
    items = _native.pack_list(ListType(tf.ones([2]).type, Contents.UNIFORM), [tf.ones([2])])
    with pytest.raises(BufferError):
        memoryview(items)
