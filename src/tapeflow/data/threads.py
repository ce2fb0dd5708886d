"""The threads that work ahead of a reader."""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from tapeflow._src.util.errors import FailedPreconditionError

_Result = TypeVar("_Result")
_EXIT_WAIT = 3.0  # Seconds that the end of the process waits for threads that are still busy.
_threads: "weakref.WeakKeyDictionary[threading.Thread, Workers]" = weakref.WeakKeyDictionary()


class Cancelled(BaseException):
    """Unwinds a pipeline whose iterator is gone. Unlike an end, it lets no cache be kept."""


class Task(Generic[_Result]):
    """A call on another thread."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        self._function = function
        self._outcome: queue.SimpleQueue[tuple[_Result] | BaseException] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self._outcome.put((self._function(),))
        except Cancelled:
            self.cancel()  # Its traceback would keep the pipeline alive, in a cycle.
        except BaseException as error:
            self._outcome.put(error)

    def cancel(self) -> None:
        self._outcome.put(Cancelled())

    def result(self) -> _Result:
        """Waits for the call. It can be asked only once."""
        outcome = self._outcome.get()
        if not isinstance(outcome, BaseException):
            return outcome[0]
        try:
            raise outcome
        finally:
            del outcome  # Or else the traceback and this frame would keep each other alive.


class Workers:
    """Threads that start tasks in order.

    Unlike the standard library's pool, these can be stopped by a finalizer, since that takes no
    lock, and one that waits forever in a user's generator does not keep the process from ending.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._started = limit, 0
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._stopped = False
        self._process = os.getpid()

    def submit(self, function: Callable[[], _Result]) -> Task[_Result]:
        if os.getpid() != self._process:
            raise FailedPreconditionError(
                "this iterator's threads did not survive a fork; make a new iterator in the child"
            )
        task = Task(function)
        self._tasks.put(task)
        if self._stopped:  # Checked last: a task that is queued before a stop is still cancelled.
            raise Cancelled
        if self._started < self._limit:
            thread = threading.Thread(target=self._work, name="tapeflow.data", daemon=True)
            thread.start()
            _threads[thread], self._started = self, self._started + 1
        return task

    def stop(self) -> None:
        """Lets each thread end after its present task."""
        self._stopped = True
        self._tasks.put(None)

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            if self._stopped:
                task.cancel()
            else:
                task.run()
            del task  # It may hold a large element, or the rest of the pipeline.
        self._tasks.put(None)  # For the next thread.


@atexit.register
def _stop_all() -> None:
    """A thread must not be inside native code while the interpreter is taken down."""
    running = list(_threads.items())
    for _, workers in running:
        workers.stop()
    deadline = time.monotonic() + _EXIT_WAIT
    for thread, _ in running:
        thread.join(max(0.0, deadline - time.monotonic()))
