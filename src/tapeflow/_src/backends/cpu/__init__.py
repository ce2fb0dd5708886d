"""The CPU back end."""

from typing import Any

from tapeflow._src.ir.graph import Graph
from tapeflow._src.runtime.backend import register_backend


def _compile(graph: Graph) -> Any:
    # Loading LLVM takes as long as the rest of `import tapeflow`, so it waits for the first op.
    import tapeflow._src.backends.cpu.control  # noqa: F401
    import tapeflow._src.backends.cpu.effects  # noqa: F401
    from tapeflow._src.backends.cpu.program import compile_program

    return compile_program(graph)


register_backend("cpu", _compile)
