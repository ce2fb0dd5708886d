"""Loads our back end for einops once both libraries are imported, in whichever order.

einops has no entry points, and importing it here would slow every program that does not use it.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_BACKENDS = "einops._backends"


def _load_backend() -> None:
    from tapeflow._src.wiring import einops_backend  # noqa: F401


class _Watcher:
    """A finder that leaves the import of einops's back ends to the others, and then adds ours."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _BACKENDS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            self._loader = spec.loader
            # `importlib.abc.Loader`, which the annotation asks for, is slow to import.
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        self._spec = spec
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _load_backend()


def install() -> None:
    if _BACKENDS in sys.modules:
        _load_backend()
    else:
        sys.meta_path.insert(0, _Watcher())
