"""How a solver says that it has no answer, or that one is in doubt."""

from __future__ import annotations

import sys
import warnings

from tapeflow._src.ir.trace import PACKAGE
from tapeflow.func.implicit.convergence import ConvergenceError as ConvergenceError


def warn(message: str) -> None:
    """Gives a RuntimeWarning at the innermost line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
