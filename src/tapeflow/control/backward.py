"""One step of a loop's backward pass, and the values of the forward pass that it reads."""

import dataclasses
from collections.abc import Iterable, Sequence

from tapeflow.control.bodies import pick, require, settled
from tapeflow.control.form import Form, loop_dependencies
from tapeflow.core.graph import Graph, Symbol
from tapeflow.core.replay import build, replay
from tapeflow.core.tensor import Tensor
from tapeflow.derive.deferred import present, spread
from tapeflow.derive.reverse import pull_back


class BackwardStep:
    """Maps cotangents of a body's outputs in `seeded` to those of its inputs in `targets`."""

    def __init__(self, body: Graph, form: Form, seeds: Iterable[int], wanted: Sequence[bool]):
        self.body, self.form = body, form
        active = [any(pick(wanted, inputs)) for inputs in loop_dependencies(body, form)]
        self._wanted = [*active[: form.carries], *wanted[form.carries :]]
        self._seeded = {i for i in seeds if active[i]}
        self._graph = settled(self._derive)
        used = self._graph.used()
        pairs = zip(self._graph.inputs, [*body.inputs, *body.outputs], strict=False)
        self.reads = list(dict.fromkeys(source for x, source in pairs if x in used))

    def _derive(self) -> Graph:
        body, self.seeded = self.body, sorted(self._seeded)
        count, total = len(body.inputs), len(body.inputs) + len(body.outputs)

        def backward(*values: Tensor) -> list[Tensor]:
            given = spread(values[total:], self.seeded, len(body.outputs))
            shares = pull_back(body, values[:count], values[count:total], given, self._wanted)
            self.targets = present(shares)
            # A carry's cotangent is the seed of the step before.
            require(self._seeded, (i for i in self.targets if i < self.form.carries))
            return pick(shares, self.targets)

        types = body.input_types + body.output_types + pick(body.output_types, self.seeded)
        return build(backward, types)

    @property
    def unsaved(self) -> list[Symbol]:
        """What it reads that is neither an operand of the loop nor in one of its stacks."""
        first = self.form.carries
        at_hand = {*self.body.inputs[first:], *self.body.outputs[first:]}
        return [x for x in self.reads if x not in at_hand]

    def saving_body(self) -> Graph:
        return dataclasses.replace(self.body, outputs=self.body.outputs + self.unsaved)

    def __call__(self, values: dict[Symbol, Tensor], seeds: Sequence[Tensor]) -> dict[int, Tensor]:
        known: list = [values.get(x) for x in (*self.body.inputs, *self.body.outputs)]
        return dict(zip(self.targets, replay(self._graph, [*known, *seeds]), strict=True))
