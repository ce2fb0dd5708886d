"""Reading the time from compiled code."""

import time

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.effects.callbacks import numpy_function


def _now() -> np.float64:
    return np.float64(time.time())


def timestamp(name: str | None = None) -> Tensor:
    """Reads the clock, each time that the program reaches this point.

    Args:
        name: A name for the op.

    Returns:
        The seconds since the start of 1970 in UTC, as a float64 scalar.

    Examples:
        >>> tf.timestamp().dtype
        tf.float64
    """
    return numpy_function(_now, [], TensorSpec([], dtypes.float64), name=name)
