"""Python's built-in functions, for tensors whose values or sizes are not decided yet."""

import functools
from collections.abc import Callable

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.ops.control_flow.carries import StructureError
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.transforms.autograph import calls
from tapeflow._src.transforms.autograph.conditions import is_traced, truth
from tapeflow._src.transforms.autograph.places import MISSING

Function = Callable[..., object]


def _len(x: Tensor) -> int | Tensor:
    return shape(x)[0] if x.dims is None or x.dims[:1] == (UNKNOWN,) else len(x)


def _range(*bounds: TensorLike) -> Tensor:
    start, stop, step = to_tensors(*(0, *bounds, 1)[len(bounds) > 1 :][:3])
    # Unlike tf.range, it is empty if its step leads away from its end.
    return creation.range(start, start + (stop - start) * _sign_agrees(stop - start, step), step)


def _sign_agrees(a: Tensor, b: Tensor) -> Tensor:
    return arithmetic.cast((a > 0) == (b > 0), a.dtype)


def _extremum(
    builtin: Callable[..., Tensor], pairwise: Callable[[Tensor, Tensor], Tensor]
) -> Callable[..., Tensor]:
    def overload(*args: Tensor) -> Tensor:
        values = list(args[0]) if len(args) == 1 else args
        return functools.reduce(pairwise, values) if values else builtin(values)

    return overload


def _overloaded(builtin: Function, overload: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        if kwargs or not any(map(is_traced, args)):
            return builtin(*args, **kwargs)
        return overload(*(to_tensor(x) if is_traced(x) else x for x in args))

    return call


def _getattr(owner: object, name: str, /, *default: object) -> object:
    value = getattr(owner, name, *default)
    if default and any(value is x for x in calls.current.maybe_missing):
        raise StructureError(
            f"a tensor decides whether the attribute {name} has been set; "
            "give it the same kind of value before the loop or branch"
        )
    return value


def _hasattr(owner: object, name: str, /) -> bool:
    return _getattr(owner, name, MISSING) is not MISSING


_ON_TENSORS: list[tuple[Function, Function]] = [
    (bool, truth),
    (float, lambda x: x if x.dtype.is_floating else arithmetic.cast(x, dtypes.float32)),
    (int, lambda x: x if x.dtype.is_integer else arithmetic.cast(x, dtypes.int32)),
    (len, _len),
    (max, _extremum(max, arithmetic.maximum)),
    (min, _extremum(min, arithmetic.minimum)),
    (range, _range),
]
OVERLOADS = {id(builtin): _overloaded(builtin, overload) for builtin, overload in _ON_TENSORS}
OVERLOADS |= {id(hasattr): _hasattr, id(getattr): _getattr}
