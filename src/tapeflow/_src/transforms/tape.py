"""Reverse mode: GradientTape, over the native tape."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVarTuple

from tapeflow._src._native import (
    Tape,
    VariableBase,
    current_recorders,
    current_trace,
    set_recorders,
)
from tapeflow._src.deferred.closures import check_closures
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.dispatch.convert import is_wrapper, to_tensor, wrapped_source
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import read_if_variable
from tapeflow._src.ir.composites import entries_for, entries_in, entries_of, in_form_of
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.protocols import Recorder
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import ones_like, zeros_like
from tapeflow._src.ops.array.indexed_slices import sparse_if_possible
from tapeflow._src.ops.array.indexing import gather
from tapeflow._src.primitives.layout import broadcast
from tapeflow._src.primitives.ties import tie
from tapeflow._src.transforms.aliases import Source, Target, Watched
from tapeflow._src.transforms.explain import explain
from tapeflow._src.transforms.singular.recorders import examined_gradient
from tapeflow._src.util import nest

_TENSORS = (Tensor, VariableBase)
_FIRST = operator.itemgetter(0)
_Args = TypeVarTuple("_Args")
_Pack = Callable[[Sequence[Target | None]], Any]  # Puts gradients in the nest of their sources.


class UnconnectedGradients(enum.Enum):
    """What stands for the gradient in a source that the target does not depend on.

    `NONE` gives None, and `ZERO` gives zeros of the source's shape. The strings "none" and "zero"
    are accepted in their place.
    """

    NONE = "none"
    ZERO = "zero"


Unconnected = UnconnectedGradients | Literal["none", "zero"]


def wants_zeros(choice: Unconnected) -> bool:
    if choice is UnconnectedGradients.NONE:
        return False
    try:
        return UnconnectedGradients(choice) is UnconnectedGradients.ZERO
    except ValueError:
        raise ValueError(
            f"unconnected_gradients must be 'none' or 'zero', not {choice!r}"
        ) from None


def tensors_in(structure: Nest[Watched], what: str) -> tuple[Sequence[Source], _Pack]:
    """The leaves of a nest, and the function that puts others in their place."""
    # Walking a nest takes as long as a small gradient, so the common ones are not walked.
    if isinstance(structure, _TENSORS):
        return (structure,), _FIRST
    if (type(structure) is list or type(structure) is tuple) and all(
        map(isinstance, structure, itertools.repeat(_TENSORS))
    ):
        return structure, type(structure)  # type: ignore[return-value]
    given, spec = nest.split(structure)
    leaves: list[Any] = [wrapped_source(entries_of(x)) for x in given]
    for leaf in leaves:
        if not isinstance(leaf, _TENSORS):
            raise ValueError(f"{what} must be a tensor or a variable, not a {type(leaf).__name__}")
    return leaves, lambda found: spec.unflatten(map(in_form_of, given, found))


@op("value", "like", shape=lambda like: shape_rules.shape_of(like))
def conform(value: TensorLike, like: TensorLike) -> Tensor:
    """A tangent or cotangent that a user gave, in the dtype and shape of its tensor."""
    like = to_tensor(like)
    return broadcast(to_tensor(value, like.dtype), like.dims)


def sweep(
    tape: Tape,
    target: Nest[Target],
    sources: Sequence[Source],
    output_gradients: Nest[TensorLike | None],
    zeros: bool,
) -> Tangents:
    """Runs the backward pass, and returns the gradient in each source."""
    roots: list[Source]
    if type(target) is Tensor and output_gradients is None and target.dtype.differentiable:
        roots, seeds = [target], [ones_like(target)]
    else:
        roots, seeds = _seeded(target, output_gradients)
        check_closures(roots, sources)
    gradient = functools.partial(examined_gradient, tape) if tape.inquiries() else tape.gradient
    found = gradient(roots, seeds, sources)
    if type(None) not in map(type, found):
        return found
    unsure = any(g is None and tape.tracks(x) for x, g in zip(sources, found, strict=True))
    tied = tape.tied(roots, sources) if unsure else [False] * len(sources)
    return [
        missing_derivative(x, roots if is_tied else (), zeros) if g is None else g
        for x, g, is_tied in zip(sources, found, tied, strict=True)
    ]


def missing_derivative(like: Source, tied_to: Sequence[Source], zeros: bool) -> Tensor | None:
    """What a user gets for a derivative that came out as None.

    Zeros that are due to a tie are themselves connected to what was differentiated, so that their
    own derivatives are zeros too.
    """
    if tied_to:
        return tie(zeros_like(like), *map(read_if_variable, tied_to))
    return zeros_like(like) if zeros else None


def _seeded(
    target: Nest[Target], output_gradients: Nest[TensorLike | None]
) -> tuple[list[Source], list[Tensor]]:
    """The targets that have derivatives, and the cotangent that each starts with."""
    targets = nest.flatten(target)
    given = [None] * len(targets) if output_gradients is None else nest.flatten(output_gradients)
    if len(given) != len(targets):
        raise ValueError(f"there are {len(targets)} targets but {len(given)} output gradients")
    roots, seeds = [], []
    for y, seed in zip(map(wrapped_source, targets), given, strict=True):
        y, seed = entries_of(y), entries_for(y, seed)
        if is_wrapper(y):
            y = to_tensor(y)
        if type(y) is IndexedSlices:
            y, seed = y.values, None if seed is None else gather(conform(seed, y), y.indices)
        if not isinstance(y, _TENSORS):
            raise TypeError(f"a target must be a tensor or a variable, not {y!r}")
        if y.type.dtype.differentiable:
            roots.append(y)
            fits = isinstance(seed, Tensor) and seed.type is y.type and y.type.concrete
            if seed is None:
                seed = ones_like(y)
            elif not fits:
                seed = conform(seed, y)
            seeds.append(seed)
    return roots, seeds


class GradientTape:
    """Records the ops that run inside its `with` block, so that they can be differentiated.

    A tape follows what is computed from the tensors that it watches. Trainable variables are
    watched when they are read; for anything else call `watch`. Only float and complex values have
    gradients. For higher orders, take one tape's gradient inside the block of another.

    Args:
        persistent: Whether the tape can give more than one gradient or Jacobian. Otherwise the
            first one frees what was recorded.
        watch_accessed_variables: Whether trainable variables are watched without being asked.

    Examples:
        >>> x = tf.Variable(3.0)
        >>> with tf.GradientTape() as outer:
        ...     with tf.GradientTape() as inner:
        ...         y = x**3
        ...     slope = inner.gradient(y, x)
        >>> float(slope), float(outer.gradient(slope, x))
        (27.0, 18.0)
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._tape = Tape(watch_accessed_variables)
        self._persistent = persistent
        self._spent = False

    def __enter__(self) -> GradientTape:
        recorders = current_recorders()
        if self._tape in recorders:
            raise ValueError("this tape is already recording")
        if self._spent:
            self.reset()
        set_recorders((*recorders, self._tape))
        return self

    def __exit__(self, *_: object) -> None:
        set_recorders(self._other_recorders())

    def _other_recorders(self) -> tuple[Recorder, ...]:
        recorders = current_recorders()
        if recorders and recorders[-1] is self._tape:
            return recorders[:-1]
        return tuple(r for r in recorders if r is not self._tape)

    def watch(self, tensor: Nest[Watched]) -> None:
        """Records what is computed from `tensor` from now on.

        Args:
            tensor: A tensor or variable, or a nest of them.
        """
        for leaf in tensors_in(tensor, "what a tape watches")[0]:
            self._tape.watch(leaf)

    def watched_variables(self) -> tuple[VariableBase, ...]:
        """Lists the variables that the tape has watched.

        Returns:
            A tuple of variables, in order of creation.
        """
        return tuple(sorted(self._tape.variables(), key=operator.attrgetter("serial")))

    @contextlib.contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Hides the ops of a `with` block from this tape. Other tapes still see them.

        Returns:
            A context manager.

        Raises:
            RuntimeError: If the tape is not recording.
        """
        if self._tape not in current_recorders():
            raise RuntimeError("a tape that is not recording cannot stop")
        with recording(self._other_recorders()):
            yield

    def reset(self) -> None:
        """Forgets everything that was recorded and watched."""
        self._tape.reset()
        self._spent = False

    def _answer(self, function: Callable[[*_Args], Any], *args: *_Args) -> Any:
        """Runs a query. The tape is only used up by one that succeeds."""
        if self._spent:
            raise RuntimeError("a tape that is not persistent can give one gradient or Jacobian")
        if self._persistent:
            return function(*args)
        before = current_recorders()
        if self._tape in before:
            set_recorders(self._other_recorders())
        try:
            result = function(*args)
        except BaseException:
            set_recorders(before)
            raise
        # What `explain` needs outlives the query, but only if there may be something to explain.
        self._kept_outline = function is not sweep or type(None) in map(type, result)
        self._tape.release(self._kept_outline)
        self._spent = True
        return result

    def gradient(
        self,
        target: Nest[Target],
        sources: Nest[Watched],
        output_gradients: Nest[TensorLike | None] = None,
        unconnected_gradients: Unconnected = UnconnectedGradients.NONE,
    ) -> Any:
        """Computes the gradient of the sum of all elements of `target` in each source.

        If a gradient is None and should not be, `explain` says why.

        Args:
            target: A tensor, or a nest of them, to differentiate.
            sources: A watched tensor or variable, or a nest of them.
            output_gradients: The cotangent of each target, which weights its elements in the sum.
                None stands for ones.
            unconnected_gradients: What to give for a source that the target does not depend on:
                None for "none", or zeros for "zero".

        Returns:
            A nest like `sources`. Each gradient has the shape and dtype of its source, and may be
            an IndexedSlices if the source was only read by `gather`. That of a sparse or ragged
            source has the source's structure.

        Raises:
            RuntimeError: If the tape is not persistent and has already answered.
        """
        leaves, pack = tensors_in(sources, "a source")
        zeros = wants_zeros(unconnected_gradients)
        found = self._answer(sweep, self._tape, target, leaves, output_gradients, zeros)
        return pack(list(map(sparse_if_possible, found)) if current_trace() else found)

    def explain(self, target: Source, source: Source) -> str:
        """Says why the gradient of one tensor in another is None, before or after asking for it.

        Args:
            target: The tensor that is differentiated.
            source: The tensor or variable whose gradient is missing.

        Returns:
            A sentence, which names the op that cuts the path if one does.

        Examples:
            >>> x = tf.constant(2.0)
            >>> with tf.GradientTape() as tape:
            ...     y = x * x
            >>> tape.explain(y, x).split(":")[0]
            'the source is not watched'
        """
        if not isinstance(target, _TENSORS) or not isinstance(source, _TENSORS):
            raise TypeError("explain takes one target and one source, each a tensor or a variable")
        if self._spent and not self._kept_outline:
            return "the tape has been used up by a gradient, in which nothing was None"
        return explain(self._tape, target, source)

    def _backward(
        self, target: Target, sources: Nest[Watched], unconnected_gradients: Unconnected
    ) -> Callable[[Tensor], Any]:
        leaves, pack = tensors_in(entries_in(sources), "a source")
        zeros = wants_zeros(unconnected_gradients)

        def backward(seed: Tensor) -> Any:
            found = sweep(self._tape, target, leaves, seed, zeros)
            return pack([None if g is None else to_tensor(g) for g in found])

        return backward

    def jacobian(
        self,
        target: Target,
        sources: Nest[Watched],
        unconnected_gradients: Unconnected = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Any:
        """Computes the derivative of every element of `target` in every element of each source.

        The Jacobian of a complex target in a real source is complex, where TensorFlow gives its
        real part. In a complex source it is the conjugate of the derivative, as gradients are, and
        a target that is not holomorphic is an error.

        Args:
            target: One tensor.
            sources: A watched tensor or variable, or a nest of them.
            unconnected_gradients: What to give for a source that the target does not depend on:
                None for "none", or zeros for "zero".
            parallel_iterations: The most rows to compute at once. By default, as many as fit in
                about 1 GiB of intermediate values.
            experimental_use_pfor: Whether to vectorize the rows. If false, they run in a loop.

        Returns:
            A nest like `sources`, with Jacobians of shape `target.shape + source.shape`.

        Examples:
            >>> x = tf.Variable([1.0, 2.0])
            >>> with tf.GradientTape() as tape:
            ...     y = x * x
            >>> tape.jacobian(y, x).numpy().tolist()
            [[2.0, 0.0], [0.0, 4.0]]
        """
        from tapeflow._src.transforms import jacobians  # It brings loops, which are slow to import.

        backward = self._backward(target, sources, unconnected_gradients)
        how = experimental_use_pfor, parallel_iterations
        return self._answer(jacobians.jacobian, backward, _single(target), *how)

    def batch_jacobian(
        self,
        target: Target,
        source: Source,
        unconnected_gradients: Unconnected = UnconnectedGradients.NONE,
        parallel_iterations: int | None = None,
        experimental_use_pfor: bool = True,
    ) -> Tensor:
        """Computes the Jacobian of each `target[i]` in `source[i]`.

        No example of the target may depend on another example of the source. That is not checked:
        the derivatives across examples would be added in.

        Args:
            target: A tensor of shape `[batch, ...]`.
            source: A watched tensor or variable with the same first size.
            unconnected_gradients: "none" or "zero". As in TensorFlow, an unconnected source gives
                zeros under either.
            parallel_iterations: The most rows to compute at once. By default, as many as fit in
                about 1 GiB of intermediate values.
            experimental_use_pfor: Whether to vectorize the rows. If false, they run in a loop.

        Returns:
            A tensor of shape `target.shape + source.shape[1:]`.
        """
        from tapeflow._src.transforms import jacobians

        wants_zeros(unconnected_gradients)
        backward = self._backward(target, source, UnconnectedGradients.ZERO)
        how = experimental_use_pfor, parallel_iterations
        return self._answer(
            jacobians.batch_jacobian, backward, _single(target), _single(source), *how
        )


def _single(given: Target) -> Tensor:
    value = wrapped_source(entries_of(given))
    if not isinstance(value, Tensor | VariableBase | IndexedSlices):
        raise TypeError(f"a Jacobian needs one tensor here, not a {type(value).__name__}")
    return to_tensor(value)
