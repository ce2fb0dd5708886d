"""K-FAC, exact diagonals and what is built on them, against dense matrices."""

import functools

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats

import tapeflow as tf
from tapeflow import curvature
from tapeflow.curvature import gradients, progress

RNG = np.random.default_rng(0)
close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-9)
X, LABELS = RNG.normal(size=(6, 3)), np.array([0, 1, 2, 0, 1, 2])
BATCHES = [(X[:3], LABELS[:3]), (X[3:], LABELS[3:])]
PARAMS = [RNG.normal(size=shape) for shape in [(3, 5), (5,), (5, 3)]]


def mlp(params, batch):
    return tf.tanh(batch[0] @ params[0] + params[1]) @ params[2]


def cross_entropy(logits, batch):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits))


def squared_error(outputs, batch):
    return tf.reduce_sum(outputs**2) / (2 * outputs.shape[0])


@functools.cache
def by_hand():
    """The layers' inputs and Jacobians, the model's Jacobians and the loss's Hessians, in NumPy."""
    hidden = np.tanh(X @ PARAMS[0] + PARAMS[1])
    p = scipy.special.softmax(hidden @ PARAMS[2], 1)
    first, last = PARAMS[2].T * (1 - hidden**2)[:, None], np.tile(np.eye(3), (6, 1, 1))
    layers = [(X, first), (hidden, last)]
    weights = [np.einsum("ni,nco->ncio", a, j).reshape(6, 3, -1) for a, j in layers]
    jacobians = np.concatenate([weights[0], first, weights[1]], 2)
    hessians = p[:, :, None] * (np.eye(3) - p[:, None])
    dense = np.einsum("nci,ncd,ndj->ij", jacobians, hessians, jacobians) / 6
    slopes = np.einsum("nci,nc->ni", jacobians, p - np.eye(3)[LABELS])
    return layers, jacobians, hessians, dense, slopes


@pytest.fixture(scope="module")
def ekfac():
    return curvature.EKFAC(mlp, cross_entropy, PARAMS, BATCHES)


@functools.cache
def expected_ekfac():
    layers, _, hessians, dense, _ = by_hand()
    bases = [
        np.kron(np.linalg.eigh(a.T @ a)[1], np.linalg.eigh(np.sum(j.mT @ hessians @ j, 0))[1])
        for a, j in layers
    ]
    basis = scipy.linalg.block_diag(bases[0], np.eye(5), bases[1])
    return basis * np.diag(basis.T @ dense @ basis) @ basis.T


def test_the_factors_and_corrected_eigenvalues_follow_their_definitions(ekfac):
    layers, _, hessians, dense, _ = by_hand()
    assert [factors.parameter for factors in ekfac.factors] == [0, 2]
    assert type(ekfac.factors[0].parameter) is int
    for factors, (a, j) in zip(ekfac.factors, layers, strict=True):
        close(factors.inputs[0], a.T @ a / 6)
        close(factors.outputs[0], np.mean(j.mT @ hessians @ j, 0))
    close(ekfac @ np.eye(35), expected_ekfac())
    close(ekfac.diagonal(), np.diag(expected_ekfac()))
    close(ekfac.trace(), np.trace(dense))


def test_solves_determinants_and_draws_are_those_of_the_damped_matrix(ekfac):
    damped = expected_ekfac() + 0.1 * np.eye(35)
    close(ekfac.solve(np.eye(35), 0.1), np.linalg.inv(damped))
    close(ekfac.logdet(0.1), np.linalg.slogdet(damped)[1])
    white = np.linalg.cholesky(damped).T @ ekfac.sample(4000, 0.1).numpy()
    assert np.abs(np.cov(white) - np.eye(35)).max() < 0.1
    with pytest.raises(curvature.ConvergenceError, match="singular"):
        ekfac.solve(np.ones(35))
    with pytest.raises(ValueError, match="not positive definite"):
        ekfac.logdet(-1.0)


def shared(params, batch):
    """Linear in each weight, with each row of an example on its way to outputs of its own."""
    image, tokens = batch
    pixels = tf.nn.conv2d(image, params["conv"], 1, "SAME")
    channels = tf.nn.depthwise_conv2d(image, params["depthwise"], [1] * 4, "VALID")
    rows = tf.reshape(image, [-1, 9, 2])
    steps = tf.map_fn(lambda x: x @ tf.transpose(params["step"]), tf.transpose(rows, [1, 0, 2]))
    halves = rows @ params["sliced"][:, :1], 3 * rows @ params["sliced"][:, 1:]
    looked_up = tf.gather(params["table"], tokens)
    return pixels, channels, tf.transpose(steps, [1, 0, 2]), halves, looked_up


