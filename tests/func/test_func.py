"""tapeflow.func, against closed forms and plain loops."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import func
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.dispatch.tracing import trace_function

RNG = np.random.default_rng(0)
A, X, V = RNG.normal(size=(2, 3)), RNG.normal(size=3), RNG.normal(size=3)
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


def close(actual, expected):
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), 1e-9, 1e-12, strict=True)


def layer(x):
    return tf.sin(tf.linalg.matvec(A, x))


JACOBIAN = np.cos(A @ X)[:, None] * A
HESSIAN = -np.sin(A @ X)[:, None, None] * A[:, :, None] * A[:, None, :]


class Net(tf.Module):
    def __init__(self):
        self.w, self.v = tf.Variable(A), tf.Variable(V[:2])
        self.calls = tf.Variable(0, trainable=False)

    def __call__(self, x, scale=1.0):
        return scale * tf.reduce_sum(self.v * tf.tanh(tf.linalg.matvec(self.w, x)))


def net_gradient(x):
    """In the order of `trainable_variables`, which goes by name."""
    h = np.tanh(A @ x)
    return [h, np.outer(V[:2] * (1 - h * h), x)]


class TestDerivatives:
    @both_ways
    def test_argnums_nests_and_aux(self, wrap):
        def f(p, n, x):
            return tf.reduce_sum(p["a"] * x * x) * n, {"x": x}

        p = {"a": V, "unused": [X]}
        (value, aux), (dx, dp) = wrap(func.value_and_grad(f, (-1, 0), True))(p, 2, X)
        close([value, aux, dx], [2 * V @ X**2, {"x": X}, 4 * V * X])
        close(dp, {"a": 2 * X * X, "unused": [np.zeros(3)]})
        close(wrap(func.grad(f, 2, has_aux=True))(p, 2, X), (4 * V * X, {"x": X}))

    def test_only_the_argument_counts_and_tapes_see_the_rest(self):
        x = tf.constant(3.0, tf.float64)
        with tf.GradientTape() as tape:
            tape.watch(x)
            slope = func.grad(lambda y: x * y * y)(x)
        close([slope, tape.gradient(slope, x)], [18.0, 12.0])

    def test_modules_and_variables(self):
        net = Net()
        close(func.grad(lambda net: net(X))(net), net_gradient(X))
        close(func.grad(lambda _: net(X))(net.w), net_gradient(X)[1])
        close(func.jacfwd(lambda net: net(X))(net), net_gradient(X))

    @both_ways
    def test_products(self, wrap):
        close(wrap(lambda x: func.jvp(layer, (x,), (V,)))(X), (np.sin(A @ X), JACOBIAN @ V))
        close(wrap(lambda x: func.vjp(layer, x)[1](V[:2]))(X), (V[:2] @ JACOBIAN,))
        close(wrap(lambda x: func.hvp(lambda x: layer(x)[0], (x,), (V,)))(X), HESSIAN[0] @ V)

    @pytest.mark.parametrize("jacobian", [func.jacfwd, func.jacrev])
    def test_jacobians_nest_inputs_inside_outputs(self, jacobian):
        def f(x, s):
            return {"y": layer(x) * s, "c": tf.ones([1], tf.float64)}, s

        found, aux = jacobian(f, (0, 1), True, chunk_size=2)(X, np.float64(2))
        expected = {"y": (2 * JACOBIAN, np.sin(A @ X)), "c": (np.zeros((1, 3)), np.zeros(1))}
        close([found, aux], [expected, 2.0])

    def test_every_column_of_jacfwd_sees_the_same_draw(self):
        def f(x):
            noise = tf.random.normal([], dtype=tf.float64)
            return tf.reduce_sum(x) * noise, noise

        slopes, noise = func.jacfwd(f, has_aux=True)(X)
        close(slopes, np.full(3, noise))

    def test_hessian_also_of_unknown_sizes(self):
        close(func.hessian(layer)(X), HESSIAN)
        spec = [tf.TensorSpec([None], tf.float64)]
        close(tf.function(func.hessian(layer), input_signature=spec)(X), HESSIAN)

    @pytest.mark.parametrize(
        ("call", "error", "message"),
        [
            (lambda: func.grad(layer)(X), ValueError, "real scalar"),
            (lambda: func.grad(lambda x: (x, x))(1.0), TypeError, "has_aux"),
            (lambda: func.grad(tf.sin, has_aux=True)(1.0), TypeError, "pair"),
            (lambda: func.grad(tf.sin, 1)(1.0), TypeError, "argnums"),
            (lambda: func.grad(tf.sin)({"a": [1.0, 2]}), TypeError, r"\['a', 1\].*int32"),
            (lambda: func.jvp(tf.sin, ({"a": [X]},), ({"a": [X, X]},)), ValueError, r"\[0, 'a'\]"),
            (lambda: func.jvp(tf.sin, (X,), (A,)), ValueError, r"path \[0\].*\[2, 3\]"),
            (lambda: func.vjp(layer, X)[1]({"y": X}), ValueError, "cotangents"),
            (lambda: func.vmap(tf.add)(X, A), ValueError, "differ in size"),
            (lambda: func.vmap(tf.add, ({"a": 0}, 0))({"b": X}, X), ValueError, r"path \[0\]"),
            (lambda: func.vmap(tf.sin, None)(X), ValueError, "at least one"),
            (lambda: func.vmap(tf.sin, 0, None)(X), tf.errors.OpError, "out_axes is None"),
            (lambda: func.functional_call(Net(), {"u": X}, X), ValueError, "no variable at 'u'"),
            (lambda: func.functional_call(Net(), [X, A], X), ValueError, r"path \[0\]"),
            (lambda: func.ravel([X])[1](A), ValueError, "vector of 3"),
        ],
    )
    def test_mistakes(self, call, error, message):
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_vmap_axes(chunk_size):
    def f(pair, scale, shift=0):
        return {"y": pair[0] * pair[1] * scale + shift, "fixed": tf.identity(scale)}

    mapped = func.vmap(f, ((1, 0), None), {"y": -1, "fixed": None}, chunk_size)
    close(mapped((A, X), V[:2], shift=1), {"y": A * X * V[:2, None] + 1, "fixed": V[:2]})


def test_ravel_restores_shapes_and_dtypes():
    vector, unravel = func.ravel({"b": np.float32([1, 2]), "a": A})
    close(vector, np.r_[A.ravel(), 1, 2])
    close(unravel(2 * vector), {"b": np.float32([2, 4]), "a": 2 * A})


@both_ways
def test_functional_call_leaves_the_weights_alone(wrap):
    class Counting(Net):
        def __call__(self, x, scale):
            self.calls.assign_add(1)
            return super().__call__(x, scale)

    net = Counting()
    net.w.assign(np.zeros((2, 3)))
    for weights in ([V[:2], A], {"w": A}):
        slope = func.grad(lambda w: func.functional_call(net, w, X, {"scale": 2.0}))
        close(tf.nest.flatten(wrap(slope)(weights))[-1], 2 * net_gradient(X)[1])
    close(func.functional_call(net, {net.w.ref(): A}, (X, 1.0)), np.tanh(A @ X) @ V[:2])
    assert not net.w.numpy().any() and net.calls.numpy() == 3


def looped(x):
    def step(i, y):
        return i + 1, tf.cond(i < 1, lambda: y * x, lambda: tf.sin(y))

    return tf.while_loop(lambda i, y: i < 3, step, (0, x))[1]


@tf.custom_gradient
def ruled(x):
    return tf.stop_gradient(x**3), lambda upstream: 3 * upstream * x * x


class TestLaplacian:
    @pytest.mark.parametrize(
        "f",
        [
            lambda x: tf.reduce_sum(tf.tanh(layer(x)) * layer(x * x)),
            lambda x: tf.nn.softmax(x[:, None] * x) @ tf.exp(x)[:, None] / tf.norm(x),
            lambda x: tf.linalg.slogdet(tf.sin(x[:, None] * V + A[0] * x))[1],
            lambda x: tf.reduce_sum(3 * x),
            lambda x: tf.reduce_sum(tf.boolean_mask(x, x > 0) ** 3),
            looped,
            ruled,
        ],
    )
    def test_is_the_trace_of_the_hessian(self, f):
        close(func.laplacian(f)(X), np.trace(func.hessian(f)(X), axis1=-2, axis2=-1))

    def test_full_output_for_several_arguments(self):
        value, slopes, total = func.laplacian(
            lambda x, s, unused: layer(x) * s**2, (0, 1, 2), full_output=True
        )(X, np.float64(3), V)
        y = np.sin(A @ X)
        close([value, total], [9 * y, 9 * np.trace(HESSIAN, axis1=1, axis2=2) + 2 * y])
        close(slopes, (9 * JACOBIAN, 6 * y, np.zeros((2, 3))))

    @pytest.mark.parametrize("shape", [[2, 3], [None, None]])
    def test_is_vectorizable_and_differentiable(self, shape):
        s = tf.Variable(np.float64(0.5))
        laplacians = func.vmap(func.laplacian(lambda x: tf.exp(s * tf.reduce_sum(x))))
        with tf.GradientTape() as tape:
            y = tf.function(laplacians, input_signature=[tf.TensorSpec(shape, tf.float64)])(A)
        t = A.sum(1)
        close(y, 0.75 * np.exp(t / 2))
        close(tape.gradient(y, s), np.sum((3 + 0.75 * t) * np.exp(t / 2)))


class TestPerExample:
    BATCH = RNG.normal(size=(5, 3))
    EACH = [np.stack(parts) for parts in zip(*map(net_gradient, BATCH), strict=True)]
    NORMS = np.sqrt((EACH[0] ** 2).sum(1) + (EACH[1] ** 2).sum((1, 2)))

    @staticmethod
    def loss(net, x):
        return net(x)

    def test_gradients_norms_and_variance(self):
        net = Net()
        close(func.per_example_gradients(self.loss, net, self.BATCH), self.EACH)
        close(func.per_example_norms(self.loss, net, self.BATCH), self.NORMS)
        close(func.per_example_variance(self.loss, net, self.BATCH), [g.var(0) for g in self.EACH])

    @both_ways
    def test_clipping_and_noise(self, wrap):
        net, limit = Net(), float(np.median(self.NORMS))
        sums = [np.tensordot(np.minimum(1, limit / self.NORMS), g, 1) for g in self.EACH]
        clipped = wrap(func.clipped_gradient)
        close(clipped(self.loss, net, self.BATCH, limit), [s / 5 for s in sums])
        ours, same = (tf.random.Generator.from_seed(1) for _ in range(2))
        noisy = [(s + 2 * limit * same.normal(s.shape, dtype=tf.float64)) / 8 for s in sums]
        close(clipped(self.loss, net, self.BATCH, limit, 2.0, ours, batch_size=8), noisy)

    def test_clipping_stores_no_gradient_of_a_kernel_or_table_for_each_example(self):
        rng = np.random.default_rng(1)
        params = [rng.normal(size=(200, 24)), rng.normal(size=(24, 64))]
        tokens = rng.integers(0, 4, (32, 3))  # With repeats, within examples and across them.

        def loss(params, tokens):
            rows = tf.reduce_sum(tf.sin(tf.gather(params[0], tokens)), 0, keepdims=True)
            return tf.reduce_sum(tf.sin(rows @ params[1]))

        def clipped():
            return func.clipped_gradient(loss, params, tokens, 1.0)

        each = [[g.numpy() for g in func.grad(loss)(params, row)] for row in tokens]
        scales = [1 / max(1, np.sqrt(sum((g * g).sum() for g in one))) for one in each]
        close(clipped(), [np.tensordot(scales, gs, 1) / 32 for gs in zip(*each, strict=True)])
        nodes = optimize(trace_function(clipped, []).graph).nodes
        assert max(node.output.type.size for node in nodes) < 32 * 24 * 64

    def test_mistakes(self):
        with pytest.raises(ValueError, match="generator"):
            func.clipped_gradient(self.loss, Net(), self.BATCH, 1.0, 1.0)
        with pytest.raises(ValueError, match="max_norm"):
            func.clipped_gradient(self.loss, Net(), self.BATCH, 0.0)


class TestCheckGradients:
    def test_accepts_what_is_right(self):
        func.check_gradients(lambda p, n: ruled(p["x"]) * n, ({"x": X}, 2), order=3)
        func.check_gradients(lambda net, x: net(x), (Net(), X), order=1)
        func.check_gradients(tf.exp, [np.float32([0.5, 1])])
        func.check_gradients(tf.square, [X + 1j * V], order=1)

    def test_names_the_argument_and_order_that_are_wrong(self):
        @tf.custom_gradient
        def product(x, y):
            return x * y, lambda upstream: (upstream * y, 1.001 * upstream * x)

        @tf.custom_gradient
        def square(x):
            return x * x, lambda upstream: 2 * upstream * tf.stop_gradient(x)

        with pytest.raises(AssertionError, match=r"order 1 in args\[1\], by reverse mode"):
            func.check_gradients(product, (X, V))
        func.check_gradients(square, [X], order=1)
        with pytest.raises(AssertionError, match="order 2 .* forward over forward"):
            func.check_gradients(square, [X], modes=["forward"])


def test_the_clipped_gradient_of_an_empty_batch_is_zero():
    found = tf.func.clipped_gradient(
        lambda w, x: tf.reduce_sum(w * x), np.ones(3), np.ones([0, 3]), 1.0
    )
    np.testing.assert_array_equal(found, np.zeros(3))
