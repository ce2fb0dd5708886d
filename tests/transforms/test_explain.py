"""A tape says why a gradient was None."""

import re

import pytest
from support.wrappers import both_ways

import tapeflow as tf


class TestExplain:
    @both_ways
    @pytest.mark.parametrize(
        ("f", "reason"),
        [
            (lambda x: 2 * tf.stop_gradient(x * x), "stop_gradient"),
            (lambda x: tf.function(lambda x: tf.stop_gradient(x) + 1)(x), "stop_gradient at .*py"),
            (lambda x: 2 * tf.floor(x), "floor.*no derivative"),
            (lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32), "cast.*integer dtype int32"),
            (lambda x: tf.cast(x, tf.int32), "target has the integer dtype"),
            (lambda x: tf.constant(1.0) * 2, "no recorded path"),
        ],
    )
    def test_after_the_gradient_was_none(self, wrap, f, reason):
        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = f(x)
            assert tape.gradient(y, x) is None
            said.append(tape.explain(y, x))

        said = []
        wrap(run)(tf.constant(1.5))
        assert re.search(reason, said[0])

    def test_sources_that_are_not_watched_or_are_connected(self):
        x, n, frozen, w = tf.ones([]), tf.constant(1), tf.Variable(1.0, False), tf.Variable(1.0)
        with tf.GradientTape() as tape:
            y = x * frozen * w
        assert "not watched" in tape.explain(y, x)
        assert "not trainable" in tape.explain(y, frozen)
        assert "integer dtype" in tape.explain(y, n)
        assert "is connected" in tape.explain(y, w)
