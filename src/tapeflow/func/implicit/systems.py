"""The solution of a system of equations as a primitive, whose derivatives are solutions too.

If F(x, θ) = 0 and J is the Jacobian of F in x, then J dx = -∂F/∂θ dθ. So a tangent is one linear
solve, a cotangent is one with the adjoint of J, and neither needs the steps that led to x. The
compiler expands a node into those steps, after every transform is done with it.

The unknown is one real vector. A node takes a guess or a right side, and then the operands, which
are all that the user's functions close over. Each of its graphs takes a vector and the operands.
"""

from __future__ import annotations

import abc
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow._src._native import current_trace
from tapeflow._src.autodiff.dependence import links
from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.batching.vectorize import Fallback, vectorize
from tapeflow._src.control_flow.bodies import without_effects
from tapeflow._src.ir.graph import Call, Graph
from tapeflow._src.ir.interpreter import build, interpret, replay
from tapeflow._src.ir.primitive import Primitive, Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType, example_type, relate_types
from tapeflow._src.primitives.elementwise import stop_gradient
from tapeflow._src.primitives.layout import as_batch, or_zeros, with_batch, zeros
from tapeflow._src.util import nest
from tapeflow.func.implicit import krylov, newton
from tapeflow.func.implicit.blocks import Map, everywhere, norm
from tapeflow.func.implicit.convergence import Report, checked
from tapeflow.func.implicit.scales import Scales, probed

# For each map around a node, the outermost first: which operands differ by example. The vector
# always does. The graphs stay those of one example, so that each has its own tolerance.
Levels = tuple[tuple[bool, ...], ...]


class System(NamedTuple):
    task: str  # For messages.
    function: Graph  # The residual of a root, or the product of a linear system.
    linear: krylov.Settings
    nonlinear: newton.Settings | None = None
    # The user's solvers of the linear system and its adjoint. Those of a root take the point too.
    solver: Graph | None = None
    adjoint_solver: Graph | None = None
    preconditioner: Graph | None = None
    # From the vector to the leaves of the user's nest, and that nest. A derivative has neither.
    parts: Graph | None = None
    structure: nest.Structure | None = None
    is_adjoint: bool = False  # The linear system is the adjoint of the one that is described.
    levels: Levels = ()
    is_answered: bool = False  # The solution was staged apart, and follows the operands.

    @property
    def graphs(self) -> dict[str, Graph]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, Graph)}

    def quiet(self) -> System:
        graphs = {name: without_effects(graph) for name, graph in self.graphs.items()}
        return System._make((self._asdict() | graphs).values())

    def for_derivative(self) -> System:
        task = self.task if self.parts is None else f"the derivative of {self.task}"
        function = without_effects(self.function)
        return self._replace(
            task=task, function=function, parts=None, structure=None, is_answered=False
        )

    def linearized(self) -> System:
        """The linear system of a root, whose first operand is the point."""
        residual = without_effects(self.function)

        def product(v: Tensor, *inputs: Tensor) -> list[Tensor]:
            (moved,) = push_forward(residual, inputs, None, [v, *[None] * (len(inputs) - 1)])
            return [or_zeros(moved, v)]

        function = build(product, [residual.input_types[0], *residual.input_types])
        levels = tuple((True, *flags) for flags in self.levels)
        return self._replace(function=function, nonlinear=None, levels=levels)

    def mapping(self, graph: Graph, operands: Sequence[Tensor]) -> Map:
        """One of the graphs, as a function of a block."""
        return lambda block: _over_examples(graph, [block, *operands], self.levels)[0]

    def oriented(self) -> Graph:
        """`function`, or its adjoint if the system is that."""
        return _adjoint(self.function) if self.is_adjoint else self.function


def _over_examples(graph: Graph, inputs: Sequence[Tensor], levels: Levels) -> list[Tensor]:
    if not levels:
        return replay(graph, inputs)
    flags, size = [True, *levels[0]], inputs[0].dims[0]
    types = [
        example_type(x.type) if flag else x.type for x, flag in zip(inputs, flags, strict=True)
    ]
    one = build(lambda *values: _over_examples(graph, values, levels[1:]), types)
    return with_batch(*vectorize(one, inputs, flags, size), size)


def _adjoint(linear: Graph) -> Graph:
    def product(v: Tensor, *operands: Tensor) -> list[Tensor]:
        wanted = [True, *[False] * len(operands)]
        return [or_zeros(pull_back(linear, [zeros(v.type), *operands], None, [v], wanted)[0], v)]

    return build(product, linear.input_types)


