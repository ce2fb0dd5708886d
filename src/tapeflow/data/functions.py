"""The user's functions of elements, which are traced once and then run compiled."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tapeflow._src.deferred.barriers import hidden
from tapeflow._src.dispatch.state import read_if_variable, write_variable
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.trace import Trace, with_autograph
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.random.streams import Stream
from tapeflow._src.state.variables import Variable
from tapeflow._src.transforms.autograph.attempts import with_second_attempt
from tapeflow._src.transforms.function.function import function as tf_function
from tapeflow._src.util import nest
from tapeflow.data.handles import targets_among
from tapeflow.data.layouts import Element, Layout
from tapeflow.data.nodes import Node, Run, Seed
from tapeflow.data.tables import rows_of

_STATES_AT_ONCE = 256


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    # Takes an element, what the function captured of a trace, and a state for each random stream.
    run: Callable[..., Element]
    outside_count: int
    seeds: tuple[Seed, ...]  # Of the datasets that it captured.
    writes_variables: bool
    calls_python: bool


class ElementFunction(nest.Composite):
    """A traced function from flat elements to flat results.

    Its random ops do not draw from the process's streams, for which threads would race. Each call
    gets states of its own, which follow from one key per stream and the element's position.
    """

    def __init__(self, program: _Program, operands: Sequence[Tensor]) -> None:
        self._program, self._operands = program, tuple(operands)

    @classmethod
    def traced(
        cls, function: Callable[..., Sequence[Tensor]], types: Sequence[TensorType], name: str
    ) -> Self:
        traced = with_second_attempt(functools.partial(_traced, function, types, name))
        outside = [x for x in traced.captures if isinstance(x, Symbol)]
        streams = [x for x in traced.captures if isinstance(x, Stream) and _is_op_stream(x)]
        specs = [
            TensorSpec(t.dims, t.dtype) for t in (*types, *(x.type for x in outside + streams))
        ]
        program = _Program(
            tf_function(_with_arguments(traced, outside, streams), specs, autograph=False),
            len(outside),
            tuple(_seeds_among(traced.captures)),
            writes_variables=not all(map(_is_op_stream, traced.writes)),
            calls_python=traced.graph.has_barrier,
        )
        return cls(program, [*outside, *(stream.next_key() for stream in streams)])

    def _take_apart(self) -> tuple[Sequence[Tensor], _Program]:
        return self._operands, self._program

    @classmethod
    def _put_together(cls, static: _Program, parts: Sequence[Tensor]) -> Self:
        return cls(static, parts)

    def bound(self) -> Bound:
        """The function for one node, once its operands have values."""
        count = self._program.outside_count
        return Bound(self._program, self._operands[:count], self._operands[count:])


class Bound:
    """A function in a pipeline."""

    def __init__(self, program: _Program, outside: Element, keys: Element) -> None:
        self.run, self._outside = program.run, outside
        self.writes_variables, self.calls_python = program.writes_variables, program.calls_python
        self._own_seeds = [Seed(key) for key in keys]
        self.seeds = [*self._own_seeds, *program.seeds, *_seeds_among(outside)]

    def extras(self, run: Run) -> Iterator[Element]:
        """For each call of a pass, the arguments of `run` that follow the element."""
        if not self._own_seeds:
            return itertools.repeat(self._outside)
        states = [_states(run.generator(seed)) for seed in self._own_seeds]
        return ((*self._outside, *drawn) for drawn in zip(*states, strict=True))

    def caller(self, run: Run) -> Callable[..., Element]:
        """The function of elements, for a pass that calls it from one thread."""
        extras = self.extras(run)
        return lambda *element: self.run(*element, *next(extras))


def _traced(
    function: Callable[..., Sequence[Tensor]], types: Sequence[TensorType], name: str
) -> Traced:
    with Trace(inherit=False) as trace:
        trace.title, trace.autograph = f"the function of Dataset.{name}", True
        return Traced.of(trace, list(function(*map(trace.placeholder, types))))


def _states(generator: np.random.Generator) -> Iterator[Tensor]:
    while True:
        states = generator.integers(2**64, size=_STATES_AT_ONCE, dtype=np.uint64)
        yield from rows_of(states, dtypes.uint64, range(len(states)))


def _is_op_stream(value: object) -> bool:
    """Whether a value is the state behind random ops. That of a Generator is the user's to see."""
    return isinstance(value, Stream) and not isinstance(value, Variable)


def _seeds_among(values: Sequence[object]) -> list[Seed]:
    return [seed for x in targets_among(values) if isinstance(x, Node) for seed in x.seeds]


def _with_arguments(
    traced: Traced, outside: Sequence[Tensor], streams: Sequence[Stream]
) -> Callable[..., Element]:
    """The traced function, with some of its captures as further arguments."""
    position = {id(x): i for i, x in enumerate(traced.captures)}
    replaced = [position[id(x)] for x in (*outside, *streams)]
    count, results = len(traced.graph.inputs) - len(traced.captures), sum(traced.present)

    def dataset_function(*values: Tensor) -> Element:
        given = dict(zip(replaced, values[count:], strict=True))
        captures = [read_if_variable(given.get(i, x)) for i, x in enumerate(traced.captures)]
        with hidden(traced.graph, streams):
            outputs = replay(traced.graph, [*values[:count], *captures])
        for variable, value in zip(traced.writes, outputs[results:], strict=True):
            if not _is_op_stream(variable):
                write_variable(variable, value)
        return tuple(outputs[:results])

    return dataset_function


def trace(
    function: Callable[..., Any], layout: Layout, name: str, finish: Callable[[Any], object]
) -> tuple[ElementFunction, Layout]:
    """Traces finish(function(element)). Also returns the layout of that result."""
    if not callable(function):
        raise TypeError(f"Dataset.{name} needs something callable, not {function!r}")
    layouts = []

    def flat(*element: Tensor) -> Element:
        result, tensors = Layout.of(finish(with_autograph(function)(*layout.arguments(element))))
        layouts.append(result)
        return tensors

    return ElementFunction.traced(flat, layout.types, name), layouts[-1]
