"""A differentiable array runtime with TensorFlow 2's public API."""

from tapeflow._src.util import collector as _collector

with _collector.importing():
    from tapeflow._src import wiring as _wiring  # noqa: F401
    from tapeflow._src.exports import namespaces as _namespaces
    from tapeflow._src.exports import old_pickles as _old_pickles
    from tapeflow._src.exports import table as _table

    _namespaces.fill(__name__)

__version__ = _table.VERSION

_old_pickles.install()
