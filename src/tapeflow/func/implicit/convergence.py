"""How a solver says that it has no answer, from inside a compiled program."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.numerics import AlarmParams, alarm
from tapeflow._src.util import nest
from tapeflow.func.implicit import krylov, newton

_NAMED = 10  # The most examples that a message lists.


class ConvergenceError(RuntimeError):
    """A solver stopped before it reached its tolerance, or its answer failed its own check.

    The error keeps `residual`, `result` and `examples` as attributes.

    Args:
        message: What went wrong.
        residual: The residual that the solver reached, or the largest of them. It is relative for
            a linear system or an eigenvalue, and a plain length for a root or a fixed point.
        result: What it had found by then, in the form that it would have returned, with a leading
            axis for each `vmap` around it. It is None for the solve of a derivative.
        examples: Under `vmap`, the positions of the examples that failed. They are tuples under
            several maps, the outermost first.
    """

    def __init__(
        self,
        message: str,
        residual: float = math.nan,
        result: Any = None,
        examples: Sequence[int | tuple[int, ...]] = (),
    ) -> None:
        super().__init__(message)
        self.residual, self.result, self.examples = residual, result, list(examples)


@dataclasses.dataclass(frozen=True)
class Report:
    """Raises the error of a solve. It compares by value, so that equal graphs share a program."""

    task: str
    settings: krylov.Settings | newton.Settings
    structure: nest.Structure | None  # Of the result, if the error is to hold that.
    names: tuple[str, ...] = ()  # Of the columns of the evidence.

    def __call__(self, table: np.ndarray, *leaves: np.ndarray) -> None:
        columns = dict(zip(self.names, np.moveaxis(table, -1, 0), strict=True))
        failed = [tuple(map(int, position)) for position in np.argwhere(columns["solved"] == 0)]
        worst = max(failed, key=lambda at: np.nan_to_num(columns["residual"][at], nan=math.inf))
        evidence = {name: float(column[worst]) for name, column in columns.items()}
        examples = [at[0] if len(at) == 1 else at for at in failed if at]
        message = f"{self.task} did not converge{_naming(examples)}: {self._reason(evidence)}"
        with eagerly():
            tensors = [tf.constant(leaf) for leaf in leaves]
        result = None if self.structure is None else self.structure.unflatten(tensors)
        raise ConvergenceError(message, evidence["residual"], result, examples)

    def _reason(self, evidence: dict[str, float]) -> str:
        settings, residual = self.settings, evidence["residual"]
        if isinstance(settings, newton.Settings):
            return f"the residual is {residual:.3g}; {newton.diagnosis(evidence, settings)}"
        if not evidence["finite"]:
            return "the right side has NaN or infinite elements"
        if not evidence.get("linear", True):
            return f"matvec is not linear, and the relative residual is {residual:.3g}"
        if "steps" in evidence:
            remedy = "a preconditioner" + ("" if settings.symmetric else ", a longer history")
            cause = krylov.diagnosis(evidence, settings, remedy)
        else:
            cause = (
                "that is the answer of the solver that was passed, which has to solve for the "
                "matvec that it is given, and that is the adjoint in reverse mode"
            )
        return f"the relative residual is {residual:.3g}, not {settings.rtol:.3g}; {cause}"


def _naming(examples: Sequence[int | tuple[int, ...]]) -> str:
    if not examples:
        return ""
    more = f" and {len(examples) - _NAMED} more" if len(examples) > _NAMED else ""
    listed = ", ".join(map(str, examples[:_NAMED]))
    return f" for example{'s' if len(examples) > 1 else ''} {listed}{more}"


def checked(solution: krylov.Solution, report: Report, leaves: Sequence[Tensor]) -> Tensor:
    """The solution, which cannot be read without raising if it failed. `leaves` are its parts."""
    x, columns = solution.x, {"solved": solution.solved, "residual": solution.residual}
    columns |= solution.evidence
    table = tf.concat([tf.cast(column, x.dtype) for column in columns.values()], -1)
    params = AlarmParams(dataclasses.replace(report, names=tuple(columns)))
    # The result reads the alarm, which therefore stays where a derivative drops all effects.
    passed = alarm.bind(solution.solved, table, *leaves, params=params)
    return tf.where(passed, x, tf.zeros_like(x))
