"""Special functions in kernels, against SciPy in double precision."""

import numpy as np
import pytest
import scipy.special

import tapeflow as tf

pytestmark = pytest.mark.usefixtures("forbid_references")

EDGES = [0, 1, 2, 0.5, -0.5, -1, -2, 1.4616321, np.inf, -np.inf, np.nan]


def arguments(dtype):
    rng = np.random.default_rng(0)
    near_one = 1 - np.exp(rng.uniform(-16, 0, 1000))
    spread = [
        rng.uniform(-1, 2, 2000),
        rng.uniform(-20, 20, 2000),
        np.exp(rng.uniform(-102, 88, 2000)),
    ]
    return np.concatenate([EDGES, near_one, 2 * near_one, *spread]).astype(dtype)


def assert_within(roundings, got, want):
    info = np.finfo(got.dtype)
    with np.errstate(over="ignore"):
        rounded = want.astype(got.dtype)
    np.testing.assert_allclose(
        got, rounded, rtol=roundings * info.eps, atol=info.smallest_subnormal
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["digamma", "erfinv", "erfcinv", "ndtri", "bessel_i1e"])
def test_a_function_is_within_a_rounding(name, dtype):
    x, exact = arguments(dtype), getattr(scipy.special, name.removeprefix("bessel_"))
    assert_within(1, getattr(tf.math, name)(x).numpy(), exact(x.astype(np.float64)))


def test_lgamma_keeps_its_digits_beside_its_roots():
    x = np.abs(arguments(np.float32))
    assert_within(2, tf.math.lgamma(x).numpy(), scipy.special.gammaln(x.astype(np.float64)))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_polygamma_of_a_constant_order(order):
    x = arguments(np.float64)
    got = tf.function(lambda x: tf.math.polygamma(np.float64(order), x))(x).numpy()
    want, negative = scipy.special.polygamma(order, x), x < 0
    assert_within(12, got[~negative], want[~negative])
    np.testing.assert_allclose(got[negative], want[negative], rtol=1e-12, atol=1e-12)


def test_powers_are_within_a_rounding_and_exact_where_they_can_be():
    x = np.append(arguments(np.float32)[::20], [*EDGES, -0.0]).astype(np.float32)[:, None]
    y = np.array([*EDGES, 3, -3, 7.3, 40, 1e-45, 2**24 + 2, 2**23 + 1], np.float32)
    with np.errstate(all="ignore"):
        want = x.astype(np.float64) ** y
    got = tf.pow(x, y).numpy()
    assert_within(1, got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
    assert tf.pow([3.0, 10.0, 49.0], [15.0, 7.0, 0.5]).numpy().tolist() == [3**15, 1e7, 7]
