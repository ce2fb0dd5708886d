"""The methods of Tensor that only read it. Its operators are in ops/operators.py."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapeflow._src._native import Tensor, TensorType, VariableBase
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError


class Reference:
    """A hashable stand-in for a tensor or variable, whose own `==` is elementwise."""

    def __init__(self, target: Tensor | VariableBase) -> None:
        self._target = target

    def deref(self) -> Any:
        """Returns the tensor or variable."""
        return self._target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and other._target is self._target

    def __hash__(self) -> int:
        return id(self._target)


def _scalar(tensor: Tensor) -> Any:
    array = to_numpy(tensor)
    if array.size != 1:
        raise TypeError(f"only a tensor of one element is a Python number, not {tensor.type}")
    return array.item()


class TensorMethods(Tensor):
    """An immutable array with a dtype and a shape.

    Make one with `tf.constant` or `tf.convert_to_tensor`; every op returns them. Python's
    operators and subscripts work as they do in NumPy, except that both operands must have one
    dtype. Since `==` is elementwise, a tensor has no hash: use `ref()` as a key. While a function
    is being traced its tensors are symbolic: they have no data, and may have sizes of None.

    Examples:
        >>> x = tf.constant([[1.0, 2.0], [3.0, 4.0]])
        >>> x.shape, x.dtype
        (TensorShape([2, 2]), tf.float32)
        >>> (x @ x + 1)[0].numpy()
        array([ 8., 11.], dtype=float32)
    """

    __slots__ = ()
    __array_priority__ = 100  # Makes NumPy leave `array + tensor` to the tensor.

    @property
    def shape(self) -> TensorShape:
        """What is known of the shape: all of it, except while tracing."""
        return TensorShape._of(self.type)

    @property
    def ndim(self) -> int | None:
        """The number of axes, or None if that is not known while tracing."""
        return None if self.dims is None else len(self.dims)

    def get_shape(self) -> TensorShape:
        """Returns `shape`."""
        return TensorShape._of(self.type)

    def numpy(self) -> Any:
        """Copies the data to NumPy. A tensor that is being traced has none.

        Returns:
            An array, or a NumPy scalar at rank 0. Strings come as `bytes`.
        """
        array = to_numpy(self)
        return array.copy() if array.ndim else array[()]

    def ref(self) -> Reference:
        """Makes a key for sets and dicts, which cannot hold the tensor itself.

        Returns:
            An object that equals only other references to this tensor, and whose `deref()` gives
            the tensor back.
        """
        return Reference(self)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(to_numpy(self), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(to_numpy(self))

    def __int__(self) -> int:
        return int(_scalar(self))

    def __float__(self) -> float:
        return float(_scalar(self))

    def __complex__(self) -> complex:
        return complex(_scalar(self))

    def __index__(self) -> int:
        if not self.dtype.is_integer or self.dims:
            raise TypeError(f"only an integer scalar can be an index, not {self.type}")
        return int(_scalar(self))

    def __len__(self) -> int:
        if self.dims == ():
            raise TypeError("a scalar tensor has no length")
        if self.dims is None or self.dims[0] is UNKNOWN:
            raise OperatorNotAllowedInGraphError(
                f"the length of {self.type} is not known while tracing; use tf.shape(x)[0]"
            )
        return int(self.dims[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        data = self.numpy()
        text = repr(data) if self.dims or self.dtype is dtypes.string else str(data)
        gap = "\n" if "\n" in text else ""
        return f"<tf.Tensor: shape={self.shape}, dtype={self.dtype.name}, numpy={gap}{text}>"

    def __str__(self) -> str:
        if type(self) is not Tensor:
            return repr(self)
        text = str(self.numpy())
        gap = "\n" if "\n" in text else ""
        return f"tf.Tensor({gap}{text}, shape={self.shape}, dtype={self.dtype.name})"

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if type(self) is Tensor else repr(self)

    def __reduce__(self) -> tuple[Callable[[np.ndarray], Tensor], tuple[np.ndarray]]:
        return from_numpy, (to_numpy(self),)


def _type_text(self: TensorType) -> str:
    return f"{self.dtype.name}{'[...]' if self.dims is None else list(self.dims)}"


class TensorTypeMethods:
    """A dtype and a shape, which may be partly unknown. Equal types are one object."""

    __repr__: Callable[..., str] = _type_text
