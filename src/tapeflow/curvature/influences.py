"""The influence of training examples on test examples."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

import tapeflow as tf
from tapeflow import distribute
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import TensorNest
from tapeflow.curvature.batch_mean import RANDOM_LOSS
from tapeflow.curvature.batches import Batches, Signature, distinct_examples, unpack
from tapeflow.curvature.gradients import Gradients
from tapeflow.curvature.kfac import KFAC
from tapeflow.curvature.network import TRIED_EXAMPLES, Network
from tapeflow.curvature.objective import Objective, require_eager
from tapeflow.curvature.operator import Operator, Preconditioner
from tapeflow.curvature.passes import for_each_signature
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.staging import Model, trace_read_only, with_control_flow
from tapeflow.func.parameters import arrays_as_tensors

_ROUNDING = 0.01  # By which a loss may change with the size of its batch, even in bfloat16.


def influence(
    matrix: Operator,
    test: Iterable[TensorNest],
    train: Iterable[TensorNest] | None = None,
    damping: TensorLike = 0.0,
    *,
    measure: Model | None = None,
    rtol: float | None = None,
    maxiter: int = 1000,
    preconditioner: Preconditioner | None = None,
) -> Tensor:
    """Scores how much each training example lowers the loss of each test example.

    The score is `g_testᵀ (A + damping I)⁻¹ g_train`, for the gradients of the two examples' losses.
    If the parameters are at a minimum over n examples, training without one of them would raise the
    test example's loss by about its score over n.

    The training examples' gradients are never stored. As many test examples as fit in the matrix's
    memory budget share each pass over them. Under MPI the ranks divide those passes, and all get
    the whole result. It has no derivative.

    Args:
        matrix: The curvature A, which also gives the loss, the parameters, the memory budget and
            the choice of a progress bar. `KFAC` and `EKFAC` are inverted directly, and the others
            by iteration, as in `solve`.
        test: Batches of test examples.
        train: Batches of training examples, by default those of the matrix. Their order must be the
            same at each pass.
        damping: What to add to the diagonal. Include any weight decay that the loss does not.
        measure: `measure(params, batch)` gives a scalar to use in place of a test example's loss,
            such as one logit. It is given each example as a batch of one.
        rtol: The relative residual at which that iteration stops.
        maxiter: The most steps that it takes.
        preconditioner: Its preconditioner, as `solve` takes it.

    Returns:
        A matrix with a row for each test example, and a column for each training example.

    Raises:
        ConvergenceError: If the damped matrix is singular, or the iteration does not converge.
        ResourceExhaustedError: If not even one test example fits in the memory budget.
        ValueError: If the loss of a few examples is no mean of their own, as with batch statistics.

    Examples:
        >>> def loss(w, x):
        ...     return tf.reduce_mean((w - x) ** 2) / 2
        >>> hessian = tf.curvature.Hessian(loss, tf.zeros([]), [tf.constant([-1.0, 1.0])])
        >>> tf.curvature.influence(hessian, [tf.constant([2.0])]).numpy()
        array([[-2.,  2.]], dtype=float32)
    """
    if not isinstance(matrix, Operator):
        raise TypeError(f"matrix must be a curvature operator, not a {type(matrix).__name__}")
    objective = matrix._objective
    require_eager("influence", objective.params)
    with eagerly():
        training = objective.batches if train is None else Batches(train)
        queries = Batches(test)
        training.require_fixed_order()
        measured = (
            objective if measure is None else objective._replace(loss=with_control_flow(measure))
        )
        measured.check(arrays_as_tensors(next(iter(queries))))
        if not isinstance(matrix, KFAC):  # That has been checked.
            _require_mean_of_examples(objective, training)
        scorer = _Scorer(matrix, measured.loss, queries, training)
        scores = []
        for rows in scorer.query_gradients():
            if not np.isfinite(rows).all():
                raise FloatingPointError("a test example's gradient has NaN or infinite elements")
            if isinstance(matrix, KFAC) and matrix._damping(damping).type.size == 1:
                rows = matrix._inverse_times(rows, damping)
            else:
                columns = matrix.solve(tf.transpose(rows), damping, rtol, maxiter, preconditioner)
                rows = tf.transpose(columns)
            scores.append(scorer.scores(rows))
            del rows  # The next block needs its memory.
        return tf.constant(np.concatenate(scores))


def _require_mean_of_examples(objective: Objective, training: Batches) -> None:
    """However two examples are weighted, their loss must lie between those that they have alone."""
    signature, tensors = unpack(next(iter(training)))

    @for_each_signature
    def loss(signature: Signature, batch: Sequence[Tensor]) -> Tensor:
        call = functools.partial(objective.loss, objective.params, signature.pack(batch))
        value: Tensor = trace_read_only(call, [], RANDOM_LOSS)()
        return value

    def loss_of(*rows: int) -> float:
        return float(loss(signature.resized(len(rows)), [tf.gather(x, rows) for x in tensors]))

    alone = {i: loss_of(i) for i in distinct_examples(tensors)[:TRIED_EXAMPLES].tolist()}
    for i, j in itertools.combinations(alone, 2):
        middle, spread = (alone[i] + alone[j]) / 2, abs(alone[i] - alone[j]) / 2
        if abs(loss_of(i, j) - middle) > spread + _ROUNDING * (1 + abs(middle)):
            raise ValueError(
                "the loss of a batch is no mean of its examples' own losses, so they have no "
                "gradients to score; take a mean, and turn batch statistics off with training=False"
            )


def _gradients(network: Network, signature: Signature, batch: Sequence[Tensor]) -> Gradients:
    rows, _, pull_back = network.linearize(signature, batch)
    return pull_back(tf.ones_like(rows)[None])


def _gradient_rows(network: Network, signature: Signature, batch: Sequence[Tensor]) -> Tensor:
    return network.parts.join([x[0] for x in _gradients(network, signature, batch).formed()])


def _inner_products(
    network: Network, signature: Signature, batch: Sequence[Tensor], rows: Tensor
) -> Tensor:
    return _gradients(network, signature, batch).inner_products(network.parts.split(rows))


class _Scorer:
    """The two kinds of pass, for blocks of test examples that fit the budget."""

    def __init__(
        self, matrix: Operator, measure: Model, queries: Batches, training: Batches
    ) -> None:
        self._matrix, self._queries, self._training = matrix, queries, training
        loss, params = matrix._objective[:2]
        network = Network(loss, params, training.signatures)
        measured = Network(measure, params, queries.signatures)
        self._rows = for_each_signature(functools.partial(_gradient_rows, measured))
        self._scores = for_each_signature(functools.partial(_inner_products, network))
        one_query = max(sum(measured.bytes_needed(x.resized(1), True)) for x in queries.signatures)
        fixed = max(sum(network.bytes_needed(x, True)) for x in training.signatures)
        fixed += 3 * queries.examples * training.examples * matrix.dtype.size
        fixed += matrix._work(0)
        vectors = 2 if isinstance(matrix, KFAC) else matrix._solver_vectors
        each = one_query + matrix._bytes(vectors) - matrix._work(0)
        self._block = matrix._budget.count("influence", fixed, each, queries.examples)

    def query_gradients(self) -> Iterator[Tensor]:
        """The gradients of the test examples, in blocks of rows."""
        pieces: list[Tensor] = []
        room = self._block
        for signature, tensors in map(unpack, self._queries):
            start = 0
            while count := min(room, signature.count - start):
                piece = [x[start : start + count] for x in tensors]
                pieces.append(self._rows(signature.resized(count), piece))
                start, room = start + count, room - count
                if not room:
                    room = self._block
                    yield _drained(pieces)
        if pieces:
            yield _drained(pieces)

    def scores(self, rows: Tensor) -> np.ndarray:
        """The inner products of rows with each training example's gradient."""
        examples = self._training.examples
        scores = np.zeros((rows.dims[0], examples), rows.dtype.numpy)
        with progress_bar("influence", "example", examples, self._matrix._progress) as bar:

            def score(start: int, signature: Signature, batch: Sequence[Tensor]) -> None:
                scores[:, start : start + signature.count] = self._scores(signature, batch, rows)
                bar.update(start + signature.count - bar.n)

            self._training.visit_at(score)
        summed = np.asarray(distribute.all_reduce(scores))
        if not np.isfinite(summed).all():
            column = np.flatnonzero(~np.isfinite(summed).all(0))[0]
            raise FloatingPointError(f"the scores of training example {column} are not finite")
        return summed


def _drained(pieces: list[Tensor]) -> Tensor:
    """The pieces as one block. The list lets go of them."""
    block = pieces[0] if len(pieces) == 1 else tf.concat(pieces, 0)
    pieces.clear()
    return block
