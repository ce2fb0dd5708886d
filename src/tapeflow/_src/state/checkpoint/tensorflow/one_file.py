"""The format from before TensorFlow 0.12, in which models such as `vgg_16.ckpt` are published.

It is one sorted table. Its first entry lists the tensors, and each other holds a slice of one.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.state.checkpoint.tensorflow import messages, sorted_table
from tapeflow._src.state.checkpoint.tensorflow.bundle import (
    ELEMENTS,
    Extents,
    blaming,
    extents_of,
    joined_slices,
)
from tapeflow._src.util.errors import NotFoundError

# The dtypes that the format had, by TensorFlow's numbers for them.
_TYPES = {n: dtypes.as_dtype(ELEMENTS[n]) for n in (*range(1, 14), 17, 18, 19)}


class Entry(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


class OneFile:
    """The tensors of such a file, which is read and checked as a whole."""

    def __init__(self, path: str) -> None:
        self._path = path
        with blaming(path):
            table = sorted_table.read(Path(path).read_bytes())
            listed = messages.parse("Saved", table.pop(b"", b"")).meta.tensor
            if not listed or any(x.dtype not in _TYPES for x in listed):
                raise ValueError("it does not list its tensors")
            self.entries = {
                x.name: Entry(_TYPES[x.dtype], tuple(dim.size for dim in x.shape.dim))
                for x in listed
            }
            self._pieces: dict[str, list[tuple[Extents, np.ndarray]]] = {
                x: [] for x in self.entries
            }
            while table:
                piece = messages.parse("Saved", table.popitem()[1]).data
                if piece.name not in self.entries:
                    raise ValueError(f"it does not list {piece.name!r}")
                values = _values(piece.data, self.entries[piece.name].dtype)
                self._pieces[piece.name].append((extents_of(piece.slice), values))

    def read(self, name: str) -> np.ndarray:
        if name not in self.entries:
            raise NotFoundError(f"Key {name} not found in checkpoint {self._path}")
        with blaming(self._path):
            return joined_slices(name, self.entries[name].shape, self._pieces[name])


def _values(message: Any, dtype: DType) -> np.ndarray:
    if dtype is dtypes.float16:  # Each is kept as the integer with its bits.
        return np.array(message.float16, np.uint16).view(np.float16)
    if dtype.is_floating or dtype.is_complex:
        return np.frombuffer(getattr(message, dtype.name), dtype.numpy)
    if dtype.is_integer and dtype is not dtypes.int64:
        return np.array(message.int32).astype(dtype.numpy)
    return np.array(list(getattr(message, dtype.name)), dtype.numpy)
