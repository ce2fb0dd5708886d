"""Roots by Newton's method, and fixed points by an iteration that Newton's method finishes.

A small residual proves nothing, since its scale is the user's choice. So a point is judged by its
Newton step, which estimates the distance to the root in the units of the point itself. Beside a
pole or on a steep slope a step is short however far the root is, so taking it must confirm that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tapeflow as tf
from tapeflow._src.ir.types import Tensor
from tapeflow.func.implicit.blocks import Map, everywhere, iterate, norm, only, ratio
from tapeflow.func.implicit.krylov import Solution
from tapeflow.func.implicit.scales import Scales

STEP_RTOL = 1e-3  # The relative residual that the linear solve of a step aims for.
_TRUSTED = 0.1  # With one above this, the step is no estimate of the error.
_LINEAR = 1 / 16  # A step that leaves this share of the residual met hardly any curvature.
_HALVINGS = 40  # The most of a step, in the search for a smaller residual.
_HANDOVER = 1e-4  # The relative change at which an iteration is near enough for Newton's method.

LinearSolve = Callable[
    [Tensor, Tensor], Solution
]  # From a right side and a point, by its Jacobian.


class Settings(NamedTuple):
    precision: float  # The epsilon of the coarsest dtype in the point.
    rtol: float
    atol: float
    maxiter: int
    is_fixed_point: bool  # The residual is f(x) - x.
    is_given: bool  # The guess is the answer of a user's solver, and is only to be checked.

    def rounding(self, x: Tensor) -> Tensor:
        """The length of a step that rounding explains: 90 epsilons in float64, and 7 in float32."""
        return self.precision ** (7 / 8) * norm(x)


class _Floors(NamedTuple):
    """Absolute errors that are allowed, since no relative tolerance can be met at a root of 0."""

    element: Tensor  # At once, in each element.
    length: Tensor  # The same for the whole vector.
    noise: Tensor  # Once steps no longer help, as when terms of size 1 cancel in the residual.

    @classmethod
    def of(cls, guess: Tensor, settings: Settings) -> _Floors:
        """A guess below 1 tells of a problem on a smaller scale. A large one may just be poor."""
        peak, root = tf.reduce_max(tf.abs(guess), -1, keepdims=True), norm(tf.ones_like(guess))
        scale = tf.where((peak > 0) & (peak < 1), peak, tf.ones_like(peak))
        element = settings.atol + settings.precision**2 * scale
        noise = 8 * settings.precision * root
        return cls(element, element * root, noise if settings.is_given else noise * scale)


class _Newton(NamedTuple):
    active: Tensor
    x: Tensor
    rest: Tensor
    solved: Tensor
    error: Tensor  # The length of the last step that was proposed.
    trusted: Tensor  # Whether its linear solve succeeded.
    steps: Tensor


def find_root(residual: Map, linear: LinearSolve, guess: Tensor, settings: Settings) -> Solution:
    floors = _Floors.of(guess, settings)
    x, settled = guess, tf.ones_like(guess[..., :1], tf.bool)
    if settings.is_fixed_point and not settings.is_given:
        x, settled = _settle(residual, guess, floors.length, settings)
    rest = residual(x)
    solved = _is_exact(x, rest, settings)
    active = settled & ~solved & everywhere(tf.math.is_finite(rest))
    zero = tf.zeros_like(x[..., :1])
    state = _Newton(active, x, rest, solved, zero, active, tf.zeros_like(zero, tf.int64))
    if settings.is_given:
        allowed = settings.rtol * norm(x) + floors.length + floors.noise
        state = iterate(lambda s: _verify(residual, linear, s, guess, allowed, settings), state)
        state = state._replace(x=x, rest=rest)
    else:
        state = iterate(lambda s: _advance(residual, linear, s, floors, settings), state)
    evidence = {"error": state.error, "trusted": state.trusted, "steps": state.steps}
    evidence |= {"settled": settled, "size": norm(state.x)}
    solved = state.solved & everywhere(tf.math.is_finite(state.x))
    return Solution(state.x, norm(state.rest), solved, evidence)


def _is_exact(x: Tensor, rest: Tensor, settings: Settings) -> Tensor:
    """Whether the residual is nothing but rounding, whatever the Jacobian is."""
    if not settings.is_fixed_point:
        return everywhere(tf.equal(rest, 0))
    return everywhere(tf.abs(rest) <= 4 * settings.precision * tf.abs(x))


class _Remainder(NamedTuple):
    """The share of a residual that a step leaves, as it is written and with its scales evened."""

    least: Tensor
    most: Tensor


def _remainder(before: Tensor, after: Tensor, scales: Scales) -> _Remainder:
    written = ratio(norm(after), norm(before))
    evened = ratio(norm(scales.factors * after), norm(scales.factors * before))
    return _Remainder(tf.minimum(written, evened), tf.maximum(written, evened))


def _proposal(linear: LinearSolve, s: _Newton) -> tuple[Tensor, Tensor, Tensor, Scales]:
    """The Newton step, its length, whether that estimates the error, and the equations' scales."""
    found = linear(only(s.active, -s.rest), s.x)
    step = only(everywhere(tf.math.is_finite(found.x)), found.x)
    length = norm(found.x)
    trusted = s.active & (found.residual <= _TRUSTED) & tf.math.is_finite(length)
    return step, length, trusted, found.scales or Scales.even(step)


