"""Run under mpiexec: the ranks share the batches of an operator, and the blocks of a kernel."""

import numpy as np

import tapeflow as tf

x, traced = np.random.default_rng(0).normal(size=(6, 2)), set()


def loss(w, batch):
    traced.add(len(batch))
    return tf.reduce_mean((batch @ w) ** 2) / 2


hessian = tf.curvature.Hessian(loss, np.ones((2, 1)), [x[:4], x[4:]])
traced.clear()
np.testing.assert_allclose(hessian @ x[0], x.T @ x @ x[0] / 6)
assert traced == {[4, 2][tf.distribute.rank()]}
for rows in (1, 5):
    kernel = tf.curvature.ntk(lambda w, x: (x @ w)[:, 0], np.ones((2, 1)), x[:rows], x, 3)
    np.testing.assert_allclose(kernel, x[:rows] @ x.T)
