"""Matrix products in every way that they are blocked. Small integers make the sums exact."""

import contextlib
import functools

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import target
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.runtime.backend import forget_programs


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


@contextlib.contextmanager
def small_caches(vector_bytes=64, registers=32):
    """A processor on which small matrices already take several blocks."""
    small = target.like_host(vector_bytes, registers, first_cache=2 << 10, core_cache=16 << 10)
    with target.overridden(small):
        forget_programs()
        try:
            yield
        finally:
            forget_programs()


@pytest.mark.parametrize(
    ("vector_bytes", "registers", "dtype"),
    [(64, 32, np.float32), (32, 16, np.float64), (16, 32, np.float32), (16, 16, np.float64)],
)
def test_products_are_exact_at_every_edge(vector_bytes, registers, dtype):
    rng = np.random.default_rng(0)
    tiny, small, medium, large = (4, 16), (16, 64), (64, 256), (256, 400)
    with small_caches(vector_bytes, registers):
        for ranges in [(tiny, large, medium), (medium, medium, medium), (medium, tiny, small)]:
            for _ in range(12):
                m, n, k = (int(rng.integers(*bounds)) for bounds in ranges)
                x, y = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1)
                np.testing.assert_array_equal(tf.matmul(x, y), x @ y)
                np.testing.assert_array_equal(tf.matmul(x.T, y, transpose_a=True), x @ y)
                np.testing.assert_array_equal(tf.matmul(x, y.T, transpose_b=True), x @ y)


def test_a_narrow_result_leaves_its_neighbours_alone():
    """Each head's rows end inside a vector, where those of the next head begin."""
    x, y = integers(3, 20, 300), integers(3, 300, 21)
    with small_caches():
        got = tf.function(lambda x, y: tf.einsum("hik,hkj->ihj", x, y))(x, y)
    np.testing.assert_array_equal(got, (x @ y).transpose(1, 0, 2))


@pytest.mark.parametrize(("vector_bytes", "registers"), [(64, 32), (32, 16)])
def test_the_gradient_of_a_depthwise_filter_is_exact(vector_bytes, registers):
    with small_caches(vector_bytes, registers):
        for batch, side, channels in [(4, 9, 17), (5, 10, 32), (7, 11, 63), (4, 20, 150)]:
            x, dy = (
                integers(batch, side + 1, side + 4, channels),
                integers(batch, side, side, channels),
            )
            filters = tf.zeros([2, 5, channels, 1])
            with tf.GradientTape() as tape:
                tape.watch(filters)
                y = tf.nn.depthwise_conv2d(x, filters, [1, 1, 1, 1], "VALID")
            seen = np.lib.stride_tricks.sliding_window_view(x, (2, 5), (1, 2))
            want = np.einsum("bhwcij,bhwc->ijc", seen, dy)
            np.testing.assert_array_equal(tape.gradient(y, filters, tf.constant(dy))[..., 0], want)


def test_vectors_along_a_shared_axis_allow_other_batch_axes():
    x, y = integers(3, 5, 70, 37), integers(3, 70, 37)
    got = tf.einsum("bkc,bikc->bic", y, x)
    np.testing.assert_array_equal(got, np.einsum("bkc,bikc->bic", y, x))
    x, y = integers(7, 9, 37), integers(9, 11, 37)
    np.testing.assert_array_equal(tf.einsum("bif,iof->bof", x, y), np.einsum("bif,iof->bof", x, y))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize(("rows", "transposed"), [(5, False), (40, False), (5, True)])
def test_16_bit_weights_get_no_wide_copy(dtype, rows, transposed):
    x, stored = integers(rows, 130), tf.cast(integers(2, 130, 277) / 8, dtype)
    want = x @ to_numpy(stored)[1].astype(np.float32)
    stored = tf.transpose(stored, [0, 2, 1]) if transposed else stored

    @tf.function(autograph=False)
    def product(x, stored):
        return tf.matmul(x, tf.cast(stored[1], tf.float32), transpose_b=transposed)

    with small_caches(), tf.profiler.Profile() as profile:
        np.testing.assert_array_equal(product(x, stored), want)
    assert [row.kernel.name.split()[0] for row in profile.rows()] == ["contract"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_few_rows_times_a_transposed_weight(dtype):
    """The weight is read in place, so blocks of the result come out transposed."""
    with small_caches():
        for m, n, k in [(64, 700, 40), (37, 333, 1500), (9, 130, 801)]:
            x, w = integers(m, k, dtype=dtype), integers(n, k, dtype=dtype)
            np.testing.assert_array_equal(tf.matmul(x, w, transpose_b=True), x @ w.T)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.int32, tf.bfloat16])
