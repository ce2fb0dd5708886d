"""Reading and writing whole files."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.protocols import Operation
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.effects.callbacks import numpy_function
from tapeflow._src.util import errors

TEXT = TensorSpec([], dtypes.string)
_ERRORS: dict[int | None, type[errors.OpError]] = {
    errno.ENOENT: errors.NotFoundError,
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], errors.PermissionDeniedError),
    **dict.fromkeys([errno.EISDIR, errno.ENOTDIR, errno.EEXIST], errors.FailedPreconditionError),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EMFILE], errors.ResourceExhaustedError),
    errno.ENAMETOOLONG: errors.InvalidArgumentError,
}


def to_text(value: TensorLike | os.PathLike[str]) -> Tensor:
    """Converts an operand that must be one string."""
    x = to_tensor(os.fsencode(value) if isinstance(value, os.PathLike) else value, dtypes.string)
    if x.dims:
        raise errors.ShapeError(f"expected one string, not {x.type}")
    return x


def one_string(value: bytes | np.ndarray) -> bytes:
    """The check of `to_text`, for a rank that was not known while tracing."""
    if not isinstance(value, bytes):
        raise errors.ShapeError(f"expected one string, not strings of shape {list(value.shape)}")
    return value


@contextlib.contextmanager
def local_file(filename: bytes) -> Iterator[Path]:
    """The path of a file. What goes wrong with it in the block becomes TensorFlow's error."""
    name = os.fsdecode(one_string(filename)).removeprefix("file://")
    scheme, separator, _ = name.partition("://")
    if separator and scheme.isalnum():
        raise errors.UnimplementedError(f"only local files can be used, not {name}")
    if not name or "\0" in name:
        raise errors.NotFoundError(f"{name!r} is not the name of a file")
    try:
        yield Path(name)
    except OSError as error:
        raise _ERRORS.get(error.errno, errors.UnknownError)(f"{name}; {error.strerror}") from error


def _read(filename: bytes) -> bytes:
    with local_file(filename) as path:
        return path.read_bytes()


def _write(filename: bytes, contents: bytes) -> None:
    data = one_string(contents)
    with local_file(filename) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def read_file(filename: TensorLike | os.PathLike[str], name: str | None = None) -> Tensor:
    """Reads a local file, each time that the program reaches this point.

    Args:
        filename: A path, or a string scalar.
        name: A name for the op.

    Returns:
        A string scalar with all its bytes.

    Raises:
        NotFoundError: If there is no such file.
        FailedPreconditionError: If it is a folder.
        PermissionDeniedError: If it may not be read.
    """
    return numpy_function(_read, [to_text(filename)], TEXT, name=name)


def write_file(
    filename: TensorLike | os.PathLike[str], contents: TensorLike, name: str | None = None
) -> Operation | None:
    """Writes a local file, in place of any of that name. Folders that are missing are made.

    Args:
        filename: A path, or a string scalar.
        contents: A string scalar.
        name: A name for the op.

    Returns:
        None, or inside a `tf.Graph` the operation to run.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     tf.io.write_file(f"{folder}/notes/first.txt", "hello")
        ...     tf.io.read_file(f"{folder}/notes/first.txt").numpy()
        b'hello'
    """
    return numpy_function(_write, [to_text(filename), to_text(contents)], [], name=name)
