"""Linear systems, by MINRES if they are symmetric and by generalized conjugate residuals if not.

The systems of a block advance together and share each product. The residual that an iteration
keeps drifts from the true one, so `solve` measures that, and starts again from it while it helps.

A system whose scales are uneven is first tried as it is written, since rescaling spoils a spectrum
that is good already, as that of I - J is in any units. If that fails, it is rescaled.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import tapeflow as tf
from tapeflow._src.ir.types import Tensor
from tapeflow.func.implicit.blocks import (
    Map,
    binary_scale,
    dot,
    everywhere,
    hypot,
    iterate,
    norm,
    only,
    ratio,
)
from tapeflow.func.implicit.scales import Scales

MAXITER = 10_000
_HISTORY = 20  # The directions that are kept, by default.
_WHOLE_HISTORY = 128  # Up to this size all are kept, so that n steps solve any regular system.
# Up to this size a system is solved to rounding, by elimination where that is safe. That is quick,
# and gives an equation its due even if its scale is far below that of the others.
EXACT_SIZE = 16
_LEAST_GAIN = 0.999  # A run of steps that leaves more of the residual than this has stalled.


class Settings(NamedTuple):
    dtype: tf.DType  # That which has to hold the solution.
    precision: float  # The epsilon of the coarsest arithmetic in a product.
    rtol: float  # The relative residual that counts as solved.
    aim: float  # The one at which iteration stops. It is no larger.
    maxiter: int = MAXITER
    symmetric: bool = False
    history: int | None = None
    spread: float = math.inf  # The ratio of scales beyond which equations count as uneven.


class Spectrum(NamedTuple):
    """What an iteration has seen of the matrix, after preconditioning."""

    most_stretch: Tensor
    least_stretch: Tensor
    least_curvature: Tensor

    @classmethod
    def unknown(cls, zero: Tensor) -> Spectrum:
        return cls(zero, zero + zero.dtype.max, zero)

    def seeing(self, active: Tensor, other: Spectrum) -> Spectrum:
        joined = (
            tf.maximum(self.most_stretch, other.most_stretch),
            tf.minimum(self.least_stretch, other.least_stretch),
            tf.minimum(self.least_curvature, other.least_curvature),
        )
        return Spectrum(*(tf.where(active, a, b) for a, b in zip(joined, self, strict=True)))


class Solution(NamedTuple):
    x: Tensor
    residual: Tensor  # The true one, relative to the right side. It is NaN if that is not finite.
    solved: Tensor
    evidence: dict[str, Tensor]  # What `diagnosis` reads.
    scales: Scales | None = None  # Of the equations, where those were measured.


class _Run(NamedTuple):
    """What one run of a method found."""

    x: Tensor
    left: Tensor  # The length of the residual, as the method believes.
    steps: Tensor  # With those of earlier runs.
    spectrum: Spectrum


class _Goal(NamedTuple):
    """When a run stops."""

    weights: Tensor  # Of the elements of the residual, in its length.
    length: Tensor
    steps: Tensor  # With those of earlier runs.


class _Refinement(NamedTuple):
    active: Tensor
    best: _Run
    rest: Tensor
    weights: Tensor  # With which the rest was measured.
    is_rescaled: Tensor


def _rescaled_run(
    product: Map,
    preconditioner: Map | None,
    factors: tuple[Tensor, Tensor],
    b: Tensor,
    goal: _Goal,
    before: _Run,
    settings: Settings,
) -> _Run:
    """One run of a method, with factors on the rows and on the columns of the matrix."""
    (rows, columns), method = factors, _minres if settings.symmetric else _conjugate_residuals
    run = method(
        lambda v: rows * product(columns * v),
        (lambda v: preconditioner(v / rows) / columns) if preconditioner else None,
        rows * b,
        goal._replace(weights=goal.weights / rows),
        before,
        settings,
    )
    return run._replace(x=columns * run.x)


def _balancing(rows: Scales, columns: Scales, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The factors on the rows and on the columns that even a matrix out."""
    if symmetric:
        return tf.sqrt(rows.factors), tf.sqrt(rows.factors)
    return tf.where(columns.uneven, tf.ones([], rows.rows.dtype), rows.factors), columns.factors


