"""Forward mode: ForwardAccumulator."""

import weakref
from collections.abc import Sequence
from typing import Any

from tapeflow._native import Routine, current_recorders, set_recorders
from tapeflow.core import nest
from tapeflow.core.frame import recording
from tapeflow.core.slices import IndexedSlices
from tapeflow.core.tensor import Tensor
from tapeflow.derive.forward import forward_routine
from tapeflow.ops.creation import zeros_like
from tapeflow.transforms.rules import Backward, transposed
from tapeflow.transforms.tape import UnconnectedGradients, conform, tensors_in, wants_zeros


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

    def watches(self, inputs: Sequence[Any]) -> bool:
        return any(x.serial in self.by_serial for x in inputs)

    def record(self, routine: Routine, inputs: Any, outputs: Any, origin: Any) -> None:
        tangents: list[Any] = [self.by_serial.get(x.serial) for x in inputs]
        derived, picks, targets = forward_routine(routine, tuple(t is not None for t in tangents))
        if not targets:
            return
        values = (*inputs, *outputs, *tangents)
        with self._unseen():
            results = derived(*[values[i] for i in picks])
        for target, tangent in zip(targets, results, strict=True):
            self.add(outputs[target], tangent)

    def record_rule(self, backward: Backward, inputs: Any, outputs: Any) -> None:
        with self._unseen():
            found = transposed(backward, outputs, [self.by_serial.get(x.serial) for x in inputs])
        for output, tangent in zip(outputs, found, strict=True):
            if tangent is not None:
                self.add(output, tangent)

    def _unseen(self) -> Any:
        """Only recorders outside this one see its work, or it would differentiate itself."""
        recorders = current_recorders()
        return recording(recorders[: recorders.index(self)])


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
            found = self._tangents.by_serial.get(x.serial)
            return zeros_like(x) if found is None and zeros else found

        return nest.map_structure(tangent, primals)
