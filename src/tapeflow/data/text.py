"""Reading text files a line at a time."""

import functools
import gzip
import io
import zlib
from collections.abc import Iterator

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ops.array.shapes import reshape
from tapeflow._src.ops.io.files import local_file
from tapeflow._src.util.errors import DataLossError, InvalidArgumentError
from tapeflow.data import arguments
from tapeflow.data.dataset import Dataset


class TextLineDataset(Dataset):
    """The lines of text files, as string scalars.

    As in TensorFlow, a line ends at a line feed and loses all its carriage returns, and nothing is
    decoded, so a byte order mark stays. A file is opened when the reader gets to it. That raises
    NotFoundError if it is missing, and DataLossError if it cannot be decompressed.

    Args:
        filenames: A name or a path, a list or a tensor of them, or a dataset of names.
        compression_type: "GZIP" or "ZLIB". By default the files are plain. A "ZLIB" file is
            decompressed whole.
        buffer_size: Ignored.
        num_parallel_reads: How many files give a line in turn. By default each is read to its end
            before the next.
        name: Ignored.

    Examples:
        >>> tf.io.write_file("lines.txt", "one\\ntwo\\n")
        >>> list(tf.data.TextLineDataset("lines.txt").as_numpy_iterator())
        [b'one', b'two']
    """

    def __init__(
        self,
        filenames: arguments.Paths | Dataset,
        compression_type: TensorLike | None = None,
        buffer_size: IntLike | None = None,
        num_parallel_reads: IntLike | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(filenames, Dataset):
            filenames = Dataset.from_tensor_slices(reshape(arguments.paths(filenames), [-1]))
        read = functools.partial(_file, "" if compression_type is None else compression_type)
        if num_parallel_reads is None:
            lines = filenames.flat_map(read)
        else:
            lines = filenames.interleave(read, cycle_length=num_parallel_reads)
        self._layout, self._held = lines._layout, lines._held


def _file(compression: TensorLike, filename: TensorLike) -> Dataset:
    line = TensorSpec([], dtypes.string)
    return Dataset.from_generator(_lines, args=[filename, compression], output_signature=line)


def _lines(filename: bytes, compression: bytes) -> Iterator[bytes]:
    with local_file(filename) as path, path.open("rb") as file:
        try:
            for line in _decompressed(file, compression):
                if text := line.replace(b"\r", b""):
                    yield text.removesuffix(b"\n")
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataLossError(f"cannot decompress {path}: {error}") from None


def _decompressed(file: io.BufferedReader, compression: bytes) -> io.BufferedIOBase:
    match compression:
        case b"":
            return file
        case b"GZIP":
            return gzip.GzipFile(fileobj=file)
        case b"ZLIB":
            return io.BytesIO(zlib.decompress(file.read()))
    raise InvalidArgumentError(f'compression_type must be "GZIP" or "ZLIB", not {compression!r}')
