"""Files of named arrays, in the safetensors format. Reading one never runs code.

Entries of the file's metadata add a format version, a checksum of each array and one of the
metadata itself. Complex numbers are stored as a last axis of two floats, and strings as the bytes
of a JSON list.
"""

import contextlib
import json
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypedDict

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.util.errors import DataLossError, NotFoundError, UnimplementedError

VERSION = 2
_PREFIX = "tapeflow."
_VERSION_KEY, _ARRAYS_KEY, _CHECKSUM_KEY = "tapeflow.version", "tapeflow.arrays", "tapeflow.crc32"
_METADATA = "__metadata__"  # The format keeps this name for itself.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

# The names that NumPy and ml_dtypes have for the format's types.
_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}

PathLike = str | os.PathLike[str]


class _Entry(TypedDict):
    """What the metadata says of one array, as it was before it was encoded."""

    dtype: str
    shape: Sequence[int]
    crc32: int  # Of the stored bytes.


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]
    metadata: dict[str, str]
    version: int | None  # None if another library wrote the file.


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Opens a new file, which takes the place of `path` only once it is whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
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


def replace_file(path: PathLike, contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _metadata_checksum(metadata: Mapping[str, str]) -> str:
    """Covers our own entries, so that other tools may add theirs."""
    ours = [(key, text) for key, text in metadata.items() if key.startswith(_PREFIX)]
    covered = sorted(entry for entry in ours if entry[0] != _CHECKSUM_KEY)
    return str(zlib.crc32("".join(f"{key}\n{text}\n" for key, text in covered).encode()))


def _encode(array: np.ndarray) -> tuple[np.ndarray, _Entry]:
    dtype, shape = dtypes.as_dtype(array.dtype), array.shape
    if dtype is dtypes.string:
        text = json.dumps([item.decode("latin-1") for item in array.ravel()])
        array = np.frombuffer(text.encode(), np.uint8)
    elif dtype.is_complex:
        array = np.stack([array.real, array.imag], -1)
    array = np.asarray(array, order="C")
    return array, {"dtype": dtype.name, "shape": shape, "crc32": _checksum(array)}


def _decode(name: str, stored: Mapping[str, Any], entry: _Entry) -> np.ndarray:
    array = np.frombuffer(stored["data"], np.uint8)
    if _checksum(array) != entry["crc32"]:
        raise ValueError(f"{name!r} does not match its checksum")
    dtype = dtypes.as_dtype(entry["dtype"])
    if dtype is dtypes.string:
        array = np.array([item.encode("latin-1") for item in json.loads(array.tobytes())], object)
    elif stored["shape"] != [*entry["shape"], *([2] if dtype.is_complex else [])]:
        raise ValueError(f"its header gives {name!r} two shapes")
    return array.view(dtype.numpy).reshape(entry["shape"])


def write(
    path: PathLike, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a file atomically: if this fails or is killed, what was at `path` is still there."""
    replace_file(path, dumps(arrays, metadata))


def dumps(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None) -> bytes:
    """The contents of a file of these arrays."""
    from safetensors.numpy import save

    if _METADATA in arrays:
        raise ValueError(f"cannot save {_METADATA!r}: the safetensors format reserves that name")
    encoded = {name: _encode(np.asarray(array)) for name, array in arrays.items()}
    entries = json.dumps({name: entry for name, (_, entry) in encoded.items()})
    header = {**(metadata or {}), _VERSION_KEY: str(VERSION), _ARRAYS_KEY: entries}
    header[_CHECKSUM_KEY] = _metadata_checksum(header)
    return save({name: array for name, (array, _) in encoded.items()}, header)


def _header(contents: bytes) -> tuple[dict[str, Any], dict[str, str], int]:
    """What a file's header says of each array, its metadata, and where its data starts."""
    start = 8 + int.from_bytes(contents[:8], "little")
    header = dict(json.loads(contents[8:start]))
    metadata = dict(header.pop(_METADATA, None) or {})
    return header, metadata, start


def _truncation(contents: bytes) -> str | None:
    """Says which array a file's end cuts off, if its header can still be read."""
    with contextlib.suppress(*_MALFORMED):
        header, _, start = _header(contents)
        ends = [(start + entry["data_offsets"][1], name) for name, entry in header.items()]
        return f"it is cut off in {min(end for end in ends if end[0] > len(contents))[1]!r}"
    return None


def _checked_version(path: PathLike, metadata: Mapping[str, str]) -> int | None:
    """The version of a file whose metadata is sound, or None if another library wrote it."""
    if not any(key.startswith(_PREFIX) for key in metadata):
        return None
    version = int(metadata[_VERSION_KEY])
    if version > VERSION:
        raise UnimplementedError(
            f"{path} has format version {version}, and this tapeflow reads up to {VERSION}"
        )
    has_checksum = version != 1 or _CHECKSUM_KEY in metadata
    if has_checksum and metadata.get(_CHECKSUM_KEY) != _metadata_checksum(metadata):
        raise ValueError("its header does not match its checksum")
    return version


def _foreign_array(stored: Mapping[str, Any]) -> np.ndarray:
    """An array that another library wrote. Floats of 8 bits become float32, which is exact."""
    import ml_dtypes  # noqa: F401  Teaches NumPy the names of its types.

    kind = stored["dtype"]
    array = np.frombuffer(stored["data"], _TYPES[kind]).reshape(stored["shape"])
    return array.astype(np.float32) if kind.startswith("F8") else array


def _parse(path: PathLike, contents: bytes) -> Contents:
    from safetensors import deserialize

    header, metadata, _ = _header(contents)
    version = _checked_version(path, metadata)
    for name, entry in header.items():
        if version is None and entry["dtype"] not in _TYPES:
            raise UnimplementedError(f"{name!r} in {path} has the unknown type {entry['dtype']}")
    stored = dict(deserialize(contents))
    if version is None:
        arrays = {name: _foreign_array(stored[name]) for name in sorted(stored)}
        return Contents(arrays, metadata, None)
    entries = dict(json.loads(metadata[_ARRAYS_KEY]))
    if unmatched := entries.keys() ^ stored.keys():
        raise ValueError(f"its header is at odds with itself over {min(unmatched)!r}")
    arrays = {name: _decode(name, stored[name], entry) for name, entry in entries.items()}
    return Contents(arrays, metadata, version)


def read(path: PathLike) -> Contents:
    """What is in a file from `write`, or in any other safetensors file."""
    if not os.path.isfile(path):
        raise NotFoundError(f"there is no file {path}")
    return loads(Path(path).read_bytes(), path)


def loads(contents: bytes, path: PathLike) -> Contents:
    """Undoes `dumps`. Errors name `path` as the place of the contents."""
    from safetensors import SafetensorError

    try:
        return _parse(path, contents)
    except (SafetensorError, *_MALFORMED) as error:
        raise DataLossError(f"{path} is damaged: {_truncation(contents) or error}") from None
