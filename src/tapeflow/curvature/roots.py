"""Square roots of the Hessian of any loss in a model's outputs.

If an example's Hessian is a sum of signed squares ±ssᵀ, its Gauss-Newton matrix is that of the
gradients Jᵀs. No loss is known by name. Two forms that need no decomposition are tried, each
against products with the real Hessian, and any other loss gets a dense root.

Outputs, and vectors like them, are matrices with a row for each example.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable

import numpy as np

import tapeflow as tf
from tapeflow import func
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.state.nests import TensorNest
from tapeflow.curvature.network import RANDOM_MODEL, Outputs
from tapeflow.curvature.staging import Model, trace_read_only


class OutputLoss:
    """The sum of a batch's losses, as a function of the rows of outputs."""

    def __init__(self, loss: Model, outputs: Outputs, batch: TensorNest) -> None:
        self._loss, self.outputs, self._batch = loss, outputs, batch
        self.precision = max(float(x.dtype.real_dtype.info.eps) for x in outputs.types)

    def curve(self, rows: Tensor, vector: Tensor) -> Tensor:
        """The Hessian at `rows`, times a vector."""

        def total(rows: Tensor) -> Tensor:
            mean = tf.cast(self._loss(self.outputs.pack(rows), self._batch), rows.dtype)
            return mean * size_constant(rows.dims[0], rows.dtype)

        traced = trace_read_only(lambda: func.hvp(total, (rows,), (vector,)), [], RANDOM_MODEL)
        product: Tensor = traced()
        return product


class Root(abc.ABC):
    """The matrix S and the signs D for which each example's Hessian is S D Sᵀ."""

    signs: Tensor  # Rows, of the diagonal of D.
    misfit: Tensor  # Whether the Hessian turned out not to have this form.
    concave: Tensor  # Whether it has a negative eigenvalue that rounding does not explain.

    @abc.abstractmethod
    def __init__(self, loss: OutputLoss, rows: Tensor) -> None: ...

    @abc.abstractmethod
    def times(self, vector: Tensor) -> Tensor:
        """S times a vector."""

    @classmethod
    def elements(cls, size: int) -> int:
        """How many numbers it takes for an example of `size` outputs."""
        return 4 * size


def _probe(like: Tensor) -> Tensor:
    return tf.random.stateless_uniform(like.dims, [0, 0], -1.0, 1.0, like.dtype)


def _differ(found: Tensor, expected: Tensor, rounding: Tensor | float, precision: float) -> Tensor:
    """Whether any row differs. NaN does not, so that it is reported as what it is."""
    allowed = math.sqrt(precision) * tf.reduce_max(tf.abs(found), 1) + rounding
    return tf.reduce_any(tf.reduce_max(tf.abs(found - expected), 1) > allowed)


def _has_negative(values: Tensor, precision: float) -> Tensor:
    return tf.reduce_min(values) < -math.sqrt(precision) * tf.reduce_max(tf.abs(values))


class DiagonalRoot(Root):
    """For a loss that is a sum over the outputs, such as the squared error."""

    def __init__(self, loss: OutputLoss, rows: Tensor) -> None:
        diagonal, probe = loss.curve(rows, tf.ones_like(rows)), _probe(rows)
        self._scales, self.signs = tf.sqrt(tf.abs(diagonal)), tf.sign(diagonal)
        self.misfit = _differ(loss.curve(rows, probe), diagonal * probe, 0.0, loss.precision)
        self.concave = _has_negative(diagonal, loss.precision)

    def times(self, vector: Tensor) -> Tensor:
        return self._scales * vector


