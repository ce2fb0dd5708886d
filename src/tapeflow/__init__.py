"""A differentiable array runtime with TensorFlow 2's public API."""

import importlib as _importlib
from typing import Any as _Any

import tapeflow.backends.cpu
import tapeflow.backends.xla
import tapeflow.core.threads
import tapeflow.derive.dynamic
import tapeflow.ops.operators  # noqa: F401
from tapeflow._api.absent import absent as _absent
from tapeflow._api.arrays import *  # noqa: F403
from tapeflow._api.derivatives import *  # noqa: F403
from tapeflow._api.devices import *  # noqa: F403
from tapeflow._api.functions import *  # noqa: F403
from tapeflow._api.gradients import *  # noqa: F403
from tapeflow._api.graphs import *  # noqa: F403
from tapeflow._api.linalg import *  # noqa: F403
from tapeflow._api.math import *  # noqa: F403
from tapeflow._api.types import *  # noqa: F403

__version__ = "0.1.0"
del tapeflow


def __getattr__(name: str) -> _Any:
    """Namespaces such as `tf.nn` are imported on first use, to keep `import tapeflow` quick."""
    try:
        return _importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
        raise _absent(__name__, name) from None
