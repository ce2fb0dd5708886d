"""Reading published weights: one safetensors file, or shards that a JSON index lists."""

import json
from pathlib import Path

import numpy as np

from tapeflow._src.state.checkpoint import storage
from tapeflow._src.util.errors import DataLossError, NotFoundError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def _file_in(folder: Path) -> Path:
    for name in _WHOLE, _INDEX:
        if (folder / name).is_file():
            return folder / name
    raise NotFoundError(f"the folder {folder} has neither {_WHOLE} nor {_INDEX}")


def _names_by_shard(index: Path) -> dict[str, list[str]]:
    if not index.is_file():
        raise NotFoundError(f"there is no file {index}")
    try:
        places = json.loads(index.read_bytes())["weight_map"].items()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DataLossError(f'{index} is no index of shards, which has a "weight_map"') from None
    shards: dict[str, list[str]] = {}
    for name, shard in places:
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise DataLossError(f"{index} puts {name!r} in {shard!r}, which is no file beside it")
        shards.setdefault(shard, []).append(name)
    return shards


def read(path: storage.PathLike) -> storage.Contents:
    """What is in a safetensors file, in the shards of an index, or in a folder that has either."""
    file = _file_in(Path(path)) if Path(path).is_dir() else Path(path)
    if not file.name.endswith(".index.json"):
        return storage.read(file)
    arrays: dict[str, np.ndarray] = {}
    version = None
    for shard, names in _names_by_shard(file).items():
        found, _, version = storage.read(file.parent / shard)
        if missing := [name for name in names if name not in found]:
            raise DataLossError(f"{file} puts {missing[0]!r} in {shard}, which lacks it")
        arrays |= {name: found[name] for name in names}
    return storage.Contents(arrays, {}, version)
