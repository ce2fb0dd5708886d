# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.util.errors import DataLossError as DataLossError
from tapeflow._src.util.errors import FailedPreconditionError as FailedPreconditionError
from tapeflow._src.util.errors import InternalError as InternalError
from tapeflow._src.util.errors import InvalidArgumentError as InvalidArgumentError
from tapeflow._src.util.errors import NotFoundError as NotFoundError
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError as OperatorNotAllowedInGraphError
from tapeflow._src.util.errors import OpError as OpError
from tapeflow._src.util.errors import OutOfRangeError as OutOfRangeError
from tapeflow._src.util.errors import PermissionDeniedError as PermissionDeniedError
from tapeflow._src.util.errors import ResourceExhaustedError as ResourceExhaustedError
from tapeflow._src.util.errors import UnimplementedError as UnimplementedError
from tapeflow._src.util.errors import UnknownError as UnknownError

__all__ = [
    "DataLossError",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OperatorNotAllowedInGraphError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnimplementedError",
    "UnknownError",
]
