"""Fills the public modules from the table, importing the code behind a name on its first use."""

import importlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tapeflow._src.exports.absent import absent
from tapeflow._src.exports.table import EXPORTS, PICKLED, PLAIN_MODULES, Table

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
        for entry in names.split():
            name, _, attribute = entry.partition("=")
            yield Export(namespace, name, f"tapeflow.{home}", attribute or name)


def children(namespace: str) -> list[str]:
    """The names of the namespaces directly inside `namespace`."""
    paths = (path.rpartition(".") for path in NAMESPACES)
    return sorted(name for parent, _, name in paths if parent == namespace)


def public_names(namespace: str) -> list[str]:
    """The `__all__` of a namespace in the table."""
    names = [export.name for export in exports(namespace)]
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
        if name in inner:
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


def _by_home() -> dict[str, list[Export]]:
    """The entries of both tables by home. Those that keep their own name come first."""
    found = [e for table in (EXPORTS, PICKLED) for space in table for e in exports(space, table)]
    homes: dict[str, list[Export]] = {}
    for export in sorted(found, key=lambda export: export.name != export.attribute):
        homes.setdefault(export.home, []).append(export)
    return homes


_without_public_paths = _by_home()


def _give_public_paths() -> None:
    """Makes functions and classes call themselves by their first public name.

    That is the path which pickles, `help` and tracebacks show. It goes to all that is imported, not
    only to what was asked for, since an op may return or raise a class that the user never named.
    """
    for home in sys.modules.keys() & _without_public_paths.keys():
        members, entries = vars(sys.modules[home]), _without_public_paths.get(home, [])
        if not all(export.attribute in members for export in entries):
            continue  # It is still being imported.
        for export in entries:
            value = members[export.attribute]
            if callable(value) and value.__module__ not in NAMESPACES:
                value.__module__, value.__qualname__ = export.namespace, export.name
        _without_public_paths.pop(home, None)
