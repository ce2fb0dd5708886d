"""Linear algebra at the points that random samples miss."""

import cProfile
import pstats

import numpy as np
import pytest
from support.comparisons import assert_close
from support.derivatives import check_derivatives

import tapeflow as tf

la = tf.linalg


def draw(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def with_values(values, rows=None, complex_=False, symmetric=False):
    """A matrix with the given singular values, or eigenvalues if it is symmetric."""

    def basis(size, seed):
        raw = draw(size, size, seed=seed) + (
            1j * draw(size, size, seed=seed + 9) if complex_ else 0
        )
        return np.linalg.qr(raw).Q[:, : len(values)]

    u, v = basis(rows or len(values), 1), basis(len(values), 1 if symmetric else 2)
    return u * values @ v.conj().T


def check(f, a, order=2):
    # A step opens a gap of its own size between repeated values, which magnifies rounding errors.
    check_derivatives(lambda xs: [f(xs[0])], [np.asarray(a)], order, step=1e-4)


@pytest.mark.parametrize(
    "a",
    [
        np.diag([2.0, 1.0, 0.0]),
        np.ones((3, 3)),
        np.zeros((3, 3)),
        with_values([2, 1, 0, 0], complex_=True),
    ],
    ids=["rank 2", "rank 1", "zero", "complex"],
)
def test_a_singular_determinant_has_three_derivatives(a):
    check(la.det, a, 3)


def polar_factor(a):
    _, u, v = la.svd(a)
    return tf.matmul(u, v, adjoint_b=True)


def top_projector(decompose):
    def projector(a):
        vectors = decompose(a)[1]
        return vectors[:, 1:] @ la.inv(vectors)[1:]

    return projector


def nuclear_norm(a):
    return tf.reduce_sum(la.svd(a, compute_uv=False))


REPEATED = {
    "polar factor": (polar_factor, with_values([2, 2, 0.5])),
    "tall complex polar factor": (polar_factor, with_values([2, 2], 3, complex_=True)),
    "nuclear norm": (nuclear_norm, np.eye(2, 3)),
    "pseudo-inverse": (la.pinv, np.eye(3, 2)),
    "truncated pseudo-inverse": (lambda a: la.pinv(a, 0.1), with_values([2, 2, 0.01])),
    "eigh projector": (top_projector(la.eigh), with_values([1, 3, 3], symmetric=True)),
    "eig projector": (top_projector(la.eig), [[1.0, 1, 2], [0, 3, 0], [0, 0, 3]]),
    "exponential": (la.expm, np.zeros((2, 2))),
    "defective square root": (la.sqrtm, [[2.0, 1], [0, 2]]),
    "logarithm": (la.logm, np.eye(2, dtype=complex)),
}


@pytest.mark.parametrize("name", REPEATED)
def test_smooth_functions_at_repeated_values_have_two_derivatives(name):
    check(*REPEATED[name])


@pytest.mark.parametrize("values", [la.eigvalsh, la.eigvals, lambda a: la.svd(a, compute_uv=False)])
def test_a_symmetric_function_of_repeated_values_has_a_gradient(values):
    check(lambda a: tf.reduce_sum(values(a) ** 3), with_values([2, 2, 1], symmetric=True), 1)


@pytest.mark.parametrize("order", ["euclidean", 1, 1.5, 3, np.inf])
@pytest.mark.parametrize("dtype", [tf.float64, tf.complex128])
def test_a_norm_has_no_slope_at_the_origin(order, dtype):
    x = tf.zeros([3], dtype)
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, x + 1) as accumulator:
        tape.watch(x)
        y = tf.norm(x, order)
    zeros = np.zeros(3, dtype.as_numpy_dtype)
    assert_close([tape.gradient(y, x), accumulator.jvp(y)], [zeros, zeros[0]], 0)


def test_the_norm_of_half_precision_does_not_overflow_early():
    assert tf.norm(tf.constant([300, 400], tf.float16)).numpy() == 500


