"""Run under mpiexec: the ranks share the batches of an operator, and the blocks of a kernel."""

import numpy as np
import pytest

import tapeflow as tf

x, computed = np.random.default_rng(0).normal(size=(6, 2)), set()


def loss(w, batch):
    tf.numpy_function(lambda rows: computed.add(len(rows)), [batch], [])
    return tf.reduce_mean((batch @ w) ** 2) / 2


hessian = tf.curvature.Hessian(loss, np.ones((2, 1)), [x[:4], x[4:]])
computed.clear()
np.testing.assert_allclose(hessian @ x[0], x.T @ x @ x[0] / 6)
assert computed == {[4, 2][tf.distribute.rank()]}
for rows in (1, 5):
    kernel = tf.curvature.ntk(lambda w, x: (x @ w)[:, 0], np.ones((2, 1)), x[:rows], x, 3)
    np.testing.assert_allclose(kernel, x[:rows] @ x.T)


def trace(scale):
    return tf.curvature.Hessian(lambda w, b: scale * loss(w, b), x[:2, :1], [x[:4], x[4:]]).trace()


np.testing.assert_allclose(tf.func.grad(trace)(np.float64(2)), np.sum(x * x) / 6)

ekfac = tf.curvature.EKFAC(
    lambda w, x: x @ w, lambda y, x: tf.reduce_mean(y * y) / 2, np.ones((2, 1)), [x[:3], x[3:]]
)
slopes = x * x.sum(1, keepdims=True)
scores = slopes[:3] @ np.linalg.solve(x.T @ x / 6, slopes.T)
np.testing.assert_allclose(tf.curvature.influence(ekfac, [x[:3]]), scores)
laplace = tf.curvature.Laplace(ekfac, 2.0)
variances = np.diag(x @ np.linalg.solve(x.T @ x + 2 * np.eye(2), x.T))
np.testing.assert_allclose(laplace.variances([x[:3], x[3:]])[:, 0], variances)
log_volume = np.linalg.slogdet(x.T @ x / 2 + np.eye(2))[1]
evidence = -np.sum(x.sum(1) ** 2) / 2 - 2 - log_volume / 2
np.testing.assert_allclose(laplace.log_marginal_likelihood(), evidence)


class Shuffled:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __iter__(self):
        return iter(np.split(self.random.permutation(x), 2))


hessian = tf.curvature.Hessian(loss, np.ones((2, 1)), Shuffled(0))
np.testing.assert_allclose(hessian @ x[0], x.T @ x @ x[0] / 6)
with pytest.raises(ValueError, match="same seed"):
    tf.curvature.Hessian(loss, np.ones((2, 1)), Shuffled(tf.distribute.rank())) @ x[0]