def solve(
    product: Map,
    given: Tensor,
    settings: Settings,
    preconditioner: Map | None = None,
    matrix: Tensor | None = None,
    scales: tuple[Scales, Scales] | None = None,
) -> Solution:
    """Solves product(x) = given. With a `matrix` for each example, it starts by elimination.

    `scales` are those of the rows and of the columns.
    """
    b, scale, finite = _normalized(given)
    length = norm(b)
    aim, zero = settings.aim * length, tf.zeros_like(length)
    target = settings.precision * length if b.dims[-1] <= EXACT_SIZE else aim / 2
    rows, columns = scales or (Scales.even(b), Scales.even(b))
    uneven, balancing = rows.uneven | columns.uneven, _balancing(rows, columns, settings.symmetric)
    most_steps = tf.constant(settings.maxiter, tf.int64)
    first_steps = tf.minimum(most_steps, max(settings.maxiter, MAXITER) // 2)

    def measured(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        terms = rows.terms(product, x) if scales else zero
        gap, weights = b - product(x), rows.weights(b, terms, settings.precision)
        return gap, weights, norm(weights * gap)

    def refine(state: _Refinement) -> _Refinement:
        active, best, rest, weights, is_rescaled = state
        may_rescale = uneven & ~is_rescaled
        goal = _Goal(weights, target, tf.where(may_rescale, first_steps, most_steps))
        on_rows, on_columns = (tf.where(is_rescaled, f, tf.ones([], b.dtype)) for f in balancing)
        run = _rescaled_run(
            product, preconditioner, (on_rows, on_columns), only(active, rest), goal, best, settings
        )
        x = best.x + run.x
        x = tf.where(everywhere(tf.math.is_finite(x)), x, best.x)
        gap, new_weights, left = measured(x)
        better = active & (left < best.left)
        # Where the method believed itself done, only rounding is left, which is no use repeating.
        gains = tf.where(run.left <= target, left < best.left / 2, left < best.left * _LEAST_GAIN)
        kept = run._replace(x=tf.where(better, x, best.x), left=tf.where(better, left, best.left))
        goes_on = gains & (run.steps < goal.steps)
        active &= (goes_on | may_rescale) & (kept.left > aim) & (run.steps < most_steps)
        rest, weights = tf.where(better, gap, rest), tf.where(better, new_weights, weights)
        return _Refinement(active, kept, rest, weights, is_rescaled | (uneven & ~goes_on))

    if matrix is None:
        x, gap = tf.zeros_like(b), b
        weights = rows.weights(b, zero, settings.precision)
        left = norm(weights * b)
        active = length > 0
    else:
        x = _eliminated(matrix, b, settings.precision)
        gap, weights, left = measured(x)
        left = tf.where(length > 0, left, zero)
        active = ~(left <= aim)
    start = _Run(x, left, tf.zeros_like(length, tf.int64), Spectrum.unknown(zero))
    best = iterate(refine, _Refinement(active, start, gap, weights, tf.zeros_like(active))).best
    x = tf.cast(tf.cast(best.x * scale, settings.dtype), b.dtype)
    overflows = ~everywhere(tf.math.is_finite(x))
    lost, allowed = only(~overflows, x) / scale - best.x, max(settings.rtol, settings.precision)
    # What subnormal elements lose may be little of the solution, and still spoil its residual.
    is_subnormal = tf.abs(x) < float(settings.dtype.info.tiny)
    spoilt = norm(only(is_subnormal, lost)) * best.spectrum.most_stretch
    underflows = (norm(lost) > allowed * norm(best.x)) | (spoilt > allowed * length)
    residual = ratio(best.left, length)
    solved = finite & (residual <= settings.rtol) & ~overflows & ~underflows
    evidence = {"steps": best.steps, "overflows": overflows, "underflows": underflows}
    evidence |= best.spectrum._asdict()
    return Solution(_or_nan(finite, x), _or_nan(finite, residual), solved, evidence, rows)


def _eliminated(matrix: Tensor, b: Tensor, precision: float) -> Tensor:
    """The solution by LU factors, or zero where the matrix may be singular.

    There, elimination would add any part of the null space, and an iteration adds none.
    """
    lengths = norm(matrix)
    rows = only(tf.math.is_finite(lengths), ratio(matrix, lengths))
    regular = tf.linalg.slogdet(rows)[1][..., None] > math.log(precision) * 2 / 3
    rows = tf.where(regular[..., None], rows, tf.eye(b.dims[-1], dtype=b.dtype))
    x = tf.linalg.solve(rows, ratio(b[..., None], lengths))[..., 0]
    return only(regular & everywhere(tf.math.is_finite(x)), x)


def solve_with(
    solver: Map, product: Map, given: Tensor, settings: Settings, rows: Scales
) -> Solution:
    """Has a user's solver solve the system, and measures its answer.

    It is given a right side of moderate size, so that an absolute tolerance of its own cannot
    swallow a small cotangent. It is spared those that are zero, on which many divide by zero.
    """
    b, scale, finite = _normalized(given)
    length = norm(b)
    x = only(length > 0, solver(tf.where(length > 0, b, tf.ones_like(b)))) * scale
    weights = rows.weights(b, rows.terms(product, x / scale), settings.precision)
    gap = weights * (b - product(x / scale))
    residual = _or_nan(finite, ratio(norm(gap), length))
    return Solution(_or_nan(finite, x), residual, residual <= settings.rtol, {}, rows)


def _normalized(given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The right sides over their scales, those scales, and which are finite. The rest become 0."""
    finite = everywhere(tf.math.is_finite(given))
    b = only(finite, given)
    scale = binary_scale(b)
    return b / scale, scale, finite


def _or_nan(condition: Tensor, x: Tensor) -> Tensor:
    return tf.where(condition, x, tf.constant(math.nan, x.dtype))


def diagnosis(evidence: Mapping[str, float], settings: Settings, remedy: str) -> str:
    """Why `solve` failed for one system. `remedy` is what would improve the matrix."""
    if evidence["overflows"] or evidence["underflows"]:
        fault = "overflows" if evidence["overflows"] else "underflows"
        return f"the solution {fault} {settings.dtype.name}"
    if not math.isfinite(evidence["most_stretch"] + evidence.get("residual", 0)):
        return "a product with the matrix or the preconditioner is not finite"
    if evidence["steps"] >= settings.maxiter:
        reason = f"{settings.maxiter} iterations were too few; try {remedy} or more iterations"
    else:
        reason = f"more iterations do not improve it; try {remedy} or a larger rtol"
    # A product is a long computation, so this leaves it a third of the digits to lose.
    negligible = settings.precision ** (2 / 3) * evidence["most_stretch"]
    faults = []
    if evidence["least_curvature"] < -negligible:
        faults.append("indefinite")
    if evidence["least_stretch"] <= negligible:
        faults.append("singular, or nearly so")
    return f"the matrix is {', and '.join(faults)}, and {reason}" if faults else reason


class _Lanczos(NamedTuple):
    """The last two vectors of a basis that is orthonormal in the preconditioner's product."""

    vector: Tensor
    image: Tensor  # Of the vector, under the preconditioner.
    previous: Tensor
    coupling: Tensor  # Between the two.


class _Minres(NamedTuple):
    active: Tensor
    run: _Run  # Its x is the iterate nearest to a least-squares solution, or the one that is done.
    x: Tensor
    rest: Tensor
    weight: Tensor  # The residual's signed length in the preconditioner's norm.
    least_stretch: Tensor  # Of a residual, in this run.
    basis: _Lanczos
    directions: tuple[Tensor, Tensor]  # The last one, and the one before it.
    rotations: tuple[Tensor, Tensor, Tensor, Tensor]  # The cosine and sine, likewise.


def _unit(vector: Tensor, preconditioner: Map | None) -> tuple[Tensor, Tensor, Tensor]:
    """The vector and its image, scaled to a product of 1, and the length that they lose by it."""
    length = norm(vector)
    unit = ratio(vector, length)
    if preconditioner is None:
        return unit, unit, length
    image = preconditioner(unit)
    root = tf.sqrt(tf.maximum(dot(unit, image), 0))  # It is 0 for one that is not definite.
    return only(root > 0, ratio(unit, root)), only(root > 0, ratio(image, root)), length * root


def _minres(
    product: Map,
    preconditioner: Map | None,
    b: Tensor,
    goal: _Goal,
    before: _Run,
    settings: Settings,
) -> _Run:
    """Minimizes the residual, by Givens rotations of the Lanczos tridiagonal matrix."""
    vector, image, first = _unit(b, preconditioner)

    def step(s: _Minres) -> _Minres:
        (vector, image, previous, coupling), active = s.basis, s.active
        cos, sin, old_cos, old_sin = s.rotations
        moved = product(only(active, image))
        curvature = dot(image, moved)
        following = only(active, moved - curvature * vector - coupling * previous)
        following, following_image, length = _unit(following, preconditioner)
        diagonal = cos * curvature - old_cos * sin * coupling
        stretch = hypot(diagonal, cos * length)  # Of the residual, by the matrix.
        seen = Spectrum(hypot(curvature, length), stretch, tf.minimum(curvature, cos * diagonal))
        spectrum = s.run.spectrum.seeing(active, seen)
        nearest = tf.where(active & (stretch < s.least_stretch), s.x, s.run.x)
        # Past the least-squares solution of a singular system, x only grows, until the rounding of
        # its product is as large as the right side.
        rounding = settings.precision * spectrum.most_stretch
        reach = ratio(norm(s.x), norm(image))
        goes_on = active & (stretch > rounding) & (rounding * reach <= first / 10)

        above, far_above = sin * curvature + old_cos * cos * coupling, old_sin * coupling
        pivot = hypot(diagonal, length)
        new_cos, new_sin = ratio(diagonal, pivot), ratio(length, pivot)
        direction = image - above * s.directions[0] - far_above * s.directions[1]
        direction = ratio(only(goes_on, direction), pivot)
        x, weight = s.x + new_cos * s.weight * direction, -new_sin * s.weight
        rest = tf.where(goes_on, new_sin * new_sin * s.rest + weight * new_cos * following, s.rest)
        left, steps = norm(goal.weights * rest), s.run.steps + tf.cast(active, tf.int64)
        active = goes_on & (left > goal.length) & (steps < goal.steps)
        return _Minres(
            active,
            _Run(tf.where(goes_on & ~active, x, nearest), left, steps, spectrum),
            x,
            rest,
            weight,
            tf.minimum(s.least_stretch, stretch),
            _Lanczos(following, following_image, vector, length),
            (direction, s.directions[0]),
            (new_cos, new_sin, cos, sin),
        )

    zeros, zero = tf.zeros_like(b), tf.zeros_like(first)
    start = _Minres(
        active=(first > 0) & (before.steps < goal.steps),
        run=before._replace(x=zeros),
        x=zeros,
        rest=b,
        weight=first,
        least_stretch=zero + zero.dtype.max,
        basis=_Lanczos(vector, image, zeros, zero),
        directions=(zeros, zeros),
        rotations=(zero + 1, zero, zero + 1, zero),
    )
    return iterate(step, start).run


class _ConjugateResiduals(NamedTuple):
    active: Tensor
    run: _Run
    rest: Tensor
    source: Tensor  # A unit vector, from which the next direction is made.
    clock: Tensor  # The steps of this run, for all examples.
    milestone: Tensor  # The length of the residual when progress was last judged.
    directions: Tensor  # The latest ones, along the first axis. The oldest is overwritten.
    images: Tensor  # Their products with the matrix, which are orthonormal.


def _conjugate_residuals(
    product: Map,
    preconditioner: Map | None,
    b: Tensor,
    goal: _Goal,
    before: _Run,
    settings: Settings,
) -> _Run:
    """Minimizes the residual along directions whose images are orthonormal.

    While every direction is kept, the iterates are those of GMRES. After that it forgets the oldest
    and needs no restart, so that a matrix which is close to symmetric loses little.
    """
    size = b.dims[-1]
    kept = min(size, settings.history or (size if size <= _WHOLE_HISTORY else _HISTORY))

    def combined(weights: Tensor, vectors: Tensor) -> Tensor:
        return tf.reduce_sum(weights * vectors, 0)

    def step(s: _ConjugateResiduals) -> _ConjugateResiduals:
        source = only(s.active, s.source)
        direction = preconditioner(source) if preconditioner else source
        image = product(direction)
        stretch, overlaps = norm(image), []
        for _ in range(2):  # What is left after cancellation is not orthogonal yet.
            overlaps.append(dot(s.images, image))
            image -= combined(overlaps[-1], s.images)
        direction -= combined(overlaps[0] + overlaps[1], s.directions)
        length = norm(image)
        is_new = length > 2 * settings.precision * stretch
        image, direction = (only(is_new, ratio(v, length)) for v in (image, direction))
        distance = dot(image, s.rest)
        rest = s.rest - distance * image
        left, steps = norm(rest), s.run.steps + tf.cast(s.active, tf.int64)
        seen = Spectrum(stretch, stretch, tf.zeros_like(stretch))
        spectrum = s.run.spectrum.seeing(s.active, seen)
        run = _Run(s.run.x + distance * direction, norm(goal.weights * rest), steps, spectrum)

        is_judged = tf.equal((s.clock + 1) % tf.cast(4 * kept, tf.int64), 0)
        stalled = is_judged & (left > s.milestone * _LEAST_GAIN)
        slot = tf.reshape(s.clock % tf.cast(kept, tf.int64), [1, 1])
        return _ConjugateResiduals(
            s.active & is_new & (run.left > goal.length) & (steps < goal.steps) & ~stalled,
            run,
            rest,
            # A residual that has hardly moved would give the same direction again.
            tf.where(tf.abs(distance) > 0.03 * left, ratio(rest, left), image),
            s.clock + 1,
            tf.where(is_judged, left, s.milestone),
            tf.tensor_scatter_nd_update(s.directions, slot, direction[None]),
            tf.tensor_scatter_nd_update(s.images, slot, image[None]),
        )

    length, empty = norm(b), tf.zeros((kept, *b.dims), b.dtype)
    active = (length > 0) & (before.steps < goal.steps)
    run = before._replace(x=tf.zeros_like(b))
    clock = tf.zeros([], tf.int64)
    start = _ConjugateResiduals(active, run, b, ratio(b, length), clock, length, empty, empty)
    return iterate(step, start).run
