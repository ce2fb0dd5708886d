"""What the op table cannot say of images: methods, float32 derivatives, draws and static shapes."""

import numpy as np
import pytest
from support.comparisons import assert_close
from support.derivatives import forward, reverse
from support.op_table import images

import tapeflow as tf

RNG = np.random.default_rng(0)
X, Y, TANGENT = RNG.random((3, 11, 4, 2), np.float32)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", [*images.KERNELS, "area"])
def test_resizing_matches_dense_matrices(method, antialias):
    options = {"method": method, "antialias": antialias}
    assert_close(tf.image.resize(X, [3, 7], **options), images.resize(X, [3, 7], **options))


def test_a_nan_reaches_only_the_pixels_that_weigh_it():
    x = X.copy()
    x[5, 2, 0] = np.nan
    assert_close(tf.image.resize(x, [11, 4]), x)


def test_the_hessian_of_a_resized_image_is_that_of_the_matrices():
    def squares(x):
        return tf.reduce_sum(tf.image.resize(x, [3, 7], "lanczos3", antialias=True) ** 2) / 2

    rows, columns = (images.resize_matrix(*n, "lanczos3", True) for n in [(11, 3), (4, 7)])
    expected = np.einsum("ih,jw,hwc->ijc", rows.T @ rows, columns.T @ columns, TANGENT)
    product = forward(reverse(lambda xs: [squares(*xs)], None), [tf.constant(TANGENT)])
    compiled = tf.function(lambda x: product([x])[0], [tf.TensorSpec([None] * 3)], False)
    assert_close(compiled(X), np.float32(expected))


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (lambda x: tf.image.ssim(x, Y, 1.0, 3), lambda x: images.ssim(x, np.float64(Y), 1, 3)),
        (lambda x: tf.image.psnr(x, Y, 1.0), lambda x: images.psnr(x, Y, 1)),
        (
            lambda x: tf.image.per_image_standardization(x) * Y,
            lambda x: images.standardized(x) * Y,
        ),
    ],
)
def test_float32_gradients_match_finite_differences_of_the_reference(op, reference):
    (gradient,) = tf.function(reverse(lambda xs: [op(*xs)], None), autograph=False)([X])
    ahead, behind = (np.sum(reference(X + h * np.float64(TANGENT))) for h in (1e-6, -1e-6))
    assert np.vdot(gradient, TANGENT) == pytest.approx((ahead - behind) / 2e-6, abs=1e-4)


def test_random_ops_draw_for_each_call_and_example():
    tf.random.set_seed(0)
    image = np.arange(8, dtype=np.float32).reshape(2, 4, 1)

    def draw(_):
        flipped = tf.image.random_flip_left_right(np.stack([image, image]))[:, 0, 0, 0]
        corner = tf.image.random_crop(image, [1, 2, 1])[0, 0, 0]
        return flipped, corner, tf.image.random_brightness(image, 0.5)[0, 0, 0]

    flipped, corners, deltas = map(np.array, tf.vectorized_map(draw, tf.range(200)))
    assert set(map(tuple, flipped)) == {(0, 0), (0, 3), (3, 0), (3, 3)}
    assert set(corners) == {0, 1, 2, 4, 5, 6}
    assert -0.5 <= deltas.min() < -0.4 and 0.4 < deltas.max() < 0.5


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda x, n: tf.image.resize(x, [8, 8]), [8, 8, 2]),
        (lambda x, n: tf.image.resize(x, [n, 8]), [None, 8, 2]),
        (lambda x, n: tf.image.resize(x, [8, 8], preserve_aspect_ratio=True), [None, None, 2]),
        (lambda x, n: tf.image.resize_with_pad(x, 8, 8), [8, 8, 2]),
        (lambda x, n: tf.image.rot90(tf.ensure_shape(x, X.shape), n), [None, None, 2]),
        (lambda x, n: tf.image.rot90(tf.image.random_crop(x[:1, :1], [1, 1, 2]), n), [1, 1, 2]),
        (lambda x, n: tf.image.central_crop(x, tf.cast(n, tf.float32) / 4), [None, None, 2]),
        (lambda x, n: tf.signal.frame(x, 256, n, axis=0), [None, 256, None, 2]),
    ],
)
def test_static_shapes_say_what_is_certain_and_no_more(call, shape):
    signature = tf.TensorSpec([None, None, 2]), tf.TensorSpec([], tf.int32)
    concrete = tf.function(call, autograph=False).get_concrete_function(*signature)
    assert concrete.structured_outputs.shape.as_list() == shape
    assert_close(concrete(tf.constant(X), tf.constant(3)), call(tf.constant(X), 3))


def test_bytes_survive_a_round_trip_through_floats():
    levels = np.arange(256, dtype=np.uint8)
    there_and_back = tf.function(
        lambda x: tf.image.convert_image_dtype(tf.image.convert_image_dtype(x, "float32"), "uint8")
    )
    assert_close(there_and_back(levels), levels)


def test_a_stateless_op_follows_its_seed():
    crops = [tf.image.stateless_random_crop(X, [2, 2, 2], [i, 0]).numpy() for i in (0, 0, 1, 2)]
    assert_close(crops[0], crops[1])
    assert len({crop.tobytes() for crop in crops}) > 1