class SoftmaxRoot(Root):
    """For cross-entropies of logits along last axes, each with any weight w: w (diag p - ppᵀ)."""

    def __init__(self, loss: OutputLoss, rows: Tensor) -> None:
        self._outputs = outputs = loss.outputs
        self._logits = outputs.split(rows)
        # At equal logits nothing has saturated, so the first column shows each weight precisely.
        firsts = [tf.one_hot(0, x.dims[-1], dtype=x.dtype) + tf.zeros_like(x) for x in self._logits]
        columns = outputs.split(loss.curve(tf.zeros_like(rows), outputs.join(firsts)))
        self._weights = [x[..., :1] * (x.dims[-1] ** 2 / max(x.dims[-1] - 1, 1)) for x in columns]
        weights = self._by_softmax(lambda w, p, _: w + tf.zeros_like(p), rows)
        self.signs, self.concave = tf.sign(weights), _has_negative(weights, loss.precision)
        probe = _probe(rows)
        expected = self._by_softmax(lambda w, p, z: w * p * (z - _sum(p * z)), probe)
        rounding = 32 * loss.precision * tf.reduce_max(tf.abs(weights), 1)
        self.misfit = _differ(loss.curve(rows, probe), expected, rounding, loss.precision)

    def _by_softmax(self, f: Callable[[Tensor, Tensor, Tensor], Tensor], vector: Tensor) -> Tensor:
        parts = zip(self._weights, self._logits, self._outputs.split(vector), strict=True)
        return self._outputs.join([f(w, tf.nn.softmax(logits), z) for w, logits, z in parts])

    def times(self, vector: Tensor) -> Tensor:
        def one(weight: Tensor, p: Tensor, z: Tensor) -> Tensor:
            scaled = tf.sqrt(p) * z
            return tf.sqrt(tf.abs(weight)) * (scaled - p * _sum(scaled))

        return self._by_softmax(one, vector)


def _sum(x: Tensor) -> Tensor:
    return tf.reduce_sum(x, -1, keepdims=True)


class DenseRoot(Root):
    """For any loss that keeps its examples apart, by an eigendecomposition for each."""

    def __init__(self, loss: OutputLoss, rows: Tensor) -> None:
        count, size = rows.dims
        curve = func.vmap(lambda vector: loss.curve(rows, vector + tf.zeros_like(rows)))
        hessians = tf.transpose(curve(tf.eye(size, dtype=rows.dtype)), [1, 0, 2])
        finite = tf.math.is_finite(hessians)
        values, vectors = tf.linalg.eigh(tf.where(finite, hessians, 0))
        values += tf.reduce_sum(tf.where(finite, tf.zeros_like(hessians), np.nan), 2)
        self._matrix, self.signs = vectors * tf.sqrt(tf.abs(values))[:, None], tf.sign(values)
        self.concave = _has_negative(values, loss.precision)
        # Any two examples differ in some bit of their positions, so that one is moved and one not.
        bits = tf.constant(1 << np.arange(max(count - 1, 1).bit_length()))
        moved = tf.equal(tf.range(count, dtype=tf.int64) // bits[:, None] % 2, 1)[:, :, None]
        reached = tf.abs(curve(tf.where(moved, _probe(rows), 0))) > 0
        self.misfit = tf.reduce_any(reached & ~moved)

    def times(self, vector: Tensor) -> Tensor:
        return contract(self._matrix, vector, "bij", "bj", "bi")

    @classmethod
    def elements(cls, size: int) -> int:
        return 4 * size * size


def roots_to_try(loss: OutputLoss, count: int, dtype: tf.DType) -> list[type[Root]]:
    """The form that a batch's loss seems to have, and then the one that always serves."""
    has_classes = all(len(x.dims) > 1 and x.dtype.is_floating for x in loss.outputs.types)

    def misfit(form: type[Root]) -> Tensor:
        # Almost any loss is defined between 0 and 1.
        rows = tf.random.stateless_uniform([count, loss.outputs.size], [1, 0], 0.1, 0.9, dtype)
        return form(loss, rows).misfit

    forms: list[type[Root]] = [DiagonalRoot, SoftmaxRoot] if has_classes else [DiagonalRoot]
    for form in forms:
        if not compiled(functools.partial(misfit, form)):
            return [form, DenseRoot]
    return [DenseRoot]
