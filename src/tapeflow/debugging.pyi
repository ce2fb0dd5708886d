# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.effects.assertions import assert_equal as assert_equal
from tapeflow._src.ops.effects.assertions import assert_greater as assert_greater
from tapeflow._src.ops.effects.assertions import assert_greater_equal as assert_greater_equal
from tapeflow._src.ops.effects.assertions import assert_less as assert_less
from tapeflow._src.ops.effects.assertions import assert_less_equal as assert_less_equal
from tapeflow._src.ops.effects.assertions import assert_near as assert_near
from tapeflow._src.ops.effects.assertions import assert_negative as assert_negative
from tapeflow._src.ops.effects.assertions import assert_non_negative as assert_non_negative
from tapeflow._src.ops.effects.assertions import assert_non_positive as assert_non_positive
from tapeflow._src.ops.effects.assertions import assert_positive as assert_positive
from tapeflow._src.ops.effects.assertions import assert_rank as assert_rank
from tapeflow._src.ops.effects.assertions import assert_shapes as assert_shapes
from tapeflow._src.ops.effects.assertions import assert_type as assert_type
from tapeflow._src.ops.effects.printing import Assert as Assert
from tapeflow._src.transforms.numerics import assert_all_finite as assert_all_finite
from tapeflow._src.transforms.numerics import check_numerics as check_numerics
from tapeflow._src.transforms.numerics import disable_check_numerics as disable_check_numerics
from tapeflow._src.transforms.numerics import enable_check_numerics as enable_check_numerics
from tapeflow.func.checks import check_gradients as check_gradients

__all__ = [
    "Assert",
    "assert_all_finite",
    "assert_equal",
    "assert_greater",
    "assert_greater_equal",
    "assert_less",
    "assert_less_equal",
    "assert_near",
    "assert_negative",
    "assert_non_negative",
    "assert_non_positive",
    "assert_positive",
    "assert_rank",
    "assert_shapes",
    "assert_type",
    "check_gradients",
    "check_numerics",
    "disable_check_numerics",
    "enable_check_numerics",
]
