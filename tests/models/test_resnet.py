"""ResNet-50: Hessian-vector products, and the published weights."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import tapeflow as tf

ROOT = Path(__file__).parents[2]
PRODUCTS = runpy.run_path(str(ROOT / "benchmarks" / "resnet_products.py"))
ResNet50 = tf.models.ResNet50


@pytest.fixture(scope="module")
def differenced():
    """A float64 problem, and its product by central differences of the gradient."""
    model, vector, *batch = arguments = PRODUCTS["problem"](33, tf.float64, classes=10)
    weights, step, sides = model.trainable_variables, 1e-12, []
    start = [w.read_value() for w in weights]
    for shift in (step, -step, 0):
        for w, x, v in zip(weights, start, vector, strict=True):
            w.assign(x + shift * v)
        if shift:
            sides.append(PRODUCTS["gradient"](model, *batch))
    return arguments, [(a - b) / (2 * step) for a, b in zip(*sides, strict=True)]


@pytest.fixture(scope="module")
def product(differenced):
    return PRODUCTS["back_over_back"](*differenced[0])


def test_a_product_matches_differences_of_the_gradient(differenced, product):
    assert PRODUCTS["distance"](product, differenced[1]) < 1e-4


@pytest.mark.parametrize("way", [way for way in PRODUCTS["WAYS"] if way != "eager_back_over_back"])
def test_all_ways_to_a_product_agree(differenced, product, way):
    assert PRODUCTS["distance"](PRODUCTS["WAYS"][way](*differenced[0]), product) < 1e-6


def test_saved_weights_serve_both_data_formats(tmp_path):
    images = np.random.default_rng(0).normal(size=(1, 32, 32, 3))
    model = ResNet50(classes=7)
    expected = model(images)
    model.save_weights(tmp_path / "model.safetensors")
    with tf.Graph().as_default():
        loaded = ResNet50.from_pretrained(tmp_path, "channels_first")
    assert_array_equal(loaded(images.transpose(0, 3, 1, 2)), expected)


def test_a_bad_file_names_the_weight(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(tf.errors.NotFoundError, match="model.safetensors"):
        ResNet50.from_pretrained(path)
    save_file({"resnet.other": np.zeros(1)}, path)
    with pytest.raises(tf.errors.NotFoundError, match="lacks the weight 'classifier.1.bias'"):
        ResNet50.from_pretrained(path)


def numpy_resnet(weights, x):
    """The published network on images with channels first, written from its file's layout."""

    def windows(x, size, stride, fill):
        x = np.pad(x, [(0, 0)] * 2 + [(size // 2,) * 2] * 2, constant_values=fill)
        return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def unit(x, name, stride=1):
        kernel = weights[f"{name}.convolution.weight"]
        y = np.tensordot(windows(x, kernel.shape[-1], stride, 0), kernel, ([1, 4, 5], [1, 2, 3]))
        parts = "running_mean", "running_var", "weight", "bias"
        mean, variance, scale, shift = (weights[f"{name}.normalization.{p}"] for p in parts)
        return ((y - mean) / np.sqrt(variance + 1e-5) * scale + shift).transpose(0, 3, 1, 2)

    x = windows(unit(x, "resnet.embedder.embedder", 2).clip(0), 3, 2, -np.inf).max((4, 5))
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage and not block else 1
            y = unit(unit(x, f"{name}.layer.0").clip(0), f"{name}.layer.1", stride).clip(0)
            x = x if block else unit(x, f"{name}.shortcut", stride)
            x = (x + unit(y, f"{name}.layer.2")).clip(0)
    return x.mean((2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


def test_published_weights_match_an_independent_implementation():
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("sklearn")
    try:
        path = hub.hf_hub_download("microsoft/resnet-50", "model.safetensors")
    except hub.errors.LocalEntryNotFoundError as error:  # The hub is out of reach, and no cache.
        pytest.skip(f"microsoft/resnet-50 could not be downloaded: {error}")
    photos = runpy.run_path(str(ROOT / "examples" / "resnet_sharpness.py"))["sample_photos"](224)
    logits = tf.function(ResNet50.from_pretrained("microsoft/resnet-50"))(photos)
    expected = numpy_resnet(load_file(path), photos.transpose(0, 3, 1, 2))
    assert_allclose(logits, expected, atol=1e-3, rtol=0, strict=True)
