"""No Jacobian leaves out an imaginary part."""

import numpy as np
import pytest
from support.wrappers import both_ways

import tapeflow as tf

X, Z = np.array([0.3, -1.1]), np.array([0.3 + 1j, 0.5 - 2j])
both_modes = pytest.mark.parametrize("jacobian", [tf.func.jacrev, tf.func.jacfwd])


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-12, atol=1e-14, strict=True)


def phase(x):
    return tf.exp(tf.complex(tf.zeros_like(x), x))


@both_ways
@both_modes
@pytest.mark.parametrize(
    ("f", "x", "diagonal"),
    [
        (phase, X, 1j * np.exp(1j * X)),
        (lambda z: tf.abs(z) ** 2, Z, 2 * Z),
        (tf.math.imag, Z, np.array([1j, 1j])),
        (lambda z: z * tf.sin(z), Z, np.sin(Z) + Z * np.cos(Z)),
    ],
)
def test_both_modes_give_the_whole_matrix(wrap, jacobian, f, x, diagonal):
    close(wrap(jacobian(f))(tf.constant(x)), np.diag(diagonal))


@both_modes
def test_unknown_sizes(jacobian):
    f = tf.function(jacobian(phase), input_signature=[tf.TensorSpec([None], tf.float64)])
    close(f(X), np.diag(1j * np.exp(1j * X)))


@both_modes
def test_a_function_that_is_not_holomorphic_is_refused(jacobian):
    with pytest.raises(ValueError, match="not holomorphic"):
        jacobian(tf.math.conj)(Z)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not holomorphic"):
        tf.function(jacobian(lambda z: z * z * tf.math.conj(z)))(Z)


def test_second_derivatives():
    close(tf.func.hessian(lambda x: tf.reduce_sum(phase(x)))(X), np.diag(-np.exp(1j * X)))
    close(tf.func.laplacian(lambda x: tf.reduce_sum(phase(x)))(X), -np.exp(1j * X).sum())
    close(tf.func.hessian(lambda z: tf.reduce_sum(z * z * z))(Z), np.diag(6 * Z))
    with pytest.raises(ValueError, match="not holomorphic"):
        tf.func.hessian(lambda z: tf.reduce_sum(tf.abs(z) ** 4))(Z)


@pytest.mark.parametrize("vectorized", [True, False])
def test_the_jacobians_of_a_tape(vectorized):
    x, z = tf.Variable(X[None]), tf.Variable(Z)
    with tf.GradientTape(persistent=True) as tape:
        y, square = phase(x), z * z
    expected = np.diag(1j * np.exp(1j * X))
    close(tape.batch_jacobian(y, x, experimental_use_pfor=vectorized), expected[None])
    close(tape.jacobian(y, x, experimental_use_pfor=vectorized)[0, :, 0], expected)
    close(tape.jacobian(square, z, experimental_use_pfor=vectorized), np.diag(2 * Z.conj()))


@pytest.mark.parametrize("imaginary", [Z, tf.constant(Z), 1j])
def test_a_complex_direction_for_a_real_value_is_refused(imaginary):
    x = tf.Variable(X)
    with tf.GradientTape() as tape:
        y = x * x
    with pytest.raises(TypeError):
        tape.gradient(y, x, imaginary)
    with pytest.raises(TypeError):
        tf.func.jvp(tf.square, (X,), (imaginary,))
    with pytest.raises(TypeError):
        tf.func.vjp(tf.square, X)[1](imaginary)


@pytest.mark.parametrize("jacobian", [tf.func.jacrev, tf.func.jacfwd])
@pytest.mark.parametrize("dtype, large", [(tf.complex64, 1e4), (tf.complex128, 1e10)])
def test_a_large_entry_does_not_hide_one_that_is_not_holomorphic(jacobian, dtype, large):
    z = tf.constant([1 + 2j, 3 - 1j], dtype)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not holomorphic"):
        jacobian(lambda z: tf.stack([large * z[0], tf.math.conj(z[1])]))(z)
    cancelling = jacobian(lambda z: tf.stack([z[0], tf.exp(z[1]) * tf.exp(-z[1])]))(z)
    np.testing.assert_allclose(cancelling, [[1, 0], [0, 0]], atol=1e-5)


@both_ways
@both_modes
@pytest.mark.parametrize(
    "f", [lambda z: tf.exp(z) * tf.exp(-z), lambda z: tf.sin(z) ** 2 + tf.cos(z) ** 2]
)
def test_a_holomorphic_function_whose_terms_all_cancel_has_a_jacobian(wrap, jacobian, f):
    close(wrap(jacobian(f))(tf.constant(Z)), np.zeros((2, 2), complex))


def undone_in_a_loop(z):
    return tf.foldl(lambda y, sign: y * tf.exp(sign * z), np.array([1, -1 + 0j]), tf.ones_like(z))


def undone_by_a_solve(z):
    matrix = tf.linalg.diag(z) + 1
    return tf.linalg.solve(matrix, tf.linalg.matvec(matrix, Z)[:, None])[:, 0]


def undone_by_transforms(z):
    return tf.signal.ifft(tf.signal.fft(tf.math.conj(tf.math.conj(tf.sin(z))))) / tf.sin(z)


@both_modes
@pytest.mark.parametrize("f", [undone_in_a_loop, undone_by_a_solve, undone_by_transforms])
def test_terms_may_all_cancel_in_ops_that_prove_nothing(jacobian, f):
    right = tf.function(jacobian(f))
    for z in np.random.default_rng(0).normal(size=(50, 2, 2)) @ [1, 1j]:
        np.testing.assert_allclose(right(tf.constant(z)), 0, atol=1e-10)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not holomorphic"):
        tf.function(jacobian(lambda z: f(z) + 1e-9 * tf.math.conj(z)))(tf.constant(Z))


@pytest.mark.parametrize("use_pfor", [True, False])
def test_a_tape_refuses_a_conjugate_with_or_without_pfor(use_pfor):
    z = tf.constant(Z)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(z)
        square, mixed = z * z, z * tf.math.conj(z)
    close(tape.jacobian(square, z, experimental_use_pfor=use_pfor), np.diag(2 * Z.conj()))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not holomorphic"):
        tape.jacobian(mixed, z, experimental_use_pfor=use_pfor)
