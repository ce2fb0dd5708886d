"""Elements that are rows of arrays.

Stages such as `shuffle` and `take` then move only the numbers of rows, thousands at a time, and a
batch is one gather for each array. No Python runs for an element unless somebody reads it alone.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tapeflow._src._native import from_buffer
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow.data.layouts import Element

# An int64 matrix with a row for each element, and a column for each source that was zipped.
Positions: TypeAlias = np.ndarray
CHUNK = 4096  # How many positions a source gives at a time.


class Column(NamedTuple):
    """Where one tensor of each element comes from."""

    dtype: DType
    array: np.ndarray | None  # None in a range, whose positions are its values.
    source: int = 0  # Its column among the positions.

    def gathered(self, positions: Positions) -> Tensor:
        picked = positions[:, self.source]
        if self.array is None:
            return tensor_of(picked.astype(self.dtype.numpy), self.dtype)
        return tensor_of(self.array.take(picked, axis=0), self.dtype)

    def rows(self, positions: Positions) -> Iterator[Tensor]:
        picked = positions[:, self.source]
        if self.array is None:
            return rows_of(picked.astype(self.dtype.numpy), self.dtype, range(len(picked)))
        return rows_of(self.array, self.dtype, picked.tolist())


def tensor_of(array: np.ndarray, dtype: DType) -> Tensor:
    """Wraps a contiguous array that nobody will write to. Its strings are bytes already."""
    return from_buffer(TensorType(dtype, array.shape), array, False)


def rows_of(array: np.ndarray, dtype: DType, picked: Sequence[int]) -> Iterator[Tensor]:
    row = TensorType(dtype, array.shape[1:])
    return (from_buffer(row, array[i, ...], False) for i in picked)


def width(columns: Sequence[Column]) -> int:
    return 1 + max(column.source for column in columns)


def rows(columns: Sequence[Column], chunks: Iterator[Positions]) -> Iterator[Element]:
    for chunk in chunks:
        yield from zip(*(column.rows(chunk) for column in columns), strict=True)


def counted(start: int, step: int, count: int | None) -> Iterator[Positions]:
    """The positions of a range, which has no end if `count` is None."""
    for first in itertools.count(0, CHUNK) if count is None else range(0, count, CHUNK):
        steps = np.arange(CHUNK if count is None else min(CHUNK, count - first), dtype=np.int64)
        yield (steps * step + (start + first * step))[:, None]


class Reader:
    """Hands out positions in other amounts than they come in."""

    def __init__(self, chunks: Iterator[Positions]) -> None:
        self._chunks = chunks
        self._left: Positions = np.empty((0, 0), np.int64)

    def ready(self) -> int:
        """How many positions are at hand. That is 0 only at the end."""
        while not len(self._left) and (chunk := next(self._chunks, None)) is not None:
            self._left = chunk
        return len(self._left)

    def chunks(self, limit: int | None = None) -> Iterator[Positions]:
        """The next positions, up to a limit."""
        while limit != 0 and self.ready():
            chunk = self._left[:limit]
            self._left = self._left[len(chunk) :]
            limit = None if limit is None else limit - len(chunk)
            yield chunk

    def read(self, count: int | None) -> Positions:
        """The next positions, of which there are fewer than `count` only at the end."""
        chunks = list(self.chunks(count))
        return np.concatenate(chunks) if chunks else self._left[:0]
