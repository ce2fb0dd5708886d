"""Assertions, and finding where numbers or derivatives go wrong."""

from tapeflow._src.ops.effects.assertions import (
    assert_equal,
    assert_greater,
    assert_greater_equal,
    assert_less,
    assert_less_equal,
    assert_near,
    assert_non_negative,
    assert_positive,
    assert_rank,
)
from tapeflow._src.ops.effects.printing import Assert
from tapeflow._src.transforms.numerics import (
    assert_all_finite,
    check_numerics,
    disable_check_numerics,
    enable_check_numerics,
)
from tapeflow.func.checks import check_gradients

__all__ = [
    "Assert",
    "assert_all_finite",
    "assert_equal",
    "assert_greater",
    "assert_greater_equal",
    "assert_less",
    "assert_less_equal",
    "assert_near",
    "assert_non_negative",
    "assert_positive",
    "assert_rank",
    "check_gradients",
    "check_numerics",
    "disable_check_numerics",
    "enable_check_numerics",
]
