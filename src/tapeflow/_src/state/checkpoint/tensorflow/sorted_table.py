"""The sorted table of keys and values that a checkpoint's index is, in LevelDB's format.

A footer points to a block that lists all other blocks. Each block ends with a checksum.
"""

import io
from collections.abc import Iterator

from tapeflow._src.util.errors import UnimplementedError

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE, _TRAILER_SIZE = 48, 5


def checksum(*parts: bytes) -> int:
    """The CRC-32C of some bytes, in the rotated form in which files hold it."""
    import google_crc32c  # Slow to import.

    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def read_exactly(stream: io.BytesIO, count: int) -> bytes:
    if count >= 2**63 or len(data := stream.read(count)) != count:
        raise ValueError("a length reaches past the end")
    return data


def read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = read_exactly(stream, 1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number has no end")


def _block(contents: bytes, handle: io.BytesIO) -> bytes:
    start = read_varint(handle)
    end = start + read_varint(handle)
    if end + _TRAILER_SIZE > len(contents):
        raise ValueError("a block reaches past the end")
    stored = int.from_bytes(contents[end + 1 : end + _TRAILER_SIZE], "little")
    if checksum(contents[start : end + 1]) != stored:
        raise ValueError("a block does not match its checksum")
    if contents[end]:
        raise UnimplementedError("the checkpoint has compressed blocks, which are not read")
    return contents[start:end]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key leaves out what it shares with the one before. Offsets for seeking come last."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    if end < 0:
        raise ValueError("a block is malformed")
    stream, key = io.BytesIO(block[:end]), b""
    while stream.tell() < end:
        shared, own, size = (read_varint(stream) for _ in range(3))
        key = key[:shared] + read_exactly(stream, own)
        yield key, read_exactly(stream, size)


def read(contents: bytes) -> dict[bytes, bytes]:
    """All entries of a table. Raises ValueError if it is damaged."""
    if len(contents) < _FOOTER_SIZE or not contents.endswith(_MAGIC):
        raise ValueError("it is cut off, or is no checkpoint")
    footer = io.BytesIO(contents[-_FOOTER_SIZE:])
    metadata, index = _block(contents, footer), _block(contents, footer)
    if next(_entries(metadata), None):  # Or else a damaged footer could name any block.
        raise ValueError("its footer is malformed")
    blocks = (_block(contents, io.BytesIO(handle)) for _, handle in _entries(index))
    return {key: value for block in blocks for key, value in _entries(block)}
