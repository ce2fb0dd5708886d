"""Writes the `.pyi` files through which editors and type checkers see the lazy public names."""

from pathlib import Path

from tapeflow._src.exports.namespaces import children, exports, public_names
from tapeflow._src.exports.table import EXPORTS, KERAS_MODULES

SOURCE = Path(__file__).parents[1] / "src"
KERAS_NAMES = [namespace.removeprefix("tapeflow.") for namespace in KERAS_MODULES]
HEADER = """\
# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off
"""


def stub_path(namespace):
    path = SOURCE.joinpath(*namespace.split("."))
    return path / "__init__.pyi" if path.is_dir() else path.with_suffix(".pyi")


def stub_text(namespace):
    lines = [f"from {namespace} import {name} as {name}" for name in children(namespace)]
    lines += [f"from {e.home} import {e.attribute} as {e.name}" for e in exports(namespace)]
    if namespace == "tapeflow":
        lines += [f"from tapeflow import {name} as {name}" for name in KERAS_NAMES]
        lines += ["", "__version__: str"]
    lines += ["", "__all__ = [", *(f'    "{name}",' for name in public_names(namespace)), "]"]
    return "\n".join([HEADER, *lines, ""])


def keras_stub_text(home):
    """Keras has no types, so a checker that does not read its source accepts any name."""
    lines = [
        "from typing import Any",
        f"from {home} import *",
        "",
        "def __getattr__(name: str) -> Any: ...",
    ]
    return "\n".join([HEADER, *lines, ""])


if __name__ == "__main__":
    for namespace in EXPORTS:
        stub_path(namespace).write_text(stub_text(namespace))
    for namespace, home in KERAS_MODULES.items():
        stub_path(namespace).write_text(keras_stub_text(home))
