"""The back ends, the stages that they can print, and the kinds of device that they run on.

Each is imported on first use: loading LLVM takes as long as the rest of `import tapeflow`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

from tapeflow._src.ir.graph import Graph
from tapeflow._src.runtime.backend import Compiler, Program
from tapeflow._src.runtime.devices import CPU, Device, DeviceKind
from tapeflow._src.util.collector import importing


@functools.cache
def _cpu_compiler() -> Compiler:
    with importing():
        from tapeflow._src.backends.cpu.program_cache import cached_program

    # A symbolic graph gives a recipe in place of the program, which only its template looks at.
    return cast(Compiler, cached_program)


def _compile_for_cpu(graph: Graph) -> Program:
    return _cpu_compiler()(graph)


def _compile_for_xla(graph: Graph) -> Program:
    from tapeflow._src.backends.xla.devices import compile_for_host

    return compile_for_host(graph)


def _xla_text(stage: str, graph: Graph) -> str:
    from tapeflow._src.backends.xla.devices import describe

    return describe(graph, stage)


@functools.cache
def _xla_devices(kind: str) -> Sequence[Device]:
    from tapeflow._src.backends.xla.devices import discover

    return discover(kind)


BACKENDS: dict[str, Compiler] = {"cpu": _compile_for_cpu, "xla": _compile_for_xla}

STAGES: dict[str, Callable[[Graph], str]] = {
    stage: functools.partial(_xla_text, stage) for stage in ("stablehlo", "hlo", "optimized_hlo")
}

# Devices are listed in this order.
DEVICE_KINDS = {
    "CPU": DeviceKind(lambda: [CPU], ""),
    "XLA_CPU": DeviceKind(lambda: _xla_devices("XLA_CPU"), "it needs pip install 'tapeflow[xla]'"),
    "GPU": DeviceKind(
        lambda: _xla_devices("GPU"),
        "it needs an NVIDIA GPU, its driver, and pip install 'tapeflow[cuda13]', or "
        "'tapeflow[cuda12]' for an older driver. If a plugin is installed, a warning has said why "
        "it was not used",
    ),
}
