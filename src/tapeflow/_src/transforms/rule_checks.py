"""Checks of a rule that iterates to a tolerance, for faults that its own results do not show."""

import functools
import warnings
from collections.abc import Sequence

from tapeflow._src._native import Tape
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.primitive import given
from tapeflow._src.ir.trace import recording, user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import zeros_like
from tapeflow._src.ops.array.masks import where
from tapeflow._src.ops.control_flow.branches import cond
from tapeflow._src.ops.control_flow.loops import while_loop
from tapeflow._src.ops.math.arithmetic import cast, maximum
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.matrices import hermitian_part
from tapeflow._src.primitives.numerics import AlarmParams, alarm
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.probes import (
    Backward,
    Response,
    at_each,
    combined,
    norm,
    precision,
    probes_like,
)

SLACK = 100  # A derivative may be this many times less exact than its rule.
_GROWTH = 32  # Probes grow in steps, since a solver may never meet its tolerance on a huge one.
_STALLS = (
    "forward mode and higher orders differentiate a custom gradient in its upstream gradient, but "
    "this one gives zero unless that is large; if it iterates, tighten its tolerance"
)
_INEXACT = (
    "this higher derivative passes through the steps of a custom gradient that iterates, whose "
    "derivative in the values that it closes over has not converged, so the result may be wrong. "
    "Give the solver a custom gradient of its own, and call that inside the rule."
)


def check_takes_steps(backward: Backward, response: Response) -> None:
    """Refuses a rule that gives zero for probes only because they are within its tolerance."""
    steps = 2 if any(x.dtype is dtypes.float16 for x in response.start) else 6

    def larger(_: Tensor, probes: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        probes = combined(probes, _GROWTH, probes, 0)
        return norm(given(backward(probes))), probes

    start = norm([*response.at_start, *response.change]), list(response.start)
    with recording(()):
        size, _ = while_loop(lambda size, _: size == 0, larger, start, maximum_iterations=steps)
        check(~((start[0] == 0) & (size > 0)), _STALLS)


@op("slope", "value")
def _keeping_symmetry(slope: TensorLike, value: TensorLike) -> Tensor:
    """Of the slope in a Hermitian matrix, the Hermitian part. Some solvers take no other matrix."""
    g, x = to_tensor(slope), to_tensor(value)
    if len(x.dims) < 2 or x.dims[-1] != x.dims[-2]:
        return g
    is_hermitian = norm([x - hermitian_part(x)]) <= precision([x]) ** 0.5 * norm([x])
    return where(is_hermitian, hermitian_part(g), g)


def check_closure_derivative(
    backward: Backward, cotangents: Sequence[Tensor], closure: Sequence[Source]
) -> None:
    """Warns if a linear rule's steps have the wrong derivative in `closure`, such as a matrix.

    The right one is linear in the cotangents. That of a solver which stops early is not: conjugate
    gradients take one step for each distinct eigenvalue, which is too few for a nearby matrix.
    """

    def slopes(point: Sequence[Tensor | None]) -> list[Tensor]:
        tape = Tape(False)
        for x in closure:
            tape.watch(x)
        with recording((tape,)):
            gradients = [g for g in given(backward(point)) if g.dtype.differentiable]
        found = tape.gradient(gradients, probes_like(gradients), closure)
        pairs = zip(found, closure, strict=True)
        return [
            zeros_like(x) if slope is None else _keeping_symmetry(slope, x) for slope, x in pairs
        ]

    def is_additive() -> Tensor:
        probes, size = response.start, norm(cotangents)
        scale = norm(probes) / where(size > 0, size, 1)
        own = [c * cast(scale, c.dtype) if c.dtype.differentiable else c for c in cotangents]
        a, b, both = at_each(slopes, [own, probes, combined(own, 1, probes, 1)])
        error = norm(combined(combined(a, 1, b, 1), 1, both, -1))
        tolerance = maximum(SLACK * response.bend, precision([*cotangents, *a]) ** (1 / 3))
        return ~(error > tolerance * (norm(a) + norm(b))) | (size == 0)

    warn = functools.partial(warnings.warn_explicit, _INEXACT, RuntimeWarning, *user_line())
    with recording(()):
        response = Response.of(backward, cotangents, near_zero=False)
        is_sound = cond(response.is_linear, is_additive, lambda: to_tensor(True))
        alarm.bind(is_sound, params=AlarmParams(warn))