def test_kfac_is_exact_for_linear_layers_that_share_their_weights():
    shapes = {"conv": (2, 2, 2, 3), "depthwise": (2, 2, 2, 1), "step": (3, 2), "sliced": (2, 3)}
    params = {name: RNG.normal(size=dims) for name, dims in (shapes | {"table": (4, 2)}).items()}
    batches = [(RNG.normal(size=(2, 3, 3, 2)), np.array([[0, 1, 1], [3, 1, 0]]))]

    def loss(outputs, batch):
        return tf.add_n([squared_error(y, batch) for y in tf.nest.flatten(outputs)])

    kfac = curvature.KFAC(shared, loss, params, batches)
    assert [factors.parameter for factors in kfac.factors] == [0, 1, 2, 2, 3, 4]
    identity = np.eye(kfac.shape[0])
    close(kfac @ identity, curvature.GaussNewton(shared, loss, params, batches) @ identity)


def test_the_diagonal_is_exact_for_a_recurrent_model_with_a_tied_embedding(monkeypatch):
    monkeypatch.setattr(gradients, "_FEW_ELEMENTS", 0)  # Examples take turns, as large ones do.
    params = [RNG.normal(size=shape) for shape in [(5, 4), (4, 4), (4,)]]
    tokens = np.array([[0, 1, 1], [3, 1, 0]])
    batches = [(tokens, tokens[::-1], np.array([[1.0, 1, 0], [1, 1, 1]]))]

    def model(params, batch):
        x = tf.gather(params[0], tf.transpose(batch[0]))
        states = tf.scan(lambda h, x: tf.tanh(h @ params[1] + x) * params[2], x, x[0])
        return tf.einsum("tbd,vd->btv", states, params[0])

    def loss(logits, batch):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits)
        return tf.reduce_sum(losses * batch[2]) / tf.reduce_sum(batch[2])

    matrix = curvature.GaussNewton(model, loss, params, batches, memory=40_000)
    assert len(matrix._diagonals._network.parts.blocks) == 2
    roomy = curvature.GaussNewton(model, loss, params, batches)
    close(matrix.diagonal(), np.diag(roomy @ np.eye(40)))


def test_any_loss_has_a_root_even_if_it_is_not_convex():
    def loss(outputs, batch):
        return tf.reduce_mean(tf.sin(outputs[:, 0] * outputs[:, 1]) + outputs[:, 2])

    matrix = curvature.GaussNewton(mlp, loss, PARAMS, BATCHES)
    close(matrix.diagonal(), np.diag(matrix @ np.eye(35)))
    with pytest.raises(ValueError, match="not convex"):
        matrix.sampled_diagonal()


def test_sampling_comes_close_to_the_exact_diagonal():
    estimate = curvature.GaussNewton(mlp, cross_entropy, PARAMS, BATCHES).sampled_diagonal(200)
    exact = np.diag(by_hand()[3])
    assert (np.abs(estimate.value - exact) < 4 * estimate.standard_error).numpy().all()
    assert (estimate.standard_error < 0.1 * exact).numpy().all()


def test_the_empirical_fisher_has_the_squared_gradients_on_its_diagonal():
    exact = np.mean(by_hand()[4] ** 2, 0)
    fisher = curvature.EmpiricalFisher(lambda p, b: cross_entropy(mlp(p, b), b), PARAMS, BATCHES)
    close(fisher.diagonal(), exact)
    kfac = curvature.KFAC(mlp, cross_entropy, PARAMS, BATCHES, fisher="empirical", max_factor=0)
    close(kfac.diagonal(), exact)


def test_the_tangent_kernel_has_the_squared_jacobians_on_its_diagonal():
    close(curvature.ntk_diagonal(mlp, PARAMS, (X,), 3), np.sum(by_hand()[1] ** 2, 2))


def centered(params, batch):
    y = mlp(params, batch)
    return y - tf.reduce_mean(y, 0)


def test_examples_that_affect_each_other_are_refused_or_taken_together():
    with pytest.raises(ValueError, match="rest of its batch"):
        curvature.KFAC(centered, squared_error, PARAMS, BATCHES)

    matrix = curvature.GaussNewton(centered, squared_error, PARAMS, BATCHES)
    with pytest.raises(ValueError, match="no mean of its examples"):
        curvature.influence(matrix, BATCHES, damping=0.1)

    def loss(outputs, batch):
        return squared_error(outputs - tf.reduce_mean(outputs, 0), batch)

    jacobians = by_hand()[1].reshape(2, 3, 3, 35)
    exact = np.sum((jacobians - jacobians.mean(1, keepdims=True)) ** 2, (0, 1, 2)) / 6
    close(curvature.GaussNewton(mlp, loss, PARAMS, BATCHES).diagonal(), exact)


