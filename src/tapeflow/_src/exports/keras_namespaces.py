"""Starts Keras on our back end, and makes `tf.keras` and its kin stand for Keras's modules."""

import importlib
import importlib.metadata
import os
import sys
from types import ModuleType

from tapeflow._src.exports.table import KERAS_MODULES

_OLDEST = 3, 16  # The first version that loads a back end from another package.
_INSTALL = "pip install 'tapeflow[keras]'"


def replace(namespace: str) -> None:
    """Puts Keras's module in the place of our module `namespace`, which is being imported."""
    _start_keras()
    _alias(namespace, importlib.import_module(KERAS_MODULES[namespace]))


def _start_keras() -> None:
    if (keras := sys.modules.get("keras")) is None:
        _check_installed()
        # Keras reads these when it is imported, and the second also later.
        os.environ.update(KERAS_BACKEND="tapeflow", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")
        importlib.import_module("keras")
    elif (backend := keras.backend.backend()) != "tapeflow":
        raise ImportError(
            f"Keras was already imported on its {backend} back end, so it cannot run on tapeflow. "
            "Write `from tapeflow import keras` before any other import of Keras, or set "
            "KERAS_BACKEND=tapeflow and KERAS_ALLOW_UNOFFICIAL_BACKEND=1."
        )


def _check_installed() -> None:
    try:
        version = importlib.metadata.version("keras")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"tf.keras needs Keras: {_INSTALL}") from None
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise ImportError(f"tf.keras needs a later Keras than {version}: {_INSTALL}")


def _alias(name: str, module: ModuleType) -> None:
    """Lists submodules too, or `import tapeflow.keras.layers` would run that file a second time."""
    sys.modules[name] = module
    for child, value in vars(module).items():
        is_submodule = isinstance(value, ModuleType) and value.__name__.endswith(f".{child}")
        if is_submodule and not child.startswith("_"):
            _alias(f"{name}.{child}", value)
