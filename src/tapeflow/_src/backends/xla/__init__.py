"""The XLA back end and its devices. Nothing is loaded until one of them is asked for."""

import functools
from typing import Any

from tapeflow._src.ir.graph import Graph
from tapeflow._src.runtime.backend import register_backend, register_stage
from tapeflow._src.runtime.devices import register_devices


def _compile(graph: Graph) -> Any:
    from tapeflow._src.backends.xla.devices import compile_for_host

    return compile_for_host(graph)


def _describe(graph: Graph, stage: str) -> str:
    from tapeflow._src.backends.xla.devices import describe

    return describe(graph, stage)


def _discover(kind: str) -> Any:
    from tapeflow._src.backends.xla.devices import discover

    return discover(kind)


register_backend("xla", _compile)
for _stage in ("stablehlo", "hlo", "optimized_hlo"):
    register_stage(_stage, functools.partial(_describe, stage=_stage))
register_devices(
    "XLA_CPU", functools.partial(_discover, "XLA_CPU"), "it needs pip install 'tapeflow[xla]'"
)
register_devices(
    "GPU",
    functools.partial(_discover, "GPU"),
    "it needs a GPU, its driver, and pip install 'tapeflow[xla]' 'jax-cuda12-plugin[with-cuda]'",
)
