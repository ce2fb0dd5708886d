"""The mean of the examples' clipped gradients, with noise: the gradient of DP-SGD.

It is written the naive way, and the compiler's algebra keeps the gradients from being stored.
"""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.batching.vectorize import dependents
from tapeflow._src.deferred.barriers import drop_writes
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.composites import holds_composite
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.protocols import RandomStream
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.rows import through_components
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    div,
    is_finite,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
)
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast, select, stop_gradient
from tapeflow._src.primitives.layout import insert_axes
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.statistics import norm
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.state.variables import Variable
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError
from tapeflow.func.derivatives import grad
from tapeflow.func.mapping import vmap
from tapeflow.func.noise import SecureNoise, with_draws_from, with_noise
from tapeflow.func.parameters import Parameters, arrays_as_tensors, mapped, matching
from tapeflow.func.statistics import norms_of

Clipping: TypeAlias = Literal["flat", "per_layer", "automatic"]
_STABILITY = 0.01  # What automatic clipping adds to a norm, as in Bu et al. (2023).


def _sum_dtype(dtype: DType) -> DType:
    return tf.float32 if dtype.size < 4 else dtype


@op("norms", "limit", "weights")
def _scales(
    norms: Tensor, limit: Tensor, weights: Tensor, automatic: bool, dtype: DType
) -> tuple[Tensor, Tensor]:
    """Two factors for each example, whose product is its weight times what clips it.

    limit / norm may underflow. So the first brings a gradient near 1, and the second to the limit.
    """
    finite, tiny = is_finite(norms), float(np.finfo(dtype.numpy).tiny)
    scaled = finite if automatic else bitwise_and(finite, less(limit, norms))
    lengths = select(scaled, add(norms, _STABILITY) if automatic else norms, 1)
    to_unit = stop_gradient(minimum(maximum(div(1, lengths), tiny), 1 / tiny))
    to_unit = cast(to_unit, dtype.real_dtype)
    to_limit = div(select(scaled, limit, 1), mul(lengths, cast(to_unit, tf.float64)))
    return cast(to_unit, dtype), cast(mul(to_limit, weights), dtype)


@op("gradients", "finite", "to_unit", "to_limit")
def _clipped_sum(gradients: Tensor, finite: Tensor, to_unit: Tensor, to_limit: Tensor) -> Tensor:
    axes = range(1, len(gradients.dims))
    kept = select(insert_axes(finite, axes), cast(gradients, to_unit.dtype), 0)
    return reduce_sum(mul(mul(kept, insert_axes(to_unit, axes)), insert_axes(to_limit, axes)), [0])


@op("value")
def _scalar(value: Tensor, name: str, positive: bool = False, finite: bool = False) -> Tensor:
    """A setting in float64, whose range is checked when the program runs."""
    if value.dims:
        raise ShapeError(f"{name} must be a scalar, not of shape {list(value.dims)}")
    value = cast(value, tf.float64)
    if positive:
        check(less(0, value), f"{name} must be positive")
    else:
        check(less_equal(0, value), f"{name} must not be negative or NaN")
    if finite:
        check(is_finite(value), f"{name} must be finite")
    return value


@op("mask", "examples")
def _checked_mask(mask: Tensor, examples: Tensor) -> Tensor:
    if not mask.shape.is_compatible_with(examples.shape):
        raise ShapeError(f"mask has shape {mask.shape}, but the batch needs {examples.shape}")
    return mask


@dataclasses.dataclass
class _Gradient:
    """The gradient of one example as a list, and its auxiliary result, for `vmap` to trace."""

    loss: Callable[[Any, Any], Any]
    params: ParameterNest
    has_aux: bool
    shares_assignments: bool = False  # Whether some assignment is the same for all examples.

    def of(self, batch: TensorNest, assigns: bool) -> tuple[list[Tensor], TensorNest]:
        """Assignments that differ by example are dropped, and the others too unless `assigns`."""
        # Sparse and ragged rows take turns, so an assignment would count them, and reach the next.
        assigns = assigns and not holds_composite(batch)

        def one(example: TensorNest) -> tuple[list[Tensor], TensorNest]:
            result = grad(self.loss, has_aux=self.has_aux)(self.params, example)
            gradient, aux = result if self.has_aux else (result, ())
            self._forget(assigns)
            return nest.flatten(gradient), aux

        return vmap(one)(batch)

    def _forget(self, assigns: bool) -> None:
        trace = active_trace()
        streams = [x for source, x in trace.captures.values() if isinstance(source, RandomStream)]
        private = dependents(Graph(trace.inputs, trace.nodes, []), [*trace.inputs, *streams])
        writes = [(v, x) for v, x in trace.writes.values() if not isinstance(v, RandomStream)]
        self.shares_assignments = any(value not in private for _, value in writes)
        drop_writes(trace, [v for v, value in writes if value in private or not assigns])


