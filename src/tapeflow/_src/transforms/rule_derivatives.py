"""Differentiating a rule in its cotangents.

That gives forward mode, since the gradient of a linear map is its transpose, and it is part of
every second derivative. It can be done at any point if the rule's ops are all linear. Otherwise the
rule is tried on probes. One that is linear as a map, such as an iterative solver, is differentiated
at a probe. One that bends, such as one that clips, is differentiated where it is applied, which in
forward mode is at zero.
"""

import dataclasses
from collections.abc import Callable, Sequence

from tapeflow._src._native import Tape, current_recorders
from tapeflow._src.autodiff.linearity import tape_is_linear
from tapeflow._src.deferred.closures import ClosureWatcher, Observer
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.primitive import Tangents, given
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import ones_like, zeros_like
from tapeflow._src.ops.array.masks import where
from tapeflow._src.ops.array.shapes import size
from tapeflow._src.ops.control_flow.branches import cond
from tapeflow._src.ops.math.arithmetic import minimum
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.complex import make_complex
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast, redirect_gradient, stop_gradient
from tapeflow._src.transforms.jacobians import row_numbers, unit
from tapeflow._src.transforms.probes import (
    Backward,
    Response,
    combined,
    inner,
    mismatch,
    norm,
    precision,
    probes_like,
)
from tapeflow._src.transforms.rewinding import Repeatable
from tapeflow._src.transforms.rule_checks import SLACK, check_closure_derivative, check_takes_steps
from tapeflow._src.transforms.vectorized import map_in_turn

_LARGEST_ERROR = 0.1  # In a tangent, however inexact its rule is.
_ELEMENT_LIMIT = 4096  # The most runs of a rule that are spent on one tangent.
_NO_TRANSPOSE = (
    "forward mode transposes a custom gradient, but the result does not agree with this one; it "
    "may not be linear in its upstream gradient, or may stop iterating too early; use reverse "
    "mode, or tighten its tolerance"
)


@dataclasses.dataclass(frozen=True)
class RecordedRule:
    """A rule in Python, as recorders are given it. A tape calls it."""

    written: Backward
    applied: Backward  # The same gradients, with sound derivatives.

    def __call__(self, cotangents: Tangents) -> Tangents:
        return self.applied(cotangents)


def filled(cotangents: Tangents, results: Sequence[Tensor]) -> list[Tensor]:
    """The cotangents, with zeros in place of those that are None."""
    return [zeros_like(y) if c is None else c for c, y in zip(cotangents, results, strict=True)]


@op("gradient")
def _check_ignored(gradient: TensorLike) -> Tensor:
    return check(
        equal(to_tensor(gradient), 0),
        "forward mode differentiates a custom gradient in its upstream gradient, but this one "
        "has no such derivative; it may call NumPy, or leave the upstream gradient out",
    )


def _taped(backward: Backward, cotangents: Tangents) -> tuple[Tape, Tangents]:
    tape = Tape(False)
    for cotangent in given(cotangents):
        if cotangent.dtype.differentiable:
            tape.watch(cotangent)
    with recording((*current_recorders(), tape)):
        return tape, backward(cotangents)


class _Linearized:
    """A rule's gradients at one point, and the transpose of its derivative there, on tangents."""

    def __init__(self, backward: Backward, point: Sequence[Tensor], tangents: Tangents) -> None:
        self.point = point
        self.tape, gradients = _taped(backward, point)
        self.moved = [i for i, t in enumerate(tangents) if t is not None]
        self.moved = [i for i in self.moved if gradients[i] is not None]
        self.gradients, self.directions = self.pick(gradients), self.pick(tangents)
        found = self.tape.gradient(self.gradients, self.directions, point)
        self.tangents = [None if t is None else to_tensor(t) for t in found]

    def pick(self, values: Tangents) -> list[Tensor]:
        """The values of the sources that have both a tangent and a gradient."""
        return given([values[i] for i in self.moved])

    def check_seen(self, gradients: Sequence[Tensor]) -> None:
        """Refuses a rule whose `gradients` at a point that is not zero come from unseen code."""
        for own, gradient in zip(self.gradients, gradients, strict=True):
            if not given(self.tangents) or not self.tape.tracks(own):
                _check_ignored(gradient)

    def agrees(self) -> Tensor:
        """Whether the transpose fits the gradients at the point itself, as a linear rule's does."""
        tangents = filled(self.tangents, self.point)
        error = mismatch(tangents, self.point, self.directions, self.gradients)
        rounding = precision([*self.point, *self.gradients])
        return ~(error > min(SLACK * rounding, _LARGEST_ERROR))  # A NaN speaks for itself.


