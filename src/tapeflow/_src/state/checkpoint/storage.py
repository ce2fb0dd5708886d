"""Files of named arrays, in the safetensors format. Reading one never runs code.

Entries of the file's metadata add a format version and a checksum of each array. Complex numbers
are stored as a last axis of two floats, and strings as the bytes of a JSON list.
"""

import contextlib
import json
import os
import secrets
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.util.errors import DataLossError, NotFoundError, UnimplementedError

VERSION = 1
_VERSION_KEY, _ARRAYS_KEY = "tapeflow.version", "tapeflow.arrays"

PathLike = str | os.PathLike[str]


class _Entry(TypedDict):
    """What the metadata says of one array, as it was before it was encoded."""

    dtype: str
    shape: Sequence[int]
    crc32: int  # Of the stored bytes.


def replace_file(path: PathLike, contents: bytes) -> None:
    """Writes a new file, which takes the place of `path` only once it is whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can sync a directory.
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _encode(array: np.ndarray) -> tuple[np.ndarray, _Entry]:
    dtype, shape = dtypes.as_dtype(array.dtype), array.shape
    if dtype is dtypes.string:
        text = json.dumps([item.decode("latin-1") for item in array.ravel()])
        array = np.frombuffer(text.encode(), np.uint8)
    elif dtype.is_complex:
        array = np.stack([array.real, array.imag], -1)
    array = np.asarray(array, order="C")
    return array, {"dtype": dtype.name, "shape": shape, "crc32": _checksum(array)}


def _decode(name: str, array: np.ndarray, entry: _Entry) -> np.ndarray:
    if _checksum(array) != entry["crc32"]:
        raise ValueError(f"{name!r} does not match its checksum")
    dtype = dtypes.as_dtype(entry["dtype"])
    if dtype is dtypes.string:
        array = np.array([item.encode("latin-1") for item in json.loads(array.tobytes())], object)
    return array.view(dtype.numpy).reshape(entry["shape"])


def write(
    path: PathLike, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a file atomically: if this fails or is killed, what was at `path` is still there."""
    from safetensors.numpy import save

    encoded = {name: _encode(np.asarray(array)) for name, array in arrays.items()}
    entries = json.dumps({name: entry for name, (_, entry) in encoded.items()})
    header = {**(metadata or {}), _VERSION_KEY: str(VERSION), _ARRAYS_KEY: entries}
    replace_file(path, save({name: array for name, (array, _) in encoded.items()}, header))


def _truncation(path: PathLike) -> str | None:
    """Says which array a file's end cuts off, if its header can still be read."""
    size = os.path.getsize(path)
    with open(path, "rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        length = int.from_bytes(file.read(8), "little")
        header = dict(json.loads(file.read(min(length, size))))
        header.pop("__metadata__", None)
        ends = [(8 + length + entry["data_offsets"][1], name) for name, entry in header.items()]
        return f"it is cut off in {min(end for end in ends if end[0] > size)[1]!r}"
    return None


def read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and metadata of a file from `write`, or of any other safetensors file."""
    import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16.
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise NotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = dict(file.metadata() or {})
            if (version := int(metadata.pop(_VERSION_KEY, VERSION))) > VERSION:
                raise UnimplementedError(
                    f"{path} has format version {version}, and this tapeflow reads up to {VERSION}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        for name, entry in dict(json.loads(metadata.pop(_ARRAYS_KEY, "{}"))).items():
            arrays[name] = _decode(name, arrays[name], entry)
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataLossError(f"{path} is damaged: {_truncation(path) or error}") from None
    return arrays, metadata
