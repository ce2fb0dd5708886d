"""The `assign` method of `variable[key]`, which is otherwise a plain tensor."""

import weakref
from collections.abc import Callable

from tapeflow._src._native import Tensor, VariableBase
from tapeflow._src.dispatch.aliases import TensorLike

_Writer = Callable[[TensorLike], VariableBase | Tensor]
# By the serial number of the subscript. The reference's callback forgets an entry when it is freed.
_writers: dict[int, tuple[_Writer, weakref.ref[Tensor]]] = {}


def make_assignable(part: Tensor, write: _Writer) -> None:
    """Gives `part` an `assign` method, which calls `write`."""
    serial = part.serial
    _writers[serial] = write, weakref.ref(part, lambda _: _writers.pop(serial, None))


class AssignablePart(Tensor):
    """The member of Tensor that lets `variable[key].assign(value)` write to the variable."""

    __slots__ = ()

    @property
    def assign(self) -> Callable[..., VariableBase | Tensor]:
        """On a subscript of a variable, a function that writes to that part of the variable."""
        if self.serial not in _writers:
            raise AttributeError("only a variable, or a subscript of one, has `assign`")
        write, _ = _writers[self.serial]
        return lambda val, name=None: write(val)
