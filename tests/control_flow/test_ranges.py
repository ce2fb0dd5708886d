"""Blocks at traced places have a static size where a range proves it, and are as in Python."""

import functools
import itertools

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.control_flow import staging

DATA = np.arange(12, dtype=np.float32) ** 2


@pytest.fixture
def driven(monkeypatch):
    """The loops that Python has had to drive."""
    calls, drive = [], staging._Loop.drive
    monkeypatch.setattr(staging._Loop, "drive", lambda *a: calls.append(1) or drive(*a))
    return calls


def over_range(take, count):
    total = 0.0
    for i in tf.range(count):
        total += take(i)
    return total


def counting_up(take, count):
    total, i = 0.0, tf.constant(0)
    while i < count:
        total += take(i)
        i += 1
    return total


def counting_down(take, count):
    step = lambda i, total: (i - 1, total + take(i))  # noqa: E731
    return tf.while_loop(lambda i, _: i >= 0, step, (tf.convert_to_tensor(count - 1), 0.0))[1]


def limited(take, count):
    step = lambda i, total: (i + 1, total + take(i))  # noqa: E731
    return tf.while_loop(lambda *_: True, step, (0, 0.0), maximum_iterations=count)[1]


def mapped(take, count):
    return tf.reduce_sum(tf.map_fn(take, tf.range(count), fn_output_signature=tf.float32))


def vectorized(take, count):
    return tf.reduce_sum(tf.vectorized_map(take, tf.range(count), fallback_to_while_loop=False))


LOOPS = [over_range, counting_up, counting_down, limited, mapped, vectorized]


def summing(loop, note=lambda shape: None):
    def total(x, count):
        def take(i):
            block = x[i * 3 : (i + 1) * 3]
            note(block.shape.as_list())
            return tf.reduce_sum(block) * tf.cast(i + 1, tf.float32)

        return loop(take, count)

    return total


def expected(x, count):
    return sum(x[i * 3 : (i + 1) * 3].sum() * (i + 1) for i in range(count))


@pytest.mark.parametrize("loop", LOOPS)
def test_blocks_within_the_axis_have_a_static_size(loop, driven):
    shapes = []
    assert float(tf.function(summing(loop, shapes.append))(DATA, 4)) == expected(DATA, 4)
    assert shapes[-1] == [3] and not driven


@pytest.mark.parametrize("loop", LOOPS[:-1])
def test_one_block_too_many_is_cut_short(loop):
    shapes = []
    assert float(tf.function(summing(loop, shapes.append))(DATA[:11], 4)) == expected(DATA[:11], 4)
    assert shapes[-1] == [None]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_stays_compiled_when_its_limit_comes_with_the_call(loop, driven):
    specs = [tf.TensorSpec([None]), tf.TensorSpec([], tf.int32)]
    total = tf.function(summing(loop), input_signature=specs)
    for count in (4, 2):
        assert float(total(DATA, count)) == expected(DATA, count)
    assert not driven
    if loop is not vectorized:
        assert float(total(DATA[:10], 5)) == expected(DATA[:10], 5)


def test_blocks_of_a_length_that_is_not_known_have_gradients(driven):
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = summing(over_range)(x, tf.shape(x)[0] // 3)
        return tape.gradient(total, x)

    assert gradient(DATA[:7]).numpy().tolist() == [1, 1, 1, 2, 2, 2, 0]
    assert not driven


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_a_block_is_what_python_takes_at_every_start(dtype):
    take = tf.function(lambda i: tf.constant(DATA[:4])[i : i + 2], [tf.TensorSpec([], dtype)])
    for i in range(-7, 7):
        assert take(i).numpy().tolist() == DATA[:4][i : i + 2].tolist()


@pytest.mark.parametrize(
    ("starts", "size"), [([-4, -3], 2), ([-3, -2], None), ([-5, -4], None), ([-1, 0], None)]
)
def test_blocks_that_count_from_the_end(starts, size):
    def length(i):
        block = tf.constant(DATA[:4])[i : i + 2]
        assert block.shape.as_list() == [size]
        return tf.size(block)

    found = tf.function(lambda: tf.map_fn(length, tf.constant(starts)))()
    assert found.numpy().tolist() == [len(DATA[:4][i : i + 2]) for i in starts]


def test_a_stop_that_wraps_around_proves_nothing():
    starts = tf.constant([0, 126], tf.int8)
    sizes = tf.function(
        lambda: tf.map_fn(lambda i: tf.size(tf.ones([300])[i : i + 2]), starts, tf.int32)
    )
    assert sizes().numpy().tolist() == [2, len(range(300)[126:-128])]


def test_strided_and_falling_counters_keep_to_their_last_values():
    """A block has its static size exactly when no step of the loop cuts it short."""
    for first, limit, stride, size in itertools.product([0, 1], [6, 7], [2, 3], [7, 8, 9]):
        for start, stop, step in ((first, limit, stride), (limit, first, -stride)):
            shapes = []

            def body(i, size=size, step=step, shapes=shapes):
                shapes.append(tf.ones([size])[i : i + 2].shape[0])
                return [i + step]

            goes_on = functools.partial(tf.greater if step > 0 else tf.less, stop)
            loop = functools.partial(tf.while_loop, goes_on, body, [start])
            tf.function(loop, autograph=False).get_concrete_function()
            fits = all(i + 2 <= size for i in range(start, stop, step))
            assert shapes[-1] == (2 if fits else None), (start, stop, step, size)
