"""A cache that outlives the process.

Its file is a sequence of records, each of which is its length in 8 bytes and then one element in
the format of a checkpoint, with checksums. A length of 0 marks the end.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO

from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.types import Tensor, common_type
from tapeflow._src.state.checkpoint import storage
from tapeflow._src.util.errors import DataLossError, InvalidArgumentError
from tapeflow.data.layouts import Element, Layout
from tapeflow.data.nodes import Failure, Item, Node, Run, Transformation

_SUFFIX = ".tapeflow-cache"


class _Incomplete(Exception):
    """A pass had errors, so its file is not kept."""


class FileCache(Transformation):
    def __init__(self, source: Node, filename: Tensor, layout: Layout) -> None:
        super().__init__(source)
        self._path = os.fsdecode(filename.numpy()) + _SUFFIX
        self.cardinality, self._layout = source.cardinality, layout

    def _items(self, run: Run) -> Iterator[Item]:
        try:
            yield from self._read() if os.path.exists(self._path) else self._write(run)
        except _Incomplete:
            return
        except (OSError, DataLossError, InvalidArgumentError) as error:
            yield Failure(error)

    def _write(self, run: Run) -> Iterator[Item]:
        is_whole = True
        with storage.replacing(self._path) as file:
            for item in self.source.items(run):
                if isinstance(item, Failure):
                    is_whole = False
                else:
                    _write_record(
                        file, storage.dumps({str(i): to_numpy(x) for i, x in enumerate(item)})
                    )
                yield item
            if not is_whole:
                raise _Incomplete
            _write_record(file, b"")

    def _read(self) -> Iterator[Element]:
        with open(self._path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while len(head := file.read(8)) == 8 and (length := int.from_bytes(head, "little")):
                if length > size - file.tell():
                    break
                arrays = storage.loads(file.read(length), self._path).arrays
                yield self._checked(tuple(map(from_numpy, arrays.values())))
            if head != bytes(8) or file.tell() != size:
                raise DataLossError(f"{self._path} is damaged or cut off; delete it")

    def _checked(self, element: Element) -> Element:
        types = self._layout.types
        if len(element) != len(types) or any(
            x.dtype is not t.dtype or common_type(t, x.type) is not t
            for x, t in zip(element, types, strict=True)
        ):
            raise InvalidArgumentError(
                f"{self._path} caches another dataset: it holds {[x.type for x in element]} where "
                f"{self._layout} is expected; delete it"
            )
        return element


def _write_record(file: BinaryIO, contents: bytes) -> None:
    file.write(len(contents).to_bytes(8, "little"))
    file.write(contents)
