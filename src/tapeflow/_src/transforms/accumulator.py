"""Forward mode: ForwardAccumulator."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from tapeflow._src._native import Executable, current_recorders, current_trace, set_recorders
from tapeflow._src.autodiff.dependence import links_of
from tapeflow._src.autodiff.jvp import forward_executable
from tapeflow._src.deferred.closures import check_closures
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.ir.composites import CompositeTensor, entries_for, in_form_of
from tapeflow._src.ir.graph import Origin, Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.primitive import given
from tapeflow._src.ir.protocols import Recorder
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.aliases import Source, Target, Watched
from tapeflow._src.transforms.probes import Backward
from tapeflow._src.transforms.rule_derivatives import transpose_eagerly
from tapeflow._src.transforms.singular.recorders import Trail
from tapeflow._src.transforms.tape import (
    Unconnected,
    UnconnectedGradients,
    conform,
    missing_derivative,
    tensors_in,
    wants_zeros,
)
from tapeflow._src.util import nest

_SERIAL = operator.attrgetter("serial")


def _with_effects(derivative: Executable, *arguments: Tensor) -> Sequence[Tensor]:
    """Calls a derivative with its checks, even while a trace repeats a node that has no effects."""
    trace = current_trace()
    if trace is None or not trace.pure:
        return derivative(*arguments)
    trace.pure = False
    try:
        return derivative(*arguments)
    finally:
        trace.pure = True


class TangentRecorder(Trail):
    """The recorder behind an accumulator. It keeps a tangent for as long as its tensor lives."""

    def __init__(self) -> None:
        super().__init__()
        # None is for a tensor that is only tied to the primals: see primitives/ties.py.
        self.by_serial: dict[int, Tensor | None] = {}
        self._watchers: dict[int, weakref.ref[Tensor]] = {}

    def add(self, primal: Source, tangent: Tensor | None) -> None:
        serial, tangents, watchers = primal.serial, self.by_serial, self._watchers
        tangents[serial] = tangent
        if type(primal) is Tensor:
            watchers[serial] = weakref.ref(
                primal, lambda _: (tangents.pop(serial), watchers.pop(serial, None))
            )

    def __del__(self) -> None:
        # The callbacks form a cycle with the tangents, which would wait for the garbage collector.
        self._watchers.clear()

    def of(self, x: Source) -> Tensor | None:
        """The tangent of `x`, or None."""
        tangent = self.by_serial.get(x.serial)
        if tangent is None or tangent.type is x.type or tangent.type.concrete:
            return tangent
        return with_shape(tangent, x.type.dims)  # `set_shape` may have told more of `x` since.

    def knows(self, x: Source) -> bool:
        """Whether `x` is connected to the primals."""
        return x.serial in self.by_serial

    def watches(self, inputs: Sequence[Source]) -> bool:
        return not self.by_serial.keys().isdisjoint(map(_SERIAL, inputs))

    def record(
        self,
        executable: Executable,
        inputs: Sequence[Source],
        outputs: Sequence[Tensor],
        origin: Origin | None,
    ) -> None:
        recorders = self._hide()
        try:
            tangents = list(map(self.of, inputs))
            present = tuple([t is not None for t in tangents])
            derived, picks, targets = forward_executable(executable, present)
            # `picks` chooses among these, and never a tangent that is None.
            values: tuple[Any, ...] = (*inputs, *outputs, *tangents)
            arguments = [values[i] for i in picks]
            call = _with_effects if targets and derived.graph.effectful else operator.call
            results = call(derived, *arguments) if targets else ()
        finally:
            set_recorders(recorders)
        for target, tangent in zip(targets, results, strict=True):
            self.add(outputs[target], tangent)
        if results and type(results[0]) is Tensor:
            self.note(derived, arguments, results)
        if len(targets) < len(outputs):
            self._follow_ties(executable, inputs, outputs)

    def _follow_ties(
        self, executable: Executable, inputs: Sequence[Source], outputs: Sequence[Tensor]
    ) -> None:
        """Notes the outputs that have no tangent, but are connected to the primals all the same."""
        depends, tied = links_of(executable)
        known = {i: self.by_serial[x.serial] for i, x in enumerate(inputs) if self.knows(x)}
        for k, y in enumerate(outputs):
            row = k * len(inputs)
            if not self.knows(y) and any(
                (tied and tied[row + i]) or (tangent is None and depends[row + i])
                for i, tangent in known.items()
            ):
                self.add(y, None)

    def record_rule(
        self, backward: Backward, inputs: Sequence[Source], outputs: Sequence[Tensor]
    ) -> None:
        recorders = self._hide()
        try:
            tangents = list(map(self.of, inputs))
            moving = bool(given(tangents))
            found = (
                transpose_eagerly(backward, outputs, tangents) if moving else [None] * len(outputs)
            )
        finally:
            set_recorders(recorders)
        for output, tangent in zip(outputs, found, strict=True):
            if tangent is not None or (not moving and output.dtype.differentiable):
                self.add(output, tangent)

    def _hide(self) -> tuple[Recorder, ...]:
        """Leaves only the recorders outside this one, or it would differentiate its own work.

        Returns those to put back. A context manager would cost more than a small op.
        """
        recorders = current_recorders()
        set_recorders(recorders[: recorders.index(self)])
        return recorders


class ForwardAccumulator:
    """Computes Jacobian-vector products in forward mode, beside each op in its `with` block.

    One pass gives the derivative of every result along one direction, and keeps nothing for
    later. Accumulators and tapes nest in any order: an accumulator around a tape's gradient gives
    a Hessian-vector product.

    Args:
        primals: A tensor or variable, or a nest of them. Each may appear only once.
        tangents: The direction: a value for each primal, which is converted to its dtype and
            broadcast to its shape.

    Examples:
        >>> x = tf.constant([1.0, 2.0])
        >>> with tf.autodiff.ForwardAccumulator(x, tf.constant([1.0, 0.5])) as accumulator:
        ...     y = x * x
        >>> accumulator.jvp(y).numpy().tolist()
        [2.0, 2.0]
    """

    def __init__(
        self, primals: Nest[Watched], tangents: Nest[TensorLike | CompositeTensor]
    ) -> None:
        self._tangents = TangentRecorder()
        leaves, directions = tensors_in(primals, "a primal")[0], nest.flatten(tangents)
        if len(leaves) != len(directions):
            raise ValueError(f"there are {len(leaves)} primals but {len(directions)} tangents")
        # A callback could read these, if they are used in a trace.
        self._outside = leaves if current_trace() else ()
        if not all(map(isinstance, directions, itertools.repeat(Tensor))):
            directions = list(map(entries_for, nest.flatten(primals), directions))
        for primal, tangent in zip(leaves, directions, strict=True):
            if primal.serial in self._tangents.by_serial:
                raise ValueError("a tensor was given as a primal more than once")
            fits = (
                isinstance(tangent, Tensor) and tangent.type is primal.type and primal.type.concrete
            )
            if primal.type.dtype.differentiable:
                self._tangents.add(primal, tangent if fits else conform(tangent, primal))

    def __enter__(self) -> ForwardAccumulator:
        if self._tangents in current_recorders():
            raise ValueError("this accumulator is already recording")
        set_recorders((*current_recorders(), self._tangents))
        return self

    def __exit__(self, *_: object) -> None:
        set_recorders(tuple(r for r in current_recorders() if r is not self._tangents))
        self._tangents.forget()

    def jvp(
        self, primals: Nest[Target], unconnected_gradients: Unconnected = UnconnectedGradients.NONE
    ) -> Any:
        """Returns the derivatives of tensors along this accumulator's tangents.

        It may be called inside the `with` block or after it, any number of times.

        Args:
            primals: A tensor that was computed in the block, or a nest of them.
            unconnected_gradients: What to give for a tensor that does not depend on the
                accumulator's primals: None for "none", or zeros for "zero".

        Returns:
            A nest like `primals`, in which each derivative has the shape of its tensor.
        """
        zeros = wants_zeros(unconnected_gradients)

        def tangent(x: Target) -> Target | None:
            if isinstance(x, CompositeTensor):
                return in_form_of(x, tangent(x._entries))
            if isinstance(x, IndexedSlices):
                rows = tangent(x.values)
                return None if rows is None else IndexedSlices(rows, x.indices, x.dense_shape)
            tensors_in(x, "what a jvp is asked of")
            if type(x) is Symbol:
                check_closures([x], self._outside)
            found = self._tangents.of(x)
            if found is not None:
                self._tangents.report(found)
                return found
            return missing_derivative(x, [x] if self._tangents.knows(x) else (), zeros)

        if isinstance(primals, Tensor):
            return tangent(primals)
        return nest.map_structure(tangent, primals)
