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
from tapeflow.func.implicit.blocks import Map, everywhere, iterate, norm, only
from tapeflow.func.implicit.krylov import Solution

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


def _proposal(linear: LinearSolve, s: _Newton) -> tuple[Tensor, Tensor, Tensor]:
    """The Newton step, its length, and whether that estimates the error."""
    found = linear(only(s.active, -s.rest), s.x)
    step = only(everywhere(tf.math.is_finite(found.x)), found.x)
    length = norm(found.x)
    return step, length, s.active & (found.residual <= _TRUSTED) & tf.math.is_finite(length)


def _is_confirmed(
    s: _Newton, error: Tensor, after: Tensor, allowed: Tensor, settings: Settings
) -> Tensor:
    """Whether a short step from `s`, which left the residual `after`, did measure the error."""
    before = norm(s.rest)
    is_linear = after <= before * _LINEAR
    is_rounding = ~(after < before) | (error <= 4 * settings.precision * norm(s.x))
    # At a multiple root the steps shrink geometrically, and this bounds the sum of those to come.
    adds_up = (s.error <= allowed) & (error / allowed * error < s.error - error)
    return is_linear | is_rounding | adds_up


def _verify(
    residual: Map,
    linear: LinearSolve,
    s: _Newton,
    answer: Tensor,
    allowed: Tensor,
    settings: Settings,
) -> _Newton:
    """One step from a user's answer. The steps must end within `allowed` of it."""
    step, length, trusted = _proposal(linear, s)
    x = s.x + step
    rest, distance = residual(x), norm(s.x - answer + step)
    near = trusted & (distance <= allowed)
    solved = s.solved | (near & _is_confirmed(s, length, norm(rest), allowed, settings))
    steps = s.steps + tf.cast(s.active, tf.int64)
    active = near & ~solved & (steps < settings.maxiter)
    error = tf.where(s.active, tf.where(near, length, distance), s.error)
    return _Newton(active, x, rest, solved, error, tf.where(s.active, trusted, s.trusted), steps)


def _advance(
    residual: Map, linear: LinearSolve, s: _Newton, floors: _Floors, settings: Settings
) -> _Newton:
    step, error, trusted = _proposal(linear, s)
    allowed = settings.rtol * norm(s.x) + floors.length
    near = trusted & (error <= allowed)
    before = norm(s.rest)
    # Short steps that keep shrinking converge, even if one equation's rounding fills the residual.
    contracts = trusted & (error < s.error / 2) & (error < norm(s.x) / 10)
    x, rest, after = _search(residual, s, step, before, ~near, contracts)
    # Small elements get their own relative accuracy too, for as long as steps still pay.
    all_near = everywhere(tf.abs(step) <= settings.rtol * tf.abs(s.x) + floors.element)
    slow, stuck = ~(after < before / 2) & ~contracts, everywhere(tf.equal(x, s.x))
    steps = s.steps + tf.cast(s.active, tf.int64)
    is_last = steps >= settings.maxiter
    solved = near & (all_near | slow | is_last) & _is_confirmed(s, error, after, allowed, settings)
    solved |= trusted & (error <= floors.noise) & (is_last | ~(after < 0.9 * before))
    solved = s.solved | solved | _is_exact(x, rest, settings)
    error, trusted = tf.where(s.active, error, s.error), tf.where(s.active, trusted, s.trusted)
    return _Newton(s.active & ~solved & ~stuck & ~is_last, x, rest, solved, error, trusted, steps)


class _Search(NamedTuple):
    active: Tensor
    fraction: Tensor
    x: Tensor
    rest: Tensor
    left: Tensor


def _search(
    residual: Map, at: _Newton, step: Tensor, before: Tensor, patient: Tensor, trusting: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Halves a step until the residual falls. Gives the point, its residual, and that length.

    Only the `patient` examples try again, and the `trusting` ones take any finite residual.
    """

    def attempt(s: _Search) -> _Search:
        x = at.x + only(s.active, s.fraction * step)
        rest = residual(x)
        left = norm(rest)
        falls = left < before * (1 - 1e-4 * s.fraction)
        falls = s.active & (falls | (trusting & tf.math.is_finite(left)))
        kept = (tf.where(falls, a, b) for a, b in zip((x, rest, left), s[2:], strict=True))
        active = s.active & ~falls & patient & (s.fraction > 0.5**_HALVINGS)
        return _Search(active, s.fraction / 2, *kept)

    found = iterate(attempt, _Search(at.active, tf.ones([], step.dtype), at.x, at.rest, before))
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
