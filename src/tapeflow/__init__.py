"""A differentiable array runtime with TensorFlow 2's public API."""

from tapeflow._src import wiring as _wiring  # noqa: F401
from tapeflow._src.exports import namespaces as _namespaces
from tapeflow._src.exports import old_pickles as _old_pickles

__version__ = "0.1.0"

_namespaces.fill(__name__)
_old_pickles.install()
