"""Backward passes from many cotangents of a batch's outputs, a few at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tapeflow as tf
from tapeflow import distribute, func
from tapeflow._src.control_flow.loop import run_loop
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow.curvature.batches import Batches, Signature, unpack
from tapeflow.curvature.gradients import Gradients
from tapeflow.curvature.memory import Budget
from tapeflow.curvature.network import Linearized, Network
from tapeflow.curvature.passes import Term
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.roots import DenseRoot, OutputLoss, Root, roots_to_try
from tapeflow.curvature.staging import Model

FISHERS = ("exact", "sampled", "empirical")
MANY_OUTPUTS = 10_000  # A backward pass for each of more than these is worth a warning.
_WORKING_BYTES = 1 << 28  # More cotangents at once than fit in this are no faster.
COUPLED_MODEL = (
    "the model's outputs for an example depend on the rest of its batch, as they do with batch "
    "statistics; call it with training=False"
)
_COUPLED_LOSS = "the loss ties the examples of a batch together, so it is no mean over them"
_NOT_CONVEX = (
    "the loss is not convex in the model's outputs, so its Hessian cannot be sampled; make the "
    "model return logits, not probabilities"
)


class NotSeparableError(ValueError):
    """The matrix is not a mean of matrices of single examples."""


def columns_at_once(budget: Budget, job: str, needs: tuple[int, int], kept: int, count: int) -> int:
    """How many of `count` cotangents to take at a time, given `Network.bytes_needed`."""
    forward, each = needs
    most = budget.count(job, kept + forward, each, min(count, _WORKING_BYTES // max(each, 1)))
    return -(-count // -(-count // most))  # Even chunks waste the least in the last one.


def sum_over_columns(
    step: Callable[[Tensor], Sequence[Tensor]], count: int, chunk: int
) -> list[Tensor]:
    """The sums of `step(numbers)` over chunks of `range(count)`. The last may run past its end."""
    if chunk >= count:
        return list(step(tf.range(count, dtype=tf.int64)))
    steps = -(-count // chunk)
    body = trace_function(step, [TensorType(tf.int64, (chunk,))])
    captures = body.captured_values()

    def add(state: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        control, start, *totals = state
        parts = replay(body.graph, [start + tf.range(chunk, dtype=tf.int64), *captures])
        return [control, start + chunk, *map(tf.add, totals, parts)]

    counters = [tf.constant(n, tf.int64) for n in (steps, 0)]
    return run_loop(add, [*counters, *map(layout.zeros, body.graph.output_types)], (), steps)[2:]


def unit_cotangents(numbers: Tensor, rows: Tensor) -> Tensor:
    """For each number, rows that all pick that output. Past the last output they are zeros."""
    units = tf.one_hot(numbers, rows.dims[1], dtype=rows.dtype)
    return layout.broadcast(units[:, None], (numbers.dims[0], *rows.dims))


def random_cotangents(numbers: Tensor, rows: Tensor, seed: Tensor, start: Tensor) -> Tensor:
    """Random signs, which follow an example's position in the data and not its batch."""

    def draw(number: Tensor, position: Tensor) -> Tensor:
        own = tf.random.fold_in(tf.stack([seed, position]), number)
        heads = tf.random.stateless_uniform(rows.dims[1:], own) < 0.5
        return 2 * tf.cast(heads, rows.dtype) - 1

    positions = start + tf.range(rows.dims[0], dtype=tf.int64)
    signs: Tensor = func.vmap(func.vmap(draw, (None, 0)), (0, None))(numbers, positions)
    return signs


