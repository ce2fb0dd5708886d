"""A primitive that runs a graph for each index, on all threads. Only the compiler makes it."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.control_flow.bodies import Closure, Control
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import interpret
from tapeflow._src.ir.primitive import Arrays
from tapeflow._src.ir.types import Tensor, TensorType, batch_type


class TasksParams(NamedTuple):
    body: Graph  # It takes an int64 index and the operands. It has no effect and calls no Python.
    size: int  # How many indices there are.


class Tasks(Control[TasksParams]):
    """Stacks what the body returns for each index."""

    name = "tasks"
    size_fields = ("size",)

    def graphs(self, params: TasksParams) -> Sequence[Graph]:
        return [params.body]

    def with_graphs(self, params: TasksParams, graphs: Sequence[Graph]) -> TasksParams:
        return TasksParams(graphs[0], params.size)

    def key(self, params: TasksParams) -> Hashable:
        return params.body.structure, params.size

    def infer(self, types: Sequence[TensorType], params: TasksParams) -> list[TensorType]:
        return [batch_type(result, params.size) for result in params.body.output_types]

    def reference(self, arrays: Sequence[np.ndarray], params: TasksParams) -> Arrays:
        rows = [interpret(params.body, [np.array(i), *arrays]) for i in range(params.size)]
        return list(map(np.stack, zip(*rows, strict=True)))


tasks = Tasks()


def run_tasks(task: Callable[[Tensor], Sequence[Tensor]], count: int) -> list[Tensor]:
    """Stages `task` for each index below `count`. It may use tensors from outside."""
    body = Closure.of(task, [TensorType(dtypes.int64, ())])
    return list(tasks.bind_all(body.captures, TasksParams(body.graph, count)))
