"""The shared checkers fail when they should."""

import numpy as np
import pytest

import tapeflow as tf
from support.comparisons import assert_close
from support.derivatives import check_derivatives

X = np.array([1.0, 2.0])


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ([], [], "nothing to compare"),
        ({"a": ()}, {"a": ()}, "nothing to compare"),
        ([np.float32(X)], [X], r"result\[0\]: dtype float32, not float64"),
        (np.int32(X), np.int64(X), "dtype int32, not int64"),
        (X[None], X, "shape"),
        ([X], (X,), "list.*not.*tuple"),
        (X[None], [X], "ndarray.*not.*list"),
        ([X, X], [X], "items"),
        ({"a": X}, {"b": X}, "items"),
        ({"a": X + 1e-7}, {"a": X}, "Not equal"),
        (np.int64([2**60]), np.int64([2**60 + 1]), "not equal"),
    ],
)
def test_a_comparison_fails(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda xs: [], "no result"),
        (lambda xs: [xs[0][:0]], "no result"),
        (lambda xs: [xs[0] * tf.stop_gradient(xs[0])], "Not equal"),
    ],
    ids=["no results", "an empty result", "a wrong derivative"],
)
def test_a_check_of_derivatives_fails(f, words):
    with pytest.raises(AssertionError, match=words):
        check_derivatives(f, [X], order=1)