@pytest.mark.parametrize(
    "options",
    [{"fisher": "true"}, {"samples": 2}, {"seed": -1}, {"max_factor": 0.5}, {"memory": "4GB"}],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        curvature.KFAC(mlp, cross_entropy, PARAMS, BATCHES, **options)


def test_influence_is_the_product_of_gradients_through_the_inverse(ekfac):
    slopes = by_hand()[4]
    expected = slopes[:3] @ np.linalg.solve(expected_ekfac() + 0.1 * np.eye(35), slopes.T)
    close(curvature.influence(ekfac, BATCHES[:1], damping=0.1), expected)

    class Shuffled:
        def __iter__(self):
            order = RNG.permutation(6)
            yield X[order], LABELS[order]

    with pytest.raises(ValueError, match="another order"):
        curvature.influence(ekfac, BATCHES, Shuffled(), 0.1)


def test_variances_refuse_a_model_whose_examples_affect_each_other(ekfac):
    with pytest.raises(ValueError, match="rest of its batch"):
        curvature.Laplace(ekfac, model=centered).variances(BATCHES)


def test_influence_and_laplace_show_progress(ekfac, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    curvature.influence(ekfac, BATCHES[:1], damping=0.1)
    curvature.Laplace(ekfac).variances(BATCHES)
    shown = capsys.readouterr().err
    assert all(f"{title}:" in shown for title in ("influence", "Laplace", "variances"))


def test_an_update_reads_the_variables_and_the_data_anew():
    w = tf.Variable(np.ones((3, 1)))
    kfac = curvature.KFAC(lambda w, batch: (batch[0] @ w) ** 2, squared_error, w, BATCHES)
    w.assign(2 * w)
    kfac.update(BATCHES[1:])
    close(kfac.factors[0].inputs[0], X[3:].T @ X[3:] / 3)
    close(kfac.factors[0].outputs[0], [[np.mean((4 * X[3:].sum(1)) ** 2)]])


def test_influence_predicts_what_leaving_an_example_out_does():
    rng, decay = np.random.default_rng(1), 0.01
    x = rng.normal(size=(104, 5))
    y = np.where(x @ rng.normal(size=5) + rng.logistic(size=104) > 0, 1.0, -1.0)

    def trained(keep):
        a, w = (x * y[:, None])[keep], np.zeros(5)
        for _ in range(20):  # Newton's method, with each example at the weight 1/100.
            p = scipy.special.expit(-a @ w)
            hessian = a.T * (p * (1 - p)) @ a / 100 + decay * np.eye(5)
            w -= np.linalg.solve(hessian, decay * w - a.T @ p / 100)
        return w

    def test_losses(w):
        return np.logaddexp(0, -y[100:] * (x[100:] @ w))

    w = trained(np.arange(100))
    changes = [test_losses(trained(np.delete(np.arange(100), i))) for i in range(100)]
    changes = np.transpose(changes - test_losses(w))
    problem = (
        lambda w, batch: tf.linalg.matvec(batch[0], w),
        lambda logits, batch: tf.reduce_mean(tf.nn.softplus(-batch[1] * logits)),
        w,
        [(x[:100], y[:100])],
    )
    approximate, exact = curvature.EKFAC(*problem), curvature.GaussNewton(*problem)
    for matrix, least in [(approximate, 0.9), (exact, 0.99)]:
        scores = curvature.influence(
            matrix, [(x[100:], y[100:])], damping=decay, preconditioner=approximate
        )
        for predicted, actual in zip(scores.numpy() / 100, changes, strict=True):
            assert np.corrcoef(predicted, actual)[0, 1] > least
            if matrix is exact:  # Then only second-order terms are left out of the size.
                assert 0.9 < predicted @ actual / (actual @ actual) < 1.1


@pytest.mark.parametrize("kind", [curvature.KFAC, curvature.GaussNewton])
def test_laplace_is_exact_for_linear_regression(kind):
    y, prior = RNG.normal(size=(6, 2)), 0.7
    covariance = np.linalg.inv(X.T @ X + prior * np.eye(3))

    def loss(outputs, batch):
        return squared_error(outputs - batch[1], batch) + np.log(2 * np.pi)

    matrix = kind(lambda w, batch: batch[0] @ w, loss, covariance @ X.T @ y, [(X, y)])
    laplace = curvature.Laplace(matrix, prior)
    evidence = scipy.stats.multivariate_normal(cov=X @ X.T / prior + np.eye(6)).logpdf(y.T).sum()
    close(laplace.log_marginal_likelihood(), evidence)
    close(laplace.variances([(X,)]), np.tile(np.diag(X @ covariance @ X.T), (2, 1)).T)
    draws = np.concatenate([laplace.sample(seed) - covariance @ X.T @ y for seed in range(200)], 1)
    white = np.linalg.solve(np.linalg.cholesky(covariance), draws)
    assert np.abs(white @ white.T / 400 - np.eye(3)).max() < 0.2
    best = laplace.tune_prior()
    around = [float(laplace.log_marginal_likelihood(best * f)) for f in (0.99, 1, 1.01)]
    assert np.argmax(around) == 1
    with pytest.raises(ValueError, match="prior_precision"):
        laplace.log_marginal_likelihood(0.0)
