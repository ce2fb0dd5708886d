"""Telling someone at a terminal that a long compilation is at work."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.trace import user_line

SECONDS = 5.0
_FEW_NODES = 32  # Fewer never take that long, so they are spared the thread that keeps the time.


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # It may be None, closed, or a stand-in.
        return False


def _say(message: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _saying_later(message: str) -> Iterator[None]:
    timer = threading.Timer(SECONDS, _say, [message])
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # The process may have no thread to spare.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def noted_if_slow(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """Prints one line if the block that compiles `graph` is still running after some seconds."""
    if (count := graph.node_count) < _FEW_NODES or not _is_terminal():
        return contextlib.nullcontext()
    file, line = user_line()
    return _saying_later(f"tapeflow: still compiling {count:,} nodes, for {file}:{line}")
