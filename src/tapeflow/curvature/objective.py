"""What a curvature matrix is the curvature of."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tapeflow._src._native import current_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError
from tapeflow.curvature.batch_mean import RANDOM_LOSS
from tapeflow.curvature.batches import Batches
from tapeflow.curvature.errors import warn
from tapeflow.curvature.host import is_watched
from tapeflow.curvature.staging import Model, refuse_randomness, with_control_flow
from tapeflow.func.parameters import Parameters, arrays_as_tensors


class Objective(NamedTuple):
    """The mean of a loss over some data."""

    loss: Model  # Of the parameters and a batch.
    params: ParameterNest
    batches: Batches
    model: Model | None  # If the loss is known to be one of a model's outputs.

    @classmethod
    def of(
        cls,
        loss: Model,
        params: ParameterNest,
        batches: Iterable[TensorNest],
        model: Model | None = None,
    ) -> Objective:
        """Checks a user's arguments. With a model, `loss` takes its outputs."""
        given = with_control_flow(loss)
        # The user's own tensors are kept, so that a tape which is opened later can watch them.
        params, data = arrays_as_tensors(params), Batches(batches)
        if model is None:
            objective = cls(given, params, data, None)
        else:
            outputs = with_control_flow(model)
            objective = cls(lambda p, x: given(outputs(p, x), x), params, data, outputs)
        objective.check(arrays_as_tensors(next(iter(data))))
        return objective

    def check(self, batch: TensorNest) -> None:
        def value() -> Tensor:
            result = self.loss(Parameters(self.params).value, batch)
            if not isinstance(result, Tensor) or result.dims != ():
                raise ValueError("the loss must return one scalar, the mean over its batch")
            return result

        refuse_randomness(value, RANDOM_LOSS)


def require_eager(what: str, params: ParameterNest) -> None:
    """For a result that is computed at once: refuses a trace, and warns under a tape."""
    if current_trace():
        raise OperatorNotAllowedInGraphError(
            f"{what} passes over the data at once, so it cannot be traced or vectorized; call it "
            "outside the traced function"
        )
    if is_watched(Parameters(params).leaves):
        warn(
            f"{what} has no derivative in the parameters, so any derivative taken through it "
            "leaves this term out; call it outside the tape"
        )
