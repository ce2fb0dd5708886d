"""IndexedSlices: a tensor that is zero but for some rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import current_hooks
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest


class IndexedSlices(nest.Composite):
    """Stands for a tensor of zeros, to whose row `indices[i]` each `values[i]` is added.

    It is the gradient of `gather` and `embedding_lookup` in their table, and costs the rows that
    were read. Any op takes it as the tensor that it stands for, which needs `dense_shape`.
    """

    def __init__(self, values: Any, indices: Any, dense_shape: Any = None) -> None:
        self.values, self.indices, self.dense_shape = values, indices, dense_shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype  # type: ignore[no-any-return]

    @property
    def shape(self) -> TensorShape:
        """The shape of the whole tensor, as far as it is known."""
        dims = self.dense_shape
        if isinstance(dims, Tensor):
            dims = static_value(dims)
        return TensorShape(None if dims is None else [int(size) for size in dims])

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