def transpose_linear(backward: Backward, results: Sequence[Tensor], tangents: Tangents) -> Tangents:
    """The tangents of the results, for a rule whose ops are all linear in its cotangents."""
    line = _Linearized(backward, [ones_like(y) for y in results], tangents)
    line.check_seen(line.gradients)
    return line.tangents


def transpose_once(backward: Backward, results: Sequence[Tensor], tangents: Tangents) -> Tangents:
    """The same for a rule that must not be run again. It is refused unless it acts as linear."""
    line = _Linearized(backward, probes_like(results), tangents)
    line.check_seen(line.gradients)
    check(line.agrees(), _NO_TRANSPOSE)
    return line.tangents


def _observed(backward: Backward, watcher: ClosureWatcher) -> Backward:
    def observed(cotangents: Tangents) -> Tangents:
        with recording((watcher, *current_recorders())):
            return backward(cotangents)

    return observed


def _check_watched_closure(
    backward: Backward, cotangents: Sequence[Tensor], watcher: ClosureWatcher
) -> None:
    """Checks a rule in Python, in those values of its closure that are being differentiated."""
    recorders = current_recorders()
    if closure := [x for x in watcher.found.values() if any(r.watches([x]) for r in recorders)]:
        check_closure_derivative(backward, cotangents, closure)


def _in_present(backward: Backward, cotangents: Tangents) -> Callable[[Tangents], list[Tensor]]:
    """A rule as a map between the cotangents and the gradients that are not None."""

    def at(values: Tangents) -> list[Tensor]:
        rest = iter(values)
        return given(backward([None if c is None else next(rest) for c in cotangents]))

    return at


def transpose_eagerly(
    backward: Backward, results: Sequence[Tensor], tangents: Tangents
) -> Tangents:
    """The same for a rule in Python, which runs only once if that shows it to be linear."""
    rule = Repeatable(backward.written if isinstance(backward, RecordedRule) else backward)
    point = probes_like(results)
    watcher = ClosureWatcher(point)
    line = _Linearized(_observed(rule.first, watcher), point, tangents)
    line.check_seen(line.gradients)
    # With no tangent at all, a loop that NumPy controls may have taken no step.
    if not line.moved or (given(line.tangents) and tape_is_linear(line.tape) and line.agrees()):
        return line.tangents
    _check_watched_closure(rule.again, probes_like(results, negative=True), watcher)
    return transpose_checked(rule.again, rule.again, results, tangents)


def transpose_checked(
    backward: Backward, quiet: Backward, results: Sequence[Tensor], tangents: Tangents
) -> Tangents:
    """The same for any rule. `backward` runs once, and `quiet` is the rule without its effects."""

    def moved(cotangents: Tangents) -> list[Tensor]:
        pairs = zip(quiet(cotangents), tangents, strict=False)
        return given([gradient for gradient, tangent in pairs if tangent is not None])

    with recording(()):
        response = Response.of(moved, results, near_zero=True)
    check_takes_steps(moved, response)
    assert response.change_near_zero is not None
    linear = response.is_linear
    line = _Linearized(
        backward, [where(linear, p, zeros_like(p)) for p in response.start], tangents
    )
    # A solver that is too inexact to count as linear shows no ops at zero, but not for hiding them.
    line.check_seen([where(linear, g, zeros_like(g)) for g in response.at_start])
    if not given(line.tangents):
        check(~(norm(response.at_start) > 0), _NO_TRANSPOSE)
        return line.tangents
    pairs = zip(response.change, response.change_near_zero, strict=True)
    change = [where(linear, far, near) for far, near in pairs]
    inexact = (response.bend + precision([*results, *change])) * SLACK
    tolerance = where(linear, minimum(inexact, _LARGEST_ERROR), _LARGEST_ERROR / 10)

    def fits(found: Sequence[Tensor]) -> Tensor:
        return mismatch(found, response.step, line.directions, change) <= tolerance

    # A rule that clips gives the most for its input near zero. One that stalls gives the least.
    saturates = norm(response.change_near_zero) >= 0.99 * norm(response.change)
    # Where the rule or the direction is not finite, so is the tangent, and that is loud enough.
    total = norm([*response.at_start, *line.directions])
    excused = ~(total < float("inf"))
    derived = filled(line.tangents, results)
    small = sum(size(y, "int64") for y in results) <= _ELEMENT_LIMIT
    found = cond(
        linear & small & ~fits(derived) & ~excused,
        lambda: _by_element(moved, results, line.directions),
        lambda: derived,
    )
    check(excused | ((linear | saturates) & fits(found)), _NO_TRANSPOSE)
    return [t if t.dtype.differentiable else None for t in found]