def _dense(linear: Graph) -> Graph:
    """A graph with the same inputs, which gives the matrix."""

    def matrix(v: Tensor, *operands: Tensor) -> list[Tensor]:
        inputs, shared = [tf.eye(v.dims[0], dtype=v.dtype), *operands], (False,) * len(operands)
        with Fallback(warns=False).applied():  # The user did not ask for this map.
            return [tf.transpose(_over_examples(linear, inputs, (shared,))[0])]

    return build(matrix, linear.input_types)


def _preconditioner(system: System) -> Graph | None:
    """One that has no derivative, such as a callback, also serves the adjoint as it is."""
    graph = system.preconditioner
    if graph is None or system.linear.symmetric or not system.is_adjoint:
        return graph
    return _adjoint(graph) if 0 in links(graph)[0].depends else graph


def _solve_linear(system: System, b: Tensor, operands: Sequence[Tensor]) -> krylov.Solution:
    function, settings = system.oriented(), system.linear
    product = system.mapping(function, operands)
    if solver := system.adjoint_solver if system.is_adjoint else system.solver:
        rows = probed(product, b, settings.spread)
        return krylov.solve_with(system.mapping(solver, operands), product, b, settings, rows)
    graph = _preconditioner(system)
    preconditioner = system.mapping(graph, operands) if graph else None
    matrix, columns = None, Scales.even(b)
    if b.dims[-1] <= min(krylov.EXACT_SIZE, settings.maxiter) and not function.dynamic:
        matrix = system.mapping(_dense(function), operands)(b)
        rows = Scales.of(norm(matrix)[..., 0], settings.spread)
    else:
        rows = probed(product, b, settings.spread)
        if system.is_adjoint and not settings.symmetric:  # The user's equations are its columns.
            columns = probed(system.mapping(system.function, operands), b, settings.spread)
    return krylov.solve(product, b, settings, preconditioner, matrix, (rows, columns))


class _Solution(Primitive[System], abc.ABC):
    cacheable = False

    @abc.abstractmethod
    def find(self, system: System, first: Tensor, operands: Sequence[Tensor]) -> krylov.Solution:
        """Stages the iteration."""

    def __call__(self, first: Tensor, operands: Sequence[Tensor], system: System) -> Tensor:
        inputs = [first, *operands]
        if any(graph.dynamic for graph in system.graphs.values()):
            # A callback splits the program before the compiler expands any node.
            inputs += self._steps([stop_gradient(x) for x in inputs], system)
            system = system._replace(is_answered=True)
        return self.bind(*inputs, params=system)

    def _steps(self, inputs: Sequence[Tensor], system: System) -> list[Tensor]:
        found = self.find(system, inputs[0], inputs[1:])
        bare = tuple(() for _ in system.levels)
        leaves = _over_examples(system.parts, [found.x], bare) if system.parts else []
        report = Report(system.task, system.nonlinear or system.linear, system.structure)
        return [checked(found, report, leaves)]

    def _expansion(self, types: Sequence[TensorType], system: System) -> Graph:
        if system.is_answered:
            return build(lambda *inputs: inputs[-1:], types)
        return build(lambda *inputs: self._steps(inputs, system), types)

    def infer(self, types: Sequence[TensorType], params: System) -> TensorType:
        return types[0]

    def relate_sizes(self, types: Sequence[TensorType], params: System) -> None:
        """Only the number of examples is free, since the graphs have their sizes built in."""
        own = list(types[: len(params.function.inputs)])
        for flags in params.levels:
            own = [example_type(t) if f else t for t, f in zip(own, (True, *flags), strict=True)]
        relate_types(own, params.function.input_types)

    def key(self, params: System) -> Hashable:
        return tuple(x.structure if isinstance(x, Graph) else x for x in params)

    def has_effects(self, params: System) -> bool:
        return not params.is_answered and any(g.effectful for g in params.graphs.values())

    def has_eager_rule(self, params: System) -> bool:
        return any(graph.has_barrier or graph.has_eager_rule for graph in params.graphs.values())

    def bind_all(self, inputs: Sequence[Tensor], params: System) -> Sequence[Tensor]:
        if (trace := current_trace()) and trace.pure and self.has_effects(params):
            params = params.quiet()
        return super().bind_all(inputs, params)

    def expand(self, inputs: Sequence[Tensor], params: System) -> Sequence[Tensor]:
        return replay(self._expansion([x.type for x in inputs], params), inputs)

    def reference(self, arrays: Sequence[np.ndarray], params: System) -> list[np.ndarray]:
        types = [TensorType(tf.as_dtype(x.dtype), x.shape) for x in arrays]
        return interpret(self._expansion(types, params), arrays)

    def depends(self, call: Call[System]) -> Sequence[Collection[int]]:
        return [links(call.params.function)[0].depends - {0}]

    def batch(self, call: Call[System], batched: Sequence[bool], size: int) -> Tensor:
        system, inputs = call.params, list(call.inputs)
        for i in (0, -1) if system.is_answered else (0,):
            inputs[i] = as_batch(inputs[i], batched[i], size)
        levels = (tuple(batched[1 : len(system.function.inputs)]), *system.levels)
        return self.bind(*inputs, params=system._replace(levels=levels))