@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "compiled"])
def test_failures_are_the_same_eagerly_and_compiled(run):
    batch = tf.constant([[[4.0, 0], [0, 9]], [[1, 2], [2, 1]], [[1, 0], [0, 1]]])
    expected = [[[2, 0], [0, 3]], [[np.nan, 0], [np.nan, np.nan]], np.eye(2)]
    np.testing.assert_array_equal(run(la.cholesky)(batch), expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        run(la.solve)(tf.ones([2, 2]), tf.ones([2, 1]))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("f", [la.svd, la.eigh, la.eig, la.expm, la.sqrtm, la.logm, la.pinv])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_result(f, bad):
    batch = np.array([[[2, 0], [0, 1]], [[bad, 1], [1, 1]]], complex)
    good, spoiled = np.asarray(tf.nest.flatten(f(batch))[0])
    assert_close([good], tf.nest.flatten(f(batch[0]))[:1])
    assert np.isnan(spoiled).all()


def test_a_singular_tridiagonal_system_is_nan_unless_perturbed():
    systems = np.array([[[1.0, 1], [1, 1]], [[2, 0], [0, 4]]])
    x = la.tridiagonal_solve(systems, np.ones((2, 2, 1)), "matrix")
    np.testing.assert_array_equal(x[..., 0], [[np.nan, np.nan], [0.5, 0.25]])
    x = la.tridiagonal_solve(systems, np.ones((2, 2, 1)), "matrix", perturb_singular=True)
    assert_close([systems @ x.numpy()], [np.ones((2, 2, 1))])


@pytest.mark.parametrize("n", [1, 4])
def test_the_sides_of_a_tridiagonal_matrix_may_be_short(n):
    main, side, b = 3 + draw(n), draw(n - 1), draw(n)
    dense = np.diag(main) + np.diag(side, 1) + np.diag(2 * side, -1)
    x = la.tridiagonal_solve([side, main, 2 * side], b, "sequence")
    assert_close([x, la.tridiagonal_solve(dense, b, "matrix")], [np.linalg.solve(dense, b)] * 2)


def test_the_vectors_of_a_tridiagonal_matrix_are_those_of_the_dense_one():
    main, above = draw(4).astype(complex), draw(3) + 1j * draw(3, seed=1)
    values, vectors = la.eigh_tridiagonal(main, above, False, "i", (1, 2))
    dense = np.diag(main) + np.diag(above, 1) + np.diag(above.conj(), -1)
    assert_close([values], [np.linalg.eigvalsh(dense)[1:3]])
    assert_close([dense @ vectors.numpy()], [vectors.numpy() * values.numpy()])


@pytest.mark.parametrize("shape", [(0, 2, 2), (3, 0, 0)])
@pytest.mark.parametrize(
    "f", [la.inv, la.cholesky, la.det, la.slogdet, la.lu, la.qr, la.svd, la.eigh, la.eig, la.expm]
)
def test_empty_matrices_and_batches(f, shape):
    x = tf.zeros(shape)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.nest.flatten(f(x))[0]
    # Of each matrix, the first result is a number (1 for no rows), a vector or a matrix.
    rank = {la.det: 1, la.slogdet: 1, la.svd: 2, la.eigh: 2, la.eig: 2}.get(f, 3)
    assert y.shape == shape[:rank] and (y.numpy() == 1).all()
    assert tape.gradient(y, x, unconnected_gradients="zero").shape == shape


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_is_factored_in_single(dtype):
    a = tf.constant([[4, 2], [2, 10]], dtype)
    assert la.cholesky(a).numpy().tolist() == [[2, 0], [1, 3]]
    assert (la.det(a).dtype, float(la.det(a))) == (dtype, 36)


def test_einsum_orders_its_products_by_cost():
    """From left to right, the first product would have 10**10 elements."""
    x = tf.ones([100_000], tf.float64)
    assert float(tf.einsum("i,j,i,j", x, x, x, x)) == 1e10
    with pytest.raises(ValueError, match="no strategy 'fastest'"):
        tf.einsum("i,i,i", x, x, x, optimize="fastest")


BATCHED = {
    **{f.__name__: f for f in (la.inv, la.cholesky, la.det, la.lu, la.qr, la.svd, la.eigh, la.eig)},
    **{f.__name__: f for f in (la.expm, la.sqrtm, la.logm, la.pinv)},
    "cholesky_solve": lambda a: la.cholesky_solve(a, a),
    "tridiagonal_solve": lambda a: la.tridiagonal_solve(a, a, "matrix"),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_costs_no_python_call_for_each_matrix(name):
    count, f = 2000, BATCHED[name]
    batch = tf.constant(np.tile(with_values([3, 2, 1], None, True, True), (count, 1, 1)))
    f(batch)
    with cProfile.Profile() as profile:
        f(batch)
    assert 0 < pstats.Stats(profile).total_calls < count
