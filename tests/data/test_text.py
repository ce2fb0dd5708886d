"""Text files, whose expected lines are those that TensorFlow gives."""

import gzip
import zlib

import pytest

import tapeflow as tf

TEXT, LINES = b"h\r\n1,2\n\nx\ry\n3,4", [b"h", b"1,2", b"", b"xy", b"3,4"]


def lines(*args, **kwargs):
    return list(tf.data.TextLineDataset(*args, **kwargs).as_numpy_iterator())


@pytest.mark.parametrize(
    ("kind", "compress"), [(None, bytes), ("GZIP", gzip.compress), ("ZLIB", zlib.compress)]
)
def test_lines_are_read_and_a_cut_archive_is_refused(kind, compress, tmp_path):
    (path := tmp_path / "text").write_bytes(compress(TEXT))
    assert lines([path, str(path)], kind) == LINES * 2
    if kind:
        path.write_bytes(compress(TEXT)[:-6])
        with pytest.raises(tf.errors.DataLossError, match="text"):
            lines(path, kind)


def test_files_take_turns_and_their_names_may_be_traced(tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT)
    names = tf.data.Dataset.list_files(path).repeat(2)
    assert lines(names, num_parallel_reads=2) == [line for line in LINES for _ in range(2)]
    bodies = names.flat_map(lambda name: tf.data.TextLineDataset(name).skip(1))
    assert list(bodies.as_numpy_iterator()) == LINES[1:] * 2
    assert tf.function(lambda data: next(iter(data)))(tf.data.TextLineDataset(path)) == b"h"
    with pytest.raises(tf.errors.NotFoundError):
        lines(tmp_path / "missing")