@op("elements", "like", shape=lambda like: shape_rules.shape_of(like))
def _shaped_like(elements: TensorLike, like: TensorLike) -> Tensor:
    y = to_tensor(like)
    return layout.reshape(cast(to_tensor(elements), y.dtype), y.dims)


def _by_element(
    backward: Backward, results: Sequence[Tensor], directions: Sequence[Tensor]
) -> list[Tensor]:
    """The transpose of a linear rule from its value at each unit vector.

    It is for a solver that converges while the derivative of its steps does not, as happens to
    conjugate gradients once they lose orthogonality.
    """
    zeros = [zeros_like(y) for y in results]

    def tangent(index: int, y: Tensor) -> Tensor:
        def along(seed: Tensor) -> Tensor:
            return inner(directions, given(backward([*zeros[:index], seed, *zeros[index + 1 :]])))

        def element(number: Tensor) -> Tensor:
            seed = unit(number, y, 0)
            if y.dtype.is_complex:
                return make_complex(along(seed), along(seed * 1j))
            return along(seed)

        return _shaped_like(map_in_turn(element, [row_numbers(y, 0)]), y)

    return [tangent(i, y) if y.dtype.differentiable else zeros[i] for i, y in enumerate(results)]


def with_sound_derivatives(backward: Backward, cotangents: Tangents) -> list[Tensor]:
    """The gradients that are not None, computed so that they can be differentiated anywhere."""
    moving = given(cotangents)
    fixed, at = list(map(stop_gradient, moving)), _in_present(backward, cotangents)
    with recording(()):
        response = Response.of(at, fixed, near_zero=False)
    check_takes_steps(at, response)
    linear = response.is_linear
    point = [where(linear, p, c) for p, c in zip(response.start, fixed, strict=True)]
    gradients = at(fixed)
    # This is zero, and so are its derivatives, but for those that the cotangents take part in.
    excess = combined(at(list(map(redirect_gradient, point, moving))), 1, at(point), -1)
    return combined(gradients, 1, excess, 1)


def apply_eagerly(backward: Backward, cotangents: Tangents) -> Tangents:
    """Calls a rule in Python. It only runs again if it is being differentiated, and may bend."""
    if all(isinstance(recorder, Observer) for recorder in current_recorders()):
        return backward(cotangents)
    moving = given(cotangents)
    rule, watcher = Repeatable(backward), ClosureWatcher(moving)
    tape, gradients = _taped(_observed(rule.first, watcher), cotangents)
    # At zero, a loop that NumPy controls leaves no sign of itself on the tape.
    if tape_is_linear(tape) and (all(map(tape.tracks, given(gradients))) or norm(moving) > 0):
        return gradients
    _check_watched_closure(_in_present(rule.again, cotangents), moving, watcher)
    if any(recorder.watches(moving) for recorder in current_recorders()):
        sound = iter(with_sound_derivatives(rule.again, cotangents))
        gradients = [None if g is None else redirect_gradient(g, next(sound)) for g in gradients]
    if rule.has_repeated:
        with recording(()):
            rule.again(cotangents)  # So that what it assigns without reading comes from this call.
    return gradients