def output_norms(
    network: Network,
    signature: Signature,
    batch: Sequence[Tensor],
    norms: Callable[[Gradients], Tensor],
    chunk: int,
) -> Tensor:
    """A row for each example, of `norms` for each output. It takes `chunk` outputs at a time."""
    rows, outputs, pull_back = network.linearize(signature, batch)
    steps = -(-outputs.size // chunk)

    def step(numbers: Tensor) -> Tensor:
        return norms(pull_back(unit_cotangents(numbers, rows)))

    numbers = tf.reshape(tf.range(steps * chunk, dtype=tf.int64), [steps, chunk])
    if steps == 1:
        found = step(numbers[0])
    else:
        found = tf.map_fn(step, numbers, fn_output_signature=rows.dtype)
    return tf.transpose(tf.reshape(found, [steps * chunk, rows.dims[0]])[: outputs.size])


def sum_over_data(
    term: Term,
    like: Sequence[TensorType],
    operands: Sequence[Tensor],
    batches: Batches,
    title: str,
    progress: bool,
) -> list[Tensor]:
    """The sums of a term over all ranks. Its first operand is the position of the batch."""
    totals = [tf.zeros(x.dims, x.dtype) for x in like]
    with progress_bar(title, "example", batches.examples, progress) as bar:

        def add(start: int, signature: Signature, batch: Sequence[Tensor]) -> None:
            totals[:] = term.add(
                totals, signature, batch, [tf.constant(start, tf.int64), *operands]
            )
            bar.update(start + signature.count - bar.n)

        batches.visit_at(add)
    summed: list[Tensor] = distribute.all_reduce(totals) if distribute.size() > 1 else totals
    return summed


class Statistic(NamedTuple):
    """Sums over the gradients whose weighted squares add up to a Gauss-Newton or Fisher matrix."""

    like: Sequence[TensorType]
    # From gradients, their weights and some operands to a part of each sum.
    of_gradients: Callable[[Gradients, Tensor, Sequence[Tensor]], Sequence[Tensor]]
    forms_gradients: bool  # Whether it forms them, one block at a time.
    # For sums that come after those and do not read the cotangents, so that they are taken once.
    of_inputs: Callable[[Gradients], Sequence[Tensor]] | None = None
    held: int = 0  # The bytes that the caller holds meanwhile.


class Sweep:
    """Passes over the data that take statistics of a Gauss-Newton or Fisher matrix."""

    def __init__(
        self, network: Network, loss: Model, fisher: str, samples: int, budget: Budget
    ) -> None:
        self._network, self._loss, self._budget = network, loss, budget
        self._fisher, self._samples = fisher, samples
        self._forms: list[type[Root]] = []
        self._terms: dict[tuple[int, type[Root] | None], tuple[Statistic, Term]] = {}

    def columns(self, signature: Signature) -> int:
        """The number of backward passes for each batch."""
        outputs = self._network.outputs(signature).size
        return {"exact": outputs, "sampled": self._samples, "empirical": 1}[self._fisher]

    def require(
        self, job: str, statistic: Statistic, batches: Batches, form: type[Root] | None = None
    ) -> None:
        """Raises if a pass would not fit in the budget."""
        for signature in batches.signatures:
            self._chunk(job, statistic, form, signature)

    def _chunk(
        self, job: str, statistic: Statistic, form: type[Root] | None, signature: Signature
    ) -> int:
        network = self._network
        # The sums so far, a batch's part of them, and the next sums.
        kept = statistic.held + 3 * sum(x.bytes for x in statistic.like)
        if form:
            root = form.elements(network.outputs(signature).size) * network.dtype.size
            kept += signature.count * root
        needs = network.bytes_needed(signature, statistic.forms_gradients)
        return columns_at_once(self._budget, job, needs, kept, self.columns(signature))

    def _forms_for(self, batches: Batches) -> Sequence[type[Root] | None]:
        if self._fisher == "empirical":
            return [None]
        if not self._forms:
            signature, tensors = unpack(next(iter(batches)))
            loss = OutputLoss(self._loss, self._network.outputs(signature), signature.pack(tensors))
            self._forms = roots_to_try(loss, signature.count, self._network.dtype)
        return list(self._forms)

    def run(
        self,
        job: str,
        statistic: Statistic,
        batches: Batches,
        seed: int,
        progress: bool,
        operands: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """The sums over all the examples."""
        self.require(job, statistic, batches)
        operands = [tf.constant(seed, tf.int64), *operands]
        like = [*statistic.like, TensorType(tf.int64, (2,))]
        for form in self._forms_for(batches):
            self.require(job, statistic, batches, form)
            term = self._term(job, statistic, form)
            *totals, faults = sum_over_data(term, like, operands, batches, job, progress)
            misfits, concave = faults.numpy()
            if misfits:
                self._forms = [DenseRoot]
            elif concave and self._fisher == "sampled":
                raise ValueError(_NOT_CONVEX)
            else:
                return totals
        raise NotSeparableError(_COUPLED_LOSS)

    def _term(self, job: str, statistic: Statistic, form: type[Root] | None) -> Term:
        def parts(
            signature: Signature, batch: Sequence[Tensor], operands: Sequence[Tensor]
        ) -> list[Tensor]:
            start, seed, *rest = operands
            linearized = self._network.linearize(signature, batch)
            if form is None:
                faults = tf.zeros([2], tf.int64)
            else:
                root = form(
                    OutputLoss(self._loss, linearized.outputs, signature.pack(batch)),
                    linearized.rows,
                )
                faults = tf.cast(tf.stack([root.misfit, root.concave]), tf.int64)

            def step(numbers: Tensor) -> Sequence[Tensor]:
                if form is None:
                    cotangents = self._loss_gradients(linearized, signature, batch)[None]
                    weights = tf.ones(cotangents.dims[:2], cotangents.dtype)
                else:
                    cotangents, weights = self._from_root(root, numbers, seed, start)
                return statistic.of_gradients(linearized.pull_back(cotangents), weights, rest)

            chunk = self._chunk(job, statistic, form, signature)
            sums = sum_over_columns(step, self.columns(signature), chunk)
            if statistic.of_inputs:  # Nothing reads this backward pass, so it is never run.
                sums += statistic.of_inputs(linearized.pull_back(linearized.rows[None]))
            return [*sums, faults]

        return self._terms.setdefault((id(statistic), form), (statistic, Term(parts)))[1]

    def _from_root(
        self, root: Root, numbers: Tensor, seed: Tensor, start: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Cotangents, and their weights for each example."""
        if self._fisher == "exact":
            vectors = unit_cotangents(numbers, root.signs)
            weights = tf.reduce_sum(vectors * root.signs, 2)
        else:
            vectors = random_cotangents(numbers, root.signs, seed, start)
            shares = tf.cast(numbers < self._samples, vectors.dtype) / self._samples
            weights = layout.broadcast(shares[:, None], vectors.dims[:2])
        return func.vmap(root.times)(vectors), weights

    def _loss_gradients(
        self, linearized: Linearized, signature: Signature, batch: Sequence[Tensor]
    ) -> Tensor:
        """The gradient of each example's own loss in its outputs."""

        def loss(row: Tensor, example: Sequence[Tensor]) -> Tensor:
            alone = signature.resized(1).pack([x[None] for x in example])
            value: Tensor = self._loss(linearized.outputs.pack(row[None]), alone)
            return value

        gradients: Tensor = func.vmap(func.grad(loss))(linearized.rows, list(batch))
        return gradients
