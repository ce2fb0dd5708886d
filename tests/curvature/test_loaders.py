"""Loaders whose passes differ: those that still give one matrix, and those that do not."""

import itertools

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import curvature

X = np.random.default_rng(0).normal(size=(12, 3))
W = np.ones((3, 1))


class Loader:
    """Gives `make(random, number of the pass)` at each pass."""

    def __init__(self, make):
        self.make, self.random, self.passes = make, np.random.default_rng(1), 0

    def __iter__(self):
        self.passes += 1
        return iter(self.make(self.random, self.passes))


def shuffled(random, _):
    return np.split(random.permutation(X), 3)


def mean_square(w, x):
    return tf.reduce_mean((x @ w) ** 2) / 2


def variance(w, x):
    return tf.reduce_mean((x @ w - tf.reduce_mean(x @ w)) ** 2) / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shuffling_a_sum_works_and_is_checked_once(dtype):
    loader = Loader(lambda random, _: np.split(random.permutation(X).astype(dtype), [5, 9]))
    operator = curvature.Hessian(mean_square, W.astype(dtype), loader)
    np.testing.assert_allclose(operator.eigh(3, "SA")[0], np.linalg.eigvalsh(X.T @ X / 12), 1e-5)
    before = loader.passes
    operator @ W
    assert loader.passes == before + 1


def test_what_the_loss_cannot_see_may_change():
    reordered = Loader(lambda random, _: random.permutation(np.split(X, 3)))
    expected = np.mean([np.cov(x.T, bias=True) for x in np.split(X, 3)], 0)
    np.testing.assert_allclose(curvature.Hessian(variance, W, reordered).dense(), expected)
    tagged = Loader(lambda random, _: [{"x": X, "tag": random.random(12), "name": "train"}])
    operator = curvature.Hessian(lambda w, batch: mean_square(w, batch["x"]), W, tagged)
    np.testing.assert_allclose(operator.dense(), X.T @ X / 12)


@pytest.mark.parametrize(
    ("loss", "make", "cause"),
    [
        (variance, shuffled, "batch statistics"),
        (mean_square, lambda random, _: [X + 1e-3 * random.normal(size=X.shape)], "augmentation"),
        (mean_square, lambda random, _: shuffled(random, 0)[:2], "drops the last batch"),
        (mean_square, lambda random, _: [X[random.random(12) < 0.5]], "must not sample"),
        (mean_square, lambda _, number: [X * (1 + number % 2)], "other examples"),
        (mean_square, lambda _, number: [X * (1 + number * (number > 5))], "other examples"),
    ],
)
def test_another_matrix_at_each_pass_is_refused(loss, make, cause):
    with pytest.raises(ValueError, match=cause):
        curvature.Hessian(loss, W, Loader(make)).solve(W)


@pytest.mark.parametrize("passes", [1, 3, 4])
def test_an_exhausted_iterator_is_named(passes):
    loader = Loader(lambda _, number: [X] if number <= passes else [])
    with pytest.raises(ValueError, match="exhausted"):
        curvature.Hessian(mean_square, W, loader).solve(W)


def test_a_shared_iterator_is_refused():
    stream = itertools.cycle(np.split(X, 3))
    with pytest.raises(ValueError, match="other examples"):
        curvature.Hessian(mean_square, W, Loader(lambda *_: itertools.islice(stream, 2))) @ W


def test_batch_statistics_that_only_matter_later_are_refused_then():
    weight = tf.Variable(np.float64(0))
    operator = curvature.Hessian(
        lambda w, x: mean_square(w, x) + weight * variance(w, x), W, Loader(shuffled)
    )
    np.testing.assert_allclose(operator.dense(), X.T @ X / 12)
    weight.assign(1)
    with pytest.raises(ValueError, match="batch statistics"):
        operator.dense()


def test_data_may_change_between_computations_but_not_during_one():
    loader = Loader(lambda *_: [X])
    operator = curvature.Hessian(mean_square, W, loader)
    loader.make = lambda *_: [2 * X]
    np.testing.assert_allclose(operator.dense(), X.T @ X / 3)
    turn = loader.passes + 1
    loader.make = lambda _, number: [2 * X if number <= turn else X]
    with pytest.raises(ValueError, match="other examples"):
        operator.trace(samples=64)


def test_a_random_model_has_no_kernel():
    for noise in (lambda: tf.random.normal([], dtype=tf.float64), np.random.default_rng(2).normal):
        with pytest.raises(ValueError, match="the model is random"):
            curvature.ntk(lambda w, x, noise=noise: x @ w * noise(), W, X)


def test_a_random_loss_is_refused_in_a_trace():
    random = np.random.default_rng(2)

    @tf.function
    def trace(w):
        return curvature.Hessian(lambda w, x: mean_square(w, x) * random.normal(), w, [X]).trace()

    with pytest.raises(ValueError, match="the loss is random"):
        trace(W)
