"""Sessions: they run graphs, and hold the values of their variables."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.graph_mode.graph import OperationGraph, get_default_graph
from tapeflow._src.graph_mode.operation import (
    Element,
    Feeds,
    Fetch,
    Operation,
    default_sessions,
    describe,
)
from tapeflow._src.graph_mode.plan import Plan, make_plan
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_array
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.protocols import GraphVariable
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.util import nest
from tapeflow._src.util.cache import remember
from tapeflow._src.util.errors import FailedPreconditionError
from tapeflow._src.util.locks import Lock

_PLAN_LIMIT = 256


def _fed_value(target: Symbol, value: TensorLike) -> Tensor:
    if isinstance(value, Symbol):
        raise TypeError(f"the feed for {describe(target)} must be data, not the tensor {value!r}")
    try:
        is_text = target.dtype is dtypes.string
        array = to_array(value, dtypes.string) if is_text else np.asarray(value, target.dtype.numpy)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot convert the feed for {describe(target)}: {error}") from None
    if not TensorShape(target.type.dims).is_compatible_with(array.shape):
        raise ValueError(f"Cannot feed value of shape {array.shape} for tensor {describe(target)}")
    return from_numpy(array)


def _parts(fetch: Fetch) -> list[Any]:
    """What is computed for a fetch. A user may have built an IndexedSlices of anything."""
    if isinstance(fetch, CompositeTensor):
        return list(fetch._take_apart()[0])
    if not isinstance(fetch, IndexedSlices):
        return [fetch]
    return [x for x in (fetch.values, fetch.indices, fetch.dense_shape) if x is not None]


def _fetched(fetch: Fetch, values: Sequence[Tensor | None]) -> object:
    """Undoes `_parts`, for their values."""
    if isinstance(fetch, CompositeTensor):
        return fetch._put_together(fetch._take_apart()[1], values)
    arrays = [None if x is None else x.numpy() for x in values]
    return IndexedSlices(*arrays) if isinstance(fetch, IndexedSlices) else arrays[0]


class _Cell(VariableBase):
    """Holds one session's value of a variable."""

    def __init__(self, variable: VariableBase, start: Tensor | None) -> None:
        self.name, self.type = variable.name, variable.type
        if start is not None:
            self._value = start


class Session:
    """Runs parts of a `tf.Graph`, and holds its own values of that graph's variables.

    In a `with` block, the session and its graph are the defaults. It closes when the block ends.

    Args:
        target: Must be empty: a session runs in this process.
        graph: The graph to run. By default, the default graph.
        config: Has no effect.

    Examples:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     x = tf.compat.v1.placeholder(tf.float32, [None])
        ...     w = tf.Variable(2.0)
        ...     session.run(tf.compat.v1.global_variables_initializer())
        ...     print(session.run(w * x, {x: [1.0, 3.0]}))
        [2. 6.]
    """

    def __init__(
        self, target: str = "", graph: OperationGraph | None = None, config: object = None
    ) -> None:
        if target:
            raise ValueError(f"a session runs in this process, so its target cannot be {target!r}")
        if graph is not None and not isinstance(graph, OperationGraph):
            raise TypeError(f"expected a tf.Graph, got {graph!r}")
        self.graph = graph or get_default_graph()
        self._cells: dict[int, VariableBase] = {}  # By the serial number of each variable.
        self._plans: dict[Hashable, Plan] = {}
        self._planning = Lock()
        self._defaults = contextlib.ExitStack()
        self._closed = False

    def run(
        self,
        fetches: Nest[Fetch],
        feed_dict: Feeds | None = None,
        options: object = None,
        run_metadata: None = None,
    ) -> Any:
        """Computes tensors and runs operations, and only what those depend on.

        Operations run in the order in which they were made. The first run with given fetches and
        shapes of feeds compiles a program, which later ones reuse. Threads may share a session: a
        run is atomic against others that assign the same variables, or draw random numbers.

        Args:
            fetches: A tensor, variable, IndexedSlices or operation, or a nest of them. Names may
                stand for tensors and operations.
            feed_dict: Values for placeholders, or for other tensors, by tensor or by name.
            options: Has no effect.
            run_metadata: Must be None.

        Returns:
            A nest like `fetches`, with a NumPy value for each tensor and None for each operation.
            A sparse or ragged tensor comes as an eager one.

        Raises:
            InvalidArgumentError: If a placeholder that is needed was not fed.
            FailedPreconditionError: If a variable is read before it is initialized.
            RuntimeError: If the session is closed.
        """
        if self._closed:
            raise RuntimeError("attempted to use a closed Session")
        if run_metadata is not None:
            raise ValueError("a run records no metadata")
        leaves, structure = nest.split(fetches)
        wanted = [self.graph.as_graph_element(x) for leaf in leaves for x in _parts(leaf)]
        with eagerly():
            tensors = iter(self._execute(wanted, self._feeds(feed_dict or {})))
            found = iter([None if type(x) is Operation else next(tensors) for x in wanted])
            return structure.unflatten(
                [_fetched(x, [next(found) for _ in _parts(x)]) for x in leaves]
            )

    def _feeds(self, feed_dict: Feeds) -> dict[Symbol, Tensor]:
        feeds = {}
        for keys, values in feed_dict.items():
            leaves, structure = nest.split(keys)
            for key, value in zip(leaves, structure.flatten_up_to(values), strict=True):
                target = self.graph.as_graph_element(key)
                if not isinstance(target, Symbol):
                    raise TypeError(f"only a tensor can be fed, not {target!r}")
                feeds[target] = _fed_value(target, value)
        return feeds

    def _execute(self, fetches: list[Element], feeds: dict[Symbol, Tensor]) -> Sequence[Tensor]:
        types = {x: value.type for x, value in feeds.items()}
        key = tuple(map(id, fetches)), tuple(map(id, feeds)), *types.values()
        with self._planning:
            plan = self._plans.get(key) or make_plan(self.graph._trace, fetches, types)
            remember(self._plans, key, plan, _PLAN_LIMIT)
        for variable in plan.writes:
            self._cell(variable)
        inputs = [feeds[x] if type(x) is Symbol else self._source(x) for x in plan.sources]
        return plan.transaction.run(inputs, plan.writes, self._cells)

    def _cell(self, variable: VariableBase) -> VariableBase:
        """Each session has its own variables and random streams, but shares eager variables."""
        if variable.serial in self._cells:
            return self._cells[variable.serial]
        start = self.graph._trace.seeds.first_state(variable)
        if start is None and not isinstance(variable, GraphVariable):
            return variable
        return self._cells.setdefault(variable.serial, _Cell(variable, start))

    def _source(self, source: Source) -> Source:
        if not isinstance(source, VariableBase):
            return source
        cell = self._cell(source)
        if cell._value is None:
            raise FailedPreconditionError(
                f"variable {describe(source)} is not initialized in this session; "
                "run tf.compat.v1.global_variables_initializer() first"
            )
        return cell

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Session]:
        """Makes `Tensor.eval` and `Operation.run` use this session in a `with` block.

        The session stays open afterwards, and the default graph does not change.

        Returns:
            A context manager that gives the session.
        """
        default_sessions.stack.append(self)
        try:
            yield self
        finally:
            default_sessions.stack.pop()

    def close(self) -> None:
        """Frees the values of the variables. The session cannot run afterwards."""
        self._closed = True
        self._cells.clear()
        self._plans.clear()

    def __enter__(self) -> Session:
        self._defaults.enter_context(self.graph.as_default())
        return self._defaults.enter_context(self.as_default())

    def __exit__(self, *_: object) -> None:
        self._defaults.close()
        self.close()
