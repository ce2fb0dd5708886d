"""Named tensors, as TensorFlow stores them: `<prefix>.index`, and shards of raw data.

The index gives the dtype, shape, place and checksum of each tensor. One that was saved in slices,
as a partitioned variable is, lists those, and each has an entry of its own.
"""

import contextlib
import glob
import io
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.state.checkpoint.tensorflow import messages, sorted_table
from tapeflow._src.state.checkpoint.tensorflow.sorted_table import checksum
from tapeflow._src.util.errors import (
    DataLossError,
    NotFoundError,
    OutOfRangeError,
    UnimplementedError,
)

INDEX_SUFFIX = ".index"
_VERSION = 1
_WHOLE = -1  # The length of a slice that spans its axis.

# By TensorFlow's number for a dtype, the name that NumPy or ml_dtypes has for its elements.
ELEMENTS = {
    **{1: "float32", 2: "float64", 14: "bfloat16", 19: "float16", 8: "complex64", 18: "complex128"},
    **{6: "int8", 5: "int16", 3: "int32", 9: "int64", 10: "bool", 7: "string"},
    **{4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64"},
    **{11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"},  # The quantized ones.
    **{24: "float8_e5m2", 25: "float8_e4m3fn", 29: "int4", 30: "uint4"},
}
# Tensors here have no such elements, and these dtypes hold all their values.
_WIDER = {"float8_e5m2": "float32", "float8_e4m3fn": "float32", "int4": "int8", "uint4": "uint8"}

Extents = Sequence[tuple[int, int]]  # The start and the length of a slice on each axis.


class CutOffError(DataLossError, OutOfRangeError, IndexError):
    """A shard ends too early. TensorFlow's class for that depends on what reads the shard."""


class Entry(NamedTuple):
    elements: str | None  # None for what is no array, such as the state of an iterator.
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    slices: Sequence[Extents]

    @property
    def dtype(self) -> DType | None:
        name = self.elements
        return None if name is None else dtypes.as_dtype(_WIDER.get(name, name))


def extents_of(message: Any) -> Extents:
    return [(x.start, x.length if x.HasField("length") else _WHOLE) for x in message.extent]


def _entry(data: bytes) -> Entry:
    found = messages.parse("Entry", data)
    slices = list(map(extents_of, found.slices))
    shape = tuple(dim.size for dim in found.shape.dim)
    if min(found.offset, found.size, *shape) < 0:
        raise ValueError("an entry has a negative size")
    place = found.shard_id, found.offset, found.size
    return Entry(ELEMENTS.get(found.dtype), shape, *place, found.crc32c, slices)


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DataLossError(f"{path} is damaged: {error}") from None


class Bundle:
    """The index of a checkpoint. A tensor is read from its shard when it is asked for."""

    def __init__(self, prefix: str) -> None:
        self.prefix, index = prefix, prefix + INDEX_SUFFIX
        with blaming(index):
            table = sorted_table.read(Path(index).read_bytes())
            if b"" not in table:
                raise ValueError("it has no header")
            header = messages.parse("Header", table.pop(b""))
            self._by_key = {key: _entry(data) for key, data in table.items()}
            # The key of a slice starts with a zero.
            self.entries = {key.decode(): x for key, x in self._by_key.items() if key[0]}
        if header.version.min_consumer > _VERSION or header.endianness:
            raise UnimplementedError(f"{index} is of a newer format, or of a big-endian machine")
        self._shards = header.num_shards

    def read(self, name: str) -> np.ndarray:
        """A tensor, once it has matched its checksum. The array may be read-only."""
        if (entry := self.entries.get(name)) is None:
            raise NotFoundError(f"Key {name} not found in checkpoint {self.prefix}")
        if entry.dtype is None:
            raise UnimplementedError(f"{name!r} in {self.prefix} is an object of TensorFlow's own")
        array = self._assembled(name, entry) if entry.slices else self._array(name, entry)
        return array.astype(entry.dtype.numpy, copy=False)

    def _array(self, name: str, entry: Entry) -> np.ndarray:
        import ml_dtypes  # noqa: F401  Teaches NumPy the names of its types.

        path = f"{self.prefix}.data-{entry.shard:05}-of-{self._shards:05}"
        if not os.path.isfile(path):
            raise NotFoundError(f"there is no file {path}, which holds {name!r}")
        if entry.offset + entry.size > os.path.getsize(path):
            raise CutOffError(f"{path} is damaged: it is cut off in or before {name!r}")
        with open(path, "rb") as file, blaming(path):
            file.seek(entry.offset)
            data = file.read(entry.size)
            if entry.elements == "string":
                array, found = _strings(data, math.prod(entry.shape))
            else:
                array, found = np.frombuffer(data, entry.elements), checksum(data)
            if found != entry.checksum:
                raise ValueError(f"{name!r} does not match its checksum")
            return array.reshape(entry.shape)

    def _assembled(self, name: str, entry: Entry) -> np.ndarray:
        with blaming(self.prefix + INDEX_SUFFIX):
            pieces = []
            for extents in entry.slices:
                part = self._by_key.get(_slice_key(name, extents))
                if part is None or part.elements != entry.elements:
                    raise ValueError(f"a slice of {name!r} is missing")
                pieces.append((extents, self._array(name, part)))
            return joined_slices(name, entry.shape, pieces)


def joined_slices(
    name: str, shape: tuple[int, ...], pieces: Sequence[tuple[Extents, np.ndarray]]
) -> np.ndarray:
    """Raises ValueError unless the pieces fill the shape exactly."""
    # This comes before any memory is taken for the shape that a file claims.
    if not pieces or sum(array.size for _, array in pieces) != math.prod(shape):
        raise ValueError(f"the slices of {name!r} do not make up its shape")
    whole, filled = np.empty(shape, pieces[0][1].dtype), np.zeros(shape, bool)
    for extents, array in pieces:
        if len(extents) != len(shape):
            raise ValueError(f"a slice of {name!r} has another rank")
        where = *(slice(at, None if n == _WHOLE else at + n) for at, n in extents), ...
        whole[where], filled[where] = array.reshape(whole[where].shape), True
    if not filled.all():
        raise ValueError(f"the slices of {name!r} leave a gap")
    return whole


def _strings(data: bytes, count: int) -> tuple[np.ndarray, int]:
    """Their lengths come first, then a checksum of those, and then their bytes.

    Also returns the checksum of it all, which takes the lengths in a fixed width.
    """
    stream = io.BytesIO(data)
    lengths = [sorted_table.read_varint(stream) for _ in range(count)]
    rest = stream.read()
    if 4 + sum(lengths) != len(rest):
        raise ValueError("the lengths of some strings are wrong")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=4))
    fixed = b"".join(n.to_bytes(4 if n < 2**32 else 8, "little") for n in lengths)
    return np.array([rest[start:end] for start, end in bounds], object), checksum(fixed, rest)


def _slice_key(name: str, extents: Extents) -> bytes:
    """The name and the extents, in a code that sorts as they do."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_signed(number) for extent in extents for number in extent)
    return b"\0" + name.encode().replace(b"\0", b"\0\xff") + b"\0\1" + rank + numbers


def _signed(number: int) -> bytes:
    """Big-endian, with as many leading bits flipped as it has bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    flipped = ((1 << size) - 1) << (7 * size)
    return (number % (1 << 8 * size) ^ flipped).to_bytes(size, "big")


def files(prefix: str) -> list[str]:
    """Those of a checkpoint's files that exist, with the index first."""
    escaped = glob.escape(prefix)
    return glob.glob(escaped + INDEX_SUFFIX) + glob.glob(f"{escaped}.data-?????-of-?????")
