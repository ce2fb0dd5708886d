"""Element types, and conversions between them."""

from tapeflow.core.dtypes import DType, as_dtype
from tapeflow.ops.arithmetic import cast
from tapeflow.ops.casts import complex, saturate_cast

__all__ = ["DType", "as_dtype", "cast", "complex", "saturate_cast"]
