"""Keras's models and variables in tapes, modules, `func` and `curvature`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import tapeflow as tf
from tapeflow import curvature, func, keras
from tapeflow._src.transforms.autograph import conversion

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
W = np.float32([[0.5], [-0.25], [1.0]])
GRADIENTS = 2 * X[:, :, None] * (X @ W)[:, None]  # Of each example's squared output.


@pytest.fixture
def model():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([W])
    return model


def loss(model, x):
    return tf.reduce_sum(model(tf.reshape(x, [-1, 3])) ** 2)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_forward_over_reverse(model):
    weights = model.trainable_variables
    with tf.autodiff.ForwardAccumulator(weights, [tf.ones([3, 1])]) as accumulator:
        with tf.GradientTape() as tape:
            value = loss(model, X)
        (gradient,) = tape.gradient(value, weights)
    close(gradient, GRADIENTS.sum(0))
    close(accumulator.jvp(gradient), 2 * X.T @ X @ np.ones([3, 1]))


@pytest.mark.parametrize("as_list", [False, True])
def test_func_and_curvature_take_a_model_or_its_variables(model, as_list):
    params = model.trainable_variables if as_list else model

    def of_params(_, x):
        return loss(model, x)

    close(func.grad(of_params)(params, X)[0], GRADIENTS.sum(0))
    close(func.per_example_gradients(of_params, params, X)[0], GRADIENTS)
    close(func.ravel(params)[0], W.ravel())
    top = curvature.Hessian(of_params, params, [X]).eigh(1)[0]
    close(top, np.linalg.eigvalsh(2 * X.T @ X)[-1:])


def test_a_model_runs_with_other_weights(model):
    close(func.functional_call(model, [2 * W], X), 2 * X @ W)
    close(model(X), X @ W)


def test_a_module_lists_keras_variables_and_sees_them_frozen(model):
    module = tf.Module()
    module.parts, module.scale = {"net": model, "again": model.layers[0]}, tf.Variable(2.0)
    assert [id(v) for v in module.trainable_variables] == [id(model.weights[0]), id(module.scale)]
    gradients = func.grad(lambda module: module.scale * loss(model, X))(module)
    close(gradients[0], 2 * GRADIENTS.sum(0))
    model.trainable = False
    assert len(module.trainable_variables) == len(module.non_trainable_variables) == 1


def test_a_variable_that_is_unfrozen_gets_a_gradient():
    variable = keras.Variable(3.0, trainable=False)
    variable.trainable = True
    with tf.GradientTape() as tape:
        square = variable * variable
    assert float(tape.gradient(square, variable)) == 6


def test_each_example_and_each_call_gets_its_own_dropout():
    layer = keras.layers.Dropout(0.5, seed=1)
    masks = tf.function(func.vmap(lambda x: layer(x, training=True)))
    rows = np.concatenate([masks(tf.ones([4, 64])), masks(tf.ones([4, 64]))])
    assert len(np.unique(rows, axis=0)) == 8


def test_recomputing_repeats_the_dropout():
    layer, x = keras.layers.Dropout(0.5, seed=1), tf.ones([64])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = keras.remat(lambda x: layer(x, training=True))(x)
    assert np.array_equal(tape.gradient(y, x), y) and 0 < np.count_nonzero(y) < 64


def test_the_curvature_of_a_random_loss_is_refused(model):
    layer = keras.layers.Dropout(0.5, seed=1)
    with pytest.raises(ValueError, match="random"):
        curvature.Hessian(lambda m, x: loss(m, layer(x, training=True)), model, [X]).trace()


def test_autograph_leaves_keras_alone(model, monkeypatch):
    converted, rewrite = [], conversion.rewrite
    monkeypatch.setattr(
        conversion, "rewrite", lambda f, *a: converted.append(f.name) or rewrite(f, *a)
    )

    @tf.function
    def forward(x):
        return keras.ops.cond(
            x[0, 0] > 0, model.weights[0].__neg__, model.weights[0].__abs__
        ), model(x)

    close(forward(X)[1], X @ W)
    assert converted == ["forward"]


def test_the_example_finds_the_gradients_and_the_sharpness_of_a_softmax_regression():
    pytest.importorskip("sklearn")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/keras_sharpness.py"))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.hstack([W, -W])])
    (gradients,), top = example["analyze"](model, tf.constant(X))
    p = scipy.special.softmax(X @ np.hstack([W, -W]), 1)
    close(gradients, X[:, :, None] * (p - np.eye(2)[p.argmax(1)])[:, None])
    blocks = [
        np.kron(np.outer(x, x), np.diag(q) - np.outer(q, q)) for x, q in zip(X, p, strict=True)
    ]
    np.testing.assert_allclose(top, np.linalg.eigvalsh(np.mean(blocks, 0))[-1], rtol=1e-3)


def test_kfac_of_one_dense_layer_is_its_gauss_newton_matrix():
    x = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False)])
    kfac = tf.curvature.KFAC(
        lambda model, x: model(x), lambda y, x: tf.reduce_mean(y * y), model, [x]
    )
    vector = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_allclose((kfac @ [vector])[0], x.T @ x @ vector / 12, rtol=1e-4)
