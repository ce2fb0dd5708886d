"""The mean of a matrix over batches, as a function of everything that it depends on.

Tracing one batch's product shows which tensors and variables it reads: the parameters, and whatever
the loss closes over. Those become the operands. The data become operands too if a derivative in
them may be wanted, and are otherwise read anew at each pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

import tapeflow as tf
from tapeflow import distribute, func
from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.state import read_if_variable
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.util.cache import remember
from tapeflow.curvature.batches import Batches, Fingerprint, Signature, unpack
from tapeflow.curvature.host import BLOCK, Matrix
from tapeflow.curvature.loaders import CHANGED, LoaderCheck, Probe, another_matrix
from tapeflow.curvature.memory import Budget, peak_bytes
from tapeflow.curvature.passes import SIGNATURE_LIMIT, PassParams, Term, sum_over_batches
from tapeflow.curvature.staging import all_nodes, trace_read_only
from tapeflow.curvature.vectors import norm

RANDOM_LOSS = (
    "the loss is random from call to call, so its curvature is not one matrix; turn dropout off "
    "with training=False, or draw the noise beforehand and put it in the batches"
)
_LAYOUT_LIMIT = 8
# How data are held in operands: each signature with its number of batches, whose tensors are
# stacked. It is empty if they are not held.
Layout = tuple[tuple[Signature, int], ...]


class Products:
    """The traces of one batch's product with a vector, and what they capture."""

    def __init__(
        self,
        product: Callable[[TensorNest, Tensor], Tensor],
        vector: TensorType,
        batches: Batches,
        budget: Budget,
    ) -> None:
        self._product, self.vector, self.batches = product, vector, batches
        self._traces: dict[Signature, Traced] = {}
        self._terms: dict[Layout, Terms] = {}
        traces = [self._trace(signature) for signature in batches.signatures]
        self.captures: list[Tensor | VariableBase] = list(
            {id(x): x for traced in traces for x in traced.captures}.values()
        )
        self.has_other_captures = False  # Those of a kind of batch that only turned up later.
        dtypes = {x.dtype for t in traces for node in all_nodes(t.graph) for x in node.outputs}
        self.precision = max(float(d.info.eps) for d in {vector.dtype, *dtypes} if d.is_floating)
        self.loader_check = LoaderCheck(batches.first_pass)
        self.work = max(peak_bytes(traced.graph) for traced in traces)  # For one vector.
        # Half of the budget is left for the vectors themselves.
        self.block = max(1, min(BLOCK, budget.target // (2 * max(self.work, 1))))

    def _trace(self, signature: Signature) -> Traced:
        if signature not in self._traces:
            traced = trace_read_only(
                lambda vector, *batch: self._product(signature.pack(batch), vector),
                [self.vector, *signature.types],
                RANDOM_LOSS,
            )
            remember(self._traces, signature, traced, SIGNATURE_LIMIT)
        return self._traces[signature]

    def weighted(
        self, signature: Signature, batch: Sequence[Tensor], values: Sequence[Tensor], rows: Tensor
    ) -> Tensor:
        """A batch's part of the mean's product with rows, given the values of the captures."""
        traced, known = (
            self._trace(signature),
            dict(zip(map(id, self.captures), values, strict=False)),
        )
        others = [x for x in traced.captures if id(x) not in known]
        self.has_other_captures |= any(x.type.dtype.differentiable for x in others)
        known |= {id(x): read_if_variable(x) for x in others}

        def one(row: Tensor) -> Tensor:
            return replay(traced.graph, [row, *batch, *(known[id(x)] for x in traced.captures)])[0]

        several = func.vmap(one, chunk_size=self.block)
        product: Tensor = one(rows[0])[None] if rows.dims[0] == 1 else several(rows)
        count, total = (
            size_constant(n, tf.float64) for n in (signature.count, self.batches.examples)
        )
        return product * tf.cast(count / total, product.dtype)

    def inline(self, rows: Tensor, batches: Sequence[TensorNest]) -> Tensor:
        """The mean's product as plain ops, with a copy of them for each batch of a pass."""
        values, total = [read_if_variable(x) for x in self.captures], tf.zeros_like(rows)
        for batch in batches:
            total += self.weighted(*unpack(batch), values, rows)
        return total

    def matrix(self, name: str) -> tuple[BatchMean, list[Tensor]]:
        """The matrix for one computation, and the present values of its operands."""
        operands = [read_if_variable(x) for x in self.captures]
        groups: dict[Signature, list[list[Tensor]]] = {}
        if self.batches.may_have_derivatives():
            for signature, tensors in map(unpack, self.batches):
                groups.setdefault(signature, []).append(tensors)
        for group in groups.values():
            operands += [tf.stack(tensors) for tensors in zip(*group, strict=True)]
        layout = tuple((signature, len(group)) for signature, group in groups.items())
        terms = self._terms.get(layout)
        terms = terms or remember(self._terms, layout, Terms(self, layout), _LAYOUT_LIMIT)
        return BatchMean(name, self, terms), operands


class Terms:
    """What passes sum, for one layout. Each takes the matrix's operands, and then one more."""

    def __init__(self, products: Products, layout: Layout) -> None:
        self._products, self.layout = products, layout
        self._stacks: dict[Signature, slice] = {}
        start = len(products.captures)
        for signature, _ in layout:
            self._stacks[signature] = slice(start, start + len(signature.types))
            start += len(signature.types)
        self.product, self.diagonal = Term(self._product), Term(self._diagonal)

    def _product(
        self, signature: Signature, batch: Sequence[Tensor], operands: Sequence[Tensor]
    ) -> list[Tensor]:
        if self.layout:  # All that the pass gives is a position in the stacks.
            batch = [stack[batch[0]] for stack in operands[self._stacks[signature]]]
        return [self._products.weighted(signature, batch, operands, operands[-1])]

    def _diagonal(
        self, signature: Signature, batch: Sequence[Tensor], operands: Sequence[Tensor]
    ) -> list[Tensor]:
        """The elements at some positions. A tape keeps those, and not the unit vectors."""
        vector, positions = self._products.vector, operands[-1]
        units = tf.one_hot(positions, vector.size, dtype=vector.dtype)
        (columns,) = self._product(signature, batch, [*operands[:-1], units])
        return [tf.gather(columns, positions, batch_dims=1)]


class BatchMean(Matrix):
    """The matrix during one computation and its derivatives, in which the data must not change."""

    def __init__(self, name: str, products: Products, terms: Terms) -> None:
        super().__init__(name, products.vector.size, products.vector.dtype, products.precision)
        self._products, self._terms, self._has_begun = products, terms, False

    def multiply(self, rows: Tensor, operands: Sequence[Tensor]) -> Tensor:
        params = PassParams(self, self._terms.product, (rows.type,))
        return sum_over_batches([*operands, rows], params)[0]

    def diagonal(self, start: int, count: int, operands: Sequence[Tensor]) -> Tensor:
        params = PassParams(self, self._terms.diagonal, (TensorType(self.dtype, (count,)),))
        return sum_over_batches([*operands, tf.constant(np.arange(start, start + count))], params)[
            0
        ]

    def total(
        self, term: Term, operands: Sequence[Tensor], like: Sequence[TensorType]
    ) -> list[Tensor]:
        totals = [tf.zeros(x.dims, x.dtype) for x in like]

        def add(signature: Signature, batch: Sequence[Tensor]) -> None:
            totals[:] = term.add(totals, signature, batch, operands)

        if seen := self._visit(add):
            self.check_loader(seen, operands[: len(self._products.captures)])
        if term.is_derivative and self._products.has_other_captures:
            raise ValueError(
                "the loss read a tensor or variable that it did not read for the batches of the "
                "first pass, so this derivative would leave it out; make the operator anew"
            )
        summed: list[Tensor] = distribute.all_reduce(totals) if distribute.size() > 1 else totals
        return summed

    def _visit(self, visitor: Callable[[Signature, Sequence[Tensor]], None]) -> Fingerprint | None:
        if not self._terms.layout:
            return self._products.batches.visit(visitor)
        held = [(signature, i) for signature, count in self._terms.layout for i in range(count)]
        for signature, position in held[distribute.rank() :: distribute.size()]:
            visitor(signature, [tf.constant(position)])
        return None

    def check_loader(self, seen: Fingerprint, operands: Sequence[Tensor]) -> None:
        """Raises unless a pass with this fingerprint stands for the same matrix as the others."""
        probe = functools.partial(self._probe, operands)
        is_same = self._products.loader_check.after_pass(seen, operands, probe, self.precision)
        if self._has_begun and not is_same:
            raise another_matrix(CHANGED)
        self._has_begun = True

    def _probe(self, operands: Sequence[Tensor]) -> Probe:
        draw = np.random.default_rng(0).standard_normal((1, self.size))
        row = tf.constant(draw / norm(draw[0]), self.dtype)
        sums = np.zeros(self.size + 1)  # The product, and then the magnitude.

        def add(signature: Signature, batch: Sequence[Tensor]) -> None:
            zeros = [tf.zeros_like(row)]
            part = np.asarray(self._terms.product.add(zeros, signature, batch, [*operands, row])[0])
            sums[:-1] += part[0]
            sums[-1] += norm(part[0])

        with np.errstate(all="ignore"):
            fingerprint = self._products.batches.visit(add)
        assert fingerprint is not None
        summed = np.asarray(distribute.all_reduce(sums))
        return Probe(fingerprint, summed[:-1], float(summed[-1]))
