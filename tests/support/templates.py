"""Control over the templates that serve many sizes."""

import contextlib
import functools
import gc
from unittest import mock

from tapeflow._src._native import Dispatcher
from tapeflow._src.templates import generalizing, instances, log

# On both sides of each end of a bucket, and of the widths of vectors, with primes among them.
BUCKETS = [(0,), (1,), (2, 3), (4, 5, 7, 8, 13, 15), (16, 17, 31, 32, 47, 63), (64, 67, 128, 255)]


@functools.cache
def _dispatchers():
    """Finding them walks the heap, so it is done once: import the ops first."""
    return [x for x in gc.get_objects() if isinstance(x, Dispatcher)]


def forget_templates():
    """Makes every op start again, as in a new process."""
    generalizing._families.clear()
    for dispatcher in _dispatchers():
        dispatcher.cache.clear()
        dispatcher.templates.clear()


@contextlib.contextmanager
def without_templates():
    """Inside, each call is traced and compiled for its own sizes."""
    forget_templates()
    with mock.patch.object(instances, "_attempts", lambda scope, work: None):
        yield
    forget_templates()


@contextlib.contextmanager
def compilations():
    """Collects what is compiled in a block. Unlike a profile, this keeps the earlier programs."""
    found = []
    log.listeners.append(found.append)
    try:
        yield found
    finally:
        log.listeners.remove(found.append)
