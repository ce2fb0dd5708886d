"""A scalar function of Hermitian matrices, with derivatives that need no gaps between eigenvalues.

In the basis of its eigenvectors the matrix is a diagonal L, and with a small change D,

    f(L + D)[i, j] = f(L)[i, j] + f[i, j] D[i, j] + sum over k of f[i, k, j] D[i, k] D[k, j] + ...

where the brackets of f are its divided differences at those eigenvalues. The basis is held fixed,
and D is zero but carries derivatives. A derivative of order k needs k terms, so the primitive notes
which transforms were applied to it, and writes the series only when it is compiled.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.control_flow.bodies import flagged, pick, without_effects
from tapeflow._src.deferred.pending import Pending, defer, present, spread
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled, trace_function
from tapeflow._src.ir.dtypes import DType, as_dtype
from tapeflow._src.ir.graph import Call, Graph
from tapeflow._src.ir.interpreter import build, interpret, replay
from tapeflow._src.ir.primitive import Primitive, Tangents, given
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor, TensorType, batch_type, example_type
from tapeflow._src.ops.linalg.divided_differences import at_each, divided_differences
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import equal, mul_no_nan, sub
from tapeflow._src.primitives.complex import complex_dtype
from tapeflow._src.primitives.elementwise import add, cast, select, stop_gradient
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.spectra import eigh
from tapeflow._src.util.errors import DTypeError, ShapeError


def _series(f: Graph, order: int, matrix: Tensor, values: Tensor, *closure: Tensor) -> list[Tensor]:
    tables = [cast(t, matrix.dtype) for t in divided_differences(f, values, closure, order)]
    change, rank = sub(matrix, stop_gradient(matrix)), len(matrix.dims) - 2
    total = select(equal(matrices.offsets(matrix), 0), matrices.as_row(tables[0]), 0)
    for k, term in enumerate(tables[1:], 1):
        for i in range(k):
            others = [rank + axis for axis in range(k + 1) if axis not in (i, i + 1)]
            term = mul_no_nan(term, layout.insert_axes(change, others))
        total = add(total, reduce_sum(term, range(rank + 1, rank + k)))
    return [total]


class _Step(NamedTuple):
    """A transform of a call. A jvp appends tangents to its inputs, and a vjp cotangents."""

    kind: Literal["jvp", "vjp", "batch"]
    positions: tuple[int, ...]  # The inputs that have a tangent, need a cotangent or are batched.
    arity: int  # The number of inputs before this step.

    def inner_types(self, types: Sequence[TensorType]) -> list[TensorType]:
        batched = self.positions if self.kind == "batch" else ()
        return [example_type(t) if i in batched else t for i, t in enumerate(types[: self.arity])]

    def apply(self, graph: Graph, *values: Tensor) -> list[Tensor]:
        inputs, extra = values[: self.arity], values[self.arity :]
        flags = [i in self.positions for i in range(self.arity)]
        if self.kind == "jvp":
            found = push_forward(graph, inputs, None, spread(extra, self.positions, self.arity))
            return list(map(layout.or_zeros, found, graph.outputs))
        if self.kind == "vjp":
            found = pull_back(graph, inputs, None, extra, flags)
            return [layout.or_zeros(found[i], inputs[i]) for i in self.positions]
        size = inputs[self.positions[0]].dims[0]
        return layout.with_batch(*vectorize(graph, inputs, flags, size), size)


class SeriesParams(NamedTuple):
    f: Graph  # From a scalar and a closure to a scalar.
    steps: tuple[_Step, ...] = ()


class Series(Primitive[SeriesParams]):
    """Takes a matrix that is diagonal at this point, that diagonal, and the closure of `f`."""

    name = "matrix_function"
    cacheable = False

    def key(self, params: SeriesParams) -> Hashable:
        return params.f.structure, params.steps

    def infer(self, types: Sequence[TensorType], params: SeriesParams) -> list[TensorType]:
        if not params.steps:
            return [types[0]]
        step = params.steps[-1]
        if step.kind == "vjp":
            return pick(types, step.positions)
        inner = self.infer(step.inner_types(types), params._replace(steps=params.steps[:-1]))
        if step.kind == "jvp":
            return inner
        return [batch_type(t, types[step.positions[0]].dims[0]) for t in inner]

    def _graph(self, types: Sequence[TensorType], params: SeriesParams) -> Graph:
        order = sum(step.kind != "batch" and 0 in step.positions for step in params.steps)

        def after(steps: Sequence[_Step], types: Sequence[TensorType]) -> Graph:
            if not steps:
                return build(functools.partial(_series, params.f, order), types)
            inner = after(steps[:-1], steps[-1].inner_types(types))
            return build(functools.partial(steps[-1].apply, inner), types)

        return after(params.steps, types)

    def expand(self, inputs: Sequence[Tensor], params: SeriesParams) -> list[Tensor]:
        return replay(self._graph([x.type for x in inputs], params), inputs)

    def reference(self, arrays: Sequence[np.ndarray], params: SeriesParams) -> list[np.ndarray]:
        types = [TensorType(as_dtype(x.dtype), x.shape) for x in arrays]
        return interpret(self._graph(types, params), arrays)

    def _then(self, call: Call[SeriesParams], step: _Step, *extra: Tensor) -> Sequence[Tensor]:
        params = call.params._replace(steps=(*call.params.steps, step))
        return self.bind_all([*call.inputs, *extra], params)

    def jvp(self, call: Call[SeriesParams], tangents: Tangents) -> Tangents:
        step = _Step("jvp", tuple(present(tangents)), len(tangents))
        return self._then(call, step, *given(tangents))

    def vjp(
        self, call: Call[SeriesParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        step = _Step("vjp", tuple(flagged(wanted)), len(wanted))
        found = self._then(call, step, *map(layout.or_zeros, cotangents, call.outputs))
        return spread(found, step.positions, step.arity)

    def batch(
        self, call: Call[SeriesParams], batched: Sequence[bool], size: int
    ) -> Sequence[Tensor]:
        return self._then(call, _Step("batch", tuple(flagged(batched)), len(batched)))


series = Series()


@op("a")
def _matrix_function(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Hermitian part in the basis of its eigenvectors, its eigenvalues, and that basis."""
    matrices.check_matrix(a)
    matrices.square_dims(a.dims)
    a = matrices.hermitian_part(a)
    values, vectors = eigh(stop_gradient(a))
    rotated = matrices.dot(matrices.adjoint(vectors), a, vectors)
    return rotated, cast(values, a.dtype.real_dtype), vectors


