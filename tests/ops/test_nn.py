"""What the op table cannot show of tf.nn: layouts, saturation, ties and randomness."""

import numpy as np
import pytest
from scipy import special
from support.op_table import nn as reference

import tapeflow as tf


def draw(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


IMAGES, FILTERS = draw(0, 2, 4, 5, 4), draw(1, 2, 3, 2, 6)


def close(actual, expected, rtol=1e-9, atol=1e-12):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol, atol, equal_nan=False)


def slope(f):
    def derivative(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x, unconnected_gradients="zero")

    return derivative


def first(array):
    return np.moveaxis(array, -1, 1)


def test_channels_first_takes_arguments_in_its_own_order():
    margins = [[0, 0], [2, 0], [1, 1], [0, 0]]
    expected = reference.convolution(IMAGES, FILTERS, [2, 1], margins, [1, 2])
    swapped = [margins[i] for i in (0, 3, 1, 2)]
    y = tf.nn.conv2d(first(IMAGES), FILTERS, [1, 1, 2, 1], swapped, "NCHW", [1, 1, 1, 2])
    close(y, first(expected))
    back = tf.nn.conv2d_transpose(y, FILTERS, [2, 4, 4, 5], [2, 1], swapped, "NCHW", [1, 2])
    close(
        back,
        first(reference.conv_transpose(expected, FILTERS, IMAGES.shape, [2, 1], margins, [1, 2])),
    )
    pooled = tf.nn.avg_pool(first(IMAGES), [1, 1, 3, 2], 2, "SAME", "NCHW")
    close(pooled, first(reference.avg_pool(IMAGES, [3, 2], 2, "SAME")))


def test_convolution_takes_several_batch_axes_and_empty_ones():
    expected = reference.convolution(IMAGES, FILTERS, 1, "SAME")
    close(tf.nn.conv2d(IMAGES[None], FILTERS, 1, "SAME"), expected[None])
    assert tf.nn.conv2d(IMAGES[:0], FILTERS, 1, "SAME").shape == (0, 4, 5, 6)
    close(
        slope(lambda w: tf.nn.conv2d(IMAGES[:, :1], w, 1, "VALID"))(tf.constant(FILTERS)),
        0 * FILTERS,
    )


def test_max_pool_across_channels():
    pairs = [1, 1, 1, 2]
    close(tf.nn.max_pool2d(IMAGES, pairs, pairs, "VALID"), IMAGES.reshape(2, 4, 5, 2, 2).max(-1))


def test_max_pool_of_integers_and_ties():
    close(tf.nn.max_pool1d([[[-5], [-7], [-9]]], 2, 2, "SAME"), [[[-5], [-9]]])
    gradient = slope(lambda x: tf.nn.max_pool1d(x, 2, 2, "VALID"))(tf.ones([1, 4, 1]))
    close(gradient[0, :, 0], [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("f", "low", "high"),
    [
        (tf.nn.elu, 0, 1),
        (tf.nn.selu, 0, 1.0507009873554805),
        (tf.nn.silu, 0, 1),
        (tf.nn.gelu, 0, 1),
        (lambda x: tf.nn.gelu(x, approximate=True), 0, 1),
        (lambda x: tf.nn.sigmoid_cross_entropy_with_logits([0.25] * 4, x), -0.25, 0.75),
        (lambda x: tf.nn.weighted_cross_entropy_with_logits([0.25] * 4, x, 2.0), -0.5, 0.75),
    ],
)
def test_derivatives_stay_right_at_saturation(f, low, high):
    x = tf.constant([-1e30, -200.0, 200.0, 1e30])
    close(slope(f)(x), [low, low, high, high], 1e-6)
    close(slope(slope(f))(x), np.zeros(4))


def test_slopes_at_kinks():
    x = tf.constant([0.0, 6.0])
    close(slope(tf.nn.relu6)(x), [0, 0])
    close(slope(tf.nn.leaky_relu)(x), [0.2, 1], 1e-6)
    close(slope(tf.nn.elu)(x), [1, 1])


def test_sigmoid_cross_entropy_is_smooth_at_zero_and_accurate_in_the_tails():
    def loss(x):
        return tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(x), x)

    x = np.array([0.0, 40.0, -40.0])
    close(loss(x), np.logaddexp(0, -x), atol=0)
    close(slope(slope(loss))(tf.constant(x)), special.expit(x) * special.expit(-x), atol=0)


def test_masked_classes_add_nothing():
    logits, p = tf.constant(np.array([[0.0, -np.inf, 1.0]])), special.softmax([0, -np.inf, 1])
    for loss in (
        lambda x: tf.nn.softmax_cross_entropy_with_logits([[1, 0, 0]], x),
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits([0], x),
    ):
        close(loss(logits), [-np.log(p[0])])
        close(slope(loss)(logits), [p - [1, 0, 0]])
        curvature = slope(lambda x, loss=loss: slope(loss)(x)[0, 0])(logits)
        close(curvature, [p[0] * ([1, 0, 0] - p)])


def test_fused_batch_norm_has_the_second_derivative_of_its_formula():
    weights, scale = draw(2, *IMAGES.shape), draw(3, 4)

    def formula(x):
        centered = x - tf.reduce_mean(x, [0, 1, 2])
        return centered / tf.sqrt(tf.reduce_mean(centered**2, [0, 1, 2]) + 1e-3) * scale + scale

    def curvature(f):
        return slope(lambda x: slope(lambda v: f(v) * weights)(x) ** 2)(tf.constant(IMAGES))

    fused = curvature(lambda x: tf.compat.v1.nn.fused_batch_norm(x, scale, scale)[0])
    close(fused, curvature(formula).numpy())


def test_half_precision_statistics_do_not_overflow():
    x = tf.constant(np.tile(np.float16([100, 300]), 500).reshape(-1, 1, 1, 1))
    close(tf.stack(tf.nn.moments(x, [0, 1, 2, 3])), [200, 10000])
    y, mean, _ = tf.compat.v1.nn.fused_batch_norm(x, tf.ones([1]), tf.zeros([1]))
    assert (y.dtype, mean.dtype) == (tf.float16, tf.float32)
    close(y[:2, 0, 0, 0], [-1, 1])


def test_dropout_keeps_the_mean_and_follows_its_noise_shape():
    tf.random.set_seed(1)
    x = tf.ones([4000, 2])
    y = tf.nn.dropout(x, 0.75, noise_shape=[None, 1]).numpy()
    assert set(np.unique(y)) == {0, 4}
    assert abs(y.mean() - 1) < 0.1
    assert (y[:, 0] == y[:, 1]).all()
    compiled = tf.function(lambda rate: tf.nn.dropout(x, rate))
    first_draw, second_draw = (compiled(tf.constant(0.5)).numpy() for _ in range(2))
    assert 0.45 < (first_draw == second_draw).mean() < 0.55
    with pytest.raises(tf.errors.InvalidArgumentError, match="broadcast"):
        tf.nn.dropout(x, 0.5, noise_shape=[3, 1, 1])
