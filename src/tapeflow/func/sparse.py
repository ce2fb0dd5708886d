"""Sparse Jacobians and Hessians."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.deferred.closures import check_closures
from tapeflow._src.deferred.pending import Pending, defer
from tapeflow._src.deferred.specializing import value_of
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.composites import entries_in
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.interpreter import build, replay, static_value
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.ops.control_flow.rows import through_components
from tapeflow._src.ops.sparse.tensor import SparseTensor
from tapeflow._src.primitives.constants import Frozen, constant
from tapeflow._src.transforms.jacobians import compiled_jacobians
from tapeflow._src.transforms.sparsity.coloring import Mode
from tapeflow._src.transforms.sparsity.detection import Function, may_have_rules
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError
from tapeflow.func.compression import Compressed, entry_dtype
from tapeflow.func.jacobians import trace_with
from tapeflow.func.parameters import Argnums, Parameters, arrays_as_tensors, select, split_aux
from tapeflow.func.patterns import GivenPattern, PatternLike, SparsityPattern, pattern_of


@dataclasses.dataclass(frozen=True)
class _Settings:
    argnums: Argnums
    has_aux: bool
    pattern: GivenPattern | None
    mode: Mode
    flat: bool
    check_pattern: bool
    chunk_size: int | None
    hessian: bool

    def __post_init__(self) -> None:
        if self.mode not in typing.get_args(Mode):
            raise ValueError(f'mode must be "auto", "forward" or "reverse", not {self.mode!r}')
        if self.chunk_size is not None and self.chunk_size < 1:
            raise ValueError(f"chunk_size must be None or positive, not {self.chunk_size}")


def _structure_in(x: Tensor | VariableBase) -> Frozen | None:
    """The value of a tensor of indices or a mask, if no later run can see another."""
    if isinstance(x, VariableBase) or is_list(x.type) or x.dtype.kind not in "biu":
        return None
    if isinstance(x, Symbol) and x.node and x.node.primitive is constant:
        frozen: Frozen = x.node.params.value
        return frozen
    value = static_value(x)
    return None if value is None else Frozen(value)


def _pinned(value_type: TensorType) -> TensorType:
    """The type with numbers for its symbolic sizes, since a pattern serves one shape."""
    if is_list(value_type) or not value_type.concrete:
        return value_type
    return TensorType(value_type.dtype, tuple(map(int, value_type.dims)))


class _Call:
    """One traced call of the function that is differentiated."""

    def __init__(self, chosen: Parameters, call: Callable[[], Any], arguments: object) -> None:
        def split() -> tuple[Any, Any]:
            result, aux = entries_in(call())
            self.count = len(nest.flatten(result))
            return result, aux

        self.traced, self.positions = trace_with(chosen, split)
        self.graph = self.traced.graph.with_saved_results()
        passed = set(map(id, nest.flatten(arguments, expand_composites=True)))
        closure = {i: x for i, x in enumerate(self.traced.captures) if id(x) not in passed}
        self.fixed = {i: v for i, x in closure.items() if (v := _structure_in(x)) is not None}

    def function(self, types: Sequence[TensorType]) -> Function:
        """The function for these types of its inputs and then its sources."""
        count, types = len(self.graph.inputs), list(map(_pinned, types))
        graph: Graph = self.graph
        if types[:count] != graph.input_types:
            graph = build(lambda *inputs: replay(self.graph, inputs), types[:count])
        return Function(graph, types[count:], self.positions, self.count, self.fixed)


def _gradient(chosen: Parameters, call: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """The gradient, and the call's own results, whose graph shows any custom gradients.

    A tape would gather the gradients of lookups as rows first, which is slow for many colours.
    """
    traced, positions = trace_with(chosen, lambda: entries_in(call()))
    inputs, graph = traced.captured_values(), traced.graph.with_saved_results()
    outputs = replay(graph, inputs)
    value, aux = traced.finish(outputs[: len(traced.graph.outputs)])
    if not isinstance(value, Tensor):
        raise TypeError("the function must return one scalar; with more, pass has_aux=True")
    if value.dims != () or not value.dtype.is_floating:
        raise ShapeError(f"a sparse Hessian needs a real scalar result, not {value.type}")
    seed = constant(1, value.dtype)
    found = Function(graph, [], positions, 1, {}).vjp(inputs, outputs, [seed])
    pairs = zip(found, chosen.leaves, strict=True)
    return chosen.pack([tf.zeros_like(x) if g is None else g for g, x in pairs]), (value, aux)


def _block_types(
    results: Sequence[TensorType], sources: Sequence[TensorType], flat: bool
) -> list[TensorType]:
    """The types of the tensors of all blocks, before any size is known."""
    pairs = [(results, sources)] if flat else [([y], [x]) for y in results for x in sources]
    types = []
    for ys, xs in pairs:
        sides = [t.dims for t in (*ys, *xs)]
        rank = 2 if flat else UNKNOWN if None in sides else sum(map(len, sides))
        dtype = entry_dtype([t.dtype for t in ys], [t.dtype for t in xs])
        types += [
            TensorType(dtypes.int64, (UNKNOWN, rank)),
            TensorType(dtype, (UNKNOWN,)),
            TensorType(dtypes.int64, (rank,)),
        ]
    return types


class SparseDerivative:
    """A function that gives a sparse Jacobian or Hessian, as `sparse_jacobian` describes it.

    Args:
        f: The function to differentiate.
        settings: The other arguments of `sparse_jacobian` or `sparse_hessian`. Internal.

    Examples:
        >>> derivative = tf.func.sparse_jacobian(tf.sin)
        >>> derivative(tf.zeros([3])).values.numpy()
        array([1., 1., 1.], dtype=float32)
        >>> derivative.pattern(tf.zeros([3])).num_colors
        1
    """

    def __init__(self, f: Callable[..., Any], settings: _Settings) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._settings = f, settings

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Computes the derivative.

        Args:
            *args: The function's positional arguments.
            **kwargs: Its keywords.

        Returns:
            A SparseTensor or a nest of them, and with `has_aux` a pair of that and the rest.
        """
        chosen, trace = self._prepare(args, kwargs)

        def run(staged: Callable[[], Any]) -> Any:
            return compiled_jacobians(staged, batch=())

        return through_components(run, lambda: self._staged(chosen, trace()))

    def pattern(self, *args: object, **kwargs: object) -> SparsityPattern:
        """Finds the pattern and its colours. It traces the function, but does not run it.

        Args:
            *args: The function's positional arguments. Of tensors, only the types matter.
            **kwargs: Its keywords.

        Returns:
            The SparsityPattern that a call with such arguments uses.

        Raises:
            ValueError: If a shape is not known.
        """
        chosen, trace = self._prepare(args, kwargs)
        call = trace()
        types = [value_of(x).type for x in (*call.traced.captures, *chosen.leaves)]
        if not all(t.concrete for t in types):
            raise ShapeError("a pattern can only be found for shapes that are known")
        return self._pattern_of(call.function(types))

    def _prepare(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Parameters, Callable[[], _Call]]:
        settings, arguments = self._settings, arrays_as_tensors((args, kwargs))
        chosen, call = select(self._f, settings.argnums, *arguments)
        if settings.hessian and any(x.dtype.is_complex for x in chosen.leaves):
            raise TypeError("a sparse Hessian needs real inputs")

        def both() -> tuple[Any, Any]:
            return split_aux(call(), settings.has_aux)

        differentiated = functools.partial(_gradient, chosen, both) if settings.hessian else both
        return chosen, lambda: _Call(chosen, differentiated, arguments)

    def _pattern_of(self, function: Function) -> SparsityPattern:
        settings = self._settings
        return pattern_of(function, settings.mode, settings.hessian, settings.pattern)

    def _evaluate(self, call: _Call, embed: bool, *operands: Tensor) -> list[Tensor]:
        """From the graph's inputs and the sources, to its outputs and the tensors of each block."""
        function, settings = call.function([x.type for x in operands]), self._settings
        pattern, inputs = self._pattern_of(function), operands[: len(call.graph.inputs)]
        outputs = replay(function.graph, inputs)
        compressed = Compressed(function, pattern, inputs, outputs, settings.chunk_size, embed)
        if function.may_have_rules:
            compressed.check_rules()
        if settings.pattern is not None and settings.check_pattern:
            compressed.check_pattern()
        return [*outputs, *(x for block in compressed.blocks(settings.flat) for x in block)]

    def _staged(self, chosen: Parameters, call: _Call) -> Any:
        settings, graph, own = self._settings, call.graph, call.graph.output_types
        sources = list(map(tf.convert_to_tensor, chosen.leaves))
        operands = [*call.traced.captured_values(), *sources]
        types = own + _block_types(own[: call.count], [x.type for x in sources], settings.flat)
        moving = frozenset(i for i, x in enumerate(operands) if x.dtype.differentiable)
        is_checked = settings.pattern is not None or may_have_rules(graph)
        pending = Pending(
            functools.partial(self._evaluate, call, not all(x.type.concrete for x in operands)),
            types,
            [moving if t.dtype.differentiable else frozenset() for t in types],
            effectful=graph.effectful or is_checked,
            barrier=graph.has_barrier,
            name="a sparse derivative",
        )
        found = defer(pending, operands)
        check_closures(found[: call.count], chosen.leaves)
        result, aux = call.traced.finish(found[: len(call.traced.graph.outputs)])
        blocks = [SparseTensor(*found[i : i + 3]) for i in range(len(own), len(found), 3)]
        if settings.flat:
            matrix = blocks[0]
        else:
            rows = [blocks[i : i + len(sources)] for i in range(0, len(blocks), len(sources))]
            matrix = nest.split(result)[1].unflatten(map(chosen.pack, rows))
        if not settings.has_aux:
            return matrix
        return matrix, aux[1] if settings.hessian else aux


