"""The checks that `enable_check_numerics` puts after ops, and the alarms of singular points."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src.ir.graph import Origin
from tapeflow._src.ir.primitive import Arrays
from tapeflow._src.ir.trace import user_line
from tapeflow._src.primitives.effects import Effect, summary
from tapeflow._src.util.errors import InvalidArgumentError


def _where(origin: Origin) -> Origin:
    """The origin, with the user's line filled in.

    An eager op's program is cached for all its callers and so has no line. The line then comes from
    the tape entry that is being differentiated, or else from the Python stack.
    """
    if origin.line:
        return origin
    entry = _native.backward_origin()
    return Origin(origin.op, *((entry.file, entry.line) if entry else user_line()))


class OriginParams(NamedTuple):
    origin: Origin


class _Finite(Effect[OriginParams]):
    """Takes (is_finite(x), x), and raises unless every element is finite."""

    name = "check_finite"

    def reference(self, arrays: Sequence[np.ndarray], params: OriginParams) -> Arrays:
        finite, x = arrays
        if finite.all():
            return True
        what = " and ".join(n for n, f in (("NaN", np.isnan), ("Inf", np.isinf)) if f(x).any())
        place = _where(params.origin)
        # A traced function runs its ops and their derivatives as one program.
        maker = f"{place} or its derivative" if params.origin.line else str(place)
        raise InvalidArgumentError(
            f"Detected Infinity or NaN: "
            f"{f'the gradient of {place}' if _native.backward_origin() else maker} gave {what} "
            f"in {x.size - finite.sum()} of {x.size} elements of {x.dtype}{list(x.shape)}: "
            f"{summary(x, 3)}"
        )


class _Unsuppressed(Effect[OriginParams]):
    """Warns where its operand is false, which is where `mul_no_nan` hid an infinity or a NaN."""

    name = "check_product"

    def reference(self, arrays: Sequence[np.ndarray], params: OriginParams) -> Arrays:
        (plain,) = arrays
        if not plain.all():
            place = _where(params.origin)
            message = (
                f"the zero-factor rule made 0 of {plain.size - plain.sum()} products of 0 with "
                f"an infinity or NaN, in the derivative of {place}"
            )
            warnings.warn_explicit(message, RuntimeWarning, place.file, place.line)
        return True


class AlarmParams(NamedTuple):
    respond: Callable[..., None]


class _Alarm(Effect[AlarmParams]):
    """Calls a function on its other operands, unless all of its first is true."""

    name = "alarm"

    def reference(self, arrays: Sequence[np.ndarray], params: AlarmParams) -> Arrays:
        quiet, *evidence = arrays
        if not quiet.all():
            params.respond(*evidence)
        return True


check_finite, check_product, alarm = _Finite(), _Unsuppressed(), _Alarm()
