"""Telling the user's code from that of libraries, which AutoGraph neither converts nor watches."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Mapping

from tapeflow._src._native import Dispatcher

# These are written to be traced as they are, and converting them takes seconds for a large model.
_KERAS = frozenset({"keras", "keras_hub", "keras_tapeflow"})


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    return "<frozen ", *(paths[name] + os.sep for name in ("stdlib", "purelib", "platlib"))


def is_library(file: str, namespace: Mapping[str, object]) -> bool:
    """Whether code is Keras's, or was installed and its module makes no use of tapeflow."""
    if str(namespace.get("__name__")).partition(".")[0] in _KERAS:
        return True
    if not file.startswith(_library_folders()) and "site-packages" not in file:
        return False
    kinds = types.ModuleType, types.FunctionType, Dispatcher, type
    found = [value for value in list(namespace.values()) if issubclass(type(value), kinds)]
    homes = (x.__name__ if isinstance(x, types.ModuleType) else x.__module__ for x in found)
    return not any(str(home).startswith("tapeflow") for home in homes)


@functools.lru_cache(maxsize=1024)
def is_foreign(module_name: str) -> bool:
    """Whether a module is Python's, a library's or tapeflow's own."""
    if module_name.partition(".")[0] in ("tapeflow", *sys.builtin_module_names):
        return True
    namespace = getattr(sys.modules.get(module_name), "__dict__", {})
    return is_library(namespace.get("__file__") or "", namespace)
