"""Loading safetensors that another library wrote, under other names and in shards."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import tapeflow as tf

KERNEL, BIAS = np.arange(6, dtype=np.float16).reshape(3, 2), np.float32([7, 8])
NAMES = {"fc.weight": "kernel", "fc.mask": None}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def layer():
    layer = tf.layers.Dense(2)
    layer.build([None, 3])
    return layer


def write_index(folder, **changes):
    places = {"fc.weight": "a.safetensors", "fc.mask": "b.safetensors", "bias": "b.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": places | changes}))


@pytest.fixture
def folder(tmp_path):
    save_file({"fc.weight": KERNEL}, tmp_path / "a.safetensors")
    save_file({"bias": BIAS, "fc.mask": np.ones(1)}, tmp_path / "b.safetensors")
    write_index(tmp_path)
    return tmp_path


@pytest.mark.parametrize("names", [NAMES, lambda name: NAMES.get(name, name)])
@pytest.mark.parametrize("file", ["", INDEX])
def test_shards_under_other_names(layer, folder, file, names):
    layer.load_weights(folder / file, names)
    assert_array_equal(layer.kernel, KERNEL)
    assert_array_equal(layer.bias, BIAS)


@pytest.mark.parametrize(
    ("changes", "names", "message"),
    [
        ({"bias": "c.safetensors"}, NAMES, "no file .*c.safetensors"),
        ({"bias": "a.safetensors"}, NAMES, "puts 'bias' in a.safetensors, which lacks it"),
        ({"bias": "../b.safetensors"}, NAMES, "no file beside it"),
        ({}, NAMES | {"fc.wieght": "kernel"}, "names has 'fc.wieght'"),
        ({}, NAMES | {"fc.mask": "bias"}, "maps both"),
        ({}, {"fc.weight": "kernel"}, "lacks the weight 'fc.mask'"),
    ],
)
def test_after_an_error_no_weight_has_changed(layer, folder, changes, names, message):
    write_index(folder, **changes)
    before = layer.kernel.numpy()
    with pytest.raises((ValueError, tf.errors.OpError), match=message):
        tf.models.load_weights(layer, folder, names)
    assert_array_equal(layer.kernel, before)


@pytest.mark.parametrize("text", ["{", "[]", '{"weight_map": 3}'])
def test_a_damaged_index(layer, folder, text):
    (folder / INDEX).write_text(text)
    with pytest.raises(tf.errors.DataLossError, match="no index of shards"):
        layer.load_weights(folder)
