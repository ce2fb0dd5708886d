"""The behaviour that defines tapeflow, spelled as TensorFlow users spell it.

Every test here also passes on TensorFlow 2.22. Select a part with -k:
Eager, OneProgram, Vectorized, HessianVectorProducts, Graphs, CompileScopes, Async.
"""

import numpy as np
import pytest


def draw(seed, *shape):
    return np.random.default_rng(seed).uniform(-1.0, 1.0, size=shape).astype(np.float32)


def check(actual, expected, tolerance=1e-4):
    assert actual is not None, "got None instead of a value"
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)


class TestEager:
    @pytest.mark.parametrize(
        ("value", "dtype"),
        [
            (1.5, "float32"),
            (7, "int32"),
            (True, "bool"),
            ([[2.0]], "float32"),
            (np.ones(2), "float64"),
        ],
    )
    def test_constants_infer_their_dtype(self, tf, value, dtype):
        assert tf.constant(value).dtype == getattr(tf, dtype)

    def test_python_scalars_are_operands_and_results_are_buffers(self, tf):
        assert np.asarray(memoryview(tf.add(40, 2))) == 42
        assert np.asarray(memoryview(tf.constant([[1.0, 2.0]]) + 0.5)).tolist() == [[1.5, 2.5]]

    def test_an_index_may_be_a_literal_a_tensor_or_an_array(self, tf):
        x = tf.constant([5.0, 6.0])
        assert [float(x[i]) for i in (1, tf.constant(1), np.array(1))] == [6.0] * 3

    def test_zeros_of_numbers_booleans_and_strings(self, tf):
        zeros = [
            tf.zeros((2,), dtype).numpy().tolist() for dtype in (tf.float32, tf.bool, tf.string)
        ]
        assert zeros == [[0.0, 0.0], [False, False], [b"", b""]]

    def test_contractions_reductions_and_lookups(self, tf):
        a, b = draw(0, 5, 7), draw(1, 3, 7)
        with tf.device("/device:CPU:0"):
            check(tf.matmul(a, b, transpose_b=True), a @ b.T)
            check(tf.tensordot(a, b, [[1], [1]]), a @ b.T)
            check(tf.reduce_logsumexp(a + 500.0), np.log(np.exp(a).sum()) + 500.0)
            check(tf.nn.embedding_lookup(a, [4, 0, 4]), a[[4, 0, 4]])

    def test_convolution(self, tf):
        x, w = draw(2, 2, 6, 6, 3), draw(3, 1, 3, 3, 2)
        expected = sum(x[:, :, k : k + 4] @ w[0, k] for k in range(3))
        check(tf.nn.conv2d(x, w, strides=[1, 1, 1, 1], padding="VALID"), expected)

    def test_a_tape_uses_the_value_that_a_variable_had_when_read(self, tf):
        v = tf.Variable(3.0)
        with tf.GradientTape() as tape:
            y = v * v
        v.assign(10.0)
        check(tape.gradient(y, v), 6.0)

    def test_a_tape_that_is_not_persistent_answers_once(self, tf):
        v = tf.Variable(3.0)
        with tf.GradientTape() as tape:
            y = v * v
        tape.gradient(y, v)
        with pytest.raises(RuntimeError):
            tape.gradient(y, v)

    def test_a_function_traces_once_per_signature(self, tf):
        shapes = []

        @tf.function
        def square(m):
            shapes.append(tuple(m.shape))
            return m @ m

        for size in (2, 2, 3, 2):
            check(
                square(tf.constant(draw(size, size, size))),
                draw(size, size, size) @ draw(size, size, size),
            )
        assert shapes == [(2, 2), (3, 3)]

    @pytest.mark.parametrize("traced_inside", [False, True])
    @pytest.mark.parametrize("traced_outside", [False, True])
    def test_forward_mode_around_and_inside_functions(self, tf, traced_inside, traced_outside):
        matmul = tf.function(tf.matmul) if traced_inside else tf.matmul

        def tangent_of_gram(x, t):
            with tf.autodiff.ForwardAccumulator(x, t) as accumulator:
                y = matmul(x, x, transpose_b=True)
            return accumulator.jvp(y)

        x, t = draw(4, 3, 5), draw(5, 3, 5)
        f = tf.function(tangent_of_gram) if traced_outside else tangent_of_gram
        check(f(tf.constant(x), tf.constant(t)), t @ x.T + x @ t.T)


