"""A sum over the batches as a primitive, whose derivatives are sums over the batches too.

A tape therefore keeps nothing of a pass but its operands, and a graph has one node for it, however
many batches there are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.transforms.rules import filled
from tapeflow._src.util.cache import remember
from tapeflow.curvature.batches import Signature
from tapeflow.curvature.host import HostPrimitive, pulled_back, pushed_forward
from tapeflow.curvature.staging import Result, for_each_shape

SIGNATURE_LIMIT = 1024  # The most kinds of batch whose traces and programs are kept.
# From a batch, as its signature and tensors, and the operands, to that batch's part of each sum.
TermFunction = Callable[[Signature, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def for_each_signature(f: Callable[..., Result]) -> Callable[..., Result]:
    """Compiles `f(signature, batch, *operands)`, once for each kind of batch."""
    programs: dict[Signature, Callable[..., Result]] = {}

    def call(signature: Signature, batch: Sequence[Tensor], *operands: TensorNest) -> Result:
        def bound(batch: Sequence[Tensor], operands: Sequence[TensorNest]) -> Result:
            return f(signature, batch, *operands)

        if signature not in programs:
            remember(programs, signature, for_each_shape(bound, "batch"), SIGNATURE_LIMIT)
        return programs[signature](list(batch), operands)

    return call


class Term:
    """What is summed, with the programs and the derivatives that have been made of it."""

    def __init__(self, function: TermFunction, is_derivative: bool = False) -> None:
        self.function, self.is_derivative = function, is_derivative
        self._program = for_each_signature(self._added)
        self._derived: dict[Hashable, Term] = {}

    def add(
        self,
        totals: Sequence[Tensor],
        signature: Signature,
        batch: Sequence[Tensor],
        operands: Sequence[Tensor],
    ) -> list[Tensor]:
        """The totals with one batch's parts added, by one compiled call."""
        return self._program(signature, batch, list(totals), list(operands))

    def _added(
        self,
        signature: Signature,
        batch: Sequence[Tensor],
        totals: Sequence[Tensor],
        operands: Sequence[Tensor],
    ) -> list[Tensor]:
        parts = self.function(signature, batch, operands)
        return [total + part for total, part in zip(totals, parts, strict=True)]

    def forward(self, moving: tuple[bool, ...]) -> Term:
        """The term's tangents. Those of the moving operands follow the operands."""

        def function(
            signature: Signature, batch: Sequence[Tensor], operands: Sequence[Tensor]
        ) -> list[Tensor]:
            rest = iter(operands[len(moving) :])
            tangents = [next(rest) if moves else None for moves in moving]
            term = functools.partial(self.function, signature, batch)
            return pushed_forward(term, operands[: len(moving)], tangents)

        return self._derived.setdefault(("forward", moving), Term(function, is_derivative=True))

    def backward(self, wanted: tuple[bool, ...]) -> Term:
        """The cotangents of the wanted operands. Those of the results follow the operands."""

        def function(
            signature: Signature, batch: Sequence[Tensor], operands: Sequence[Tensor]
        ) -> list[Tensor]:
            term, count = functools.partial(self.function, signature, batch), len(wanted)
            return given(pulled_back(term, operands[:count], wanted, operands[count:]))

        return self._derived.setdefault(("backward", wanted), Term(function, is_derivative=True))


class Data(Protocol):
    def total(
        self, term: Term, operands: Sequence[Tensor], like: Sequence[TensorType]
    ) -> list[Tensor]:
        """The sums of a term over all the batches, on every rank."""


class PassParams(NamedTuple):
    data: Data
    term: Term
    results: tuple[TensorType, ...]


class Pass(HostPrimitive[PassParams]):
    name = "curvature_pass"

    def infer(self, types: Sequence[TensorType], params: PassParams) -> Sequence[TensorType]:
        return params.results

    def run(self, inputs: Sequence[Tensor], params: PassParams) -> list[Tensor]:
        return params.data.total(params.term, inputs, params.results)

    def jvp(self, call: Call[PassParams], tangents: Tangents) -> Tangents:
        term = call.params.term.forward(tuple(t is not None for t in tangents))
        return self([*call.inputs, *given(tangents)], call.params._replace(term=term))

    def vjp(self, call: Call[PassParams], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        types = tuple(x.type for x, want in zip(call.inputs, wanted, strict=True) if want)
        params = PassParams(call.params.data, call.params.term.backward(tuple(wanted)), types)
        found = iter(self([*call.inputs, *filled(cotangents, call.outputs)], params))
        return [next(found) if want else None for want in wanted]


sum_over_batches = Pass()
