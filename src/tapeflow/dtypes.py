"""Element types, and conversions between them."""

from tapeflow._src.ir.dtypes import DType, as_dtype
from tapeflow._src.ops.math.arithmetic import cast
from tapeflow._src.ops.math.casts import complex, saturate_cast

__all__ = ["DType", "as_dtype", "cast", "complex", "saturate_cast"]