def sparse_jacobian(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    pattern: PatternLike | None = None,
    mode: Mode = "auto",
    flat: bool = False,
    check_pattern: bool = True,
    chunk_size: int | None = None,
) -> SparseDerivative:
    """Makes a function that gives the Jacobian of `f` as a SparseTensor.

    The entries that can be nonzero are found from the graph of `f`, and hold for all arguments of
    the same shapes and all values of variables and float tensors. NumPy arrays and tensors of
    integers or bools that `f` closes over count as constants. The entries are then coloured, and
    each colour costs one product with a vector. `f` is traced at every call, though patterns are
    cached, so put the call inside `tf.function` where speed matters.

    Args:
        f: A function of tensors, or of nests of them.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of tensors, arrays and variables, or a module, which stands for the
            list of its trainable variables.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.
        pattern: The entries to compute, in place of those that would be detected: a
            SparsityPattern, the stored entries of a SparseTensor or of one of SciPy's sparse
            arrays, or the nonzero elements of a dense array. It has the shape of the result, or
            that which `flat` would give.
        mode: "forward" colours the columns, and "reverse" the rows. "auto" takes the cheaper, or
            both if a few rows or columns are dense.
        flat: Whether to return one matrix, whose rows and columns are all the elements of the
            result and of the argument, in the order of `ravel`.
        check_pattern: Whether each call tests `pattern` on a random vector, which costs two more
            products, or four in reverse mode. A missing entry then raises InvalidArgumentError.
            Without the test it makes other entries wrong.
        chunk_size: How many colours are computed at a time. By default, as many as fit a memory
            budget.

    Returns:
        A SparseDerivative: a function of the arguments of `f`, which returns the Jacobian, or with
        `has_aux` `(jacobian, aux)`. Unless it is `flat`, the Jacobian is laid out as by `jacrev`,
        with a SparseTensor for each block. Entries are in row-major order, and some may be zero.

    Examples:
        >>> jacobian = tf.func.sparse_jacobian(lambda x: x[1:] * x[:-1])(tf.range(1.0, 4.0))
        >>> tf.sparse.to_scipy(jacobian).toarray()
        array([[2., 1., 0.],
               [0., 3., 2.]], dtype=float32)
    """
    given = None if pattern is None else GivenPattern(pattern)
    settings = _Settings(argnums, has_aux, given, mode, flat, check_pattern, chunk_size, False)
    return SparseDerivative(f, settings)


