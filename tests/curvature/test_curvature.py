"""Curvature operators, against dense matrices that NumPy builds by finite differences."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse.linalg

import tapeflow as tf
from tapeflow import curvature
from tapeflow.curvature import progress

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(7, 4)), RNG.integers(0, 3, 7)
BATCHES = [(X[:5], Y[:5]), (X[5:], Y[5:]), (X[:0], Y[:0])]
PARAMS = {"first": RNG.normal(size=(4, 5)), "second": RNG.normal(size=(5, 3))}
THETA = np.concatenate([PARAMS["first"].ravel(), PARAMS["second"].ravel()])
SIZE = len(THETA)


def model(params, batch):
    return tf.tanh(batch[0] @ params["first"]) @ params["second"]


def cross_entropy(logits, batch):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits))


def loss(params, batch):
    return cross_entropy(model(params, batch), batch)


def logits_at(theta):
    return np.tanh(X @ theta[:20].reshape(4, 5)) @ theta[20:].reshape(5, 3)


def losses_at(theta):
    z = logits_at(theta)
    return np.log(np.exp(z).sum(1)) - z[np.arange(7), Y]


def slopes(f, theta):
    """By a complex step, which is exact to rounding."""
    return np.stack([f(theta + 1e-30j * e).imag * 1e30 for e in np.eye(SIZE)], -1)


@functools.cache
def case(name):
    if name == "fisher":
        g = slopes(losses_at, THETA)
        return curvature.EmpiricalFisher(loss, PARAMS, BATCHES), g.T @ g / 7
    if name == "gauss_newton":
        j, p = slopes(logits_at, THETA), np.exp(logits_at(THETA))
        p /= p.sum(1, keepdims=True)
        inner = p[:, :, None] * (np.eye(3) - p[:, None, :])
        dense = np.einsum("nai,nab,nbj->ij", j, inner, j) / 7
        return curvature.GaussNewton(model, cross_entropy, PARAMS, BATCHES), dense
    steps = [
        [slopes(losses_at, THETA + s * e).mean(0) for e in np.eye(SIZE)] for s in (1e-5, -1e-5)
    ]
    return curvature.Hessian(loss, PARAMS, BATCHES), np.subtract(*steps) / 2e-5


every = pytest.mark.parametrize("name", ["hessian", "gauss_newton", "fisher"])


def close(actual, expected, atol=1e-7):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=atol, strict=True)


@every
def test_matches_the_dense_matrix(name):
    operator, dense = case(name)
    close(operator.dense(), dense)
    close(operator @ THETA, dense @ THETA)
    close(operator.diagonal(), np.diag(dense))
    close(operator.trace(), np.trace(dense))


def test_takes_blocks_nests_and_scipy():
    operator, dense = case("hessian")
    block = np.random.default_rng(1).normal(size=(SIZE, 3))
    close(operator @ block, dense @ block)
    close(block.T @ operator, block.T @ dense)
    close((operator @ PARAMS)["second"], (dense @ THETA)[20:].reshape(5, 3))
    top = scipy.sparse.linalg.eigsh(operator.as_linear_operator(), 1, which="LA")[0]
    close(top, np.linalg.eigvalsh(dense)[-1:])
    with pytest.raises(ValueError, match=f"{SIZE} rows"):
        operator @ THETA[1:]
    with pytest.raises(ValueError, match=r"path \['second'\]"):
        operator @ (PARAMS | {"second": THETA})


@pytest.mark.parametrize(("which", "key"), [("LA", np.negative), ("SA", np.positive)])
@pytest.mark.parametrize("k", [3, SIZE])
def test_eigh(which, key, k):
    operator, dense = case("hessian")
    values, vectors = map(np.asarray, operator.eigh(k, which))
    close(values, np.array(sorted(np.linalg.eigvalsh(dense), key=key)[:k]))
    close(dense @ vectors, vectors * values, atol=1e-6)


def test_solve():
    operator, dense = case("gauss_newton")
    block = np.stack([THETA, 0 * THETA, np.ones(SIZE)], 1)
    expected = np.linalg.solve(dense + 0.1 * np.eye(SIZE), block)
    close(operator.solve(block, damping=0.1, rtol=1e-11), expected)
    close(operator.solve(PARAMS, 0.1, 1e-11)["first"], expected[:20, 0].reshape(4, 5))


def test_solvers_that_stop_short_give_their_residual():
    operator, dense = case("gauss_newton")
    with pytest.raises(curvature.ConvergenceError, match="residual is") as caught:
        operator.solve(THETA, damping=0.1, maxiter=2)
    gap = (dense + 0.1 * np.eye(SIZE)) @ caught.value.result.numpy() - THETA
    close(caught.value.residual, np.linalg.norm(gap) / np.linalg.norm(THETA))
    with pytest.raises(curvature.ConvergenceError, match="residual") as caught:
        case("hessian")[0].eigh(8, tol=1e-15, maxiter=1)
    assert caught.value.residual > 1e-15


def test_estimates_come_with_their_true_standard_error():
    operator, dense = case("hessian")
    variances = (dense**2).sum(1) - np.diag(dense) ** 2
    trace, diagonal = operator.trace(samples=640), operator.diagonal(samples=640)
    np.testing.assert_allclose(trace.standard_error, np.sqrt(2 * variances.sum() / 640), rtol=0.2)
    np.testing.assert_allclose(diagonal.standard_error, np.sqrt(variances / 640), rtol=0.2)
    assert abs(trace.value - np.trace(dense)) < 4 * trace.standard_error
    assert np.all(np.abs(diagonal.value - np.diag(dense)) < 4 * diagonal.standard_error)


def test_the_density_of_a_diagonal_matrix_is_exact():
    figure = pytest.importorskip("matplotlib.figure")
    scales = np.array([[1.0] * 6 + [-2.0] * 3 + [5.0]])
    weights = tf.Variable(np.ones(10))
    operator = curvature.Hessian(lambda w, s: tf.reduce_sum(s * w * w) / 2, weights, [scales])
    density = operator.density(samples=1)
    close([density.nodes, density.weights], np.array([[-2, 1, 5], [0.3, 0.6, 0.1]]))
    points = np.linspace(-3, 6, 2000)
    close(np.trapezoid(density(points), points), 1.0)
    assert density.plot(figure.Figure().subplots()).get_yscale() == "log"


def test_products_follow_variables_and_never_assign_them():
    w, calls = tf.Variable([1.0]), tf.Variable(0)

    def counting(w, x):
        calls.assign_add(1)
        return tf.reduce_mean(x * w**3)

    operator = curvature.Hessian(counting, w, [tf.ones([2, 1])])
    assert float(operator.trace()) == 6
    w.assign([2.0])
    assert float(operator.trace()) == 12 and calls.numpy() == 0


def test_a_callback_in_the_loss_does_not_publish_its_assignments():
    calls = tf.Variable(0)

    def counting(w, x):
        calls.assign_add(1)
        tf.numpy_function(lambda: None, [], [])
        return tf.reduce_mean(x * w**3)

    operator = curvature.Hessian(counting, tf.Variable([1.0]), [tf.ones([2, 1])])

    @tf.function
    def step():
        calls.assign_add(10)
        return operator @ tf.ones([1])

    assert float(operator.trace()) == 6 and float(step()[0]) == 6 and calls.numpy() == 10


def test_what_would_not_be_one_matrix_is_refused():
    with pytest.raises(TypeError, match="one-shot"):
        curvature.Hessian(loss, PARAMS, iter(BATCHES))
    for noise in (lambda: tf.random.normal([], dtype=tf.float64), np.random.default_rng(2).normal):
        with pytest.raises(ValueError, match="random from call to call"):
            curvature.Hessian(lambda p, b, noise=noise: loss(p, b) * noise(), PARAMS, BATCHES)
    with pytest.raises(ValueError, match="one first size"):
        curvature.Hessian(loss, PARAMS, [(X, Y[:2])])
    batches = list(BATCHES)
    operator = curvature.Hessian(loss, PARAMS, batches)
    del batches[:2]
    with pytest.raises(ValueError, match="same data"):
        operator @ THETA


def test_only_long_runs_show_progress(capsys, monkeypatch):
    operator = case("hessian")[0]
    monkeypatch.setattr(progress, "DELAY", 1000)
    operator.trace()
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "DELAY", 0)
    operator.trace()
    assert "Hessian.diagonal" in capsys.readouterr().err


@pytest.mark.parametrize("batch_size", [None, 4])
def test_ntk(batch_size):
    j = slopes(logits_at, THETA)
    kernel = curvature.ntk(model, PARAMS, (X,), (X[:4],), batch_size)
    close(kernel, np.einsum("mai,nbi->mnab", j, j[:4]))


def test_ranks_share_the_work():
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    if not mpiexec or not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs the mpi extra")
    script = os.path.join(os.path.dirname(__file__), "on_ranks.py")
    command = [mpiexec, "-n", "2", sys.executable, script]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("complex_output", [True, False])
def test_the_tangent_kernel_of_a_complex_model_is_hermitian(complex_output):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 2)) + 1j * rng.normal(size=(3, 2))

    def model(params, x):
        y = tf.reduce_sum(params["w"] * x, 1) + tf.cast(params["b"], tf.complex128)
        return y if complex_output else tf.math.real(y)

    params = {"w": tf.constant([1 + 2j, 3j]), "b": tf.constant(0.5, tf.float64)}
    expected = x @ x.conj().T + 1
    kernel = tf.curvature.ntk(model, params, x).numpy()
    np.testing.assert_allclose(kernel, expected if complex_output else expected.real)
