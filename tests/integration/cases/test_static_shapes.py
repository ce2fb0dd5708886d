"""Static shapes that are only partly known, and slices at traced bounds."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.dispatch import inference


@pytest.mark.parametrize("name", ["gather", "concat", "pad"])
def test_static_argument_of_unknown_rank_traces_promptly(name, monkeypatch):
    floats, ints, x = tf.TensorSpec(None), tf.TensorSpec(None, tf.int32), tf.ones([2, 2, 1, 1])
    f, specs, args, shape = {
        "gather": (
            lambda x, i, a: tf.gather(x, i, axis=a),
            [floats, ints, ints],
            (x, [0], 1),
            [2, 1, 1, 1],
        ),
        "concat": (
            lambda x, y, a: tf.concat([x, y], a),
            [floats, floats, ints],
            (x, x, 1),
            [2, 4, 1, 1],
        ),
        "pad": (
            lambda x, p: tf.pad(x, p),
            [tf.TensorSpec(x.shape), ints],
            (x, [[1, 0]] * 4),
            [3, 3, 2, 2],
        ),
    }[name]
    runs = []
    run = inference._Search.run
    monkeypatch.setattr(inference._Search, "run", lambda *a: runs.append(run(*a)))
    assert tf.function(f, input_signature=specs, autograph=False)(*args).shape == shape
    assert 0 < len(runs) < 250


def test_integer_scatter_with_indices_of_unknown_rank():
    @tf.function(
        input_signature=[tf.TensorSpec(None, tf.int32), tf.TensorSpec([2, 2, 2], tf.int32)]
    )
    def place(where, blocks):
        return tf.scatter_nd(where, blocks, [2, 2, 2])

    assert place([[1], [0]], np.arange(8, dtype=np.int32).reshape(2, 2, 2))[0, 0, 0] == 4


def test_a_block_past_the_end_is_empty():
    f = tf.function(lambda x, i: x[i * 5 : (i + 1) * 5])
    assert f(tf.range(10), tf.constant(2)).shape == [0]


def test_an_axis_given_as_a_tensor_does_not_fix_a_wrong_size():
    def count(x, axis):
        return tf.reduce_sum(tf.ones([tf.shape(tf.expand_dims(x, axis))[-1]]))

    assert float(tf.function(count)(tf.ones([8, 5, 5, 3]), tf.constant(-1))) == 1


def test_einsum_of_six_axes_at_unknown_rank():
    specs = [tf.TensorSpec(None)] * 2
    f = tf.function(lambda a, b: tf.einsum("abcdef,ab->a", a, b), input_signature=specs)
    assert f(tf.ones([2] * 6), tf.ones([2, 2])).numpy().tolist() == [32, 32]


def test_a_block_before_the_start_is_not_the_last_block():
    f = tf.function(lambda x, i: x[i * 5 : (i + 1) * 5])
    assert f(tf.range(10), tf.constant(-1)).numpy().tolist() == []  # x[-5:0]