A, B = np.float32([2.0, -0.5, 3.0]), np.float32([4.0, 0.0, -1.0])
SAFE_B = np.where(B == 0, np.inf, B)
OPS = {
    "add": (lambda tf, a, b: tf.add(a, b), A + B, 1 + 0 * A, 1 + 0 * A),
    "subtract": (lambda tf, a, b: tf.subtract(a, b), A - B, 1 + 0 * A, -1 + 0 * A),
    "multiply": (lambda tf, a, b: tf.multiply(a, b), A * B, B, A),
    "negative": (lambda tf, a, b: tf.negative(a), -A, -1 + 0 * A, None),
    "relu": (lambda tf, a, b: tf.nn.relu(a), np.maximum(A, 0), 1.0 * (A > 0), None),
    "log1p": (lambda tf, a, b: tf.math.log1p(a), np.log1p(A), 1 / (1 + A), None),
    "divide_no_nan": (
        lambda tf, a, b: tf.math.divide_no_nan(a, b),
        A / SAFE_B,
        1 / SAFE_B,
        -A / SAFE_B**2,
    ),
}


class TestOneProgram:
    """A model that holds its own tape gives the same answers eagerly, traced and compiled."""

    @pytest.mark.parametrize("op", OPS)
    @pytest.mark.parametrize("jit_compile", ["eager", False, True])
    def test_value_and_gradients(self, tf, op, jit_compile):
        f, value, by_a, by_b = OPS[op]

        def model(a, b):
            with tf.GradientTape() as tape:
                tape.watch([a, b])
                y = f(tf, a, b)
            return y, tape.gradient(y, [a, b])

        run = model if jit_compile == "eager" else tf.function(model, jit_compile=jit_compile)
        y, gradients = run(tf.constant(A), tf.constant(B))
        check(y, value)
        check(gradients[0], by_a)
        if by_b is None:
            assert gradients[1] is None
        else:
            check(gradients[1], by_b)


class TestVectorized:
    def test_pfor_and_for_loop_give_per_example_gradients(self, tf, parallel_for):
        x, w = tf.constant(draw(6, 5, 3)), tf.Variable(draw(7, 3, 2))

        def gradient_of_example(i):
            with tf.GradientTape() as tape:
                loss = tf.nn.l2_loss(tf.expand_dims(tf.gather(x, i), 0) @ w)
            return tape.gradient(loss, w)

        expected = np.einsum("bi,bo->bio", x.numpy(), x.numpy() @ w.numpy())
        check(parallel_for.pfor(gradient_of_example, 5), expected)
        check(parallel_for.for_loop(gradient_of_example, tf.float32, 5), expected)

    @pytest.mark.parametrize("use_pfor", [True, False])
    def test_jacobian_of_a_traced_value(self, tf, parallel_for, use_pfor):
        @tf.function
        def f(x):
            return parallel_for.jacobian(tf.matmul(x, x, transpose_a=True), x, use_pfor=use_pfor)

        x = draw(8, 3, 2)
        half = np.einsum("il,kj->ijkl", np.eye(2), x)
        check(f(tf.constant(x)), half + half.transpose(1, 0, 2, 3))

    @pytest.mark.parametrize("use_pfor", [True, False])
    def test_batch_jacobian_of_a_traced_value(self, tf, parallel_for, use_pfor):
        f = tf.function(lambda x: parallel_for.batch_jacobian(x * x, x, use_pfor=use_pfor))
        x = draw(9, 2, 3, 4)
        check(
            f(tf.constant(x)), np.stack([np.diag(2 * row.ravel()).reshape(3, 4, 3, 4) for row in x])
        )

    def test_batch_jacobian_refuses_different_batch_sizes(self, tf, parallel_for):
        f = tf.function(lambda x: parallel_for.batch_jacobian(tf.concat([x, x], 0), x))
        with pytest.raises(ValueError, match="first dimension"):
            f(tf.ones([2, 2]))

    def test_jacobians_nest_inside_pfor(self, tf, parallel_for):
        x, w = draw(10, 4, 3), tf.Variable(draw(11, 3, 2))

        @tf.function
        def f(x):
            return parallel_for.pfor(
                lambda i: parallel_for.jacobian(tf.tanh(tf.gather(x, i)[None] @ w)[0], w), 4
            )

        slope = 1 - np.tanh(x @ w.numpy()) ** 2
        check(f(tf.constant(x)), np.einsum("bo,bi,op->boip", slope, x, np.eye(2)))

    def test_dropout_draws_a_mask_for_each_example(self, tf):
        masks = tf.vectorized_map(lambda row: tf.nn.dropout(row, 0.5), tf.ones([6, 64])).numpy()
        assert len({row.tobytes() for row in masks}) == 6
        assert set(masks.ravel()) == {0.0, 2.0}


