"""Finding the files of a checkpoint, of ours or of TensorFlow's, from what users call it."""

import os
import re
from typing import NamedTuple

from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.checkpoint.tensorflow import bundle, sorted_table
from tapeflow._src.util.errors import NotFoundError, UnimplementedError

SUFFIX = ".safetensors"
_ANY_SUFFIX = re.compile(r"\.(safetensors|index|meta|data-\d{5}-of-\d{5})$")
_IN_SAVED_MODEL = os.path.join("variables", "variables")


class Location(NamedTuple):
    prefix: str
    is_ours: bool


def at_prefix(prefix: str) -> Location | None:
    """If both kinds are there, ours counts: it has taken the other's place."""
    if os.path.isfile(prefix + SUFFIX):
        return Location(prefix, True)
    return Location(prefix, False) if os.path.isfile(prefix + bundle.INDEX_SUFFIX) else None


def locate(path: PathLike) -> Location:
    """Takes a prefix, one of a checkpoint's files, or the directory of a SavedModel."""
    path = os.fsdecode(path)
    if os.path.isfile(path) and (suffix := _ANY_SUFFIX.search(path)):
        prefix, is_ours = path[: suffix.start()], suffix[0] == SUFFIX
        if is_ours or os.path.isfile(prefix + bundle.INDEX_SUFFIX):
            return Location(prefix, is_ours)
        path = prefix
    if found := at_prefix(path) or at_prefix(os.path.join(path, _IN_SAVED_MODEL)):
        return found
    if os.path.isfile(path) and _is_table(path):
        raise UnimplementedError(
            f"{path} has the one-file format that TensorFlow wrote before version 0.12; "
            "restore and save it once with TensorFlow"
        )
    hint = "; for a directory, use latest_checkpoint" if os.path.isdir(path) else ""
    raise NotFoundError(f"there is no file {path}{SUFFIX} or {path}{bundle.INDEX_SUFFIX}{hint}")


def _is_table(path: str) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - len(sorted_table.MAGIC)))
        return file.read() == sorted_table.MAGIC


def files(prefix: str) -> list[str]:
    """All the files of the checkpoints that have a prefix."""
    ours = [prefix + SUFFIX] if os.path.isfile(prefix + SUFFIX) else []
    return ours + bundle.files(prefix)
