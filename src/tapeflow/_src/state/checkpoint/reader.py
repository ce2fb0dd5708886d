"""Reading the tensors of a checkpoint by name, with no model."""

import os
from typing import Any

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.state.checkpoint import locations, object_graph, records, storage
from tapeflow._src.state.checkpoint.locations import Format, TensorFile
from tapeflow._src.state.checkpoint.object_graph import Edges
from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.checkpoint.tensorflow.objects import VALUE
from tapeflow._src.util.errors import NotFoundError

_ENDING = f"/.ATTRIBUTES/{VALUE}"


def _escaped(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


class _OurFile:
    """Calls the variables in a checkpoint of ours what TensorFlow would."""

    def __init__(self, path: str) -> None:
        self._arrays, metadata, _ = storage.read(path)
        self._edges: Edges = {}
        self.listed = dict(self._arrays)
        if object_graph.has_edges(metadata):
            edges = object_graph.edges_in(path, metadata, self._arrays)
            self._edges = {
                at: {_escaped(k): x for k, x in sorted(edges[at].items())} for at in edges
            }
            keys, paths = {"": ""}, [""]
            for at in paths:
                for name, child in self._edges.get(at, {}).items():
                    if child not in keys:
                        keys[child] = f"{keys[at]}/{name}" if at else name
                        paths.append(child)
            self.listed = {keys[at] + _ENDING: array for at, array in self._arrays.items()}

    def find(self, key: str) -> np.ndarray | None:
        """TensorFlow may list a shared variable under another of its paths, so any will do."""
        if key in self.listed or not key.endswith(_ENDING):
            return self.listed.get(key)
        at = ""
        for name in key.removesuffix(_ENDING).split("/"):
            at = self._edges.get(at, {}).get(name, "/")
        return self._arrays.get(at)


class CheckpointReader:
    """The tensors of a checkpoint, by name, as `load_checkpoint` gives them.

    Args:
        path: The prefix of a checkpoint of tapeflow's or TensorFlow's.
    """

    def __init__(self, path: PathLike) -> None:
        self._prefix, kind = locations.locate(path)
        self._file: _OurFile | TensorFile
        self._types: dict[str, tuple[DType | None, tuple[int, ...]]]
        if kind is Format.OURS:
            self._file = _OurFile(self._prefix + locations.SUFFIX)
            arrays = self._file.listed.items()
            self._types = {key: (dtypes.as_dtype(x.dtype), x.shape) for key, x in arrays}
        else:
            self._file = locations.open_tensorflows(self._prefix, kind)
            self._types = {key: (x.dtype, x.shape) for key, x in self._file.entries.items()}

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        """Tells whether the checkpoint has a tensor.

        Args:
            tensor_str: Its name.

        Returns:
            A bool.
        """
        name = os.fsdecode(tensor_str)
        if isinstance(self._file, _OurFile):
            return self._file.find(name) is not None
        return name in self._types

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
        file = self._file
        array = file.find(name) if isinstance(file, _OurFile) else file.read(name)
        if array is None:
            raise NotFoundError(f"Key {name} not found in checkpoint {self._prefix}")
        return array.copy()[()]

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