def sparse_hessian(
    f: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    pattern: PatternLike | None = None,
    flat: bool = False,
    check_pattern: bool = True,
    chunk_size: int | None = None,
) -> SparseDerivative:
    """Makes a function that gives the Hessian of a scalar function as a SparseTensor.

    It is `sparse_jacobian` of the gradient, but uses symmetry to need fewer colours: a variable
    that meets all the others adds only one. Both triangles are returned.

    Args:
        f: A function of real tensors that returns a real scalar.
        argnums: The position of the argument to differentiate in, or a tuple of positions. Such an
            argument is a nest of tensors, arrays and variables, or a module, which stands for the
            list of its trainable variables.
        has_aux: Whether `f` returns a pair, of which the second part is not differentiated.
        pattern: The entries to compute, as for `sparse_jacobian`. One triangle is enough.
        flat: Whether to return one matrix, whose rows and columns are all the elements of the
            argument, in the order of `ravel`.
        check_pattern: Whether each call tests `pattern` on a random vector.
        chunk_size: How many colours are computed at a time. By default, as many as fit a memory
            budget.

    Returns:
        A SparseDerivative: a function of the arguments of `f`, which returns the Hessian, or with
        `has_aux` `(hessian, aux)`. Unless it is `flat`, the Hessian is laid out as by `hessian`.

    Examples:
        >>> hessian = tf.func.sparse_hessian(lambda x: x[0] * tf.reduce_sum(x * x))
        >>> hessian.pattern(tf.ones([1000]))
        <SparsityPattern 1000 x 1000, 2998 entries, 2 forward and 0 reverse products>
    """
    given = None if pattern is None else GivenPattern(pattern)
    settings = _Settings(argnums, has_aux, given, "auto", flat, check_pattern, chunk_size, True)
    return SparseDerivative(f, settings)
