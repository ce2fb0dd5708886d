"""Fourier transforms as native instructions."""

import math

from tapeflow._src.backends.cpu import target as targets
from tapeflow._src.backends.cpu.instructions import Instruction, Site
from tapeflow._src.compiler.passes.rewriting import Values
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.fourier import Fourier, ifft, irfft, rfft


def is_empty_transform(node: Node) -> bool:
    return isinstance(node.primitive, Fourier) and node.inputs[0].type.size == 0


def no_transform(node: Node, values: Values) -> Tensor:
    return layout.zeros(node.output.type)


def fourier_instruction(site: Site) -> Instruction:
    x, primitive, lengths = site.node.inputs[0], site.node.primitive, site.node.params.lengths
    name, batch = f"fft{8 * x.dtype.real_dtype.size}", math.prod(x.dims[: -len(lengths)])
    kind = primitive in (rfft, irfft), primitive in (ifft, irfft), targets.current().vector_bytes
    return name, site.inputs[0], site.results[0], batch, lengths, *kind
