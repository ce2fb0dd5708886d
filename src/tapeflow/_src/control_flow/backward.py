"""One step of a loop's backward pass, and the values of the forward pass that it reads."""

import dataclasses
from collections.abc import Iterable, Sequence

from tapeflow._src.control_flow.bodies import pick, propagate_until_stable, pull_back_onto, require
from tapeflow._src.control_flow.signature import LoopSignature, loop_dependencies
from tapeflow._src.deferred.pending import present, spread
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.types import Tensor


class BackwardStep:
    """Maps cotangents of a body's outputs in `seeded` to those of its inputs in `targets`.

    The cotangents of the constants in `summed` are added to running sums.
    """

    def __init__(
        self, body: Graph, signature: LoopSignature, seeds: Iterable[int], wanted: Sequence[bool]
    ):
        self.body, self.signature = body, signature
        active = [any(pick(wanted, inputs)) for inputs in loop_dependencies(body, signature)]
        self._wanted = [*active[: signature.carries], *wanted[signature.carries :]]
        self._taken = {i for i in seeds if i < signature.carries and active[i]}
        self._stacked = [i for i in seeds if i >= signature.carries and active[i]]
        self._graph = propagate_until_stable(self._derive)
        used = self._graph.used()
        pairs = zip(self._graph.inputs, [*body.inputs, *body.outputs], strict=False)
        self.reads = list(dict.fromkeys(source for x, source in pairs if x in used))

    def _derive(self) -> Graph:
        body, sliced = self.body, range(self.signature.carries, self.signature.varying)
        self.seeded = [i for i in sorted(self._taken) if i < sliced.start] + self._stacked
        self.summed = [i for i in sorted(self._taken) if i >= sliced.stop]
        count, total = len(body.inputs), len(body.inputs) + len(body.outputs)

        def backward(*values: Tensor) -> list[Tensor]:
            given = spread(values[total:], [*self.summed, *(count + i for i in self.seeded)], total)
            known = values[:count], values[count:total]
            input_cotangents = pull_back_onto(
                body, *known, given[count:], self._wanted, given[:count]
            )
            self.targets = present(input_cotangents)
            # What a step gives for a carry or a constant, the step before it takes.
            require(self._taken, [i for i in self.targets if i not in sliced])
            return [x for x in input_cotangents if x is not None]

        given = pick(body.input_types, self.summed) + pick(body.output_types, self.seeded)
        return build(backward, body.input_types + body.output_types + given)

    @property
    def unsaved(self) -> list[Symbol]:
        """What it reads that is neither an operand of the loop nor in one of its stacks."""
        first = self.signature.carries
        at_hand = {*self.body.inputs[first:], *self.body.outputs[first:]}
        return [x for x in self.reads if x not in at_hand]

    def saving_body(self) -> Graph:
        return dataclasses.replace(self.body, outputs=self.body.outputs + self.unsaved)

    def __call__(
        self, values: dict[Symbol, Tensor], sums: Sequence[Tensor], seeds: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        known: list = [values.get(x) for x in (*self.body.inputs, *self.body.outputs)]
        return dict(zip(self.targets, replay(self._graph, [*known, *sums, *seeds]), strict=True))
