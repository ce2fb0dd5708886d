"""The Laplace approximation: a Gaussian posterior around trained parameters."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.optimize

import tapeflow as tf
from tapeflow import distribute
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.state.nests import TensorNest
from tapeflow.curvature.batch_mean import RANDOM_LOSS
from tapeflow.curvature.batches import Batches, Signature
from tapeflow.curvature.coordinates import flat, unflat
from tapeflow.curvature.gradients import Gradients
from tapeflow.curvature.kfac import KFAC, require_integer
from tapeflow.curvature.network import Network
from tapeflow.curvature.objective import require_eager
from tapeflow.curvature.operator import Operator
from tapeflow.curvature.passes import Term, for_each_signature
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.staging import Model, trace_read_only, with_control_flow
from tapeflow.curvature.sweeps import COUPLED_MODEL, columns_at_once, output_norms, sum_over_data
from tapeflow.func.parameters import Parameters


class _Factored:
    """The eigenbasis that K-FAC has now."""

    def __init__(self, matrix: KFAC) -> None:
        self._rotations, self._matrix = matrix._rotations, matrix._decomposed()
        self.values, self.parts = self._matrix.values, matrix._network.parts
        self.bases, self.bytes_per_gradient = self._matrix.bases, 0

    def whiten(self, rows: Tensor, damping: Tensor) -> Tensor:
        return self._rotations.power(self._matrix, rows, damping, -0.5)

    def squared_norms(
        self, network: Network, gradients: Gradients, scales: Sequence[Tensor]
    ) -> Tensor:
        return gradients.squared_norms(scales, self.bases)


class _Dense:
    """The eigenbasis of a whole matrix."""

    def __init__(self, matrix: Operator) -> None:
        size = matrix.shape[0]
        advice = "use KFAC, which never forms the matrix"
        matrix._budget.require("Laplace", 4 * size * size * matrix.dtype.size, advice)
        values, self._vectors = tf.linalg.eigh(matrix.dense())
        noise = 8 * matrix._precision * tf.reduce_max(tf.abs(values))
        self.values, self.parts = [tf.where(tf.abs(values) <= noise, 0, values)], None
        self.bytes_per_gradient = 3 * size * matrix.dtype.size

    def whiten(self, rows: Tensor, damping: Tensor) -> Tensor:
        scaled = rows @ self._vectors * tf.math.rsqrt(self.values[0] + damping)
        return tf.matmul(scaled, self._vectors, transpose_b=True)

    def squared_norms(
        self, network: Network, gradients: Gradients, scales: Sequence[Tensor]
    ) -> Tensor:
        formed = gradients.formed()
        rows = network.parts.join(
            [tf.reshape(x, [x.dims[0] * x.dims[1], *x.dims[2:]]) for x in formed]
        )
        norms = tf.reduce_sum(tf.square(rows @ self._vectors) * scales[0], 1)
        return tf.reshape(norms, formed[0].dims[:2])


class Laplace:
    """The Gaussian posterior that a curvature matrix gives around trained parameters.

    The matrix's loss must be the mean negative log-likelihood, without any weight decay. The prior
    is a Gaussian around zero. For n examples, the posterior's precision is
    `n * matrix + prior_precision * I`, and its mean is the parameters, which must not change while
    this object is in use. Passes over data show progress, and MPI ranks divide them.

    Args:
        matrix: The curvature. `KFAC` and `EKFAC` suit any size, and `KFAC(max_factor=0)` is the
            diagonal approximation. Any other operator is formed whole.
        prior_precision: One over the prior's variance. It is also an attribute, which may be set.
        model: `model(params, batch)` gives the outputs that `variances` is for. By default it is
            the matrix's model, which `Hessian` and `EmpiricalFisher` lack.

    Examples:
        >>> x = tf.ones([3, 1])
        >>> kfac = tf.curvature.KFAC(
        ...     lambda w, x: x @ w, lambda y, x: tf.reduce_mean(y * y) / 2, tf.zeros([1, 1]), [x]
        ... )
        >>> tf.curvature.Laplace(kfac, prior_precision=1.0).variances([x[:1]]).numpy()
        array([[0.25]], dtype=float32)
    """

    def __init__(
        self, matrix: Operator, prior_precision: float = 1.0, model: Model | None = None
    ) -> None:
        if not isinstance(matrix, Operator):
            raise TypeError(f"matrix must be a curvature operator, not a {type(matrix).__name__}")
        self._matrix, self._objective = matrix, matrix._objective
        self._model = self._objective.model if model is None else with_control_flow(model)
        self._examples, self.prior_precision = self._objective.batches.examples, prior_precision
        require_eager("Laplace", self._objective.params)
        with eagerly():
            self._least = 0.0  # Of the eigenvalues of n times the matrix, once they are known.
            self._prior(None)
            self._basis = _Factored(matrix) if isinstance(matrix, KFAC) else _Dense(matrix)
            self._least = self._examples * min(float(tf.reduce_min(x)) for x in self._basis.values)
            self._mean = flat(Parameters(self._objective.params).leaves)
            self._squared_length = tf.reduce_sum(tf.square(tf.cast(self._mean, tf.float64)))
            self._total_loss = self._summed_loss()

    def _summed_loss(self) -> Tensor:
        loss, params, batches, _ = self._objective

        def term(
            signature: Signature, batch: Sequence[Tensor], _: Sequence[Tensor]
        ) -> list[Tensor]:
            mean = trace_read_only(lambda: loss(params, signature.pack(batch)), [], RANDOM_LOSS)()
            return [tf.cast(mean, tf.float64) * size_constant(signature.count, tf.float64)]

        like, progress = [TensorType(tf.float64, ())], self._matrix._progress
        return sum_over_data(Term(term), like, [], batches, "Laplace", progress)[0]

    def _prior(self, given: TensorLike | None) -> Tensor:
        """The prior's precision in float64, which must make the posterior's positive definite."""
        given = self.prior_precision if given is None else given
        prior = tf.constant(float(given), tf.float64) if isinstance(given, numbers.Real) else given
        prior = tf.cast(prior, tf.float64)
        value = static_value(prior)
        if prior.dims != () or (value is not None and not 0 < value < math.inf):
            raise ValueError(f"prior_precision must be a positive scalar, not {given}")
        if value is not None and value + self._least <= 0:
            raise ValueError(
                f"the matrix has a negative eigenvalue, so prior_precision must be above "
                f"{-self._least:.3g}; a Gauss-Newton matrix of a convex loss has none"
            )
        return prior

    def _require_same_parameters(self) -> None:
        if not np.array_equal(flat(Parameters(self._objective.params).leaves), self._mean):
            raise ValueError(
                "the parameters have changed since this Laplace was made; make it anew"
            )

    def log_marginal_likelihood(self, prior_precision: TensorLike | None = None) -> Tensor:
        """Approximates the log-probability of the training data under the prior.

        It leaves out whatever constants the loss does, and has a derivative in `prior_precision`.

        Args:
            prior_precision: A scalar to use in place of the attribute.

        Returns:
            A float64 scalar, since its terms are large and cancel.
        """
        prior = self._prior(prior_precision)
        ratios = (tf.cast(x, tf.float64) * self._examples / prior for x in self._basis.values)
        log_volume = tf.add_n([tf.reduce_sum(tf.math.log1p(x)) for x in ratios])
        return -self._total_loss - (prior * self._squared_length + log_volume) / 2

    def tune_prior(self) -> float:
        """Sets `prior_precision` to the value with the highest marginal likelihood.

        Returns:
            That value.

        Raises:
            ValueError: If there is none, as when all the parameters are zero.
        """
        squared_length, size = float(self._squared_length), self._matrix.shape[0]

        def slope(log_prior: float) -> float:
            """Twice the derivative in `log_prior`, which falls as that grows."""
            prior = math.exp(log_prior)
            scaled = (np.asarray(x, np.float64) * self._examples for x in self._basis.values)
            return sum(float(np.sum(x / (x + prior))) for x in scaled) - prior * squared_length

        if self._least < 0:
            raise ValueError("the matrix has a negative eigenvalue, so no prior is the best")
        high = math.log(size / squared_length) if squared_length else math.inf
        if not math.isfinite(high) or slope(high - 200) <= 0:
            raise ValueError("the parameters or the matrix are zero, so no prior is the best")
        self.prior_precision = math.exp(scipy.optimize.brentq(slope, high - 200, high, xtol=1e-8))
        return self.prior_precision

    def sample(self, seed: int = 0) -> Any:
        """Draws parameters from the posterior.

        Args:
            seed: The seed of the draw.

        Returns:
            A nest of tensors like the parameters, in which each module has become a list.
        """
        dtype, parameters = self._matrix.dtype, self._matrix._parameters
        pair = [require_integer("seed", seed, 0), 0]
        noise = tf.random.stateless_normal([1, self._matrix.shape[0]], pair, dtype=dtype)
        damping = tf.cast(self._prior(None) / self._examples, dtype)
        step = self._basis.whiten(noise, damping)[0] / math.sqrt(self._examples)
        return parameters.pack(unflat(self._mean + step, parameters.leaves))

    def variances(self, batches: Iterable[TensorNest]) -> Any:
        """Computes the posterior variance of each output, for the model linearized at its mean.

        It takes a backward pass for each output, and leaves out the noise of the observations.

        Args:
            batches: The inputs, in batches as the model takes them. It is given each example as a
                batch of one, and all must give outputs of one shape.

        Returns:
            A nest like the model's outputs for all the examples together. A complex output has the
            variances of its two parts as its own two parts.

        Raises:
            ValueError: If the model ties the examples of a batch together.
        """
        if self._model is None:
            raise ValueError(
                "variances needs a model, which this matrix lacks; pass one to Laplace"
            )
        require_eager("variances", self._objective.params)
        with eagerly():
            self._require_same_parameters()
            data = Batches(batches)
            data.require_fixed_order()
            network = Network(
                self._model, self._objective.params, data.signatures, self._basis.parts
            )
            if not network.separates(data):
                raise ValueError(COUPLED_MODEL)
            outputs, *others = (network.outputs(x) for x in data.signatures)
            if any(x != outputs for x in others):
                raise ValueError("the batches give outputs of different shapes; pass them apart")
            return outputs.pack(self._variance_rows(network, data, outputs.size))

    def _variance_rows(self, network: Network, data: Batches, size: int) -> Tensor:
        matrix, basis = self._matrix, self._basis
        prior = tf.cast(self._prior(None), matrix.dtype)
        scales = [1 / (self._examples * x + prior) for x in basis.values]
        found = np.zeros((data.examples, size), matrix.dtype.numpy)

        def chunk(signature: Signature) -> int:
            forward, each = network.bytes_needed(signature, forms_gradients=True)
            each += signature.count * basis.bytes_per_gradient
            kept = 2 * found.nbytes + 3 * matrix.shape[0] * matrix.dtype.size
            return columns_at_once(matrix._budget, "variances", (forward, each), kept, size)

        @for_each_signature
        def rows(signature: Signature, batch: Sequence[Tensor]) -> Tensor:
            def norms(gradients: Gradients) -> Tensor:
                return basis.squared_norms(network, gradients, scales)

            return output_norms(network, signature, batch, norms, chunk(signature))

        for signature in data.signatures:  # Before anything is computed.
            chunk(signature)
        with progress_bar("variances", "example", data.examples, matrix._progress) as bar:

            def fill(start: int, signature: Signature, batch: Sequence[Tensor]) -> None:
                found[start : start + signature.count] = rows(signature, batch)
                bar.update(start + signature.count - bar.n)

            data.visit_at(fill)
        summed: Tensor = distribute.all_reduce(tf.constant(found))
        return summed
