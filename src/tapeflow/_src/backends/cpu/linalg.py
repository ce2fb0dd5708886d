"""Factorizations and solves as native instructions, which native/linalg/ runs."""

import math
from collections.abc import Callable, Sequence

from tapeflow._src.backends.cpu import target
from tapeflow._src.backends.cpu.eliminations import eliminate, eliminated
from tapeflow._src.backends.cpu.instructions import Instruction, Site, on_host
from tapeflow._src.ir.graph import Node, Rules
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import factors, solvers, spectra

# The parameters that any of these primitives has, in the order of linalg/instruction.cpp.
_FLAGS = ("lower", "adjoint", "full", "vectors", "perturb")


def _instruction(
    site: Site, routine: Rules, operands: Sequence[Tensor], places: list[tuple[int, int]]
) -> Instruction:
    node, first, last = site.node, operands[0], operands[-1]
    params = node.params._asdict()
    return (
        "linalg",
        routine.name,
        first.dtype.name,
        target.current().vector_bytes,
        (math.prod(first.dims[:-2]), *first.dims[-2:], last.dims[-1]),
        tuple(params.get(flag, False) for flag in _FLAGS),
        places,
        site.results,
        [y.type.bytes for y in node.outputs],
        on_host(site),
    )


def _routine(site: Site) -> Instruction:
    return _instruction(site, site.node.primitive, site.node.inputs, site.inputs)


def _eliminated(site: Site) -> Instruction:
    """Factors are in the third place, so a lone operand stands twice."""
    *operands, lu = site.inputs
    places = [operands[0], operands[-1], lu]
    return _instruction(site, site.node.params.routine, site.node.inputs[:-1], places)


def _cofactors(site: Site) -> Instruction:
    """Only the determinant's first derivative has a routine."""
    return _routine(site) if len(site.inputs) == 1 else on_host(site)


def routine_work(node: Node) -> int:
    """Roughly the vector instructions of one of these nodes."""
    first, last = node.inputs[0], node.inputs[-1]
    return (
        first.type.size
        * last.dims[-1]
        // (1 if isinstance(node.primitive, spectra.Spectral) else 8)
    )


INSTRUCTIONS: dict[Rules, Callable[[Site], Instruction]] = {
    factors.cholesky: _routine,
    factors.cholesky_tangent: _routine,
    factors.cholesky_cotangent: _routine,
    factors.lu: _routine,
    factors.qr: _routine,
    solvers.solve: _routine,
    solvers.triangular_solve: _routine,
    solvers.tridiagonal_solve: _routine,
    solvers.determinant: _routine,
    solvers.log_determinant: _routine,
    solvers.cofactors: _cofactors,
    eliminate: _routine,
    eliminated: _eliminated,
    spectra.eigh: _routine,
    spectra.eig: _routine,
    spectra.svd: _routine,
}
