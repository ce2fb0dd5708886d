"""Factorizations on XLA, against NumPy. The op table checks their derivatives too."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.stablehlo import on_xla, verify

import tapeflow as tf
from tapeflow._src.backends.xla.lowering import Target, lower, prepared
from tapeflow._src.backends.xla.rule_table import rules_for

pytest.importorskip("jaxlib", reason="needs the xla extra")


def draw(dtype, *shape):
    real, imaginary = np.random.default_rng(shape).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def factorizations(a, wide):
    positive = a @ tf.linalg.adjoint(a) + tf.eye(4, dtype=a.dtype)
    return {
        "cholesky": tf.linalg.cholesky(positive),
        "eigh": tf.linalg.eigh(positive),
        "solve": tf.linalg.solve(a, wide),
        "triangular": tf.linalg.triangular_solve(a, wide, lower=False, adjoint=True),
        "det": tf.linalg.det(a),
        "slogdet": tf.linalg.slogdet(a),
        "lu": tf.linalg.lu(a),
        "qr": [tf.linalg.qr(x, True) for x in (wide, tf.linalg.adjoint(wide))],
        "svd": [tf.linalg.svd(wide), tf.linalg.svd(tf.linalg.adjoint(wide), True)],
    }


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_factorizations_stay_in_the_module(dtype):
    a, wide = draw(dtype, 2, 3, 4, 4), draw(dtype, 2, 3, 4, 6)
    found, tolerance = on_xla(factorizations, a, wide), 1e-4 if dtype == "float32" else 1e-11

    def close(actual, expected):
        assert_allclose(actual, expected, tolerance, tolerance)

    positive, tall = a @ a.conj().mT + np.eye(4), wide.conj().mT
    close(found["cholesky"], np.linalg.cholesky(positive))
    values, vectors = found["eigh"]
    close(values, np.linalg.eigvalsh(positive))
    close(vectors * values[..., None, :] @ vectors.conj().mT, positive)
    close(a @ found["solve"], wide)
    close(found["triangular"], np.linalg.solve(np.triu(a).conj().mT, wide))
    close(found["det"], np.linalg.det(a))
    close(found["slogdet"], np.linalg.slogdet(a))
    packed, order = found["lu"]
    product = (np.tril(packed, -1) + np.eye(4)) @ np.triu(packed)
    close(product, np.take_along_axis(a, order[..., None], 2))
    for x, factors in zip((wide, tall), found["qr"], strict=True):
        for actual, expected in zip(factors, np.linalg.qr(x, "complete"), strict=True):
            close(actual, expected)
    for x, (s, u, v) in zip((wide, tall), found["svd"], strict=True):
        close(u[..., :4] * s[..., None, :] @ v.conj().mT, x)
        close(u.conj().mT @ u - np.eye(u.shape[-1]), 0)


def test_matrices_that_are_not_regular_spoil_only_their_own_results():
    def run(a):
        spectra = tf.linalg.eigvalsh(a), tf.linalg.svd(a, compute_uv=False)
        sign, logarithm = tf.linalg.slogdet(a)
        # Builds of LAPACK differ in how far a NaN spreads, but it always reaches the last row.
        return tf.linalg.cholesky(a)[:, -1, 1:], *spectra, tf.linalg.det(a), sign[:3], logarithm

    diagonals = [[4, 9, 1], [1, -1, 1], [1, 0, 2], [1, np.nan, 1], [1e200, 1e200, 1e-200]]
    a = np.array(list(map(np.diag, diagonals)))
    with np.errstate(all="ignore"):
        for actual, expected in zip(on_xla(run, a), run(a), strict=True):
            assert_allclose(actual, expected, 1e-12, 1e-12)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        on_xla(tf.linalg.inv, a[:3])


@pytest.mark.parametrize("columns", [6, 40, 1100])
def test_the_text_for_cusolver_is_valid(columns):
    types = tf.TensorSpec([2, 4, 4], tf.complex64), tf.TensorSpec([2, 4, columns], tf.complex64)
    function = tf.function(factorizations if columns == 6 else lambda a, x: tf.linalg.svd(x))
    graph = prepared(function.get_concrete_function(*types).graph)
    text = lower(graph, Target(graph, rules_for("cusolver"))).text
    assert "cusolver_gesvd" in text and "lapack_" not in text
    verify(text)
