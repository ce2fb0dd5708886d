"""Saving and restoring the variables of models, optimizers and random generators."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from tapeflow._src._native import current_trace
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state.checkpoint import locations, object_graph, records, storage
from tapeflow._src.state.checkpoint.by_name import NameRestoration
from tapeflow._src.state.checkpoint.locations import Location
from tapeflow._src.state.checkpoint.object_graph import Holder, variables_by_path
from tapeflow._src.state.checkpoint.restoration import Places, Restoration
from tapeflow._src.state.checkpoint.resumable import Resumable
from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.checkpoint.tensorflow import objects
from tapeflow._src.state.checkpoint.tensorflow.bundle import Bundle
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import UnimplementedError

# TensorFlow does not save the state of the random draws in Keras's layers.
_KERAS_SEEDS = "seed_generator_state"


class Status:
    """What a restoration has done so far, as `Checkpoint.restore` and `read` return it."""

    _is_ours = True  # For the pickles of the first release.

    def __init__(
        self,
        checkpoint: Checkpoint,
        restoration: Restoration | NameRestoration,
        is_ours: bool = True,
    ) -> None:
        self._checkpoint, self._restoration, self._is_ours = checkpoint, restoration, is_ours

    def _variables(self) -> dict[str, bool]:
        """Whether each variable that the file should have has been restored."""
        found, restored = variables_by_path(self._checkpoint), self._restoration.restored
        return {
            path: x.serial in restored
            for path, x in found.items()
            if path != "save_counter" and (self._is_ours or _KERAS_SEEDS not in x.name)
        }

    def assert_consumed(self) -> Status:
        """Checks that every variable has been restored, and every saved value used.

        Returns:
            This status.

        Raises:
            AssertionError: If not. The message lists the paths.
        """
        self._variables()  # Finds those that were added to a container behind its stand-in's back.
        if unused := sorted([*self._restoration.unused, *self._restoration.unreadable]):
            raise AssertionError(f"these saved values have no variable: {unused}")
        return self.assert_existing_objects_matched()

    def assert_existing_objects_matched(self) -> Status:
        """Checks that every variable has been restored. Saved values may be left over.

        Returns:
            This status.

        Raises:
            AssertionError: If not. The message lists the paths.
        """
        if missing := [path for path, restored in self._variables().items() if not restored]:
            raise AssertionError(f"these variables were not restored: {missing}")
        return self

    def assert_nontrivial_match(self) -> Status:
        """Checks that some variable other than the save counter has been restored.

        Returns:
            This status.

        Raises:
            AssertionError: If none has.
        """
        if not any(self._variables().values()):
            raise AssertionError("no variable was restored")
        return self

    def expect_partial(self) -> Status:
        """Does nothing: unlike in TensorFlow, unused values never cause a warning.

        Returns:
            This status.
        """
        return self


class Checkpoint(Trackable):
    """Saves and restores the variables that its attributes lead to.

    Variables are matched by the path of attributes, keys and positions that leads to them, not by
    their names. An optimizer's slots are matched by the variables that they are kept for, so save
    those with it. It writes one safetensors file, and reads TensorFlow's checkpoints too. It is
    saved and restored eagerly, never inside `tf.function` or a graph.

    Args:
        root: A module or a checkpoint, whose attributes count as this one's own.
        **kwargs: The attributes. Each is a variable, a module, an optimizer, a random generator,
            a dataset's iterator, another checkpoint, or a nest of these.

    Examples:
        >>> step = tf.Variable(7)
        >>> path = tf.train.Checkpoint(step=step).save("run/model")
        >>> step = tf.Variable(0)
        >>> _ = tf.train.Checkpoint(step=step).restore(path).assert_consumed()
        >>> int(step)
        7
    """

    def __init__(
        self, root: object_graph.Owner | None = None, **kwargs: Holder | Resumable
    ) -> None:
        if root is not None and not isinstance(root, object_graph.Owner):
            raise ValueError(f"root must be a module or a checkpoint, not {type(root).__name__}")
        for name, value in kwargs.items():
            if not object_graph.is_holder(value):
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
        counter: Variable = vars(self)["save_counter"]
        return counter

    def write(self, file_prefix: PathLike, options: None = None) -> str:
        """Writes `<file_prefix>.safetensors`, which replaces an older file only once it is whole.

        Unlike `save`, it neither numbers the file nor records it for `latest_checkpoint`.

        Args:
            file_prefix: The path of the file, without a suffix. Missing directories are made.
            options: Must be None.

        Returns:
            The prefix, as a string.
        """
        check_call(options)
        root = vars(self).get("root")
        own = {name: value for name, value in vars(self).items() if name != "root"}
        inherited = {} if root is None else object_graph.attributes(root)
        graph = object_graph.describe({**inherited, **own}, root)
        arrays = {path: x.read_value().__array__() for path, x in graph.variables.items()}
        metadata = object_graph.encode_edges(graph.edges) | object_graph.encode_ties(graph.ties)
        storage.write(os.fspath(file_prefix) + locations.SUFFIX, arrays, metadata)
        return os.fspath(file_prefix)

    def save(self, file_prefix: PathLike, options: None = None) -> str:
        """Writes the next numbered checkpoint, and records it for `latest_checkpoint`.

        Args:
            file_prefix: The path of the file, without a suffix. Missing directories are made.
            options: Must be None.

        Returns:
            `<file_prefix>-<save_counter>`, which `restore` takes.
        """
        check_call(options)
        with self._counting() as number:
            prefix = self.write(f"{os.fspath(file_prefix)}-{number}")
            records.write(os.path.dirname(prefix), records.CheckpointState(prefix, [prefix]))
        return prefix

    @contextlib.contextmanager
    def _counting(self) -> Iterator[int]:
        """Counts a save, unless it fails."""
        number = int(self.save_counter.assign_add(1))
        try:
            yield number
        except BaseException:
            self.save_counter.assign_sub(1)
            raise

    def read(self, save_path: PathLike, options: None = None) -> Status:
        """Restores saved variables. If any value does not fit, no variable changes.

        A variable that does not exist yet gets its value when it is put in its place. A file that
        TensorFlow 1's `Saver` wrote is matched by the names of the variables.

        Args:
            save_path: What `save` or `write` returned, in tapeflow or in TensorFlow. The path of
                one of the files will do, and so will the directory of a SavedModel.
            options: Must be None.

        Returns:
            A status, whose methods such as `assert_consumed` check what was matched.

        Raises:
            NotFoundError: If there is no such file.
            DataLossError: If the file is damaged, or is no checkpoint.
            ValueError: If a saved value has another dtype or shape than its variable.
        """
        check_call(options)
        location, root = locations.locate(save_path), vars(self).get("root")
        restoration = _load(location)
        if isinstance(restoration, NameRestoration):
            restoration.apply(self)
            return Status(self, restoration, location.is_ours)
        roots: Places = [(self, "")] if root is None else [(self, ""), (root, "")]
        lacks_counter = "save_counter" not in vars(self)
        if "save_counter" in restoration.unused:
            _ = self.save_counter  # Makes the variable, so that it is restored with the others.
        try:
            restoration.apply(roots)
        except BaseException:
            if lacks_counter:
                vars(self).pop("save_counter", None)
            raise
        return Status(self, restoration, location.is_ours)

    def restore(self, save_path: PathLike | None, options: None = None) -> Status:
        """Restores saved variables as `read` does, or nothing if there is no path.

        Args:
            save_path: What `save`, `write` or `latest_checkpoint` returned, which may be None.
            options: Must be None.

        Returns:
            A status, whose methods such as `assert_consumed` check what was matched.
        """
        if save_path is None:
            return Status(self, Restoration({}, {}, {}))
        return self.read(save_path, options)

    def sync(self) -> None:
        """Does nothing: `save` and `write` have finished by the time that they return."""


def check_call(options: None) -> None:
    if options is not None:
        raise UnimplementedError("checkpoints take no options")
    if current_trace():
        raise NotImplementedError("checkpoints are saved and restored eagerly, not in a graph")


def _load(location: Location) -> Restoration | NameRestoration:
    if not location.is_ours:
        bundle = locations.open_tensorflows(*location)
        if isinstance(bundle, Bundle) and objects.GRAPH_KEY in bundle.entries:
            return objects.restoration(bundle)
        names = (name for name, entry in bundle.entries.items() if entry.dtype is not None)
        return NameRestoration({name: bundle.read(name) for name in names})
    path = location.prefix + locations.SUFFIX
    arrays, metadata, _ = storage.read(path)
    edges = object_graph.edges_in(path, metadata, arrays)
    return Restoration(arrays, edges, object_graph.decode_ties(metadata))
