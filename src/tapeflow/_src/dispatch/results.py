"""What users can tell of the tensors that a traced call returns, beside their values."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapeflow._src.ir.graph import Origin, Symbol
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives.elementwise import identity
from tapeflow._src.util.nest import flatten

_CALL = "_noted_call"


def renewed(x: Tensor) -> Tensor:
    """An operand as a result. As in eager code, its gradient and attributes are then its own."""
    # Nothing else tells two integers or bools apart, and loops are analysed through those.
    shows = x.dtype.differentiable or getattr(x, "__dict__", None)
    return identity(x) if shows and not is_list(x.type) else x


def distinct(result: object, arguments: Sequence[object], origin: Origin) -> object:
    """Renews the results that the op at `origin` did not make, as when it changes nothing."""
    if type(result) is list or type(result) is tuple:
        return type(result)([distinct(item, arguments, origin) for item in result])
    if type(result) is Symbol:
        return result if result.node and result.node.origin is origin else renewed(result)
    if type(result) is Tensor and any(result is x for x in flatten(arguments)):
        return renewed(result)
    return result


class NotedCall(NamedTuple):
    """The call of an op that made a tensor."""

    op: str
    args: Sequence[object]
    kwargs: Mapping[str, object]


def note_call(x: Tensor, call: NotedCall) -> None:
    setattr(x, _CALL, call)


def call_behind(x: Tensor) -> NotedCall | None:
    return getattr(x, _CALL, None)