def _apply(
    f: Graph, dtype: DType, rotated: Tensor, values: Tensor, vectors: Tensor, *closure: Tensor
) -> list[Tensor]:
    types = [f.inputs[0].type, *(x.type for x in closure)]
    exact = build(lambda *inputs: replay(f, inputs), types) if f.dynamic else f
    if exact.effectful:  # Assertions and prints see the eigenvalues, and no other points.
        at_each(exact, values, closure)
    params = SeriesParams(without_effects(exact))
    inner = series.bind(cast(rotated, dtype), values, *closure, params=params)
    vectors = cast(vectors, dtype)
    return [matrices.dot(vectors, inner, matrices.adjoint(vectors))]


def _staged(a: Tensor, f: Callable[[Tensor], TensorLike]) -> Tensor:
    if not a.dtype.differentiable or a.dtype.real_dtype.size < 4:
        raise DTypeError(f"matrix_function takes float32, float64 or complex, not {a.dtype.name}")
    point = TensorType(a.dtype.real_dtype, ())
    traced = trace_function(lambda x: to_tensor(with_autograph(f)(x), hint=x.dtype), [point])
    graph, result = traced.graph, traced.graph.outputs[0]
    if traced.writes or graph.has_barrier:
        raise ValueError(
            "matrix_function evaluates `f` at many points, so it must not assign variables, draw "
            "random numbers or call back into Python"
        )
    if result.dims != ():
        raise ShapeError(
            f"`f` is given one eigenvalue and must return a scalar, not {result.type}; use "
            "tf.func.vmap for a function that differs from matrix to matrix"
        )
    if result.dtype not in (point.dtype, complex_dtype(point.dtype)):
        raise DTypeError(
            f"`f` must return {point.dtype.name} or its complex type, not {result.type}"
        )
    dtype = result.dtype if result.dtype.is_complex else a.dtype
    operands = [*_matrix_function(a), *traced.captured_values()]
    moving = frozenset(i for i, x in enumerate(operands) if x.dtype.differentiable) - {1, 2}
    pending = Pending(
        functools.partial(_apply, graph, dtype),
        [TensorType(dtype, operands[0].dims)],
        [moving],
        effectful=graph.effectful,
        name="matrix_function",
    )
    return defer(pending, operands)[0]


def matrix_function(
    a: TensorLike, f: Callable[[Tensor], TensorLike], name: str | None = None
) -> Tensor:
    """Applies a scalar function to Hermitian matrices, through their eigenvalues.

    The result is `v @ diag(f(values)) @ adjoint(v)`. Unlike those of that formula, its derivatives
    are right at repeated eigenvalues, to any order at which `f` has a derivative there. They also
    reach the variables and tensors that `f` closes over. One of order k takes about n^(k + 1)
    evaluations of a derivative of `f`. TensorFlow lacks this function.

    Args:
        a: Square matrices of shape [..., n, n], in float32, float64 or a complex dtype. Their
            Hermitian part is used. A matrix that is not finite gives NaN.
        f: A function of one real scalar, written with ops, that returns a real or complex scalar of
            the same precision. It is traced at every call, and must not assign variables.
        name: A name for the operation.

    Returns:
        Matrices of the shape of `a`, which are complex if `a` or the result of `f` is.

    Raises:
        ValueError: If `a` is not square, or `f` does not return a scalar.

    Examples:
        >>> tf.linalg.matrix_function([[4.0, 0.0], [0.0, 9.0]], tf.sqrt).numpy().tolist()
        [[2.0, 0.0], [0.0, 3.0]]
        >>> corner = lambda a: tf.linalg.matrix_function(a, lambda x: x**3)[0, 1]
        >>> tf.func.grad(corner)(tf.eye(2)).numpy().tolist()
        [[0.0, 1.5], [1.5, 0.0]]
    """
    matrix = to_tensor(a)
    result: Tensor = compiled(lambda: _staged(matrix, f), [matrix])
    return result
