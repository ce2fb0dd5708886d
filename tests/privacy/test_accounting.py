"""Epsilons against closed forms and Opacus's accountant, and the sampler against its law."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

import tapeflow as tf
from tapeflow import privacy

# The lower and upper bounds of Opacus 1.6's PRV accountant, with an `eps_error` of 0.002.
PRV = [
    ((4.0, 0.01, 10_000, 1e-5), 0.94480, 0.94894),
    ((0.8, 0.02, 300, 1e-6), 4.48674, 4.49135),
    ((2.0, 0.5, 10, 1e-3), 2.68006, 2.68470),
]


@pytest.mark.parametrize(("arguments", "low", "high"), PRV)
def test_epsilon_is_tight_and_never_too_low(arguments, low, high):
    assert low <= privacy.epsilon(*arguments) <= high


def gaussian_epsilon(noise, delta):
    """Exact for one Gaussian mechanism (Balle and Wang, 2018)."""

    def excess(e):
        tails = stats.norm.logcdf([0.5 / noise - e * noise, -0.5 / noise - e * noise])
        return math.exp(tails[0]) - math.exp(e + tails[1]) - delta

    return optimize.brentq(excess, 0, 1000)


@pytest.mark.parametrize(("delta", "slack"), [(1e-5, 1.001), (1e-10, 1.001), (1e-18, 1.1)])
def test_whole_batches_are_one_gaussian_mechanism(delta, slack):
    exact = gaussian_epsilon(20 / 10, delta)
    assert exact <= privacy.epsilon(20, 1.0, 100, delta) <= slack * exact


@pytest.mark.parametrize("delta", [1e-11, 4e-11])
def test_rounding_over_many_steps_does_not_lower_epsilon(delta):
    exact = gaussian_epsilon(0.7, delta)
    assert exact <= privacy.epsilon(0.7 * 1e5**0.5, 1.0, 100_000, delta) <= 1.05 * exact


def test_no_steps_cost_nothing_and_no_noise_costs_everything():
    assert privacy.epsilon(0, 0.1, 0, 1e-5) == 0
    assert privacy.epsilon(0, 0.1, 1, 1e-5) == math.inf


def test_absurd_amounts_of_noise_still_give_a_bound():
    assert tf.privacy.epsilon(1e-200, 0.01, 10, 1e-5) == float("inf")
    assert 0 <= tf.privacy.epsilon(1e200, 0.01, 10, 1e-5) < 1e-3


def test_the_noise_for_an_epsilon_is_enough_and_no_more():
    noise = privacy.noise_multiplier(0.5, 0.05, 20, 1e-5)
    enough, too_little = (privacy.epsilon(x, 0.05, 20, 1e-5) for x in (noise, 0.998 * noise))
    assert enough <= 0.5 < too_little


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: privacy.epsilon(-1, 0.1, 1, 1e-5), "noise_multiplier"),
        (lambda: privacy.epsilon(math.nan, 0.1, 1, 1e-5), "noise_multiplier"),
        (lambda: privacy.epsilon(1, 256, 1, 1e-5), "sampling_rate"),
        (lambda: privacy.epsilon(1, 0, 1, 1e-5), "sampling_rate"),
        (lambda: privacy.epsilon(1, 0.1, 2.5, 1e-5), "steps"),
        (lambda: privacy.epsilon(1, 0.1, 1, 0), "delta"),
        (lambda: privacy.epsilon(1, 0.1, 1, None), "delta"),
        (lambda: privacy.noise_multiplier(0, 0.1, 1, 1e-5), "epsilon"),
        (lambda: privacy.noise_multiplier(1, 0.1, 1, 1), "delta"),
        (lambda: privacy.PoissonSampler(0, 0.1), "examples"),
        (lambda: privacy.PoissonSampler(10, 1.5), "sampling_rate"),
        (lambda: privacy.PoissonSampler(10, 0.5, pad_to=0), "pad_to"),
        (lambda: privacy.Accountant().step(1.0, 2.0), "sampling_rate"),
        (lambda: privacy.Accountant().step(1.0, tf.constant(2.0)), "sampling_rate"),
        (lambda: privacy.Accountant().epsilon(2), "delta"),
    ],
)
def test_a_number_out_of_range_is_refused_by_name(call, name):
    with pytest.raises((ValueError, TypeError, tf.errors.InvalidArgumentError), match=name):
        call()


def test_an_accountant_counts_compiled_calls_and_composes_their_settings():
    accountant = privacy.Accountant()
    step = tf.function(lambda noise: accountant.step(noise, 1.0))
    for noise in (4.0, 2.0, 4.0):
        step(tf.constant(noise))
    assert sorted(accountant.history) == [(2, 1, 1), (4, 1, 2)]
    exact = gaussian_epsilon((1 / 4 + 2 / 16) ** -0.5, 1e-5)
    assert exact <= accountant.epsilon(1e-5) <= 1.001 * exact


def test_a_resumed_run_keeps_its_count_and_draws_new_batches(tmp_path):
    def start():
        sampler = privacy.PoissonSampler(100, 0.2, 1, seed=3)
        return tf.train.Checkpoint(accountant=privacy.Accountant(), sampler=sampler)

    first, resumed = start(), start()
    ((before, _),) = first.sampler
    first.accountant.step(1.5, 0.2)
    resumed.restore(first.save(tmp_path / "run")).assert_consumed()
    ((expected, _),), ((found, _),) = first.sampler, resumed.sampler
    assert resumed.accountant.history == [(1.5, 0.2, 1)]
    assert list(found) == list(expected) != list(before)


@pytest.mark.parametrize("seed", [0, None])
def test_examples_are_taken_independently(seed):
    """All 8 subsets of 3 examples, the empty one too. Unseeded, it fails once in 10**9 runs."""
    sampler = privacy.PoissonSampler(3, 0.3, 2000, pad_to=2, seed=seed)
    counts = np.bincount([np.sum(2 ** rows[mask]) for rows, mask in sampler], minlength=8)
    sizes = np.array([code.bit_count() for code in range(8)])
    assert stats.chisquare(counts, 2000 * 0.3**sizes * 0.7 ** (3 - sizes)).pvalue > 1e-9


def test_batches_cannot_be_frozen_into_a_trace():
    sampler = privacy.PoissonSampler(10, 0.5)
    with pytest.raises(RuntimeError, match="outside tf.function"):
        tf.function(lambda: next(iter(sampler)))()
