"""The error for a name that tapeflow does not have."""

_FORMATS = "TensorFlow's formats for models, and exports with tf.export.to_onnx instead"
_LEFT_OUT = {
    "queues": "queue",
    "sets and quantized tensors": "sets quantization qint8 qint16 qint32 quint8 quint16",
    "ops on text and sound": "strings as_string lookup feature_column audio",
    _FORMATS: "saved_model lite graph_util import_graph_def",
    "TensorBoard": "summary",
    "raw and custom ops": "raw_ops load_library load_op_library RegisterGradient",
}


def absent(namespace: str, name: str) -> AttributeError:
    """What the module `namespace` is to raise when asked for a `name` that it lacks."""
    message = f"module {namespace!r} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(message)
    part = next((part for part, names in _LEFT_OUT.items() if name in names.split()), None)
    reason = f"tapeflow leaves out {part}" if part else "tapeflow leaves out some of TensorFlow"
    return AttributeError(f"{message}: {reason}; see docs/differences.md")
