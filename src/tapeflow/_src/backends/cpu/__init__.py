"""The CPU back end."""

from typing import Any

from tapeflow.core.backend import register_backend
from tapeflow.core.graph import Graph


def _compile(graph: Graph) -> Any:
    # Loading LLVM takes as long as the rest of `import tapeflow`, so it waits for the first op.
    import tapeflow.backends.cpu.control  # noqa: F401
    import tapeflow.backends.cpu.effects  # noqa: F401
    from tapeflow.backends.cpu.program import compile_program

    return compile_program(graph)


register_backend("cpu", _compile)
