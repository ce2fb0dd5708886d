"""The file `checkpoint`, which names the latest checkpoint of a directory, and those that are kept.

Ours is JSON with a checksum, since one flipped bit in a number would name an older checkpoint.
TensorFlow's is a protocol buffer in the text format.
"""

import dataclasses
import json
import os
import zlib
from pathlib import Path

from tapeflow._src.state.checkpoint import locations, storage
from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.checkpoint.tensorflow import messages
from tapeflow._src.util.errors import DataLossError

_NAME = "checkpoint"


@dataclasses.dataclass
class CheckpointState:
    """What a directory records of its checkpoints. Times are in seconds since 1970."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]
    all_model_checkpoint_timestamps: list[float] = dataclasses.field(default_factory=list)
    last_preserved_timestamp: float = 0.0


def _checksum(record: dict[str, object]) -> int:
    """A record with a manager's list covers it too."""
    text = json.dumps(record) if "kept" in record else str(record["latest"])
    return zlib.crc32(os.fsencode(text))


def write(directory: PathLike, state: CheckpointState) -> None:
    """Paths are stored from the directory, so that it can be moved."""
    record: dict[str, object] = {"latest": _from(directory, state.model_checkpoint_path)}
    if times := state.all_model_checkpoint_timestamps:
        names = (_from(directory, prefix) for prefix in state.all_model_checkpoint_paths)
        record["kept"] = dict(zip(names, times, strict=True))
        record["preserved"] = state.last_preserved_timestamp
    record["crc32"] = _checksum(record)
    storage.replace_file(Path(directory, _NAME), json.dumps(record).encode())


def _from(directory: PathLike, prefix: str) -> str:
    return os.path.relpath(prefix, os.fspath(directory) or os.curdir)


def _parse_ours(contents: bytes, path: Path) -> CheckpointState:
    record = json.loads(contents)
    latest = os.fspath(record["latest"])
    if record.keys() != {"latest"}:  # Version 1 wrote no checksum.
        stored = record.pop("crc32", None)
        if stored != _checksum(record) or record.keys() - {"latest", "kept", "preserved"}:
            raise DataLossError(f"{path} is damaged: it does not match its checksum")
    if "kept" not in record:
        return CheckpointState(latest, [latest])
    kept = record["kept"]
    return CheckpointState(latest, list(kept), list(kept.values()), record["preserved"])


def _parse_tensorflows(contents: bytes) -> CheckpointState:
    state = messages.parse_text("State", contents)
    if not state.model_checkpoint_path:
        raise ValueError("it has no latest checkpoint")
    return CheckpointState(
        os.fsdecode(state.model_checkpoint_path),
        list(map(os.fsdecode, state.all_model_checkpoint_paths)),
        list(state.all_model_checkpoint_timestamps),
        state.last_preserved_timestamp,
    )


def _resolved(directory: str, stored: str) -> str:
    """TensorFlow may store a path that only held where it was saved, perhaps on Windows."""
    given = os.path.join(directory, stored)
    beside = os.path.join(directory, stored.replace("\\", "/").rpartition("/")[2])
    return beside if not locations.at_prefix(given) and locations.at_prefix(beside) else given


def get_checkpoint_state(
    checkpoint_dir: PathLike, latest_filename: str | None = None
) -> CheckpointState | None:
    """Reads what a directory records of its checkpoints, whether tapeflow or TensorFlow saved them.

    Args:
        checkpoint_dir: The directory.
        latest_filename: The file in it that holds the record, by default "checkpoint".

    Returns:
        An object with `model_checkpoint_path`, the prefix of the latest, and
        `all_model_checkpoint_paths`, those that are kept, oldest first. None if there is no record.

    Raises:
        DataLossError: If the record is damaged.
    """
    directory = os.fsdecode(checkpoint_dir)
    path = Path(directory, latest_filename or _NAME)
    if not path.is_file():
        return None
    contents = path.read_bytes()
    try:
        is_ours = contents.lstrip().startswith(b"{")
        state = _parse_ours(contents, path) if is_ours else _parse_tensorflows(contents)
    except (LookupError, ValueError, TypeError) as error:
        raise DataLossError(f"{path} does not name a checkpoint: {error}") from None
    return dataclasses.replace(
        state,
        model_checkpoint_path=_resolved(directory, state.model_checkpoint_path),
        all_model_checkpoint_paths=[
            _resolved(directory, x) for x in state.all_model_checkpoint_paths
        ],
    )


def latest_checkpoint(checkpoint_dir: PathLike, latest_filename: str | None = None) -> str | None:
    """Finds the checkpoint that was last saved in a directory, by tapeflow or by TensorFlow.

    Args:
        checkpoint_dir: The directory.
        latest_filename: The file in it that names the latest checkpoint, by default "checkpoint".

    Returns:
        The prefix to pass to `Checkpoint.restore`, or None if there is no checkpoint.

    Raises:
        DataLossError: If that file is damaged.

    Examples:
        >>> tf.train.latest_checkpoint("run") is None
        True
        >>> _ = tf.train.Checkpoint(step=tf.Variable(7)).save("run/model")
        >>> tf.train.latest_checkpoint("run")
        'run/model-1'
    """
    state = get_checkpoint_state(checkpoint_dir, latest_filename)
    if state is None or locations.at_prefix(state.model_checkpoint_path) is None:
        return None
    return state.model_checkpoint_path
