"""Variables."""

from typing import Any

import numpy as np

from tapeflow._native import Cell, current_frame
from tapeflow.core import dtypes
from tapeflow.core.errors import ShapeError
from tapeflow.core.frame import eagerly
from tapeflow.core.shapes import TensorShape
from tapeflow.core.tensor import Reference, Tensor, TensorType
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.dispatch.state import read_variable, write_variable
from tapeflow.ops.arithmetic import add, subtract
from tapeflow.primitives import layout


@op("value")
def _fitted(value: Any, dtype: Any, dims: tuple[int, ...]) -> Tensor:
    x = to_tensor(value, dtype)
    if x.dims != dims:
        raise ShapeError(f"cannot assign shape {list(x.dims)} to a variable of shape {list(dims)}")
    return layout.reshape(x, dims)


class Variable(Cell):
    """A tensor that can be assigned. Tapes watch the trainable ones by themselves."""

    __array_priority__ = 100

    def __init__(
        self,
        initial_value: Any = None,
        trainable: bool | None = None,
        name: Any = None,
        dtype: Any = None,
    ) -> None:
        with eagerly():
            value = initial_value() if callable(initial_value) else initial_value
            self._value = to_tensor(value, None if dtype is None else dtypes.as_dtype(dtype))
        self.type: TensorType = self._value.type
        self._trainable = trainable is None or bool(trainable)
        self.name = f"{name or 'Variable'}:0"

    @property
    def dtype(self) -> dtypes.DType:
        return self.type.dtype

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self.type.dims)

    @property
    def trainable(self) -> bool:
        return self._trainable

    def read_value(self) -> Tensor:
        return read_variable(self)

    def numpy(self) -> Any:
        return read_variable(self).numpy()

    def ref(self) -> Reference:
        return Reference(self)

    def assign(self, value: Any) -> "Variable":
        if current_frame() or type(value) is not Tensor or value.type is not self.type:
            value = _fitted(value, self.dtype, self.type.dims)
        write_variable(self, value)
        return self

    def assign_add(self, delta: Any) -> "Variable":
        return self.assign(add(self, delta))

    def assign_sub(self, delta: Any) -> "Variable":
        return self.assign(subtract(self, delta))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return read_variable(self).__array__(dtype, copy)

    def __repr__(self) -> str:
        return f"<tf.Variable {self.name!r} shape={self.shape} dtype={self.dtype.name}>"
