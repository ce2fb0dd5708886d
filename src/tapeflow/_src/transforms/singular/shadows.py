"""Running a graph again with a shadow beside each value. shadow_rules.py says what one holds."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from tapeflow._src.control_flow.branch import branch, run_branch
from tapeflow._src.control_flow.loop import loop, run_loop
from tapeflow._src.ir.graph import Graph, Node, Options, Symbol
from tapeflow._src.ir.interpreter import build, replay_node
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives.elementwise import Select
from tapeflow._src.primitives.markers import Marker
from tapeflow._src.primitives.ties import tie
from tapeflow._src.transforms.singular.shadow_rules import (
    Shadow,
    given_shadow,
    has_shadow,
    in_doubt,
    marked_shadow,
    result_shadows,
)
from tapeflow._src.transforms.singular.sites import Place

Shadows = Sequence[Shadow | None]  # None for a value that has no derivative.


def upstream_of_markers(graph: Graph, outputs: Iterable[Symbol] = ()) -> set[Symbol]:
    """The values that decide where markers fire, or that `outputs` depend on.

    Their zeros are coordinates of the singular point. Any other zero that a graph is given, as in
    a seed or a weight, would be zero near that point too, and so is a mask.
    """
    found = set(outputs)
    for node in reversed(graph.nodes):
        if isinstance(node.primitive, Marker):
            found.add(node.inputs[1])
        elif node.graphs:
            for inner in node.graphs:
                found.update(_upstream_operands(node, inner, found))
        elif node.primitive is tie:
            found.update(node.inputs[:1] if node.output in found else ())
        elif not found.isdisjoint(node.outputs):
            # A constant that a selection fills in is the mask itself.
            fills = isinstance(node.primitive, Select)
            found.update(x for x in node.inputs if not (fills and x.node and not x.node.inputs))
    return found


def _upstream_operands(node: Node, inner: Graph, found: set[Symbol]) -> list[Symbol]:
    carries = node.params.signature.carries if node.primitive is loop else 0
    wanted = {y for y, result in zip(inner.outputs, node.outputs, strict=True) if result in found}
    while True:
        inside = upstream_of_markers(inner, wanted)
        carried = zip(inner.inputs[:carries], inner.outputs, strict=False)
        if not (more := {y for x, y in carried if x in inside} - wanted):
            break
        wanted |= more
    operands = node.inputs[len(node.inputs) - len(inner.inputs) :]
    return [x for x, parameter in zip(operands, inner.inputs, strict=True) if parameter in inside]


def _independent_of(graph: Graph, coordinates: Collection[Symbol]) -> set[Symbol]:
    """The values that stay the same near the singular point, such as the weights `1 - eye`."""
    fixed = {x for x in graph.inputs if x not in coordinates}
    for node in graph.nodes:
        if fixed.issuperset(node.inputs) and not node.graphs:
            fixed.update(y for y in node.outputs if y not in coordinates)
    return fixed


def _tensors(shadows: Shadows) -> list[Tensor]:
    return [s.tensor for s in shadows if s]


def _paired(values: Sequence[Tensor], tensors: Iterable[Tensor]) -> list[Shadow | None]:
    """The inverse of `_tensors`."""
    rest = iter(tensors)
    return [Shadow(next(rest), True) if has_shadow(x) else None for x in values]


@dataclasses.dataclass(frozen=True)
class Examination:
    """Follows the markers at some places, which are all of one kind, and ignores the others."""

    places: frozenset[Place]
    spectral: bool

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        shadows: Shadows,
        coordinates: Collection[Symbol] = (),
        saved: Mapping[Symbol, Tensor] | None = None,
    ) -> tuple[list[Tensor], list[Shadow | None]]:
        """Stages a graph without its effects, and gives its outputs and their shadows.

        The zeros of a constant are masks unless it is among the `coordinates`. The results in
        `saved` are not computed again.
        """
        values = {**dict(zip(graph.inputs, inputs, strict=True)), **(saved or {})}
        found = dict(zip(graph.inputs, shadows, strict=True))
        fixed = _independent_of(graph, coordinates) if coordinates else set()
        for node in graph.nodes:
            given = [found[x] for x in node.inputs]
            if saved and not saved.keys().isdisjoint(node.outputs):
                made = self._given([values[y] for y in node.outputs], masks=True)
            elif node.primitive in (loop, branch):
                rule = self._loop if node.primitive is loop else self._branch
                results, made = rule(node, [values[x] for x in node.inputs], given)
                values.update(zip(node.outputs, results, strict=True))
            else:
                replay_node(node, values, pure=True)
                made = self._step(node, values, given, coordinates)
                if fixed.issuperset(node.outputs):
                    made = self._given([values[y] for y in node.outputs], masks=True)
            found.update(zip(node.outputs, made, strict=True))
        return [values[y] for y in graph.outputs], [found[y] for y in graph.outputs]

    def _given(self, values: Sequence[Tensor], masks: bool) -> list[Shadow | None]:
        return [given_shadow(x, masks) if has_shadow(x) else None for x in values]

    def _step(
        self,
        node: Node,
        values: Mapping[Symbol, Tensor],
        given: Shadows,
        coordinates: Collection[Symbol],
    ) -> list[Shadow | None]:
        inputs, outputs = [values[x] for x in node.inputs], [values[y] for y in node.outputs]
        if not inputs or not any(map(has_shadow, outputs)):
            return self._given(outputs, masks=not any(y in coordinates for y in node.outputs))
        shadows = [s for s in given if s]
        if isinstance(node.primitive, Marker) and Place.of(node) in self.places:
            return [marked_shadow(node.primitive, inputs[1], shadows[0])]
        made = iter(result_shadows(node, inputs, outputs, shadows, self.spectral))
        return [next(made) if has_shadow(y) else None for y in outputs]

    def _branch(
        self, node: Node, inputs: Sequence[Tensor], given: Shadows
    ) -> tuple[list[Tensor], list[Shadow | None]]:
        def shadowed(arm: Graph) -> list[Tensor]:
            outputs, shadows = self.run(arm, inputs[1:], given[1:])
            return outputs + _tensors(shadows)

        results = run_branch(inputs[0], [functools.partial(shadowed, arm) for arm in node.graphs])
        count = len(node.outputs)
        return results[:count], _paired(results[:count], results[count:])

    def _loop(
        self, node: Node, inputs: Sequence[Tensor], given: Shadows
    ) -> tuple[list[Tensor], list[Shadow | None]]:
        """The shadows of carries are more carries, and those of stacks more stacks."""
        body, signature = node.params.body, node.params.signature
        (carries, stacks, constants), shadows = signature.split(inputs), signature.split(given)
        count, sliced = signature.carries, signature.sliced

        def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            varying = state[:count] + slices[:sliced]
            known = _paired(varying, state[count:] + slices[sliced:]) + shadows[2]
            outputs, found = self.run(body, varying + constants, known)
            carried = outputs[:count] + _tensors(found[:count])
            return carried + outputs[count:] + _tensors(found[count:])

        start, scanned = carries + _tensors(shadows[0]), stacks + _tensors(shadows[1])
        results = run_loop(step, start, scanned, signature.length, signature.reverse)
        stop = len(start) + len(node.outputs) - count
        outputs = results[:count] + results[len(start) : stop]
        made = itertools.chain(results[count : len(start)], results[stop:])
        return outputs, _paired(outputs, made)


def doubts_of(graph: Graph, saved: Sequence[Symbol], place: Place) -> Graph:
    """The graph of the elements of each output that the markers of a place spoil.

    It takes the inputs of `graph`, and then the values that its callbacks gave for `saved`.
    """
    count, coordinates = len(graph.inputs), upstream_of_markers(graph)

    def doubts(*evidence: Tensor) -> list[Tensor]:
        shadows = [
            given_shadow(value, x not in coordinates) if has_shadow(x) else None
            for x, value in zip(graph.inputs, evidence, strict=False)
        ]
        known = dict(zip(saved, evidence[count:], strict=True))
        examination = Examination(frozenset([place]), place.spectral)
        results = examination.run(graph, evidence[:count], shadows, coordinates, known)
        pairs = zip(*results, strict=True)
        return [in_doubt(y, s.tensor) for y, s in pairs if s and s.marked and not is_list(y.type)]

    types = graph.input_types + [y.type for y in saved]
    return build(doubts, types, Options(piecewise=True))
