"""The epsilon of steps of the Gaussian mechanism on Poisson samples, by `dp-accounting`.

Two data sets are neighbours if one has one example more than the other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import tapeflow as tf
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.module import Module
from tapeflow.privacy.arguments import (
    checked_count,
    checked_delta,
    checked_multiplier,
    checked_positive,
    checked_rate,
)

_ORDERS = [*range(2, 65), 96, 128, 256, 512, 1024, 4096]  # Of the Renyi divergences that are tried.
# Composing by FFT rounds delta, either way, by up to about 1e-17 for each step. So some of delta is
# set aside for that, and one that is too small goes by Renyi divergences alone.
_ROUNDING_PER_STEP, _LEAST_DELTA = 2e-16, 1e-11
_MOST_POINTS = 30_000  # In the grid of one step's privacy loss.
_LEAST_NOISE, _MOST_NOISE = 0.1, 1e6  # The multipliers that a search may return.


class Phase(NamedTuple):
    """Steps with the same settings."""

    noise_multiplier: float
    sampling_rate: float
    steps: int


def _library() -> ModuleType:
    try:
        import dp_accounting  # Optional, and slow to import.
    except ImportError:
        raise ImportError("an epsilon needs `pip install 'tapeflow[privacy]'`") from None
    return dp_accounting


def _grid_step(phases: Sequence[Phase], rough_epsilon: float) -> float:
    """A spacing of privacy losses whose errors, which add in squares, stay small beside epsilon."""
    # One step's loss is largest where the noise is ten deviations out.
    exponents = [(10 + 0.5 / noise) / noise + math.log(rate) for noise, rate, _ in phases]
    widest = max(x if x > 30 else math.log1p(math.exp(x)) for x in exponents)
    steps = sum(phase.steps for phase in phases)
    return max(rough_epsilon / (100 * math.sqrt(steps)), widest / _MOST_POINTS)


@functools.lru_cache(64)
def _spent(phases: tuple[Phase, ...], delta: float) -> float:
    """The lesser of two upper bounds: by Renyi divergences, and by the distribution of losses."""
    # Counting less noise than there is keeps the bound true, and its arithmetic in range.
    phases = tuple(Phase(min(noise, _MOST_NOISE), rate, n) for noise, rate, n in phases if n)
    if not phases:
        return 0.0
    if any(phase.noise_multiplier < 1 / _MOST_NOISE for phase in phases):
        return math.inf
    dp = _library()
    events = [
        dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
        for noise, rate, steps in phases
    ]
    whole = dp.ComposedDpEvent(events)
    rough = float(dp.rdp.RdpAccountant(_ORDERS).compose(whole).get_epsilon(delta))
    safe_delta = delta - _ROUNDING_PER_STEP * sum(phase.steps for phase in phases)
    if safe_delta < _LEAST_DELTA or not 0 < rough < math.inf:
        return rough
    spacing = _grid_step(phases, rough)
    if spacing > 100:  # Its exponential would overflow, and such an epsilon promises nothing.
        return rough
    tight = dp.pld.PLDAccountant(value_discretization_interval=spacing)
    return min(rough, float(tight.compose(whole).get_epsilon(safe_delta)))


def least_noise(
    target: float, sampling_rate: float, steps: int, delta: float, before: Sequence[Phase] = ()
) -> float:
    """The noise multiplier, to 0.1%, with which more steps bring epsilon to at most `target`."""
    import scipy.optimize  # Slow to import.

    def excess(logarithm: float) -> float:
        return _spent((*before, Phase(math.exp(logarithm), sampling_rate, steps)), delta) - target

    if (spent := _spent(tuple(before), delta)) >= 0.99 * target:
        raise ValueError(f"epsilon is already {spent:.4g}, which leaves too little of {target}")
    low = high = 0.0
    while excess(high) > 0:
        low, high = high, high + 1
        if high > math.log(_MOST_NOISE):
            raise ValueError(f"no noise brings epsilon down to {target} at a delta of {delta}")
    while excess(low) <= 0:
        if low <= math.log(_LEAST_NOISE):
            return math.exp(low)
        low, high = max(low - 0.5, math.log(_LEAST_NOISE)), low
    found = scipy.optimize.brentq(excess, low, high, xtol=2e-4)
    while excess(found) > 0:
        found += 4e-4
    return math.exp(found)


def epsilon(noise_multiplier: float, sampling_rate: float, steps: int, delta: float) -> float:
    """Computes the epsilon of DP-SGD, for adding or removing one example.

    The result is an upper bound. It holds if each step takes each example independently with
    probability `sampling_rate`, as `PoissonSampler` does. It does not hold for shuffled batches.

    Args:
        noise_multiplier: The deviation of the noise, over the limit of an example's norm.
        sampling_rate: The expected size of a batch, over the number of examples.
        steps: The number of noisy gradients, those of empty batches included.
        delta: The delta of the guarantee, which should be well below one over the number of
            examples.

    Returns:
        Epsilon, which is infinite for steps without noise.

    Examples:
        >>> round(tf.privacy.epsilon(4.0, 0.01, 10_000, 1e-5), 2)
        0.95
    """
    settings = checked_multiplier(noise_multiplier), checked_rate(sampling_rate)
    return _spent((Phase(*settings, checked_count(steps, "steps")),), checked_delta(delta))


def noise_multiplier(epsilon: float, sampling_rate: float, steps: int, delta: float) -> float:
    """Finds the least noise multiplier, to 0.1%, with which DP-SGD stays within an epsilon.

    Args:
        epsilon: The most that the steps may spend.
        sampling_rate: The expected size of a batch, over the number of examples.
        steps: The number of noisy gradients.
        delta: The delta of the guarantee.

    Returns:
        A multiplier of at least 0.1, for which `tf.privacy.epsilon` gives no more than `epsilon`.
    """
    target, rate = checked_positive(epsilon, "epsilon"), checked_rate(sampling_rate)
    return least_noise(target, rate, checked_count(steps, "steps", 1), checked_delta(delta))


class Accountant(Module):
    """Counts private steps, and gives the epsilon of all of them together.

    Its state is a variable, so `tf.train.Checkpoint` saves it, and a compiled function counts each
    of its calls.

    Args:
        name: The name of the module.

    Examples:
        >>> accountant = tf.privacy.Accountant()
        >>> accountant.step(4.0, 0.01, steps=9_999)
        >>> accountant.step(4.0, 0.01)
        >>> accountant.steps, round(accountant.epsilon(1e-5), 2)
        (10000, 0.95)
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        # A row for each distinct setting, with the fields of a Phase.
        empty, shape = tf.zeros([0, 3], tf.float64), tf.TensorShape([None, 3])
        self._rows = tf.Variable(empty, trainable=False, shape=shape, name="history")

    def step(
        self, noise_multiplier: float | Tensor, sampling_rate: float | Tensor, steps: int = 1
    ) -> None:
        """Records noisy gradients of Poisson samples.

        Args:
            noise_multiplier: The one that `clipped_gradient` was given.
            sampling_rate: The probability with which each example was taken.
            steps: How many there were.
        """
        if not tf.is_tensor(noise_multiplier):
            noise_multiplier = checked_multiplier(float(noise_multiplier))
        if not tf.is_tensor(sampling_rate):
            sampling_rate = checked_rate(float(sampling_rate))
        given = noise_multiplier, sampling_rate, float(checked_count(steps, "steps"))
        _record(self._rows, *(tf.cast(to_tensor(x, hint=tf.float64), tf.float64) for x in given))

    @property
    def history(self) -> list[tuple[float, float, int]]:
        """A triple `(noise_multiplier, sampling_rate, steps)` for each distinct setting."""
        return [(noise, rate, int(steps)) for noise, rate, steps in self._rows.numpy().tolist()]

    @property
    def steps(self) -> int:
        """The number of steps that have been recorded."""
        return sum(steps for *_, steps in self.history)

    def epsilon(self, delta: float) -> float:
        """Computes the epsilon of all the recorded steps, as `tf.privacy.epsilon` does.

        Args:
            delta: The delta of the guarantee.

        Returns:
            Epsilon, which is 0 before the first step.
        """
        return _spent(tuple(Phase(*row) for row in self.history), checked_delta(delta))


def _record(history: tf.Variable, noise: Tensor, rate: Tensor, steps: Tensor) -> None:
    is_noise = (noise >= 0) & tf.math.is_finite(noise)
    tf.debugging.Assert(is_noise, ["noise_multiplier must be finite and not negative"])
    tf.debugging.Assert((rate > 0) & (rate <= 1), ["sampling_rate must be above 0 and at most 1"])
    rows = history.read_value()
    same = tf.equal(rows[:, 0], noise) & tf.equal(rows[:, 1], rate)
    earlier = tf.reduce_sum(rows[:, 2] * tf.cast(same, tf.float64))
    row = tf.reshape(tf.stack([noise, rate, earlier + steps]), [1, 3])
    history.assign(tf.concat([tf.boolean_mask(rows, ~same), row], 0))
