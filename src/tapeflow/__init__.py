"""A differentiable array runtime with TensorFlow 2's public API."""

import importlib as _importlib
import typing as _typing

import tapeflow._src.wiring  # noqa: F401
from tapeflow._api.absent import absent as _absent
from tapeflow._api.arrays import *  # noqa: F403
from tapeflow._api.devices import *  # noqa: F403
from tapeflow._api.types import *  # noqa: F403

if _typing.TYPE_CHECKING:
    from tapeflow._api.derivatives import *  # noqa: F403
    from tapeflow._api.functions import *  # noqa: F403
    from tapeflow._api.gradients import *  # noqa: F403
    from tapeflow._api.graphs import *  # noqa: F403
    from tapeflow._api.linalg import *  # noqa: F403
    from tapeflow._api.math import *  # noqa: F403

__version__ = "0.1.0"
del tapeflow

# The first three give tensors their methods. The others wait until a name is missing, and are then
# searched in this order, the commonest first.
_AREAS = (
    *("types", "arrays", "devices"),
    *("math", "linalg", "derivatives", "functions", "gradients", "graphs"),
)


def _load(area: str) -> list[str]:
    """Takes over the public names of an area, and returns them."""
    module = _importlib.import_module(f"{__name__}._api.{area}")
    for name in module.__all__:
        globals().setdefault(name, getattr(module, name))
    return list(module.__all__)


def __getattr__(name: str) -> _typing.Any:
    """Namespaces and most functions are imported on first use, to keep `import tapeflow` quick."""
    if name == "__all__":
        return [public for area in _AREAS for public in _load(area)]
    if name.isidentifier():
        try:
            return _importlib.import_module(f"{__name__}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{__name__}.{name}":
                raise
    if not name.startswith("_") and any(name in _load(area) for area in _AREAS):
        return globals()[name]
    raise _absent(__name__, name)


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})
