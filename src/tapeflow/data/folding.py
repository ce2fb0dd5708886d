"""Tracing the functions of `scan` and `reduce`, which hand a state from element to element."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow.data import layouts
from tapeflow.data.cursors import Cursor
from tapeflow.data.functions import ElementFunction
from tapeflow.data.layouts import Element, Layout
from tapeflow.data.mapping import Scan
from tapeflow.data.nodes import Node


class Fold(NamedTuple):
    function: ElementFunction  # From a state and an element to the next state and an output.
    state: Layout
    output: Layout


def trace(step: Callable[[Any, Any], object], state: Layout, element: Layout, name: str) -> Fold:
    """Traces `step` until the layout of the state covers whatever a step makes of it."""
    while True:
        fold = _trace_once(step, state, element, name)
        if (wider := state.joined(fold.state)) is None:
            raise TypeError(
                f"the function of Dataset.{name} must return a state like the initial one, "
                f"{state}, but returns {fold.state}"
            )
        if wider == state:
            return fold._replace(state=state)
        state = wider


def _trace_once(
    step: Callable[[Any, Any], object], state: Layout, element: Layout, name: str
) -> Fold:
    found, count = [], len(state.types)

    def flat(*tensors: Tensor) -> Element:
        result = with_autograph(step)(state.pack(tensors[:count]), element.pack(tensors[count:]))
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise TypeError(f"the function of Dataset.{name} must return a state and an element")
        (after, carried), (output, parts) = _as_state(result[0], state), Layout.of(result[1])
        found.append((after, output))
        return (*carried, *parts)

    function = ElementFunction.traced(flat, [*state.types, *element.types], name)
    return Fold(function, *found[-1])


def _as_state(value: object, state: Layout) -> tuple[Layout, Element]:
    """Python's numbers take the dtypes of the state."""
    pairs = zip(state.matched(value, "the new state"), state.specs, strict=True)
    leaves = [
        layouts.as_leaf(x, hint=spec.dtype if isinstance(spec, TensorSpec) else None)
        for x, spec in pairs
    ]
    return Layout.of(state.structure.unflatten(leaves))


def reducing(reduce_func: Callable[[Any, Any], object]) -> Callable[[Any, Any], object]:
    """A step that has no output."""
    return lambda state, element: (with_autograph(reduce_func)(state, element), ())


def last_state(source: Node, function: ElementFunction, state: Element) -> Element:
    cursor = Cursor(node := Scan(source, function, state, gives_states=True))
    state = node.state
    while (after := cursor.take()) is not None:
        state = after
    return state
