"""Reading the tensors of a checkpoint by name, with no model."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.state.checkpoint import locations, object_graph, records, storage
from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.checkpoint.tensorflow.bundle import Bundle
from tapeflow._src.state.checkpoint.tensorflow.objects import VALUE
from tapeflow._src.util.errors import NotFoundError


def _key_for(path: str) -> str:
    """What TensorFlow calls the variable at one of our paths."""
    steps = ("" if step == "%" else unquote(step) for step in path.split("/"))
    escaped = (step.replace(".", "..").replace("/", ".S") for step in steps)
    return "/".join([*escaped, ".ATTRIBUTES", VALUE])


class CheckpointReader:
    """The tensors of a checkpoint, by name, as `load_checkpoint` gives them.

    Args:
        path: The prefix of a checkpoint of tapeflow's or TensorFlow's.
    """

    def __init__(self, path: PathLike) -> None:
        self._prefix, is_ours = locations.locate(path)
        self._read: Callable[[str], np.ndarray]
        self._types: dict[str, tuple[DType | None, tuple[int, ...]]]
        if is_ours:
            arrays, metadata, _ = storage.read(self._prefix + locations.SUFFIX)
            if object_graph.has_edges(metadata):
                arrays = {_key_for(at): array for at, array in arrays.items()}
            self._types = {key: (dtypes.as_dtype(x.dtype), x.shape) for key, x in arrays.items()}
            self._read = arrays.__getitem__
        else:
            bundle = Bundle(self._prefix)
            self._types = {key: (x.dtype, x.shape) for key, x in bundle.entries.items()}
            self._read = bundle.read

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        """Tells whether the checkpoint has a tensor.

        Args:
            tensor_str: Its name.

        Returns:
            A bool.
        """
        return os.fsdecode(tensor_str) in self._types

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """Reads a tensor, and checks it against its checksum.

        Args:
            tensor_str: Its name.

        Returns:
            A new array, or at rank 0 a NumPy scalar or `bytes`.

        Raises:
            NotFoundError: If there is no such tensor.
            DataLossError: If it is damaged.
        """
        name = os.fsdecode(tensor_str)
        if name not in self._types:
            raise NotFoundError(f"Key {name} not found in checkpoint {self._prefix}")
        return self._read(name).copy()[()]

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Returns the shape of each tensor, by its name."""
        return {name: list(shape) for name, (_, shape) in self._types.items()}

    def get_variable_to_dtype_map(self) -> dict[str, DType | None]:
        """Returns the dtype of each tensor, by its name. An object of TensorFlow's has None."""
        return {name: dtype for name, (dtype, _) in self._types.items()}

    def debug_string(self) -> bytes:
        """Returns a line for each tensor, with its name, dtype and shape."""
        lines = (
            f"{name} ({dtype.name if dtype else 'variant'}) {list(shape)}\n"
            for name, (dtype, shape) in sorted(self._types.items())
        )
        return "".join(lines).encode()


def load_checkpoint(ckpt_dir_or_file: PathLike) -> CheckpointReader:
    """Opens a checkpoint of tapeflow's or TensorFlow's, to read its tensors by name.

    A variable that a `Checkpoint` saved is called as TensorFlow calls it, in either kind of file:
    its path, and then "/.ATTRIBUTES/VARIABLE_VALUE".

    Args:
        ckpt_dir_or_file: The prefix of a checkpoint, one of its files, a directory whose latest
            checkpoint is meant, or the directory of a SavedModel.

    Returns:
        A reader, with the methods `get_tensor`, `has_tensor`, `get_variable_to_shape_map` and
        `get_variable_to_dtype_map`.

    Raises:
        NotFoundError: If there is no such checkpoint.
        ValueError: If a directory has none.
        DataLossError: If it is damaged.

    Examples:
        >>> _ = tf.train.Checkpoint(step=tf.Variable(7)).save("run/model")
        >>> int(tf.train.load_checkpoint("run").get_tensor("step/.ATTRIBUTES/VARIABLE_VALUE"))
        7
    """
    if not os.path.isdir(ckpt_dir_or_file):
        return CheckpointReader(ckpt_dir_or_file)
    try:
        return CheckpointReader(records.latest_checkpoint(ckpt_dir_or_file) or ckpt_dir_or_file)
    except NotFoundError:
        directory = os.fsdecode(ckpt_dir_or_file)
        raise ValueError(f"the directory {directory} names no checkpoint that exists") from None


def list_variables(ckpt_dir_or_file: PathLike) -> list[tuple[str, list[int]]]:
    """Lists the tensors in a checkpoint of tapeflow's or TensorFlow's.

    Args:
        ckpt_dir_or_file: As for `load_checkpoint`.

    Returns:
        Pairs of a name and a shape, sorted by name.
    """
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())


def load_variable(ckpt_dir_or_file: PathLike, name: str) -> Any:
    """Reads one tensor from a checkpoint of tapeflow's or TensorFlow's.

    Args:
        ckpt_dir_or_file: As for `load_checkpoint`.
        name: A name that `list_variables` gives. It may end in ":0".

    Returns:
        An array, or at rank 0 a NumPy scalar or `bytes`.
    """
    return load_checkpoint(ckpt_dir_or_file).get_tensor(name.removesuffix(":0"))
