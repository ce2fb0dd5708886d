"""The diagonal of a Gauss-Newton matrix, at a backward pass for each output of the model."""

from __future__ import annotations

from collections.abc import Sequence

import tapeflow as tf
from tapeflow import func
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.util.errors import OpError
from tapeflow.curvature.batches import unpack
from tapeflow.curvature.gradients import Gradients
from tapeflow.curvature.memory import Budget
from tapeflow.curvature.network import Network
from tapeflow.curvature.objective import Objective
from tapeflow.curvature.roots import OutputLoss
from tapeflow.curvature.staging import Model
from tapeflow.curvature.sweeps import (
    COUPLED_MODEL,
    NotSeparableError,
    Statistic,
    Sweep,
    columns_at_once,
    sum_over_columns,
    unit_cotangents,
)

_JOB = "GaussNewton.diagonal"


def separable_network(model: Model, objective: Objective) -> Network:
    """The network of a model, which must treat each example by itself."""
    try:
        network = Network(model, objective.params, objective.batches.signatures)
        separates = network.separates(objective.batches)
    except (OpError, TypeError, ValueError, IndexError, AssertionError) as error:
        # The model is known to run on its whole batches.
        raise NotSeparableError(f"the model cannot be taken example by example: {error}") from error
    if not separates:
        raise NotSeparableError(COUPLED_MODEL)
    return network


class Diagonals:
    """The ways to the diagonal, with their programs."""

    def __init__(self, model: Model, loss: Model, objective: Objective, budget: Budget) -> None:
        self._network = network = separable_network(model, objective)
        self._loss, self._batches, self._budget = loss, objective.batches, budget
        self.outputs = max(network.outputs(x).size for x in self._batches.signatures)
        like = [TensorType(network.dtype, (sum(x.size for x in network.parts.types),))]
        self._squares = Statistic(like, self._summed_squares, forms_gradients=True)
        self._sweeps = {f: Sweep(network, loss, f, 1, budget) for f in ("exact", "sampled")}

    def _summed_squares(
        self, gradients: Gradients, weights: Tensor, _: Sequence[Tensor]
    ) -> list[Tensor]:
        weights /= size_constant(self._batches.examples, weights.dtype)
        return [self._network.parts.vector(gradients.products(gradients, weights))]

    def compute(self, progress: bool, seed: int | None = None) -> Tensor:
        """The diagonal, or with a seed an estimate from one random cotangent for each example."""
        sweep = self._sweeps["exact" if seed is None else "sampled"]
        return sweep.run(_JOB, self._squares, self._batches, seed or 0, progress)[0]

    def of_batch(self, batch: TensorNest) -> Tensor:
        """One batch's diagonal, in ops that have derivatives.

        The root of a singular Hessian has none, so this takes a second pass for each output.
        """
        network, (signature, tensors) = self._network, unpack(batch)
        rows, outputs, pull_back = network.linearize(signature, tensors)
        loss = OutputLoss(self._loss, outputs, batch)

        def step(numbers: Tensor) -> list[Tensor]:
            units = unit_cotangents(numbers, rows)
            curved = func.vmap(lambda unit: loss.curve(rows, unit))(units)
            weights = tf.ones(units.dims[:2], rows.dtype) / size_constant(rows.dims[0], rows.dtype)
            return [network.parts.vector(pull_back(units).products(pull_back(curved), weights))]

        forward, each = network.bytes_needed(signature, forms_gradients=True)
        kept = 3 * self._squares.like[0].bytes
        chunk = columns_at_once(self._budget, _JOB, (forward, 2 * each), kept, outputs.size)
        return sum_over_columns(step, outputs.size, chunk)[0]


def fisher_diagonal(network: Network, batch: TensorNest) -> Tensor:
    """The mean of a batch's squared gradients, for the network of a loss."""
    rows, _, pull_back = network.linearize(*unpack(batch))
    gradients = pull_back(tf.ones_like(rows)[None])
    weights = tf.ones([1, rows.dims[0]], rows.dtype) / size_constant(rows.dims[0], rows.dtype)
    return network.parts.vector(gradients.products(gradients, weights))
