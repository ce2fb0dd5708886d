"""Fills the public modules from the table, importing the code behind a name on its first use."""

import importlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tapeflow._src.exports.absent import absent
from tapeflow._src.exports.table import EXPORTS, KERAS_MODULES, PICKLED, PLAIN_MODULES, Table

NAMESPACES = (*EXPORTS, *PLAIN_MODULES)


class Export(NamedTuple):
    """`namespace.name` is the attribute `attribute` of the module `home`."""

    namespace: str
    name: str
    home: str
    attribute: str


def exports(namespace: str, table: Table = EXPORTS) -> Iterator[Export]:
    """The entries that `table` has for `namespace`."""
    for home, names in table.get(namespace, {}).items():
        yield from _parse(namespace, home, names)


def _parse(namespace: str, home: str, names: str) -> Iterator[Export]:
    for entry in names.split():
        name, _, attribute = entry.partition("=")
        yield Export(namespace, name, f"tapeflow.{home}", attribute or name)


def children(namespace: str) -> list[str]:
    """The names of the namespaces directly inside `namespace`."""
    paths = (path.rpartition(".") for path in NAMESPACES)
    return sorted(name for parent, _, name in paths if parent == namespace)


def public_names(namespace: str) -> list[str]:
    """The `__all__` of a namespace in the table."""
    entries = " ".join(EXPORTS[namespace].values()).split()
    names = [entry.partition("=")[0] for entry in entries]
    # `from tapeflow import *` must not hide the standard library's `math`, `random` or `signal`.
    return sorted(names if namespace == "tapeflow" else names + children(namespace))


def fill(namespace: str, lazy: bool = True) -> None:
    """Gives the module `namespace` its names, with `__all__`, `__dir__` and `__getattr__`.

    A library passes `lazy=False`. Its files are its submodules, and one that was imported later
    would hide a function of the same name, such as `func.laplacian`.
    """
    members = vars(sys.modules[namespace])
    entries = {e.name: e for table in (EXPORTS, PICKLED) for e in exports(namespace, table)}
    inner, public = children(namespace), public_names(namespace)

    def load(name: str) -> object:
        if name in inner or f"{namespace}.{name}" in KERAS_MODULES:
            return importlib.import_module(f"{namespace}.{name}")
        if name not in entries:
            raise absent(namespace, name)
        export = entries[name]
        members[name] = getattr(importlib.import_module(export.home), export.attribute)
        _give_public_paths()
        return members[name]

    members.update(__all__=public, __getattr__=load, __dir__=lambda: sorted({*public, *inner}))
    if not lazy:
        for name in public:
            load(name)
    _give_public_paths()


def _by_home() -> dict[str, list[tuple[str, str, str]]]:
    """The lines of both tables by home. They are parsed only if that module gets imported."""
    homes: dict[str, list[tuple[str, str, str]]] = {}
    for table in EXPORTS, PICKLED:
        for namespace, lines in table.items():
            for home, names in lines.items():
                homes.setdefault(f"tapeflow.{home}", []).append((namespace, home, names))
    return homes


_without_public_paths = _by_home()


def _give_public_paths() -> None:
    """Makes functions and classes call themselves by their first public name.

    That is the path which pickles, `help` and tracebacks show. It goes to all that is imported, not
    only to what was asked for, since an op may return or raise a class that the user never named.
    """
    for home in sys.modules.keys() & _without_public_paths.keys():
        members = vars(sys.modules[home])
        entries = [e for line in _without_public_paths.get(home, []) for e in _parse(*line)]
        if not all(export.attribute in members for export in entries):
            continue  # It is still being imported.
        for export in sorted(entries, key=lambda e: e.name != e.attribute):  # Aliases last.
            value = members[export.attribute]
            if callable(value) and value.__module__ not in NAMESPACES:
                value.__module__, value.__qualname__ = export.namespace, export.name
                if isinstance(value, type):
                    value.__name__ = export.name
        _without_public_paths.pop(home, None)
