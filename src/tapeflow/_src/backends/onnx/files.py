"""Writing a model, so that whatever was at its path stays whole until the new one is."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tapeflow._src.backends.onnx.kernels import IR_VERSION, OPSET
from tapeflow._src.state.checkpoint.storage import replace_file, replacing

INLINE_BYTES = 2_000_000_000  # A protocol buffer holds less than 2 GiB.
_SMALL_BYTES = 1 << 10  # Such arrays stay in the model, where inference of shapes can read them.
_ALIGNMENT = 1 << 16  # Lets a runtime map each array into memory, on any system.
_DIGEST_BYTES = 8


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _write_data(path: str, arrays: Mapping[str, np.ndarray]) -> tuple[str, list[onnx.TensorProto]]:
    """The file's name follows from its contents, so an older model never reads newer weights."""
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(f"{array.nbytes}:".encode())
        digest.update(_bytes_of(array))
    data_path, tensors = f"{path}.{digest.digest()[:_DIGEST_BYTES].hex()}.data", []
    with replacing(data_path) as file:
        for name, array in arrays.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            tensor.external_data.add(key="location", value=os.path.basename(data_path))
            tensor.external_data.add(key="offset", value=str(file.tell()))
            tensor.external_data.add(key="length", value=str(file.write(_bytes_of(array))))
            tensors.append(tensor)
    return data_path, tensors


def _data_files(path: str) -> Iterator[str]:
    """The external data that exports to this path have written."""
    folder, name = os.path.split(path)
    pattern = rf"{re.escape(name)}\.[0-9a-f]{{{2 * _DIGEST_BYTES}}}\.data"
    with contextlib.suppress(FileNotFoundError):
        yield from (os.path.join(folder, x) for x in os.listdir(folder) if re.fullmatch(pattern, x))


def save(path: str, graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> None:
    path = os.path.abspath(path)
    model = helper.make_model(
        graph,
        producer_name="tapeflow",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    earlier, data_path, outside = set(_data_files(path)), None, {}
    if graph.ByteSize() + sum(x.nbytes for x in arrays.values()) > INLINE_BYTES:
        outside = {name: x for name, x in arrays.items() if x.nbytes > _SMALL_BYTES}
        data_path, tensors = _write_data(path, outside)
        model.graph.initializer.extend(tensors)
    try:
        inside = (
            numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in outside
        )
        model.graph.initializer.extend(inside)
        replace_file(path, model.SerializeToString())
    except Exception:
        if data_path and data_path not in earlier:
            os.remove(data_path)
        raise
    for stale in earlier - {data_path}:
        os.remove(stale)
