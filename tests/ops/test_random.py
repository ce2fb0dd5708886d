"""Distributions, seeds, generators and initializers."""

import copy
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import tapeflow as tf
from tapeflow._src.primitives.quantiles import poisson_quantile

MANY = 20_000
SEED = [3, 4]


@pytest.fixture(autouse=True)
def seeded():
    tf.random.set_seed(0)


def values(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64], ids=repr)
@pytest.mark.parametrize(
    ("sampler", "args", "law"),
    [
        (tf.random.uniform, (-1, 3), stats.uniform(-1, 4)),
        (tf.random.normal, (1, 2), stats.norm(1, 2)),
        (tf.random.truncated_normal, (1, 2), stats.truncnorm(-2, 2, 1, 2)),
        (tf.random.gamma, (0.7, 2), stats.gamma(0.7, scale=0.5)),
    ],
    ids=["uniform", "normal", "truncated", "gamma"],
)
def test_continuous_distributions(sampler, args, law, dtype):
    draws = sampler([MANY], *args, dtype=dtype)
    assert draws.dtype is dtype
    draws, (low, high) = values(draws), law.support()
    assert stats.kstest(draws, law.cdf).pvalue > 1e-3
    assert low <= draws.min() and draws.max() <= high
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=repr)
def test_narrow_uniform_draws_stay_below_one(dtype):
    assert 0.99 < values(tf.random.uniform([MANY], dtype=dtype)).max() < 1


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda: tf.random.uniform([MANY], 2, 9, tf.int32), stats.randint(2, 9)),
        (lambda: tf.random.poisson([MANY], 2.5), stats.poisson(2.5)),
        (lambda: tf.random.poisson([MANY], 400, tf.int64), stats.poisson(400)),
        (lambda: tf.random.Generator.from_seed(0).binomial([MANY], 6, 0.3), stats.binom(6, 0.3)),
        (
            lambda: tf.random.categorical([stats.binom(6, 0.3).logpmf(range(9)) + 900], MANY)[0],
            stats.binom(6, 0.3),
        ),
    ],
    ids=["uniform", "poisson", "large poisson", "binomial", "categorical"],
)
def test_discrete_distributions(draw, law):
    points, counts = np.unique(values(draw()), return_counts=True)
    assert law.pmf(points).all()
    assert np.abs(np.cumsum(counts) / MANY - law.cdf(points)).max() < 2 / MANY**0.5


def test_poisson_quantiles_are_exact_in_both_tails():
    p, rates = np.array([[1e-15], [0.01], [0.5], [0.99], [1 - 1e-12]]), [1e-6, 0.3, 4.0, 1e3, 1e5]
    counts = poisson_quantile(tf.constant(p), tf.constant(rates, tf.float64))
    np.testing.assert_array_equal(counts, stats.poisson.ppf(p, rates))
    assert not tf.random.poisson([100], 0.0).numpy().any()


def test_integers_may_span_their_whole_dtype():
    draws = values(tf.random.uniform([1000], tf.int64.min, tf.int64.max, tf.int64))
    assert draws.min() < -(2**62) and draws.max() > 2**62


def test_every_order_of_a_shuffle_is_as_likely():
    orders = tf.vectorized_map(tf.random.shuffle, np.tile([0, 1, 2], (3000, 1))).numpy()
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 1e-3


