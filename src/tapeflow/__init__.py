"""A differentiable array runtime with TensorFlow 2's public API."""

import gc as _gc

# Importing makes many lasting objects and little garbage, so collecting meanwhile is wasted work.
_collects = _gc.isenabled()
_gc.disable()
try:
    from tapeflow._src import wiring as _wiring  # noqa: F401
    from tapeflow._src.exports import namespaces as _namespaces
    from tapeflow._src.exports import old_pickles as _old_pickles
    from tapeflow._src.exports import table as _table
finally:
    if _collects:
        _gc.enable()

__version__ = _table.VERSION

_namespaces.fill(__name__)
_old_pickles.install()