def _is_confirmed(
    s: _Newton, error: Tensor, left: _Remainder, allowed: Tensor, settings: Settings
) -> Tensor:
    """Whether a short step from `s` did measure the error."""
    is_linear = left.most <= _LINEAR
    is_rounding = ~(left.least < 1) | (error <= settings.rounding(s.x))
    # At a multiple root the steps shrink geometrically, and this bounds the sum of those to come.
    adds_up = (s.error <= allowed) & (error / allowed * error < s.error - error)
    return is_linear | is_rounding | (adds_up & (left.least < 0.5))


def _verify(
    residual: Map,
    linear: LinearSolve,
    s: _Newton,
    answer: Tensor,
    allowed: Tensor,
    settings: Settings,
) -> _Newton:
    """One step from a user's answer. The steps must end within `allowed` of it."""
    step, length, trusted, scales = _proposal(linear, s)
    x = s.x + step
    rest, distance = residual(x), norm(s.x - answer + step)
    near = trusted & (distance <= allowed)
    left = _remainder(s.rest, rest, scales)
    solved = s.solved | (near & _is_confirmed(s, length, left, allowed, settings))
    steps = s.steps + tf.cast(s.active, tf.int64)
    active = near & ~solved & (steps < settings.maxiter)
    error = tf.where(s.active, tf.where(near, length, distance), s.error)
    return _Newton(active, x, rest, solved, error, tf.where(s.active, trusted, s.trusted), steps)


def _advance(
    residual: Map, linear: LinearSolve, s: _Newton, floors: _Floors, settings: Settings
) -> _Newton:
    step, error, trusted, scales = _proposal(linear, s)
    allowed = settings.rtol * norm(s.x) + floors.length
    near = trusted & (error <= allowed)
    # Short steps that keep shrinking converge, even if one equation's rounding fills the residual.
    contracts = trusted & (error < s.error / 2) & (error < norm(s.x) / 10)
    # Even a short step may overshoot, so it is halved until it is lost in the point's rounding.
    shortest = only(near, ratio(settings.rounding(s.x), error))
    x, rest, left = _search(residual, s, step, scales, shortest, contracts)
    # Small elements get their own relative accuracy too, for as long as steps still pay.
    all_near = everywhere(tf.abs(step) <= settings.rtol * tf.abs(s.x) + floors.element)
    slow, stuck = ~(left.least < 0.5) & ~contracts, everywhere(tf.equal(x, s.x))
    steps = s.steps + tf.cast(s.active, tf.int64)
    is_last = steps >= settings.maxiter
    solved = near & (all_near | slow | is_last) & _is_confirmed(s, error, left, allowed, settings)
    solved |= trusted & (error <= floors.noise) & (is_last | ~(left.least < 0.9))
    solved = s.solved | solved | _is_exact(x, rest, settings)
    error, trusted = tf.where(s.active, error, s.error), tf.where(s.active, trusted, s.trusted)
    return _Newton(s.active & ~solved & ~stuck & ~is_last, x, rest, solved, error, trusted, steps)


