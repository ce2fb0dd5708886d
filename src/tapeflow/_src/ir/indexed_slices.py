"""IndexedSlices: a tensor that is zero but for some rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import current_hooks
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest


def _on_dense(method: str) -> Callable[..., Any]:
    """An operator that is applied to the whole tensor."""
    return lambda slices, *args: getattr(current_hooks().densify(slices), method)(*args)


class IndexedSlices(nest.Composite):
    """Stands for a tensor of zeros, to whose row `indices[i]` each `values[i]` is added.

    It is the gradient of `gather` and `embedding_lookup` in their table, and costs the rows that
    were read. Any op or operator takes it as the tensor that it stands for, which needs
    `dense_shape`. Only its negative is IndexedSlices again.

    Args:
        values: The rows, of shape `indices.shape + dense_shape[1:]`.
        indices: The integer position of each row. Rows with the same position add up.
        dense_shape: The shape of the whole tensor, as a vector of integers, or None.

    Examples:
        >>> rows = tf.IndexedSlices(tf.constant([1.0, 2.0]), tf.constant([2, 2]), [3])
        >>> tf.convert_to_tensor(rows).numpy()
        array([0., 0., 3.], dtype=float32)
    """

    __array_priority__ = 100  # Makes NumPy leave `array * slices` to the slices.
    __add__, __radd__ = _on_dense("__add__"), _on_dense("__radd__")
    __sub__, __rsub__ = _on_dense("__sub__"), _on_dense("__rsub__")
    __mul__, __rmul__ = _on_dense("__mul__"), _on_dense("__rmul__")
    __truediv__, __rtruediv__ = _on_dense("__truediv__"), _on_dense("__rtruediv__")
    __floordiv__, __rfloordiv__ = _on_dense("__floordiv__"), _on_dense("__rfloordiv__")
    __mod__, __rmod__ = _on_dense("__mod__"), _on_dense("__rmod__")
    __pow__, __rpow__ = _on_dense("__pow__"), _on_dense("__rpow__")
    __matmul__, __rmatmul__ = _on_dense("__matmul__"), _on_dense("__rmatmul__")
    __lt__, __le__ = _on_dense("__lt__"), _on_dense("__le__")
    __gt__, __ge__ = _on_dense("__gt__"), _on_dense("__ge__")
    __abs__, __getitem__ = _on_dense("__abs__"), _on_dense("__getitem__")
    __iter__ = _on_dense("__iter__")

    def __init__(
        self, values: Any, indices: Any, dense_shape: Tensor | Sequence[int] | None = None
    ) -> None:
        # The parts are tensors, except that `Session.run` returns arrays in their place.
        self.values, self.indices, self.dense_shape = values, indices, dense_shape

    @property
    def dtype(self) -> DType:
        """The dtype of `values`."""
        return self.values.dtype

    @property
    def shape(self) -> TensorShape:
        """The shape of the whole tensor, as far as it is known."""
        given = self.dense_shape
        dims = static_value(given) if isinstance(given, Tensor) else given
        return TensorShape(None if dims is None else [int(size) for size in dims])

    @property
    def ndim(self) -> int | None:
        """The number of axes of the whole tensor, or None if that is not known."""
        return self.shape.rank

    def get_shape(self) -> TensorShape:
        """Gives the shape, as the property `shape` does.

        Returns:
            The shape of the whole tensor, as far as it is known.
        """
        return self.shape

    def __neg__(self) -> "IndexedSlices":
        return IndexedSlices(-self.values, self.indices, self.dense_shape)

    def __repr__(self) -> str:
        parts = f"indices={self.indices}, values={self.values}, dense_shape={self.dense_shape}"
        return f"IndexedSlices({parts})"

    def numpy(self) -> np.ndarray:
        """Returns the whole tensor as an array."""
        return current_hooks().densify(self).numpy()

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return current_hooks().densify(self).__array__(dtype, copy)

    def _take_apart(self) -> tuple[Sequence[Any], None]:
        return (self.values, self.indices, self.dense_shape), None

    @classmethod
    def _put_together(cls, static: None, parts: Sequence[Any]) -> "IndexedSlices":
        return IndexedSlices(*parts)