@dataclasses.dataclass
class _Sums:
    """Weighted sums of clipped gradients, in float32 or a wider dtype."""

    gradient: _Gradient
    clipping: Clipping
    limits: list[Tensor]  # One for each parameter, or one for all.

    def at_once(
        self, batch: TensorNest, weights: Tensor, assigns: bool = True
    ) -> tuple[list[Tensor], TensorNest]:
        gradients, aux = self.gradient.of(batch, assigns)
        whole, sums = norms_of(gradients), []
        finite, automatic = tf.math.is_finite(whole), self.clipping == "automatic"
        for i, g in enumerate(gradients):
            apart = self.clipping == "per_layer"
            norms, limit = (norms_of([g]), self.limits[i]) if apart else (whole, self.limits[0])
            scales = _scales(norms, limit, weights, automatic, _sum_dtype(g.dtype))
            sums.append(_clipped_sum(g, finite, *scales))
        return sums, aux

    def in_chunks(
        self, batch: TensorNest, weights: Tensor, size: int, like: Sequence[Tensor]
    ) -> tuple[list[Tensor], TensorNest]:
        """A loop over chunks of one size. The last is filled up with examples of weight 0."""
        count = tf.size(weights)
        tf.debugging.assert_equal(_counts(batch), count, "the first sizes of a batch must be equal")

        def rows(indices: Tensor) -> TensorNest:
            return mapped(lambda x: tf.gather(x, indices), batch)

        def step(start: Tensor, totals: list[Tensor], stacks: list[tf.TensorArray]) -> list[object]:
            places = start + tf.range(size)
            indices = tf.minimum(places, count - 1)
            own = tf.gather(weights, indices) * tf.cast(places < count, tf.float64)
            sums, aux = self.at_once(rows(indices), own, assigns=False)
            pairs = zip(stacks, nest.flatten(aux), strict=True)
            stacks = [stack.write(start // size + 1, x) for stack, x in pairs]
            return [start + size, [a + b for a, b in zip(totals, sums, strict=True)], stacks]

        nobody = rows(tf.range(0))
        empty, spec = nest.split(
            self.gradient.of(nobody, False)[1] if self.gradient.has_aux else ()
        )
        chunks = (count + size - 1) // size
        stacks = [_rows_to_join(x, chunks + 1).write(0, x) for x in empty]
        zeros = [tf.zeros_like(x, _sum_dtype(x.dtype)) for x in like]
        _, totals, stacks = tf.while_loop(lambda i, *_: i < count, step, [0, zeros, stacks])
        if self.gradient.shares_assignments:
            self.gradient.of(nobody, assigns=True)
        return totals, spec.unflatten([stack.concat()[:count] for stack in stacks])


def _rows_to_join(like: Tensor, pieces: Tensor) -> tf.TensorArray:
    """Room for tensors that differ from `like` only in their first size."""
    shape = tf.TensorShape([None]).concatenate(like.shape[1:])
    return tf.TensorArray(like.dtype, pieces, infer_shape=False, element_shape=shape)


def _counts(batch: TensorNest) -> list[Tensor]:
    """The first size of each tensor."""
    if not (leaves := nest.flatten(batch)):
        raise ValueError("the batch has no tensor")
    return [x.nrows(tf.int32) if isinstance(x, tf.RaggedTensor) else tf.shape(x)[0] for x in leaves]


def _require_same_on_all_ranks(values: TensorNest, what: str) -> None:
    ours = [x for x in nest.flatten(values) if x.dtype is not tf.string]
    pairs = zip(ours, tf.distribute.broadcast(ours), strict=True)
    same = [
        tf.reduce_all(tf.equal(x, y) | (tf.not_equal(x, x) & tf.not_equal(y, y))) for x, y in pairs
    ]
    differing = tf.distribute.all_reduce(tf.cast(~tf.reduce_all(same), tf.int32))
    tf.debugging.assert_equal(differing, 0, f"across_ranks needs {what} on all ranks")


def _from_all_ranks(x: Tensor) -> Tensor:
    return tf.distribute.all_gather(x, sizes=tf.unstack(tf.distribute.all_gather(tf.shape(x)[:1])))


def _limits(max_norm: Nest[TensorLike], clipping: Clipping, chosen: Parameters) -> list[Tensor]:
    """The limits as tensors, and so as inputs of a program that new values do not compile again."""
    for limit in nest.flatten(max_norm):
        if isinstance(limit, numbers.Real) and not float(limit) > 0:
            raise ValueError(f"max_norm must be positive, not {limit}")
    if nest.children(max_norm) is not None:
        if clipping != "per_layer":
            raise ValueError('max_norm must be one number, unless clipping is "per_layer"')
        scalar = to_tensor(0.0, tf.float64)
        wide = mapped(lambda x: tf.cast(to_tensor(x, hint=tf.float64), tf.float64), max_norm)
        return matching(chosen.pack([scalar] * len(chosen.leaves)), wide, "the limits in max_norm")
    return [to_tensor(limit, hint=tf.float64) for limit in nest.flatten(max_norm)]


def check_options(clipping: Clipping, chunk_size: int | None) -> None:
    """Refuses a kind of clipping or a size of chunks that `clipped_gradient` does not take."""
    if clipping not in get_args(Clipping):
        raise ValueError(f"clipping must be one of {get_args(Clipping)}, not {clipping!r}")
    if chunk_size is not None and not (isinstance(chunk_size, numbers.Integral) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer, not {chunk_size!r}")


def _is_noisy(multiplier: float | Tensor | Variable | None) -> bool:
    if multiplier is None or isinstance(multiplier, Tensor | VariableBase):
        return multiplier is not None
    if not multiplier >= 0:
        raise ValueError(f"noise_multiplier must not be negative, but is {multiplier}")
    return bool(multiplier > 0)


def clipped_gradient(
    loss: Callable[[Any, Any], Any],
    params: ParameterNest,
    batch: TensorNest,
    max_norm: Nest[TensorLike],
    noise_multiplier: float | Tensor | Variable | None = None,
    generator: tf.random.Generator | SecureNoise | None = None,
    batch_size: TensorLike | None = None,
    *,
    has_aux: bool = False,
    mask: TensorLike | None = None,
    chunk_size: int | None = None,
    clipping: Clipping = "flat",
    across_ranks: bool = False,
) -> Any:
    """Computes the mean of the examples' clipped gradients, with noise if asked, as in DP-SGD.

    Whatever an example holds, it moves the sum by no more than `max_norm`, to rounding. One whose
    gradient is not finite adds nothing. If `loss` assigns a variable a value that depends on the
    example or its draws, as batch normalization does, the variable keeps its old value. Random
    state advances, and each example has draws of its own. With noise, `generator` seeds those
    draws, so they are as secret as it is. Noise is added once for the whole batch, even an empty
    one. `tf.privacy` samples the batches and gives the epsilon.

    Args:
        loss: `loss(params, example)` gives the scalar loss of one example, which has no batch axis.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        batch: A nest of arrays, whose first axes all run over the examples.
        max_norm: A gradient whose norm is larger is scaled down to this norm. Infinity clips
            nothing. For "per_layer" it may also be a nest like `params`, with a limit for each
            tensor. The limit of the whole is then the root of the sum of their squares.
        noise_multiplier: Normal noise of deviation `noise_multiplier * max_norm` is added to the
            sum. By default there is none.
        generator: What the noise is drawn from: a `tf.privacy.SecureNoise`, or a
            `tf.random.Generator`, whose draws anyone who knows its state can repeat.
        batch_size: What the sum is divided by, by default the number of examples. Under Poisson
            sampling that number is private, so pass the expected number.
        has_aux: Whether `loss` returns a pair: the loss, and a nest of other tensors. Those are
            neither clipped nor noised.
        mask: A boolean for each example. One that is false adds nothing, and is not counted.
            With noise, a mask needs `batch_size`.
        chunk_size: How many examples to take at a time, which bounds the memory. By default, all.
        clipping: "flat" limits the norm of all of an example's gradient. "per_layer" limits that
            of each of the n tensors in `params`, to `max_norm / sqrt(n)`. "automatic" multiplies
            every gradient by `max_norm / (norm + 0.01)`.
        across_ranks: Whether the ranks of an MPI job share the work. All must pass the same batch
            and settings, and all get the same result, whose noise is rank 0's.

    Returns:
        A nest like `params`. With `has_aux`, a pair of that and the examples' other results, which
        are stacked along a first axis, masked ones too.

    Examples:
        >>> w, x = tf.ones([2]), tf.constant([[4.0, 0.0], [0.0, 1.0]])
        >>> tf.func.clipped_gradient(lambda w, x: tf.reduce_sum(w * x), w, x, 2.0).numpy()
        array([1. , 0.5], dtype=float32)
    """
    check_options(clipping, chunk_size)
    noisy = _is_noisy(noise_multiplier)
    source = generator if noisy else None
    if noisy and source is None:
        raise ValueError("noise needs a generator, such as tf.privacy.SecureNoise()")
    if noisy and mask is not None and batch_size is None:
        raise ValueError("with a mask and noise, pass batch_size: the true count is private")
    params, batch = arrays_as_tensors((params, batch))
    chosen = Parameters(params)
    given_limits = _limits(max_norm, clipping, chosen)
    multiplier = to_tensor(0.0 if noise_multiplier is None else noise_multiplier, hint=tf.float64)
    divisor = None if batch_size is None else to_tensor(batch_size, hint=tf.float64)
    flags = None if mask is None else to_tensor(mask, tf.bool)
    shared = across_ranks and tf.distribute.size() > 1

    def staged() -> Any:
        limits = [_scalar(x, "max_norm", finite=clipping == "automatic") for x in given_limits]
        whole_limit = limits[0] if len(limits) == 1 else norm(tf.stack(limits), [0])
        if clipping == "per_layer" and len(limits) == 1:
            limits = [whole_limit / len(chosen.leaves) ** 0.5] * len(chosen.leaves)
        weights, scale = _weights(batch, flags, divisor)
        examples = batch
        if shared:  # Otherwise two might hold the same example, or clip less than the noise hides.
            _require_same_on_all_ranks((batch, weights), "one batch")
            _require_same_on_all_ranks((limits, multiplier), "one max_norm and noise_multiplier")
            examples, weights = tf.distribute.shard((batch, weights))
        sums = _Sums(_Gradient(loss, params, has_aux), clipping, limits)

        def summed() -> tuple[list[Tensor], TensorNest]:
            if chunk_size is None:
                return sums.at_once(examples, weights)
            return sums.in_chunks(examples, weights, int(chunk_size), chosen.leaves)

        if source is None:
            totals, aux = summed()
        else:
            rank = tf.distribute.rank() if shared else 0
            secretly = functools.partial(with_draws_from, source, rank=rank)
            totals, aux = through_components(secretly, summed)
        if shared:  # Before the noise: a part added after it would show in the low bits.
            totals, aux = tf.distribute.all_reduce(totals), mapped(_from_all_ranks, aux)
        if source is not None:
            ratio = _scalar(multiplier, "noise_multiplier")
            stddev = tf.math.multiply_no_nan(whole_limit, ratio) * scale
            totals = [with_noise(total, stddev, source) for total in totals]
            totals = tf.distribute.broadcast(totals) if shared else totals
        pairs = zip(totals, chosen.leaves, strict=True)
        gradient = chosen.pack([tf.cast(total, x.dtype) for total, x in pairs])
        return (gradient, aux) if has_aux else gradient

    return compiled(staged, [*nest.flatten(batch), flags])


def _weights(
    batch: TensorNest, mask: Tensor | None, divisor: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weight of each example in the mean, and that of one which is not masked."""
    counted = tf.ones([_counts(batch)[0]], tf.float64)
    if mask is not None:
        counted = tf.cast(_checked_mask(mask, counted), tf.float64)
    if divisor is None:
        divisor = tf.maximum(tf.reduce_sum(counted), 1)  # A batch that was sampled may be empty.
    scale = 1 / _scalar(divisor, "batch_size", positive=True)
    return counted * scale, scale
