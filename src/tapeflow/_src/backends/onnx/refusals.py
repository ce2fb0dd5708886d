"""The error for what a file cannot hold."""

from collections.abc import Iterable

from tapeflow._src.ir.graph import Node, Origin
from tapeflow._src.ir.trace import user_line
from tapeflow._src.util.errors import UnimplementedError


class NotExportableError(UnimplementedError):
    """Unlike other errors of a trace, it does not mean that the function refuses some sizes."""


def first_in_function(origins: Iterable[Origin | None]) -> Origin | None:
    """Skips an op that was staged late, whose line is that of the call which is exporting."""
    here = user_line()
    return next((x for x in origins if x and (x.file, x.line) != here), None)


def refusal(culprit: Node | Origin | None, reason: str) -> NotExportableError:
    """Names the op and the user's line, as far as they are known."""
    if isinstance(culprit, Node):
        what = str(culprit.origin or culprit.primitive.describe(culprit.params))
    else:
        what = str(culprit or "the function")
    return NotExportableError(f"cannot export {what} to ONNX: {reason}; see docs/export.md")
