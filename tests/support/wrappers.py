"""Marks that run a test eagerly and traced. The test takes `wrap`, and applies it to a function."""

import pytest

import tapeflow as tf

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


def unknown_rank(f):
    return tf.function(f, input_signature=[tf.TensorSpec(None)])


all_ways = pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function, unknown_rank], ids=["eager", "traced", "unknown rank"]
)
