"""Curvature's solvers on spectra with clusters, zeros and extreme scales, against dense solvers."""

import functools

import numpy as np

import tapeflow as tf
from tapeflow import curvature

SIZES = (6, 24, 60, 150)
KEYS = {"LA": np.negative, "SA": np.positive, "LM": lambda values: -abs(values)}


@functools.cache
def _operator(size, dtype):
    """A variable, and the Hessian that equals it. Sharing them saves compiling in every trial."""
    matrix = tf.Variable(np.zeros((size, size), dtype))

    def loss(w, _):
        return tf.reduce_sum(w * tf.linalg.matvec(matrix, w)) / 2

    return matrix, curvature.Hessian(loss, np.zeros(size, dtype), [np.zeros(1)], progress=False)


def spectrum(random, size):
    """Eigenvalues of magnitude up to about 1."""
    values = [
        lambda: random.uniform(0.1, 1, size),
        lambda: random.normal(size=size) / 3,
        lambda: np.logspace(-random.uniform(1, 12), 0, size),
        lambda: random.choice(random.uniform(-0.2, 1, random.integers(1, 6)), size),
        lambda: 1 / np.arange(1.0, size + 1),
    ][random.integers(5)]()
    values = np.sort(values)
    for _ in range(random.integers(4)):
        count = random.integers(1, min(size, 12))
        start = random.choice([0, size - count, random.integers(size - count)])
        width = random.choice([0, 0, 10 ** -random.uniform(1, 12)])
        center = random.choice([values[start], values[start + count - 1], 0])
        values[start : start + count] = center + width * random.uniform(size=count)
    if random.random() < 0.15:
        values[random.random(size) < 0.8] = 0
    if random.random() < 0.1:
        values[0] = -values[-1]
    return values * random.choice([1, 1, -1])


def check_eigh(random, operator, dense, dtype):
    eps, size = np.finfo(dtype).eps, len(dense)
    k, which = int(random.integers(1, min(size, 10) + 1)), str(random.choice(list(KEYS)))
    tol = float(random.choice([np.sqrt(eps), np.sqrt(eps), 1e-2]))
    values, vectors = (np.asarray(x, np.float64) for x in operator.eigh(k, which, tol))
    exact = np.linalg.eigvalsh(dense)
    expected, norm = np.sort(KEYS[which](exact))[:k], np.abs(exact).max()
    label = f"eigh({k}, {which!r}, {tol})"
    errors = np.abs(KEYS[which](values) - expected)
    assert (errors <= 2 * tol * np.abs(expected) + 50 * eps * norm).all(), (label, values, expected)
    residuals = np.linalg.norm(dense @ vectors - vectors * values, axis=0)
    assert (residuals <= tol * np.abs(values) + eps ** (2 / 3) * norm).all(), (label, residuals)
    assert np.abs(vectors.T @ vectors - np.eye(k)).max() < 20 * eps, label


def check_solve(random, operator, dense, dtype):
    """The answer must be right. It may be refused only if it is ill-posed or out of range."""
    info, size = np.finfo(dtype), len(dense)
    damping = float(dtype(random.choice([0, 1e-3, 1]) * np.linalg.norm(dense, 2)))
    damped = dense + damping * np.eye(size)
    b = (random.normal(size=(size, 2)) * 10 ** random.uniform(-30, 30, 2)).astype(dtype)
    b = b[:, : random.integers(1, 3)].astype(np.float64)
    label, singular_values = f"solve(damping={damping})", np.linalg.svd(damped)[1]
    try:
        x = np.asarray(operator.solve(b.astype(dtype), damping), np.float64)
    except curvature.ConvergenceError as error:
        if singular_values[-1] > 2e-3 * singular_values[0]:
            peaks = np.abs(np.linalg.solve(damped, b)).max(0)
            assert peaks.max() > info.max / 100 or peaks.min() < info.tiny * 100, (label, error)
        return
    gaps = np.linalg.norm(damped @ x - b, axis=0)
    # The solver can only know a residual to the rounding of its own product.
    rounding = 4 * info.eps * np.linalg.norm((np.abs(dense) @ np.abs(x)) + damping * abs(x), axis=0)
    allowed = np.sqrt(info.eps) * np.linalg.norm(b, axis=0)
    assert (gaps <= allowed + np.minimum(rounding, allowed)).all(), (label, gaps / allowed)


def check_summaries(operator, dense, dtype):
    eps, size, exact = np.finfo(dtype).eps, len(dense), np.linalg.eigvalsh(dense)
    slack = 10 * size * eps * np.abs(exact).max()
    assert abs(float(operator.trace()) - exact.sum()) <= slack, "trace"
    value, error = map(float, operator.trace(samples=64))
    deviation = np.sqrt(2 * np.sum((dense - np.diag(np.diag(dense))) ** 2) / 64)
    assert abs(value - exact.sum()) <= 6 * deviation + slack, "estimated trace"
    assert deviation / 4 - slack <= error <= 4 * deviation + slack, "standard error"
    density = operator.density(steps=12, samples=1)
    assert exact[0] - slack <= density.nodes[0] and density.nodes[-1] <= exact[-1] + slack, "nodes"
    assert abs(density.weights.sum() - 1) < 1e-9, "weights"


def trial(seed):
    random = np.random.default_rng(seed)
    size, dtype = int(random.choice(SIZES)), (np.float32, np.float64)[random.integers(2)]
    scale = random.choice([1, 1e-30, 1e30, 10 ** random.uniform(-30, 30)])
    values, rotated = spectrum(random, size) * scale, random.random() < 0.7
    basis = np.linalg.qr(random.normal(size=(size, size)))[0] if rotated else np.eye(size)
    dense = (basis * values) @ basis.T
    dense = ((dense + dense.T) / 2).astype(dtype).astype(np.float64)
    matrix, operator = _operator(size, dtype)
    matrix.assign(dense.astype(dtype))
    try:
        check_eigh(random, operator, dense, dtype)
        check_solve(random, operator, dense, dtype)
        check_summaries(operator, dense, dtype)
    except (AssertionError, curvature.ConvergenceError, FloatingPointError) as error:
        inputs = f"seed {seed}: {dtype.__name__}[{size}, {size}] of scale {scale:.3g}"
        raise AssertionError(f"{inputs}, rotated={rotated}: {error!r}") from error