@pytest.mark.parametrize("spec", ["km,kn->mn", "mk,nk->nm", "kam,kn->mna"])
def test_a_long_sum_into_a_small_result_is_exact(spec, dtype):
    """The sum is cut into parts, of which the last is shorter."""
    labels = spec.split("->")[0].split(",")
    product = functools.partial(tf.einsum, spec)
    for m, n, k in [(64, 64, 819), (9, 33, 20_011), (100, 70, 4098)]:
        sizes = {"a": 2, "m": m, "n": n, "k": k}
        x, y = (integers(*map(sizes.get, axes), seed=i) for i, axes in enumerate(labels))
        want = np.einsum(spec, x, y, optimize=True).astype(dtype.as_numpy_dtype)
        for run in (product, tf.function(product)):
            np.testing.assert_array_equal(to_numpy(run(tf.cast(x, dtype), tf.cast(y, dtype))), want)


def test_long_sums_that_are_joined_leave_each_other_alone():
    x, y, z = integers(3000, 40), integers(3000, 50), integers(3000, 30)

    @tf.function
    def joined(x, y, z):
        return tf.concat([tf.matmul(x, v, transpose_a=True) for v in (y, z)], 1)

    np.testing.assert_array_equal(joined(x, y, z), np.hstack([x.T @ y, x.T @ z]))


def bfloat16(*shape):
    return tf.cast(integers(*shape), tf.bfloat16)


def assert_rounded_once(got, exact):
    np.testing.assert_array_equal(to_numpy(got), exact.astype(tf.bfloat16.as_numpy_dtype))


@pytest.mark.parametrize("spec", ["mk,kn", "mk,nk", "km,kn", "km,nk"])
@pytest.mark.parametrize("wrap", [tf.function, lambda f: f], ids=["traced", "eager"])
def test_bfloat16_products_in_every_layout(spec, wrap):
    """On some processors these take the summed axis in pairs, which may be cut or out of line."""
    left, right = spec.split(",")
    product = wrap(lambda x, y, cut: tf.einsum(spec + "->mn", x[cut:, cut:], y[cut:, cut:]))
    with small_caches():
        for m, n, k, cut in [
            (40, 130, 64, 0),
            (7, 333, 1101, 0),
            (210, 70, 902, 2),
            (33, 65, 50, 1),
        ]:
            sizes = {"m": m + cut, "n": n + cut, "k": k + cut}
            x, y = (bfloat16(*map(sizes.get, labels)) for labels in (left, right))
            wide = (to_numpy(v).astype(float)[cut:, cut:] for v in (x, y))
            assert_rounded_once(product(x, y, cut), np.einsum(spec + "->mn", *wide))


@pytest.mark.parametrize("channels", [3, 8])
def test_a_bfloat16_convolution_and_its_filter_gradient(channels):
    def both(x, filters):
        with tf.GradientTape() as tape:
            tape.watch(filters)
            y = tf.nn.conv2d(x, filters, 1, "SAME")
        return y, tape.gradient(y, filters)

    operands = bfloat16(3, 9, 11, channels), bfloat16(3, 3, channels, 40)
    exact = both(*(tf.cast(x, tf.float64) for x in operands))
    for got, want in zip(tf.function(both)(*operands), exact, strict=True):
        assert_rounded_once(got, want.numpy())


def test_a_wide_copy_stays_if_something_else_reads_it():
    x, stored = integers(5, 130), integers(130, 277, dtype=np.float16)

    @tf.function(autograph=False)
    def product(x, stored):
        wide = tf.cast(stored, tf.float32)
        return x @ wide, wide

    with small_caches():
        y, wide = product(x, stored)
    np.testing.assert_array_equal(y, x @ stored.astype(np.float32))
    np.testing.assert_array_equal(wide, stored)


def test_eager_16_bit_products_are_exact_at_any_size():
    with small_caches():
        for m, n, k in [(5, 256, 64), (9, 333, 101), (15, 1001, 255)]:
            x, y = integers(m, k, dtype=np.float16), integers(k, n, dtype=np.float16)
            want = x.astype(np.float32) @ y.astype(np.float32)
            np.testing.assert_array_equal(tf.matmul(x, y), want)


@pytest.mark.parametrize("looped", [True, False])
@pytest.mark.parametrize("transposed", [True, False])
def test_a_weight_that_many_products_read_is_packed_once(looped, transposed):
    xs, weight = integers(8, 7, 50), integers(50, 192)

    @tf.function(autograph=False)
    def total(xs, weight):
        def step(state, x):
            return tf.maximum(state, tf.matmul(x, weight, transpose_b=transposed))

        start = tf.zeros([7, 192])
        return (
            tf.foldl(step, xs, start) if looped else functools.reduce(step, tf.unstack(xs), start)
        )

    with small_caches(), tf.profiler.Profile() as profile:
        got = total(xs, weight.T if transposed else weight)
    np.testing.assert_array_equal(got, (xs @ weight).max(0, initial=0))
    copies = [
        r for r in profile.rows() if r.kernel.bytes == 2 * weight.nbytes and not r.kernel.flops
    ]
    assert copies and all(row.calls == 1 for row in copies)


def test_a_long_sum_by_lane_keeps_its_digits():
    x, y = tf.fill([4, 200_001, 16], 0.1), tf.ones([200_001, 16])
    total = tf.einsum("ikc,kc->ic", x, y)
    np.testing.assert_allclose(total, 200_001 * float(np.float32(0.1)), rtol=2e-5)