class TestHessianVectorProducts:
    """Four ways to one product, through convolution, batch statistics and pooling."""

    @staticmethod
    def problem(tf):
        shapes = [(3, 3, 2, 4), (4,), (4,), (16, 3)]
        params = [tf.Variable(draw(i, *shape)) for i, shape in enumerate(shapes)]
        vector = [tf.constant(draw(20 + i, *shape)) for i, shape in enumerate(shapes)]
        images, labels = tf.constant(draw(30, 3, 4, 4, 2)), tf.eye(3)

        def loss():
            y = tf.nn.conv2d(images, params[0], 1, "SAME")
            y = tf.tanh(tf.compat.v1.nn.fused_batch_norm(y, params[1], params[2], epsilon=1e-3)[0])
            logits = tf.reshape(tf.nn.avg_pool2d(y, 2, 2, "VALID"), [3, -1]) @ params[3]
            return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))

        def gradient():
            with tf.GradientTape() as tape:
                value = loss()
            return tape.gradient(value, params)

        return params, vector, loss, gradient

    @pytest.mark.parametrize("traced", [False, True])
    @pytest.mark.parametrize(
        "way", ["forward_over_back", "back_over_forward", "back_over_back", "transposed"]
    )
    def test_product_matches_differences_of_the_gradient(self, tf, way, traced):
        params, vector, loss, gradient = self.problem(tf)

        def forward_over_back():
            with tf.autodiff.ForwardAccumulator(params, vector) as accumulator:
                g = gradient()
            return accumulator.jvp(g)

        def back_over_forward():
            with (
                tf.GradientTape() as tape,
                tf.autodiff.ForwardAccumulator(params, vector) as accumulator,
            ):
                value = loss()
            return tape.gradient(accumulator.jvp(value), params)

        def back_over_back():
            with tf.GradientTape() as tape:
                g = gradient()
            return tape.gradient(g, params, output_gradients=vector)

        @tf.function
        def transposed():
            g = gradient()
            dummies = [tf.ones_like(x) for x in g]
            return tf.gradients(tf.gradients(g, params, dummies), dummies, vector)

        def gradient_at(step):
            start = [p.numpy() for p in params]
            for p, v in zip(params, vector, strict=True):
                p.assign_add(step * v)
            result = [g.numpy() for g in gradient()]
            for p, value in zip(params, start, strict=True):
                p.assign(value)
            return result

        f = {
            f.__name__: f
            for f in (forward_over_back, back_over_forward, back_over_back, transposed)
        }[way]
        product = (tf.function(f) if traced else f)()
        for got, ahead, behind in zip(product, gradient_at(5e-3), gradient_at(-5e-3), strict=True):
            assert got.dtype == tf.float32
            check(got, (ahead - behind) / 1e-2, tolerance=3e-3)


