"""Cumulative sums and products as native instructions."""

import math

from tapeflow._src.backends.cpu.instructions import Instruction, Site, on_host

NATIVE_DTYPES = "float32", "float64", "int32", "int64"


def cumulative_instruction(site: Site) -> Instruction:
    x, axis = site.node.inputs[0], site.node.params.axis
    if x.dtype.name not in NATIVE_DTYPES:
        return on_host(site)
    sizes = math.prod(x.dims[:axis]), x.dims[axis], math.prod(x.dims[axis + 1 :])
    return f"{site.node.primitive.name} {x.dtype.name}", site.inputs[0], site.results[0], *sizes
