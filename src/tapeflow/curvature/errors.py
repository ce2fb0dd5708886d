"""How a solver says that it has no answer, or that one is in doubt."""

from __future__ import annotations

import math
import sys
import warnings
from typing import Any

from tapeflow._src.ir.trace import PACKAGE


class ConvergenceError(RuntimeError):
    """A solver stopped before it reached its tolerance, or its answer failed its own check.

    The error keeps `residual` and `result` as attributes.

    Args:
        message: What went wrong.
        residual: The relative residual that the solver reached.
        result: What it had found by then, in the form that it would have returned.
    """

    def __init__(self, message: str, residual: float = math.nan, result: Any = None) -> None:
        super().__init__(message)
        self.residual, self.result = residual, result


def warn(message: str) -> None:
    """Gives a RuntimeWarning at the innermost line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
