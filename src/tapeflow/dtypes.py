"""Element types, and conversions between them."""

from tapeflow.core.dtypes import DType, as_dtype
from tapeflow.ops.arithmetic import cast

__all__ = ["DType", "as_dtype", "cast"]
