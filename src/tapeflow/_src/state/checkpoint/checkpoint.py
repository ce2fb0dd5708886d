"""Saving and restoring the variables of models, optimizers and random generators."""

import json
import os
from pathlib import Path
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state.checkpoint import storage
from tapeflow._src.state.checkpoint.object_graph import (
    HOLDERS,
    Edges,
    Restoration,
    describe,
    variables_by_path,
)
from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import DataLossError, UnimplementedError

_SUFFIX = ".safetensors"
_EDGES_KEY = "tapeflow.objects"
_LATEST = "checkpoint"  # The file that names the latest checkpoint of a directory.


class Status:
    """What a restoration has done so far. Each method returns the status itself."""

    def __init__(self, checkpoint: "Checkpoint", restoration: Restoration) -> None:
        self._checkpoint, self._restoration = checkpoint, restoration

    def _variables(self) -> dict[str, bool]:
        """Whether each variable but the save counter has been restored."""
        found = variables_by_path(self._checkpoint)
        restored = self._restoration.restored
        return {path: x.serial in restored for path, x in found.items() if path != "save_counter"}

    def assert_consumed(self) -> "Status":
        """Raises AssertionError unless every variable and every saved value found a partner."""
        if unused := sorted(self._restoration.unused):
            raise AssertionError(f"these saved values have no variable: {unused}")
        return self.assert_existing_objects_matched()

    def assert_existing_objects_matched(self) -> "Status":
        """Raises AssertionError unless every variable has been restored."""
        if missing := [path for path, restored in self._variables().items() if not restored]:
            raise AssertionError(f"these variables were not restored: {missing}")
        return self

    def assert_nontrivial_match(self) -> "Status":
        """Raises AssertionError unless some variable has been restored."""
        if not any(self._variables().values()):
            raise AssertionError("no variable was restored")
        return self

    def expect_partial(self) -> "Status":
        """Says that unused values are meant. They never cause a warning here."""
        return self


class Checkpoint(Trackable):
    """Saves and restores the variables that its attributes lead to, given here as keywords.

    An attribute is a variable, a module, an optimizer, a random generator, another checkpoint, or
    a list, tuple or dict of these. Variables are matched by the way to them, not by their names.
    The attributes of `root` count as the checkpoint's own.

    >>> step = tf.Variable(7)
    >>> path = tf.train.Checkpoint(step=step).save("run/model")
    >>> step = tf.Variable(0)
    >>> _ = tf.train.Checkpoint(step=step).restore(path).assert_consumed()
    >>> int(step)
    7
    """

    def __init__(self, root: Any = None, **kwargs: Any) -> None:
        if root is not None and not isinstance(root, Trackable):
            raise ValueError(f"root must be a module or a checkpoint, not {type(root).__name__}")
        for name, value in kwargs.items():
            if not isinstance(value, HOLDERS):
                raise ValueError(f"cannot save {name!r}: {type(value).__name__} holds no variables")
            if vars(self if root is None else root).get(name, value) is not value:
                raise ValueError(f"root already has another attribute {name!r}")
        vars(self).update(kwargs, root=root)

    @property
    def save_counter(self) -> Variable:
        """How often `save` has been called. It is saved too, and numbers the files."""
        if "save_counter" not in vars(self):
            with eagerly():
                vars(self)["save_counter"] = Variable(0, False, dtype=dtypes.int64)
        return vars(self)["save_counter"]  # type: ignore[no-any-return]

    def write(self, file_prefix: PathLike, options: Any = None) -> str:
        """Writes `file_prefix.safetensors` atomically, and returns the prefix."""
        _check_call(options)
        root = vars(self).get("root")
        own = {name: value for name, value in vars(self).items() if name != "root"}
        variables, edges = describe({**({} if root is None else vars(root)), **own})
        arrays = {path: x.read_value().__array__() for path, x in variables.items()}
        storage.write(os.fspath(file_prefix) + _SUFFIX, arrays, {_EDGES_KEY: json.dumps(edges)})
        return os.fspath(file_prefix)

    def save(self, file_prefix: PathLike, options: Any = None) -> str:
        """Writes under the next number, for `latest_checkpoint` to find. Returns that prefix."""
        _check_call(options)
        number = int(self.save_counter.assign_add(1))
        try:
            prefix = self.write(f"{os.fspath(file_prefix)}-{number}")
            latest = json.dumps({"latest": Path(prefix).name})
            storage.replace_file(Path(prefix).with_name(_LATEST), latest.encode())
        except BaseException:
            self.save_counter.assign_sub(1)
            raise
        return prefix

    def read(self, save_path: PathLike, options: Any = None) -> Status:
        """Restores what `write` wrote. If anything does not fit, no variable changes.

        A variable that does not exist yet gets its value when it is put in its place.
        """
        _check_call(options)
        restoration = Restoration(*_load(save_path))
        if "save_counter" in restoration.unused:
            _ = self.save_counter
        root = vars(self).get("root")
        restoration.apply([self] if root is None else [self, root], "")
        return Status(self, restoration)

    def restore(self, save_path: PathLike | None, options: Any = None) -> Status:
        """Like `read`, but None restores nothing, as when there is no `latest_checkpoint` yet."""
        if save_path is None:
            return Status(self, Restoration({}, {}))
        return self.read(save_path, options)

    def sync(self) -> None:
        """Waits for saves that are under way. Each has finished when it returns."""


def _check_call(options: Any) -> None:
    if options is not None:
        raise UnimplementedError("checkpoints take no options")
    if current_trace():
        raise NotImplementedError("checkpoints are saved and restored eagerly, not in a graph")


def _load(prefix: PathLike) -> tuple[dict[str, Any], Edges]:
    path = os.fspath(prefix)
    if not (path.endswith(_SUFFIX) and os.path.isfile(path)):
        path += _SUFFIX
    arrays, metadata = storage.read(path)
    try:
        edges = json.loads(metadata[_EDGES_KEY])
        return arrays, {at: {k: str(v) for k, v in edges[at].items()} for at in edges}
    except (LookupError, ValueError, TypeError, AttributeError):
        raise DataLossError(f"{path} is not a checkpoint: it does not list its objects") from None


def latest_checkpoint(checkpoint_dir: PathLike, latest_filename: str | None = None) -> str | None:
    """Returns the prefix that `Checkpoint.save` last gave in a directory, or None."""
    record = Path(checkpoint_dir, latest_filename or _LATEST)
    if not record.is_file():
        return None
    try:
        prefix = os.path.join(checkpoint_dir, json.loads(record.read_bytes())["latest"])
    except (LookupError, ValueError, TypeError):
        raise DataLossError(f"{record} does not name a tapeflow checkpoint") from None
    return prefix if os.path.isfile(prefix + _SUFFIX) else None
