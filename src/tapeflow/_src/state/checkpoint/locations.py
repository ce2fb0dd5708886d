"""Finding the files of a checkpoint, of ours or of TensorFlow's, from what users call it."""

import enum
import os
import re
from typing import NamedTuple, TypeAlias

from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.checkpoint.tensorflow import bundle
from tapeflow._src.state.checkpoint.tensorflow.one_file import OneFile
from tapeflow._src.util.errors import NotFoundError

TensorFile: TypeAlias = bundle.Bundle | OneFile

SUFFIX = ".safetensors"
_ANY_SUFFIX = re.compile(r"\.(safetensors|index|meta|data-\d{5}-of-\d{5})$")
_IN_SAVED_MODEL = os.path.join("variables", "variables")


class Format(enum.Enum):
    OURS = enum.auto()
    BUNDLE = enum.auto()
    ONE_FILE = enum.auto()


class Location(NamedTuple):
    prefix: str
    format: Format

    @property
    def is_ours(self) -> bool:
        return self.format is Format.OURS


def at_prefix(prefix: str) -> Location | None:
    """If there are several kinds, ours counts: it has taken the others' place."""
    if os.path.isfile(prefix + SUFFIX):
        return Location(prefix, Format.OURS)
    if os.path.isfile(prefix + bundle.INDEX_SUFFIX):
        return Location(prefix, Format.BUNDLE)
    return Location(prefix, Format.ONE_FILE) if os.path.isfile(prefix) else None


def locate(path: PathLike) -> Location:
    """Takes a prefix, one of a checkpoint's files, or the directory of a SavedModel."""
    path = os.fsdecode(path)
    if os.path.isfile(path) and (suffix := _ANY_SUFFIX.search(path)):
        path = path[: suffix.start()]
        if suffix[0] == SUFFIX:
            return Location(path, Format.OURS)
        if os.path.isfile(path + bundle.INDEX_SUFFIX):
            return Location(path, Format.BUNDLE)
    if found := at_prefix(path) or at_prefix(os.path.join(path, _IN_SAVED_MODEL)):
        return found
    hint = "; for a directory, use latest_checkpoint" if os.path.isdir(path) else ""
    raise NotFoundError(f"there is no file {path}{SUFFIX} or {path}{bundle.INDEX_SUFFIX}{hint}")


def open_tensorflows(prefix: str, kind: Format) -> TensorFile:
    return bundle.Bundle(prefix) if kind is Format.BUNDLE else OneFile(prefix)


def files(prefix: str) -> list[str]:
    """All the files of the checkpoints that have a prefix."""
    ours = [prefix + SUFFIX] if os.path.isfile(prefix + SUFFIX) else []
    return ours + bundle.files(prefix)
