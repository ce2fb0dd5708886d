"""Saving a series of checkpoints, and deleting the old ones."""

import contextlib
import operator
import os
import time
from collections.abc import Callable

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.state.checkpoint import locations, records
from tapeflow._src.state.checkpoint.checkpoint import Checkpoint, check_call
from tapeflow._src.state.checkpoint.storage import PathLike


def _integer(value: TensorLike) -> int:
    return operator.index(to_tensor(value))


class CheckpointManager:
    """Saves numbered checkpoints in a directory, and keeps only the newest few.

    It goes on from what the directory records, even if a manager of TensorFlow's wrote that: those
    checkpoints are then deleted in their turn too. An old one is deleted only once the new one and
    the record are whole. Use one manager for a directory at a time.

    Args:
        checkpoint: The `Checkpoint` to save.
        directory: Where to save it. It is made at the first save.
        max_to_keep: How many of the newest checkpoints to keep, or None for all.
        keep_checkpoint_every_n_hours: If given, a checkpoint whose turn has come is not deleted if
            it was saved at least so long after the last one that was spared.
        checkpoint_name: What the names of the files start with.
        step_counter: An integer variable, which `checkpoint_interval` counts in.
        checkpoint_interval: How many steps must lie between two saves. Earlier ones do nothing.
        init_fn: What `restore_or_initialize` calls if there is no checkpoint.
        last_checkpoint_step: The step from which the first interval counts.

    Examples:
        >>> manager = tf.train.CheckpointManager(tf.train.Checkpoint(x=tf.Variable(1)), "run", 2)
        >>> for _ in range(3):
        ...     path = manager.save()
        >>> manager.checkpoints
        ['run/ckpt-2', 'run/ckpt-3']
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: PathLike,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
        step_counter: TensorLike | None = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], object] | None = None,
        last_checkpoint_step: int | None = None,
    ) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(f"checkpoint must be a Checkpoint, not a {type(checkpoint).__name__}")
        if max_to_keep is not None and max_to_keep <= 0:
            raise ValueError(f"max_to_keep must be positive or None, not {max_to_keep}")
        if checkpoint_interval is not None and step_counter is None:
            raise ValueError("checkpoint_interval needs a step_counter")
        self._checkpoint, self._directory = checkpoint, os.fsdecode(directory)
        self._prefix = os.path.join(self._directory, checkpoint_name)
        self._limit, self._hours = max_to_keep, keep_checkpoint_every_n_hours
        self._step_counter, self._interval = step_counter, checkpoint_interval
        self._init_fn, self._last_step = init_fn, last_checkpoint_step
        self._latest: str | None = None
        self._kept: dict[str, float] = {}  # When each was saved, by its prefix, oldest first.
        now = time.time()
        self._preserved = now - 1  # When the last checkpoint that is never deleted was saved.
        if state := records.get_checkpoint_state(self._directory):
            self._latest = state.model_checkpoint_path
            # A record without times is no manager's, and its checkpoints are not ours to delete.
            if times := state.all_model_checkpoint_timestamps:
                self._preserved = min(state.last_preserved_timestamp, now)
                self._kept = dict(zip(state.all_model_checkpoint_paths, times, strict=False))

    @property
    def checkpoint(self) -> Checkpoint:
        """The `Checkpoint` that is saved."""
        return self._checkpoint

    @property
    def directory(self) -> str:
        """Where the checkpoints are."""
        return self._directory

    @property
    def checkpoint_interval(self) -> int | None:
        """How many steps must lie between two saves, or None."""
        return self._interval

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest checkpoint, or None if there is none."""
        return self._latest

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes of those that are kept, oldest first, without those spared for good."""
        return list(self._kept)

    def save(
        self,
        checkpoint_number: TensorLike | None = None,
        check_interval: bool = True,
        options: None = None,
    ) -> str | None:
        """Saves a checkpoint, records it as the latest, and deletes those that are too old.

        Args:
            checkpoint_number: The number in its name. By default that is the `save_counter`, which
                goes up either way.
            check_interval: False saves before `checkpoint_interval` has passed, though not twice at
                one step.
            options: Must be None.

        Returns:
            The prefix of the new checkpoint, or None if it is too early for one.
        """
        check_call(options)
        step = self._step()
        if step is not None and self._last_step is not None and self._interval is not None:
            is_early = check_interval and step < self._last_step + self._interval
            if is_early or step == self._last_step:
                return None
        with self._checkpoint._counting() as count:
            number = count if checkpoint_number is None else _integer(checkpoint_number)
            prefix = self._checkpoint.write(f"{self._prefix}-{number}")
            doomed = self._record(prefix)
        self._last_step = step
        for old in doomed:
            self._delete(old)
        return prefix

    def _step(self) -> int | None:
        if self._step_counter is None or self._interval is None:
            return None
        return _integer(self._step_counter)

    def _record(self, prefix: str) -> list[str]:
        """Notes a new checkpoint, and returns those to delete."""
        same = os.path.realpath(prefix)
        kept = {x: saved for x, saved in self._kept.items() if os.path.realpath(x) != same}
        kept[prefix], preserved, doomed = time.time(), self._preserved, []
        while self._limit is not None and len(kept) > self._limit:
            saved = kept.pop(oldest := next(iter(kept)))
            if self._hours and saved >= preserved + 3600 * self._hours:
                preserved = saved
            else:
                doomed.append(oldest)
        state = records.CheckpointState(prefix, list(kept), list(kept.values()), preserved)
        records.write(self._directory, state)
        self._latest, self._kept, self._preserved = prefix, kept, preserved
        return doomed

    def _delete(self, prefix: str) -> None:
        """A copy of a directory may record the files of its original, which are left alone."""
        folder = os.path.realpath(os.path.dirname(prefix))
        if folder == os.path.realpath(os.path.dirname(self._prefix)):
            for path in locations.files(prefix):
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)

    def restore_or_initialize(self) -> str | None:
        """Restores the latest checkpoint or, if there is none, calls `init_fn`.

        Returns:
            The prefix that was restored, or None.
        """
        if self._latest is None:
            if self._init_fn is not None:
                self._init_fn()
            return None
        self._checkpoint.restore(self._latest)
        self._last_step = self._step()
        return self._latest

    def sync(self) -> None:
        """Does nothing: `save` has finished by the time that it returns."""