def test_gamma_draws_are_differentiable_in_their_parameters():
    parameters = tf.constant([2.0, 4.0], tf.float64)

    def draw(p):
        return tf.reduce_sum(tf.random.stateless_gamma([5], SEED, p[0], p[1], tf.float64))

    with tf.GradientTape() as tape:
        tape.watch(parameters)
        total = draw(parameters)
    slopes = [(draw(parameters + h) - draw(parameters - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(tape.gradient(total, parameters), slopes, 1e-7)


def test_a_seed_restarts_eager_and_compiled_draws_alike():
    def draw():
        return [tf.random.normal([2]), tf.random.uniform([2])]

    compiled, runs = tf.function(draw), []
    for f in (compiled, draw, compiled):
        tf.random.set_seed(5)
        runs.append(values([f(), f()]))
    assert len(np.unique(runs[0])) == 8
    np.testing.assert_allclose(runs[1:], [runs[0]] * 2, 1e-6)
    tf.random.set_seed(6)
    assert not np.isin(values(draw()), runs[0]).any()


def test_an_op_seed_gives_a_sequence_of_its_own():
    first, second = (float(tf.random.uniform([], seed=1)) for _ in range(2))
    tf.random.set_seed(0)
    tf.random.uniform([])
    tf.random.normal([], seed=1)
    assert float(tf.random.uniform([], seed=1)) == first != second
    twins = tf.function(lambda: [tf.random.uniform([], seed=1) for _ in range(2)])
    assert values([twins(), twins()]).tolist() == [[first] * 2, [second] * 2]


def test_threads_never_share_a_draw():
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: float(tf.random.normal([], 0, 1, tf.float64)), range(2000)))
    assert len(set(draws)) == len(draws)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_repeats_only_seeded_draws():
    program = """
import os, tapeflow as tf
draw = lambda: [float(tf.random.uniform([], dtype=tf.float64, seed=s)) for s in (None, 1)]
draw()
child = os.fork()
if child: os.waitpid(child, 0)
print(*draw(), flush=True)
os._exit(0)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    child, parent = map(str.split, output.splitlines())
    assert child[0] != parent[0] and child[1] == parent[1]


def test_vectorized_examples_draw_apart():
    generator = tf.random.Generator.from_seed(1)

    def inner(_):
        return [tf.random.normal([], dtype=tf.float64), generator.normal([], dtype=tf.float64)]

    draws = [
        tf.vectorized_map(lambda x: tf.vectorized_map(inner, x), tf.ones([3, 4])) for _ in "ab"
    ]
    assert len(np.unique(values(draws))) == 48


def test_a_generator_continues_from_its_state():
    generator = tf.random.Generator.from_seed(1)
    generator.normal([2])
    others = [
        tf.random.Generator(copy_from=generator),
        tf.random.Generator.from_state(generator.state, "philox"),
        tf.random.Generator.from_key_counter(generator.key, generator.state[:-1], "philox"),
        copy.deepcopy(generator),
        tf.random.Generator.from_seed(1),
        tf.random.Generator.from_non_deterministic_state(),
    ]
    others[-2].skip(1)
    others[-1].reset(generator.state)
    expected = values(tf.function(lambda: generator.uniform([3]))())
    for other in others:
        np.testing.assert_array_equal(other.uniform([3]), expected)
    generator.reset_from_seed(1)
    assert generator.state.numpy().tolist() == [1, 0, 0]


def test_generators_are_independent():
    parents = [tf.random.Generator.from_seed(seed, "threefry") for seed in (1, 2)]
    generators = parents + parents[0].split(2)
    draws = [int(g.uniform_full_int([])) for g in generators for _ in range(3)]
    assert len(set(draws)) == 12
    assert tf.random.stateless_normal([3], parents[0].make_seeds(2)[:, 0]).shape == [3]


def test_a_generator_refuses_a_bad_state():
    for arguments in ({}, {"state": [1, 2]}, {"state": [1, 2], "alg": "dice"}):
        with pytest.raises(ValueError):
            tf.random.Generator(**arguments)


def test_fixed_initializers():
    assert tf.zeros_initializer()([2]).numpy().tolist() == [0, 0]
    assert tf.ones_initializer()([4], tf.int8, partition_shape=[1]).numpy().tolist() == [1]
    table = tf.constant_initializer([1, 2, 3, 4], support_partition=True)
    assert table([2, 2], tf.float32).numpy().tolist() == [[1, 2], [3, 4]]
    assert table([2, 2], partition_shape=[1, 2], partition_offset=[1, 0]).numpy().tolist() == [
        [3, 4]
    ]
    with pytest.raises(TypeError, match="do not fill"):
        table([3])


@pytest.mark.parametrize(
    ("kind", "law"),
    [
        (tf.random_normal_initializer, stats.norm(1, 3)),
        (tf.random_uniform_initializer, stats.uniform(1, 2)),
    ],
)
def test_random_initializers_repeat_only_with_a_seed(kind, law):
    fresh, fixed = kind(1, 3), kind(1, 3, seed=2)
    assert not np.array_equal(fresh([3]), fresh([3]))
    np.testing.assert_array_equal(fixed([3]), kind.from_config(fixed.get_config())([3]))
    for initializer in (fresh, fixed):
        assert stats.kstest(initializer([MANY]), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("draw", [tf.random.normal, tf.random.truncated_normal, tf.random.uniform])
def test_draws_that_broadcasting_repeats_warn(draw):
    with pytest.warns(RuntimeWarning, match="share one draw"):
        assert len(set(draw([1], tf.zeros([7]), 1.0).numpy())) == 1  # As in TensorFlow.
    with warnings.catch_warnings(action="error"):
        assert len(set(draw([7], tf.zeros([7]), 1.0).numpy())) == 7
