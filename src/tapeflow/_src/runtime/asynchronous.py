"""Asynchronous eager mode, in which a native worker runs ops while Python goes on."""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator

from tapeflow._src._native import Queue, current_queue, set_queue
from tapeflow._src.runtime.devices import wait_for_accelerators

_open_queues: set[Queue] = set()  # One for each thread that is inside a scope.
_exiting = False


@contextlib.contextmanager
def async_scope() -> Iterator[None]:
    """Queues this thread's ops, which then return at once, and waits for them when it ends.

    Reading a value waits for it. After an op fails, the ops behind it are skipped, and reading
    their results or ending the scope raises the error, with the line that queued the op.

    Returns:
        A context manager. Scopes may be nested, and share the thread's queue.

    Examples:
        >>> with tf.experimental.async_scope():
        ...     total = tf.reduce_sum(tf.range(5))
        >>> int(total)
        10
    """
    if current_queue():
        yield
        sync_devices()
        return
    queue = Queue()
    _open_queues.add(queue)
    set_queue(queue)
    try:
        yield
        sync_devices()
    except Exception:
        if _exiting:  # A daemon thread's ops were cancelled, which is no error of its own.
            raise SystemExit from None
        queue.drain()  # The ops before the exception count. An interrupt cancels them instead.
        raise
    finally:
        set_queue(None)
        _open_queues.discard(queue)
        queue.close()


def async_clear_error() -> None:
    """Waits for the queue and forgets its error, so that the ops that follow run again.

    The results of the ops that were skipped stay failed. Outside `async_scope` this does nothing.
    """
    if queue := current_queue():
        queue.clear_error()


def sync_devices() -> None:
    """Waits for every op that this thread has started, and raises the error of one that failed.

    That covers the queue of `async_scope` and any accelerator. Call it before reading a timer.

    Examples:
        >>> with tf.experimental.async_scope():
        ...     try:
        ...         rows = tf.gather([1, 2], 5)
        ...         tf.test.experimental.sync_devices()
        ...     except tf.errors.InvalidArgumentError:
        ...         print("failed")
        ...     tf.experimental.async_clear_error()
        failed
    """
    if queue := current_queue():
        queue.synchronize()
    wait_for_accelerators()


def name_call_site(error: BaseException, file: str, line: int) -> None:
    error.args = (f"{error} (in an op queued at {file}:{line})",)


def _for_each_queue(action: Callable[[Queue], None]) -> Callable[[], None]:
    def run() -> None:
        for queue in list(_open_queues):
            action(queue)

    return run


def _close_queues() -> None:
    global _exiting
    _exiting = True
    _for_each_queue(Queue.close)()


def guard_exit_and_fork() -> None:
    """Has open queues stop before the interpreter does, and get a new worker in a forked child."""
    atexit.register(_close_queues)
    os.register_at_fork(
        before=_for_each_queue(Queue.drain), after_in_child=_for_each_queue(Queue.restart)
    )
