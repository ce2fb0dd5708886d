"""The empirical neural tangent kernel of an MLP, two ways, and kernel regression with it."""

import itertools

import numpy as np
from sklearn.datasets import load_digits

CLASSES, WIDTH, N_TRAIN, N_TEST = 3, 48, 24, 9


def run(tf):
    rng = np.random.default_rng(2)
    digits = load_digits(n_class=CLASSES)
    data = tf.cast(digits.data / 8.0 - 0.6, tf.float32)
    x_train, x_test = data[:N_TRAIN], data[-N_TEST:]
    y_train = tf.one_hot(digits.target[:N_TRAIN], CLASSES) - 1.0 / CLASSES

    class Net(tf.Module):
        """Unit-variance weights; the width scaling lives in the forward pass."""

        def __init__(self, sizes):
            super().__init__()
            self.weights = [
                tf.Variable(rng.normal(size=s).astype(np.float32))
                for s in itertools.pairwise(sizes)
            ]
            self.biases = [tf.Variable(rng.normal(size=n).astype(np.float32)) for n in sizes[1:]]

        def __call__(self, x):
            for activation, w, b in zip(
                (tf.nn.relu, tf.math.erf, tf.identity), self.weights, self.biases, strict=True
            ):
                x = activation(x @ w * (2.0 / w.shape[0]) ** 0.5 + 0.1 * b)
            return x

    net = Net([64, WIDTH, WIDTH, CLASSES])
    params = net.trainable_variables

    @tf.function
    def jacobian(x):
        with tf.GradientTape() as tape:
            out = net(x)
        blocks = tape.jacobian(out, params)
        return tf.concat([tf.reshape(j, [x.shape[0], CLASSES, -1]) for j in blocks], axis=-1)

    def kernel(x1, x2):
        return tf.einsum("iap,jbp->iajb", jacobian(x1), jacobian(x2))

    @tf.function
    def kernel_times(x1, x2, v):
        """K(x1, x2) v without K: pull v back to the parameters, then push it forward."""
        with tf.GradientTape() as tape:
            out2 = net(x2)
        tangents = tape.gradient(out2, params, output_gradients=v)
        with tf.autodiff.ForwardAccumulator(params, tangents) as acc:
            out1 = net(x1)
        return acc.jvp(out1)

    size = N_TRAIN * CLASSES
    k_train, k_test = kernel(x_train, x_train), kernel(x_test, x_train)
    gram = tf.reshape(k_train, [size, size])
    traced = tf.linalg.trace(tf.transpose(k_train, [0, 2, 1, 3])) / CLASSES
    error = tf.reshape(y_train - net(x_train), [size, 1])
    alpha = tf.reshape(tf.linalg.solve(gram + 0.1 * tf.eye(size), error), [N_TRAIN, CLASSES])

    # Gradient flow on the linearised network, in closed form.
    spectrum, basis = tf.linalg.eigh(gram)
    modes = tf.matmul(basis, error, transpose_a=True)[:, 0]
    times = tf.constant([0.0, 0.1, 1.0, 5.0])
    flow_loss = 0.5 * tf.reduce_sum((tf.exp(-times[:, None] * spectrum) * modes) ** 2, axis=1)

    # The slope of kernel-target alignment in the weights differentiates through the Jacobian.
    with tf.GradientTape() as tape:
        y = y_train[:6]
        k = kernel(x_train[:6], x_train[:6])
        alignment = tf.einsum("ia,iajb,jb->", y, k, y) / (tf.norm(k) * tf.reduce_sum(y * y))
    alignment_gradient = tape.gradient(alignment, net.weights[-1])

    return {
        "traced_kernel": traced.numpy(),
        "test_kernel": k_test.numpy(),
        "spectrum": spectrum[::-1].numpy(),
        "prediction": (net(x_test) + tf.tensordot(k_test, alpha, axes=2)).numpy(),
        "prediction_matrix_free": (net(x_test) + kernel_times(x_test, x_train, alpha)).numpy(),
        "flow_loss": flow_loss.numpy(),
        "alignment": alignment.numpy(),
        "alignment_gradient": alignment_gradient.numpy(),
    }
