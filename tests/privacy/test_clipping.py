"""The options of `clipped_gradient`, against NumPy, and the law of its noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tapeflow as tf
from tapeflow.func import clipped_gradient

rng = np.random.default_rng(0)
PARAMS = {"w": np.zeros(3), "b": np.zeros(2)}
BATCH = {"w": rng.normal(size=(5, 3)) * rng.uniform(0, 2, (5, 1)), "b": rng.normal(size=(5, 2))}
NORMS = {name: np.linalg.norm(x, axis=1) for name, x in BATCH.items()}
WHOLE = np.hypot(*NORMS.values())


def loss(params, example):
    """Its gradient is the example."""
    return sum(tf.reduce_sum(params[name] * example[name]) for name in params)


def assert_weighted(found, scales):
    for name, x in BATCH.items():
        assert_allclose(found[name], (scales[name] if isinstance(scales, dict) else scales) @ x)


def test_kinds_of_clipping():
    found = clipped_gradient(loss, PARAMS, BATCH, 1.5, clipping="automatic")
    assert_weighted(found, 1.5 / (WHOLE + 0.01) / 5)
    found = clipped_gradient(loss, PARAMS, BATCH, 1.5, clipping="per_layer")
    assert_weighted(found, {k: np.minimum(1, 1.5 / 2**0.5 / n) / 5 for k, n in NORMS.items()})
    limits = {"b": 0.5, "w": 2.0}
    found = clipped_gradient(loss, PARAMS, BATCH, limits, clipping="per_layer")
    assert_weighted(found, {k: np.minimum(1, limits[k] / n) / 5 for k, n in NORMS.items()})


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_masks_chunks_and_other_results(chunk_size):
    calls, last = tf.Variable(0), tf.Variable(np.zeros(2))
    specs = {name: tf.TensorSpec([None, x.shape[1]], tf.float64) for name, x in BATCH.items()}

    def with_aux(params, example):
        calls.assign_add(1)
        last.assign(example["b"])
        return loss(params, example), {"b": example["b"]}

    @tf.function(input_signature=[specs, tf.TensorSpec([None], tf.bool)])
    def step(batch, mask):
        options = {"has_aux": True, "mask": mask, "chunk_size": chunk_size}
        found, aux = clipped_gradient(with_aux, PARAMS, batch, 1.5, **options)
        assert aux["b"].shape.as_list() == [None, 2]
        return found, aux

    mask = np.array([True, False, True, True, True])
    spoiled = BATCH | {"w": np.where(mask[:, None], BATCH["w"], np.nan)}
    found, aux = step(spoiled, mask)
    assert_weighted(found, np.minimum(1, 1.5 / WHOLE) * mask / 4)
    assert_allclose(aux["b"], BATCH["b"])
    assert int(calls) == 1 and not last.numpy().any()
    found, aux = step({name: x[:0] for name, x in BATCH.items()}, mask[:0])
    assert_weighted(found, np.zeros(5))
    assert aux["b"].shape == [0, 2]


def dot(w, x):
    return tf.math.real(tf.reduce_sum(w * x))


def assert_normal(values, stddev):
    """Of unseeded noise, this fails once in 10**9 runs."""
    assert stats.kstest(np.ravel(values).astype(float) / stddev, "norm").pvalue > 1e-9


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(("examples", "chunk_size"), [(0, None), (0, 2), (7, 2)])
def test_noise_comes_once_for_each_batch_and_is_never_repeated(secure, examples, chunk_size):
    source = tf.privacy.SecureNoise() if secure else tf.random.Generator.from_seed(0)
    w, x = tf.zeros([20_000]), tf.zeros([examples, 20_000])

    @tf.function
    def step(x):
        return clipped_gradient(dot, w, x, 3.0, 2.0, source, 4, chunk_size=chunk_size)

    first, second = step(x), step(x)
    assert_normal(first, 1.5)
    assert_normal(first - second, 1.5 * 2**0.5)


def test_the_noise_of_limits_by_layer_is_that_of_their_joint_limit():
    def both(w, x):
        return dot(w[0] + w[1], x)

    w, x, source = [tf.zeros([20_000])] * 2, tf.zeros([1, 20_000]), tf.privacy.SecureNoise()
    a, b = clipped_gradient(both, w, x, [3.0, 4.0], 1.0, source, clipping="per_layer")
    assert_normal(a, 5)
    assert_normal(a - b, 5 * 2**0.5)


def test_both_parts_of_a_complex_gradient_get_all_the_noise():
    w, source = tf.zeros([20_000], tf.complex64), tf.random.Generator.from_seed(0)
    found = clipped_gradient(dot, w, w[None], 2.0, 1.0, source).numpy()
    assert_normal(found.real, 2)
    assert_normal(found.imag - found.real, 2 * 2**0.5)


@pytest.mark.parametrize("secure", [False, True])
def test_the_losss_own_draws_are_as_secret_as_the_noise(secure):
    """A known seed must not fix them, and the state that is left must not show the batch's size."""
    source = tf.privacy.SecureNoise() if secure else tf.random.Generator.from_seed(0)
    own, calls = tf.random.Generator.from_seed(1), tf.Variable(0)

    def random_loss(w, x):
        calls.assign_add(1)
        return w * x, [tf.random.uniform([], dtype=tf.float64), own.uniform([], dtype=tf.float64)]

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def draws(x):
        options = {"has_aux": True, "chunk_size": 2}
        return clipped_gradient(random_loss, tf.ones([]), x, 1.0, 1.0, source, 4, **options)[1]

    found, states = [], []
    for size in (3, 6):
        tf.random.set_seed(0)
        own.reset_from_seed(1)
        found.append(draws(tf.zeros([size])))
        states.append(own.state.numpy().tolist())
    assert len(np.unique(np.concatenate(found, 1))) == 18
    assert states[0] == states[1] and int(calls) == 2


@pytest.mark.filterwarnings("ignore:cannot vectorize")
def test_an_assignment_neither_counts_ragged_rows_nor_reaches_the_next():
    calls, rows = tf.Variable(0.0), tf.ragged.constant([[1.0, 2.0], [4.0]])

    def counting(w, row):
        return w * calls.assign_add(1) * tf.reduce_sum(row)

    assert float(clipped_gradient(counting, tf.ones([]), rows, 100.0)) == 3.5
    assert float(calls) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clipping": "layer"}, "clipping must be one of"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"batch_size": 0}, "batch_size must be positive"),
        ({"mask": [True]}, "mask has shape"),
        ({"mask": [True] * 5, "noise_multiplier": 1.0}, "pass batch_size"),
        ({"noise_multiplier": tf.constant(-1.0)}, "noise_multiplier must not be negative"),
        ({"max_norm": np.inf, "clipping": "automatic"}, "max_norm must be finite"),
        ({"max_norm": {"w": 1.0, "b": 1.0}}, "max_norm must be one number"),
        ({"max_norm": np.ones(5)}, "max_norm must be a scalar"),
        ({"max_norm": {"w": 1.0}, "clipping": "per_layer"}, "max_norm"),
        ({"batch": BATCH | {"b": np.zeros((6, 2))}, "chunk_size": 2}, "first sizes"),
    ],
)
def test_bad_options(options, message):
    given = {"batch": BATCH, "max_norm": 1.0, "generator": tf.privacy.SecureNoise()} | options
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        clipped_gradient(loss, PARAMS, **given)
