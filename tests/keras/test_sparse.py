"""Sparse tensors in Keras's ops and models, against the same calls on NumPy's dense arrays."""

import numpy as np
import pytest
import scipy.sparse

import tapeflow as tf
from tapeflow import keras

ops = keras.ops
X = np.array([[0, 1.5, 0], [-2, 0, 0.5]], np.float32)
Y = np.array([[3, -1, 0], [0, 0, 0.5]], np.float32)
CLASSES = np.array([[2, 0, 2], [1, 1, 1]], np.int32)


@pytest.mark.parametrize(
    ("call", "expected", "stays_sparse"),
    [
        (lambda x, y: ops.tanh(x), np.tanh(X), True),
        (lambda x, y: ops.exp(x), np.exp(X), False),
        (lambda x, y: ops.cast(x, "int32"), X.astype(int), True),
        (ops.minimum, np.minimum(X, Y), True),
        (lambda x, y: ops.add(x, 1), X + 1, False),
        (lambda x, y: ops.multiply(Y[0], x), Y[0] * X, True),
        (lambda x, y: ops.multiply(ops.expand_dims(x, 1), Y), X[:, None] * Y, False),
        (lambda x, y: ops.matmul(ops.expand_dims(x, 0), Y.T), X[None] @ Y.T, False),
        (lambda x, y: ops.mean(x, 0), X.mean(0), True),
        (lambda x, y: ops.sum(x), X.sum(), False),
        (lambda x, y: ops.squeeze(ops.reshape(ops.transpose(x), (1, -1)), 0), X.T.ravel(), True),
        (lambda x, y: ops.concatenate([x, y], 1), np.hstack([X, Y]), True),
        (lambda x, y: ops.one_hot([2, -1, 3], 3, 0, sparse=True), np.eye(3, k=-2), True),
        (lambda x, y: ops.one_hot(1, 3, sparse=True), [0, 1, 0], True),
        (lambda x, y: ops.multi_hot(CLASSES, 3, sparse=True), [[1, 0, 1], [0, 1, 0]], True),
        (lambda x, y: ops.bincount(CLASSES, Y, sparse=True), [[-1, 0, 3], [0, 0.5, 0]], True),
    ],
)
def test_ops_at_an_unknown_batch_size(call, expected, stays_sparse):
    spec = tf.SparseTensorSpec([None, 3], tf.float32)
    function = tf.function(lambda x, y: call(x, y), [spec, spec], autograph=False)
    result = function(tf.sparse.from_dense(X), tf.sparse.from_dense(Y))
    assert isinstance(result, tf.SparseTensor) == stays_sparse
    np.testing.assert_allclose(ops.convert_to_numpy(result), expected, rtol=1e-6, strict=False)


def test_a_dense_layer_never_makes_its_sparse_input_dense():
    rows = width = 10**6  # The dense input would take 4 TB.
    model = keras.Sequential([keras.Input([width], sparse=True), keras.layers.Dense(1)])
    y = model(tf.SparseTensor([[7, 9]], [2.0], [rows, width]))
    assert y.shape == [rows, 1] and float(y[7, 0]) == 2 * float(model.weights[0][9, 0])


def test_fit_on_a_scipy_matrix_takes_the_step_of_the_dense_formula():
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([3], sparse=True), layer])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(scipy.sparse.csr_matrix(X), Y[:, :1], verbose=0)
    np.testing.assert_allclose(layer.kernel.numpy(), 0.5 * X.T @ Y[:, :1], rtol=1e-6)