class _Search(NamedTuple):
    active: Tensor
    fraction: Tensor
    x: Tensor
    rest: Tensor
    left: _Remainder


def _search(
    residual: Map, at: _Newton, step: Tensor, scales: Scales, shortest: Tensor, trusting: Tensor
) -> tuple[Tensor, Tensor, _Remainder]:
    """Halves a step until the residual falls. Gives the point, its residual, and that share.

    It stops at the fraction `shortest`. The `trusting` examples take any finite residual.
    """

    def attempt(s: _Search) -> _Search:
        x = at.x + only(s.active, s.fraction * step)
        rest = residual(x)
        left = _remainder(at.rest, rest, scales)
        falls = (left.least < 1 - 1e-4 * s.fraction) | trusting
        falls &= s.active & everywhere(tf.math.is_finite(rest))
        kept = tf.nest.map_structure(lambda a, b: tf.where(falls, a, b), (x, rest, left), s[2:])
        active = s.active & ~falls & (s.fraction > tf.maximum(shortest, 0.5**_HALVINGS))
        return _Search(active, s.fraction / 2, *kept)

    whole = tf.ones_like(at.error)
    start = _Search(at.active, tf.ones([], step.dtype), at.x, at.rest, _Remainder(whole, whole))
    found = iterate(attempt, start)
    return found.x, found.rest, found.left


class _Iteration(NamedTuple):
    active: Tensor
    x: Tensor
    settled: Tensor
    steps: Tensor


def _settle(
    residual: Map, guess: Tensor, floor: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Applies f until the point hardly moves, which leads to a fixed point that attracts."""

    def step(s: _Iteration) -> _Iteration:
        change = residual(s.x)
        length, moved = norm(change), s.x + change
        goes_on = s.active & everywhere(tf.math.is_finite(moved))
        # The guess gives a scale to an iteration that tends to 0.
        size = tf.maximum(norm(moved), _HANDOVER * norm(guess))
        settled = goes_on & (length <= max(settings.rtol, _HANDOVER) * size + floor)
        active = goes_on & ~settled & (s.steps + 1 < settings.maxiter)
        return _Iteration(active, tf.where(goes_on, moved, s.x), s.settled | settled, s.steps + 1)

    active = tf.ones_like(floor, tf.bool)
    found = iterate(step, _Iteration(active, guess, ~active, tf.zeros([], tf.int64)))
    return found.x, found.settled


def diagnosis(evidence: Mapping[str, float], settings: Settings) -> str:
    """Why `find_root` failed for one example."""
    if not math.isfinite(evidence["residual"] + evidence["size"]):
        fault = "the point, or f at that point, is not finite"
        return fault if evidence["settled"] else f"the iteration does not settle, and {fault}"
    if not evidence["settled"]:
        return (
            f"the iteration does not settle within {settings.maxiter} steps; raise maxiter if it "
            "is slow, or use root on f(x) - x if it does not contract"
        )
    if not evidence["trusted"]:
        return (
            "a linear solve with the Jacobian failed, so that may be singular there; try another "
            "guess, or a linear_solver"
        )
    distance = (
        f"about {evidence['error']:.3g} from a solution, at a length of {evidence['size']:.3g}"
    )
    if settings.is_given:
        return f"the answer of the solver is {distance}; tighten that solver, or raise rtol or atol"
    if evidence["steps"] >= settings.maxiter:
        return f"{settings.maxiter} steps were too few, and left it {distance}"
    return (
        f"no step lowers the residual, although the point is {distance}; try another guess, or a "
        "larger rtol or atol if rounding is the cause"
    )
