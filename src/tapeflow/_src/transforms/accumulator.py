"""Forward mode: ForwardAccumulator."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from tapeflow._src._native import Executable, current_recorders, set_recorders
from tapeflow._src.autodiff.jvp import forward_executable
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import zeros_like
from tapeflow._src.transforms.rules import Backward, transposed
from tapeflow._src.transforms.tape import UnconnectedGradients, conform, tensors_in, wants_zeros
from tapeflow._src.util import nest

_SERIAL = operator.attrgetter("serial")


class _Tangents:
    """The recorder behind an accumulator. It keeps a tangent for as long as its tensor lives."""

    def __init__(self) -> None:
        self.by_serial: dict[int, Tensor] = {}
        self._watchers: dict[int, Any] = {}

    def add(self, primal: Any, tangent: Tensor) -> None:
        serial, tangents, watchers = primal.serial, self.by_serial, self._watchers
        tangents[serial] = tangent
        if type(primal) is Tensor:
            watchers[serial] = weakref.ref(
                primal, lambda _: (tangents.pop(serial), watchers.pop(serial))
            )

    def __del__(self) -> None:
        self._watchers.clear()  # They refer to the tangents, which would wait for the collector.

    def of(self, x: Any) -> Any:
        """The tangent of `x`, or None."""
        tangent = self.by_serial.get(x.serial)
        if tangent is None or tangent.type is x.type or tangent.type.concrete:
            return tangent
        return with_shape(tangent, x.type.dims)  # `set_shape` may have told more of `x` since.

    def watches(self, inputs: Sequence[Any]) -> bool:
        return not self.by_serial.keys().isdisjoint(map(_SERIAL, inputs))

    def record(self, executable: Executable, inputs: Any, outputs: Any, origin: Any) -> None:
        recorders = self._hide()
        try:
            tangents = list(map(self.of, inputs))
            present = tuple([t is not None for t in tangents])
            derived, picks, targets = forward_executable(executable, present)
            values = (*inputs, *outputs, *tangents)
            results = derived(*[values[i] for i in picks]) if targets else ()
        finally:
            set_recorders(recorders)
        for target, tangent in zip(targets, results, strict=True):
            self.add(outputs[target], tangent)

    def record_rule(self, backward: Backward, inputs: Any, outputs: Any) -> None:
        recorders = self._hide()
        try:
            found = transposed(backward, outputs, list(map(self.of, inputs)))
        finally:
            set_recorders(recorders)
        for output, tangent in zip(outputs, found, strict=True):
            if tangent is not None:
                self.add(output, tangent)

    def _hide(self) -> tuple[Any, ...]:
        """Leaves only the recorders outside this one, or it would differentiate its own work.

        Returns those to put back. A context manager would cost more than a small op.
        """
        recorders = current_recorders()
        set_recorders(recorders[: recorders.index(self)])
        return recorders


class ForwardAccumulator:
    """Computes, beside each op in its `with` block, the derivative along `tangents`."""

    def __init__(self, primals: Any, tangents: Any) -> None:
        self._tangents = _Tangents()
        leaves, directions = tensors_in(primals, "a primal")[0], nest.flatten(tangents)
        if len(leaves) != len(directions):
            raise ValueError(f"there are {len(leaves)} primals but {len(directions)} tangents")
        for primal, tangent in zip(leaves, directions, strict=True):
            if primal.serial in self._tangents.by_serial:
                raise ValueError("a tensor was given as a primal more than once")
            fits = (
                isinstance(tangent, Tensor) and tangent.type is primal.type and primal.type.concrete
            )
            if primal.type.dtype.differentiable:
                self._tangents.add(primal, tangent if fits else conform(tangent, primal))

    def __enter__(self) -> "ForwardAccumulator":
        if self._tangents in current_recorders():
            raise ValueError("this accumulator is already recording")
        set_recorders((*current_recorders(), self._tangents))
        return self

    def __exit__(self, *_: object) -> None:
        set_recorders(tuple(r for r in current_recorders() if r is not self._tangents))

    def jvp(self, primals: Any, unconnected_gradients: Any = UnconnectedGradients.NONE) -> Any:
        """Returns the derivative of each tensor in a nest, or None where it has none."""
        zeros = wants_zeros(unconnected_gradients)

        def tangent(x: Any) -> Any:
            if isinstance(x, IndexedSlices):
                rows = tangent(x.values)
                return None if rows is None else IndexedSlices(rows, x.indices, x.dense_shape)
            tensors_in(x, "what a jvp is asked of")
            found = self._tangents.of(x)
            return zeros_like(x) if found is None and zeros else found

        if isinstance(primals, Tensor):
            return tangent(primals)
        return nest.map_structure(tangent, primals)
