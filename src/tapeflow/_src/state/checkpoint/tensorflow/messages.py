"""The protocol buffers in TensorFlow's checkpoints, with only the fields that are read here.

protobuf is slow to import, so each function that needs it imports it.
"""

import functools
from typing import Any

# For each message, its fields: number, type and name. A star marks a repeated one.
_FIELDS = {
    "Header": "1 int32 num_shards, 2 int32 endianness, 3 Version version",
    "Version": "2 int32 min_consumer",
    "Entry": """1 int32 dtype, 2 Shape shape, 3 int32 shard_id, 4 int64 offset, 5 int64 size,
        6 fixed32 crc32c, 7 *Slice slices""",
    "Shape": "2 *Dim dim",
    "Dim": "1 int64 size",
    "Slice": "1 *Extent extent",
    "Extent": "1 int64 start, 2 int64 length",
    "ObjectGraph": "1 *Object nodes",
    "Object": "1 *Child children, 2 *Attribute attributes, 3 *Slot slot_variables",
    "Child": "1 int32 node_id, 2 string local_name",
    "Attribute": "1 string name, 2 string full_name, 3 string checkpoint_key",
    "Slot": "1 int32 original_variable_node_id, 2 string slot_name, 3 int32 slot_variable_node_id",
    "Saved": "1 Contents meta, 2 Piece data",
    "Contents": "1 *Listed tensor",
    "Listed": "1 string name, 2 Shape shape, 3 int32 dtype",
    "Piece": "1 string name, 2 Slice slice, 3 Values data",
    # Packed floats are read as their bytes, which is far quicker than one number at a time.
    "Values": """5 bytes float32, 6 bytes float64, 7 *int32 int32, 8 *bytes string,
        9 bytes complex64, 10 *int64 int64, 11 *bool bool, 12 bytes complex128,
        13 *int32 float16""",
    "State": """1 bytes model_checkpoint_path, 2 *bytes all_model_checkpoint_paths,
        3 *double all_model_checkpoint_timestamps, 4 double last_preserved_timestamp""",
}


@functools.cache
def _classes() -> dict[str, type]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="checkpoint.proto")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, kind, field_name in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.removeprefix("*")) in _FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    # A pool of its own cannot clash with TensorFlow's, should that be imported too.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def parse(kind: str, data: bytes) -> Any:
    """Reads a message in the binary format. Raises ValueError if it is malformed."""
    from google.protobuf.message import DecodeError

    message = _classes()[kind]()
    try:
        message.ParseFromString(data)
    except DecodeError as error:
        raise ValueError(str(error)) from None
    return message


def parse_text(kind: str, data: bytes) -> Any:
    """Reads a message in the text format. Raises ValueError if it is malformed."""
    from google.protobuf import text_format

    try:
        return text_format.Parse(data.decode("utf-8-sig"), _classes()[kind]())
    except text_format.ParseError as error:
        raise ValueError(str(error)) from None