def _operands(call: Call[System]) -> Sequence[Tensor]:
    return call.inputs[1 : len(call.params.function.inputs)]


def _at_solution(call: Call[System]) -> tuple[Graph, list[Tensor]]:
    """The system's function for all examples at once, and its inputs at the solution."""
    graph, levels = without_effects(call.params.oriented()), call.params.levels
    inputs = [call.output, *_operands(call)]
    return build(lambda *xs: _over_examples(graph, xs, levels), [x.type for x in inputs]), inputs


def _change(call: Call[System], tangents: Tangents) -> Tensor | None:
    """How the function moves with the operands, while the solution stays."""
    graph, inputs = _at_solution(call)
    return push_forward(graph, inputs, None, [None, *tangents[1 : len(inputs)]])[0]


def _operand_cotangents(call: Call[System], adjoint: Tensor, wanted: Sequence[bool]) -> Tangents:
    """The transpose of `_change`, for every input but the first."""
    graph, inputs = _at_solution(call)
    found = pull_back(graph, inputs, None, [-adjoint], [False, *wanted[1 : len(inputs)]])
    return [*found[1:], *[None] * (len(wanted) - len(inputs))]


class LinearSolution(_Solution):
    name = "linear_solve"

    def find(self, system: System, first: Tensor, operands: Sequence[Tensor]) -> krylov.Solution:
        found, finite = _solve_linear(system, first, operands), everywhere(tf.math.is_finite(first))
        evidence = found.evidence | {"finite": finite}
        if system.parts is None:  # A derivative passes NaN on, as that of any op does.
            return found._replace(solved=found.solved | ~finite, evidence=evidence)
        # Restarts can solve for a matvec with an offset or a bend, but its derivatives cannot.
        product = system.mapping(system.function, operands)
        bend = norm(product(found.x) + 2 * product(found.x / -2))
        bound = max(system.linear.rtol, system.linear.precision**0.5) * norm(first)
        linear = ~(bend > bound)
        return found._replace(solved=found.solved & linear, evidence=evidence | {"linear": linear})

    def depends(self, call: Call[System]) -> Sequence[Collection[int]]:
        return [{0, *super().depends(call)[0]}]

    def jvp(self, call: Call[System], tangents: Tangents) -> Tensor | None:
        moved = tangents[0]
        if (change := _change(call, tangents)) is not None:
            moved = -change if moved is None else moved - change
        return None if moved is None else self(moved, _operands(call), call.params.for_derivative())

    def vjp(self, call: Call[System], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        system = call.params.for_derivative()._replace(is_adjoint=not call.params.is_adjoint)
        adjoint = self(given(cotangents)[0], _operands(call), system)
        return [adjoint, *_operand_cotangents(call, adjoint, wanted)]


class Root(_Solution):
    name = "root"

    def find(self, system: System, first: Tensor, operands: Sequence[Tensor]) -> krylov.Solution:
        assert system.nonlinear is not None
        aim = max(newton.STEP_RTOL, system.linear.precision)
        steps = system.linearized()._replace(linear=system.linear._replace(aim=aim, rtol=aim))
        if system.nonlinear.is_fixed_point:
            # Rescaled steps then stay in the range of the Jacobian, and keep what f conserves.
            identity = build(lambda v, *_: [v], steps.function.input_types)
            steps = steps._replace(preconditioner=identity)
        return newton.find_root(
            system.mapping(system.function, operands),
            lambda b, x: _solve_linear(steps, b, [x, *operands]),
            first,
            system.nonlinear,
        )

    def jvp(self, call: Call[System], tangents: Tangents) -> Tensor | None:
        if (change := _change(call, tangents)) is None:
            return None
        system = call.params.for_derivative().linearized()
        return linear_solution(-change, [call.output, *_operands(call)], system)

    def vjp(self, call: Call[System], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        system = call.params.for_derivative().linearized()._replace(is_adjoint=True)
        adjoint = linear_solution(given(cotangents)[0], [call.output, *_operands(call)], system)
        return [None, *_operand_cotangents(call, adjoint, wanted)]


linear_solution, root_solution = LinearSolution(), Root()