class TestGraphs:
    def test_an_input_signature_serves_every_size_with_one_trace(self, tf):
        traces = []

        @tf.function(input_signature=[tf.TensorSpec([None, 2], tf.float32)])
        def f(x):
            traces.append(x.shape.as_list())
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.reduce_mean(x * x)
            return tape.gradient(y, x)

        for rows in (3, 1, 8):
            check(f(draw(rows, rows, 2)), draw(rows, rows, 2) / rows)
        assert traces == [[None, 2]]
        with pytest.raises(TypeError, match="must match"):
            f(draw(0, 2, 3))

    def test_functions_can_be_switched_to_run_eagerly(self, tf):
        f = tf.function(lambda: tf.constant(tf.executing_eagerly()))
        tf.config.run_functions_eagerly(True)
        try:
            assert f()
        finally:
            tf.config.run_functions_eagerly(False)
        assert not f()

    @pytest.mark.parametrize("use_pfor", [True, False])
    @pytest.mark.parametrize("shape", [[None, None], None])
    def test_jacobians_of_placeholders_of_unknown_shape(self, tf, parallel_for, shape, use_pfor):
        value = draw(12, 2, 3)
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.placeholder(tf.float32, shape)
            full = parallel_for.jacobian(x * x, x, use_pfor=use_pfor)
            by_row = parallel_for.batch_jacobian(x * x, x, use_pfor=use_pfor)
            full, by_row = session.run([full, by_row], feed_dict={x: value})
        check(full, np.diag(2 * value.ravel()).reshape(2, 3, 2, 3))
        check(by_row, np.stack([np.diag(2 * row) for row in value]))

    def test_different_batch_sizes_are_found_when_the_graph_runs(self, tf, parallel_for):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.placeholder(tf.float32)
            j = parallel_for.batch_jacobian(tf.concat([x, x], 0), x)
            with pytest.raises(tf.errors.InvalidArgumentError, match="assertion failed"):
                session.run(j, feed_dict={x: draw(13, 2, 2)})

    def test_variables_and_one_draw_per_run(self, tf):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            w = tf.Variable([1.0, -2.0])
            noise = tf.random.normal([2])
            (g,) = tf.gradients(tf.reduce_sum(w * noise), tf.compat.v1.trainable_variables())
            session.run(tf.compat.v1.global_variables_initializer())
            (first, slope), (second, _) = session.run([noise, g]), session.run([noise, g])
        check(slope, first)
        assert not np.array_equal(first, second)


class TestCompileScopes:
    def test_nested_scopes_share_a_name_and_siblings_do_not(self, tf):
        scope = tf.xla.experimental.jit_scope
        with tf.Graph().as_default():
            with scope():
                first = tf.constant(1.0)
            with scope():
                outer = tf.constant(1.0)
                with scope():
                    inner = tf.constant(1.0)
            with scope(False):
                declined = tf.constant(1.0)
        names = [t.op.get_attr("_XlaScope") for t in (first, outer, inner, declined)]
        assert names == [b"jit_scope_0", b"jit_scope_1", b"jit_scope_1", b"jit_scope_2"]
        assert inner.op.get_attr("_XlaCompile") and not declined.op.get_attr("_XlaCompile")

    @pytest.mark.parametrize(
        ("separate", "name"), [(False, b"jit_scope_0"), (True, b"jit_scope_0_grad_G")]
    )
    def test_gradient_ops_inherit_the_scope_or_get_their_own(self, tf, separate, name):
        with tf.Graph().as_default():
            with tf.xla.experimental.jit_scope(separate_compiled_gradients=separate):
                x = tf.constant([[2.0]])
                y = tf.matmul(x, x)
            producer = tf.gradients(y, x, name="G")[0].op.inputs[0].op
        assert producer.get_attr("_XlaCompile")
        assert producer.get_attr("_XlaScope") == name

    def test_only_gradients_of_compiled_ops_are_marked(self, tf):
        with tf.Graph().as_default() as graph, tf.compat.v1.Session():
            x = tf.constant(3.0)
            plain = tf.multiply(x, x, name="plain")
            with tf.xla.experimental.jit_scope():
                y = tf.multiply(plain, plain, name="fused")
            (g,) = tf.gradients([y], [x])
            check(g.eval(), 108.0)
        fused = [op for op in graph.get_operations() if "gradients/fused" in op.name]
        unfused = [op for op in graph.get_operations() if "gradients/plain" in op.name]
        assert fused and unfused
        assert all(op.get_attr("_XlaCompile") for op in fused)
        for op in unfused:
            with pytest.raises(ValueError, match="attr named"):
                op.get_attr("_XlaCompile")


class TestAsync:
    def test_queued_ops_run_in_order(self, tf):
        v = tf.Variable(1.0)
        with tf.experimental.async_scope():
            for step in range(1, 6):
                v.assign(v * 2.0 + float(step))
        check(v.numpy(), 89.0)

    def test_an_error_surfaces_by_the_end_of_the_scope_and_is_then_cleared(self, tf):
        with pytest.raises(tf.errors.InvalidArgumentError), tf.experimental.async_scope():
            tf.gather(tf.ones([3]), tf.constant([7]))
        tf.experimental.async_clear_error()
        check(tf.ones([2]) * 2, [2.0, 2.0])
