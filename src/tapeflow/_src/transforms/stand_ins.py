"""Letting a traced rule read variables when its backward pass runs.

A graph is given the value of each variable on entry, and a rule's graph is part of the function
that it belongs to. So beside that early value, a rule captures two tensors that stand in for the
variable: a flag that is false, and zeros. They pass through loops, branches and calls like any
other tensor. A sweep replaces them with true and the variable itself when it hands them to a
backward pass. Where nothing replaces them, as in forward mode, the early value is the right one.
"""

import weakref
from collections.abc import Callable, Iterable

import numpy as np

from tapeflow._src._native import VariableBase, current_trace, stand_ins
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.constants import constant
from tapeflow._src.transforms.aliases import Source

# By the variable's serial number. They last as long as a graph or a tape holds them.
_flags: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_values: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _stand_in(
    table: weakref.WeakValueDictionary[int, Tensor],
    variable: VariableBase,
    zeros: np.ndarray,
    replace: Callable[[VariableBase], Source],
) -> Tensor:
    if (known := table.get(variable.serial)) is not None:
        return known
    reference = weakref.ref(variable)
    tensor = table[variable.serial] = from_numpy(zeros, copy=False)
    stand_ins()[tensor.serial] = lambda: None if (v := reference()) is None else replace(v)
    weakref.finalize(tensor, stand_ins().pop, tensor.serial)
    return tensor


def _true(_: VariableBase) -> Tensor:
    # In a trace it is a constant, so that the compiler drops the choice.
    return constant(True, dtypes.bool) if current_trace() else from_numpy(np.array(True))


def stand_ins_for(variable: VariableBase) -> tuple[Tensor, Tensor]:
    """The flag and the zeros of a variable whose shape is fixed."""
    # Large zeros from NumPy take no memory until they are written, and these never are.
    zeros = np.zeros(variable.type.dims, variable.type.dtype.numpy)
    flag = _stand_in(_flags, variable, np.array(False), _true)
    return flag, _stand_in(_values, variable, zeros, lambda v: v)


def present_value(x: Tensor) -> Source:
    """What a backward pass takes for a tensor. The native sweep does the same."""
    replace = stand_ins().get(x.serial)
    found = None if replace is None else replace()
    return x if found is None else found


def withdrawn(variables: Iterable[VariableBase]) -> dict[int, Tensor]:
    """Plain flags to put in place of those of some variables, by the ids of the latter.

    A call in which those variables have other values needs them, so that its rules keep to those.
    """
    flags = [_flags.get(variable.serial) for variable in variables]
    return {id(flag): from_numpy(np.array(False)) for flag in flags if flag is not None}
