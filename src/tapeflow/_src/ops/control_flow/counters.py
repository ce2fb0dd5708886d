"""The Python ints among the variables of an eager `while_loop`."""

import operator
from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes

_Operator = Callable[[Any, Any], Any]


def is_int32(value: object) -> bool:
    if not isinstance(value, int) or isinstance(value, bool):
        return False
    return -(2**31) <= value < 2**31


def _arithmetic(function: _Operator, reflected: bool = False) -> _Operator:
    def method(counter: int, other: Any) -> object:
        a, b = (other, int(counter)) if reflected else (int(counter), other)
        if not is_int32(other):
            return function(a, b)
        # Only tensors wrap around as the traced loop does, and raise its error for a zero divisor.
        if b != 0 and isinstance(result := function(int(a), int(b)), int) and is_int32(result):
            return Counter(result)
        return Counter(operator.index(function(to_tensor(a, dtypes.int32), b)))

    return method


def _comparison(function: _Operator) -> _Operator:
    def method(counter: int, other: object) -> object:
        result = function(int(counter), int(other) if isinstance(other, Counter) else other)
        return to_tensor(result) if isinstance(result, bool) else result

    return method


class Counter(int):
    """An int that takes the dtype of whatever tensor it meets, as a Python int does.

    Among other ints it acts as the int32 tensor that it would be in a trace, and it has that
    tensor's public attributes, such as `numpy`.
    """

    __slots__ = ()
    __hash__ = int.__hash__

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(to_tensor(int(self)), name)
