"""The reductions that can do without a large product, each with its quick and its written form."""

import collections
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import (
    Factor,
    Label,
    aligned,
    combined,
    contracted,
    count_of,
    labelled,
    operands_of,
    reduced,
    summed,
    underlying,
    volume,
)
from tapeflow._src.compiler.passes.guards import (
    Repair,
    all_of,
    cancels_little,
    is_normal_or_zero,
    smallest_normal,
    stays_in_range,
)
from tapeflow._src.compiler.passes.matching import Users, elements, made_by, scope_of
from tapeflow._src.compiler.passes.monomials import MAX_FACTORS, Monomial, total_of
from tapeflow._src.compiler.passes.networks import Expression, Network, Read, multiplied
from tapeflow._src.compiler.passes.rewriting import Values
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, Rules, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import absolute, div, less, mul, sub
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.statistics import norm, variance
from tapeflow._src.primitives.transcendental import sqrt
from tapeflow._src.templates.buckets import most

_LARGEST_WHOLE = 1 << 22  # Elements. A larger product is repaired in slices, even with no batch.
_LARGEST_COPY = 1 << 20  # Elements. A larger factor is only masked once that proves to be needed.
_LOOP_STEP = 100_000  # Multiply-adds that one step of a loop over examples costs.


class Verdict(NamedTuple):
    """Which slices of a contraction passed the checks of its sum of squares."""

    axis: int | None  # The axis of its result that was sliced.
    trusted: Tensor  # A flag for each slice, or one for all.


Verdicts = dict[Node, Verdict]


def _square(x: Tensor) -> Tensor:
    return mul(x, x)


def _unmasked(expressions: Sequence[Expression]) -> list[Monomial]:
    return multiplied([part.monomials(lambda f: f, masking=False) for part in expressions])


def _cost(monomials: Sequence[Monomial], out: Sequence[Label]) -> int:
    return sum(monomial.cost(out) for monomial in monomials)


def _searchable(monomials: Sequence[Monomial]) -> bool:
    return all(len(m.factors) + len(m.one_hots) <= MAX_FACTORS for m in monomials)


def _reader(values: Values) -> Read:
    return lambda factor: factor.rebuilt(values)


class Reordering:
    """A reduction to the labels `out`, of a product of `operands`."""

    def __init__(self, network: Network, operands: list[Expression], out: Sequence[Label]) -> None:
        self.network, self.operands, self.root = network, operands, network.root
        self.all_out = tuple(out)
        self.out = tuple(label for label in out if label in network.sizes)
        self.parts = [part for operand in operands for part in operand.walk()]
        self.leaves = [leaf for operand in operands for leaf in operand.leaves]
        self.sums = [part for part in self.parts if part.inner or part.adds]  # What can cancel.
        self.outer = [label for label in network.sizes if label >= 0]  # Those of the operands.
        # A repair cannot slice along the axis that a scatter indexes: no factor has it.
        self.scattered = {part.one_hot.label for part in self.parts if part.one_hot}
        written = self.root.inputs[0].dtype
        self.dtype = written if written is dtypes.float64 else dtypes.float32  # Of the quick form.

    @property
    def reads(self) -> list[Symbol]:
        masks = [part.mask for part in self.parts if part.mask]
        indices = [part.one_hot.indices for part in self.parts if part.one_hot]
        return [f.tensor for f in (*self.leaves, *masks, *indices) if isinstance(f.tensor, Symbol)]

    @property
    def opened(self) -> list[Expression]:
        return [part for part in self.parts if part.node in self.network.opened]

    @functools.cached_property
    def monomials(self) -> list[Monomial]:
        """In the old graph, for costs."""
        return _unmasked(self.operands)

    @functools.cached_property
    def saving(self) -> float | None:
        """What the quick form saves, which may be negative, or None if there is no such form."""
        if not self.opened:
            return None
        present = {label for monomial in self.monomials for label in monomial.labels}
        needed = {*self.outer, *(label for part in self.sums for label in part.inner)}
        gone = set(self.outer) - set(self.out)
        if not gone or present != needed or not all(gone <= m.labels for m in self.monomials):
            return None
        cost = self.quick_cost()
        as_written = volume(self.outer, self.network.sizes) + self.network.cost_of_opened
        return None if cost is None else as_written - cost

    def quick_cost(self) -> int | None:
        raise NotImplementedError

    def as_written(self, read: Read) -> Factor:
        raise NotImplementedError

    def rebuilt(self, values: Values, verdicts: Verdicts) -> Tensor:
        """The result by the quick form, checked and repaired."""
        raise NotImplementedError

    def _widened(self, factor: Factor) -> Factor:
        return factor.map(lambda x: cast(x, self.dtype))

    def _terms(
        self, expressions: Sequence[Expression], read: Read, masking: bool = True
    ) -> list[Monomial]:
        found = multiplied([part.monomials(read, masking) for part in expressions])
        return [monomial.map(lambda x: cast(x, self.dtype)) for monomial in found]

    def _pairs(
        self, terms: list[Monomial], of: Expression
    ) -> tuple[list[Monomial], list[Monomial]]:
        """The square of `of`: each term times itself, and times each later one, which counts twice.

        The second of a pair has inner labels of its own.
        """
        sizes = self.network.sizes
        names: dict[Label | None, Label] = {
            label: self.network.fresh_label(sizes[label]) for label in of.inner_labels
        }
        squares = [term.times(term.renamed(names)) for term in terms]
        return squares, [a.times(b.renamed(names)) for a, b in itertools.combinations(terms, 2)]

    def _slicing(self, labels: Sequence[Label]) -> Label | None:
        """Which of `labels` to repair along: that of the examples, if there is one."""
        largest = max(self.opened, key=lambda part: elements(part.value.tensor))
        choices = [a for a in largest.value.labels if a in labels and a not in self.scattered]
        counts = collections.Counter(label for leaf in largest.leaves for label in leaf.axes)
        # The examples of a batch of lookups come first, and its indices may be the same for all.
        counts.update(part.value.axes[0] for part in largest.walk() if part.one_hot)
        best = max(choices, key=counts.__getitem__, default=None)
        large = elements(largest.value.tensor) > _LARGEST_WHOLE
        return best if best is not None and (counts[best] > 1 or large) else None

    def _in_range(
        self,
        result: Factor,
        terms: list[Monomial],
        label: Label | None,
        negligible: float,
        power: int = 1,
    ) -> list[Factor]:
        """The checks of range for a sum of `terms`, each to that power."""
        flags, kept, sizes = [], _among(label, self.out), self.network.sizes
        for term in terms:
            gone = term.labels - set(self.out)
            inner = count_of(gone - set(self.outer), sizes)
            count = most(count_of(gone, sizes)) * most(inner) ** (power - 1) * len(terms) ** power
            flags.append(stays_in_range(result, term.peaks(kept) * power, count, kept, negligible))
        return flags

    def _repair(
        self, compute: Callable[[Read], Factor], label: Label | None, values: Values
    ) -> Repair:
        inputs: dict[Tensor, Tensor] = {x: values[x] for x in self.reads}
        return Repair(compute, inputs, label, 1 if label is None else self.network.sizes[label])

    def _as_result(self, result: Factor) -> Tensor:
        return cast(aligned(result, self.all_out), self.root.output.dtype)


def _among(label: Label | None, labels: Sequence[Label]) -> list[Label]:
    return [other for other in labels if other == label]


def _multiplied_sums(expressions: Sequence[Expression]) -> list[Expression]:
    """The sums that are multiplied together in a product. One that is nested in another is not."""
    found = []
    for part in expressions:
        below = _multiplied_sums(part.operands)
        if part.adds:
            found.append(part)
        elif part.inner:
            found += [part, *below] if len(below) > 1 else [part]
        else:
            found += below
    return found


class _Check(NamedTuple):
    """An inner sum whose terms must not cancel."""

    sum: Expression
    weights: list[Expression]  # The factors that weigh its elements.
    kept: tuple[Label, ...]  # There is a verdict for each position along these.


class Sum(Reordering):
    """Any sum of a product."""

    @functools.cached_property
    def _checks(self) -> list[_Check]:
        sums = _multiplied_sums(self.operands)
        if len(sums) < 2:
            return [check for one in sums for check in self._if_postponed(one)]
        inside = {part for one in sums for part in one.walk()}
        weights = [part for part in self.parts if not part.node and part not in inside]
        distinct = {(one.node, one.value.axes): one for one in sums}
        return [_Check(one, weights, self.out) for one in distinct.values()]

    def _if_postponed(self, one: Expression) -> list[_Check]:
        """The check for a lone inner sum, if the quick form may take it after an outer one.

        In a @ (b @ c), the terms of a @ b only cancel once they carry the errors of a long sum.
        """
        if any(part.adds for part in one.walk()):
            return []  # Its sum of squares has a verdict.
        batch = [a for a in one.value.labels if all(a in leaf.labels for leaf in one.leaves)]
        if set(one.value.labels) <= {*batch, *self.out}:
            return []
        return [_Check(one, [], tuple(a for a in self.out if a in batch))]

    def quick_cost(self) -> int | None:
        checked = [part for check in self._checks for part in check.sum.walk()]
        if not _searchable(self.monomials) or any(part.adds for part in checked):
            return None
        cost = _cost(self.monomials, self.out)
        for one, weights, kept in self._checks:
            scales = Monomial(tuple(part.value for part in weights))
            cost += self._pairs(_unmasked([one]), one)[0][0].times(scales).cost(kept)
        return cost

    def as_written(self, read: Read) -> Factor:
        first, *others = (self._widened(operand.as_written(read)) for operand in self.operands)
        return contracted(first, others[0], self.out) if others else summed(first, self.out)

    def _own_checks(self, read: Read) -> list[Factor]:
        flags = []
        for one, weights, kept in self._checks:
            (term,) = self._terms([one], read)
            scales = Monomial(tuple(self._widened(read(w.value)).map(absolute) for w in weights))
            squares = self._pairs([term], one)[0][0].times(scales).total(kept)
            of_terms = term.map(_square).times(scales).total(kept)
            flags.append(cancels_little(squares, of_terms, one.value.tensor.dtype))
            # These squares are not part of the result, so nothing else sees them underflow.
            flags.append(is_normal_or_zero(of_terms, term.peaks(kept)))
        return flags

    def rebuilt(self, values: Values, verdicts: Verdicts) -> Tensor:
        label, flags = self._slicing(self.outer), self._own_checks(_reader(values))
        for part in self.sums:
            # A slice whose norm was taken as written is summed as written, by the same steps. So
            # both see the same rounding errors, and dividing by the norm gives a norm of 1.
            if part.node in verdicts:
                axis, passed = verdicts[part.node]
                along = None if axis is None else part.value.axes[axis]
                label = along if along is None or along in self.outer else label
                flags.append(labelled(passed, [along]))
        read, repair = _reader(values), self._repair(self.as_written, label, values)
        attempt = functools.partial(self._attempt, label, flags)
        masks = [read(part.mask) for part in self.parts if part.mask]
        copies = bool(masks) or (bool(flags) and label is not None and label not in self.out)
        if not copies or all(elements(leaf.tensor) <= _LARGEST_COPY for leaf in self.leaves):
            return self._as_result(repair.where_needed(*attempt(read)))
        quick, trusted = attempt(read, masking=False)
        return self._as_result(repair.where_needed(quick, all_of([trusted, *masks], ()), attempt))

    def _attempt(
        self, label: Label | None, flags: list[Factor], read: Read, masking: bool = True
    ) -> tuple[Factor, Factor]:
        """The quick result, and where it is trusted. With `masking`, it lacks the other slices."""
        kept, terms = _among(label, self.outer), self._terms(self.operands, read, masking)
        if masking and flags and label not in self.out and (sound := all_of(flags, kept)).labels:
            terms = [term.masked(sound) for term in terms]
        quick = total_of(terms, self.out)
        in_range = self._in_range(quick, terms, label, smallest_normal(self.dtype))
        return quick, all_of(flags + in_range, kept)


class SumOfSquares(Reordering):
    """The Gram form: sum((A'B)^2) = sum(AA' * BB'). The one operand is what is squared.

    Where the inner sums are so long that the Gram matrices cost more than the product, it makes the
    product for one example at a time.
    """

    def __init__(self, network: Network, operands: list[Expression], out: Sequence[Label]) -> None:
        super().__init__(network, operands, out)
        # For the norm of an outer product, the quick form only reads each factor. In float64 that
        # costs no more, and squares of narrower floats cannot leave the range.
        separate = not self.sums and all(set(self.out) <= set(f.labels) for f in self.leaves)
        self.has_room = separate and self.dtype is not dtypes.float64
        if self.has_room:
            self.dtype = dtypes.float64

    @functools.cached_property
    def _gram_cost(self) -> int | None:
        squares, crossed = self._pairs(self.monomials, self.operands[0])
        return _cost(squares + crossed, self.out) if _searchable(squares) else None

    @functools.cached_property
    def _sliced_cost(self) -> int | None:
        """Of making one slice at a time, where that is the cheaper way."""
        if self.out != (self._label(),) or self._gram_cost is None or self.has_room:
            return None
        cost = _cost(self.monomials, self.outer) + _LOOP_STEP * volume(self.out, self.network.sizes)
        return cost if cost < self._gram_cost else None

    def quick_cost(self) -> int | None:
        return self._sliced_cost or self._gram_cost

    def _squares_as_written(self, read: Read) -> Factor:
        return summed(self._widened(self.operands[0].as_written(read)).map(_square), self.out)

    def as_written(self, read: Read) -> Factor:
        return self._squares_as_written(read)

    def _label(self) -> Label | None:
        return self._slicing(self.outer)

    def _negligible(self) -> float:
        return smallest_normal(self.dtype)

    def _finish(self, squares: Factor, terms: list[Monomial]) -> tuple[Factor, list[Factor]]:
        """The result from the sum of squares, and any more checks that it needs."""
        return squares, []

    def rebuilt(self, values: Values, verdicts: Verdicts) -> Tensor:
        label, terms = self._label(), self._terms(self.operands, _reader(values))
        if self._sliced_cost:
            squares = self._repair(self._squares_as_written, label, values).slice_by_slice()
        else:
            squares = self._by_gram_matrices(terms)
        quick, flags = self._finish(squares, terms)
        if not self.has_room:
            flags += self._in_range(squares, terms, label, self._negligible(), power=2)
        if self.sums:
            # Even squares that were taken as written need this: other readers reorder the sum.
            of_terms = total_of([term.map(_square) for term in terms], self.out)
            flags.append(cancels_little(squares, of_terms, self.sums[0].value.tensor.dtype))
        if not flags:
            return self._as_result(quick)
        trusted = all_of(flags, _among(label, self.out))
        for part in self.sums:
            if part.node and (label is None or label in part.value.axes):
                axis = None if label is None else part.value.axes.index(label)
                verdicts[part.node] = Verdict(axis, trusted.tensor)
        repair = self._repair(self.as_written, label, values)
        return self._as_result(repair.where_needed(quick, trusted))

    def _by_gram_matrices(self, terms: list[Monomial]) -> Factor:
        squares, crossed = self._pairs(terms, self.operands[0])
        total = total_of(squares, self.out)
        if not crossed:
            return total
        return combined(add, total, total_of(crossed, self.out).map(lambda x: add(x, x)))


class Norm(SumOfSquares):
    def as_written(self, read: Read) -> Factor:
        return reduced(norm, self.operands[0].as_written(read), self.out)

    def _label(self) -> Label | None:
        return self._slicing(self.out)

    def _negligible(self) -> float:
        return 0.0  # The root of a square that underflows is an ordinary number.

    def _finish(self, squares: Factor, terms: list[Monomial]) -> tuple[Factor, list[Factor]]:
        norms = squares.map(lambda x: sqrt(cast(x, dtypes.float64)))
        # Beyond this, an element may be infinite in its own dtype, and the norm has to show that.
        largest = min(float(part.value.tensor.dtype.max) for part in self.opened)
        return norms, [norms.map(lambda x: less(x, largest / 2))]


class Variance(SumOfSquares):
    """The mean square less the squared mean, where the two are far enough apart."""

    def quick_cost(self) -> int | None:
        cost = super().quick_cost()
        return None if cost is None else cost + _cost(self.monomials, self.out)

    def as_written(self, read: Read) -> Factor:
        return reduced(variance, self.operands[0].as_written(read), self.out)

    def _label(self) -> Label | None:
        choices = set(self.out) - self.scattered
        return next((a for a in self.opened[0].value.labels if a in choices), None)

    def _finish(self, squares: Factor, terms: list[Monomial]) -> tuple[Factor, list[Factor]]:
        count = count_of(set(self.outer) - set(self.out), self.network.sizes)
        mean, mean_square = (
            total.map(lambda x: div(x, count)) for total in (total_of(terms, self.out), squares)
        )
        spread = combined(sub, mean_square, mean.map(_square))
        return spread, [cancels_little(spread, mean_square, self.root.output.dtype)]


def _squared(operands: Sequence[Factor], root: Node) -> Factor | None:
    """The factor whose square is the product of `operands`, if there is one."""
    factors = list(map(underlying, operands))
    node = made_by(factors[0].tensor, mul)
    if len(factors) == 1 and node and scope_of(node) == scope_of(root):
        factors = [underlying(labelled(x, factors[0].axes)) for x in node.inputs]
    if len(factors) != 2:
        return None
    a, b = factors
    return a if a.tensor is b.tensor and a.axes == b.axes else None


def _reduction(root: Node) -> tuple[list[Factor], Sequence[Label]]:
    if root.primitive is contract:
        x, y = root.inputs
        return [*operands_of(x, y, root.params.left, root.params.right)], root.params.out
    labels = range(len(root.inputs[0].dims))
    return [labelled(root.inputs[0], labels)], [a for a in labels if a not in root.params.axes]


def squared_by(root: Node) -> Factor | None:
    """The factor whose squares a contraction, a sum, a norm or a variance adds up, if any."""
    operands, _ = _reduction(root)
    return operands[0] if root.primitive in (norm, variance) else _squared(operands, root)


def reordering_of(root: Node, users: Users, additions: Container[Node]) -> Reordering:
    """The form of a contraction, a sum, a norm or a variance, which may open `additions`."""
    (operands, out), base = _reduction(root), squared_by(root)
    network = Network(root, users, additions)
    for operand in operands:
        network.sizes |= operand.sizes
    if not base:
        return Sum(network, list(map(network.open, operands)), out)
    kinds: dict[Rules, type[SumOfSquares]] = {norm: Norm, variance: Variance}
    return kinds.get(root.primitive, SumOfSquares)(network, [network.open(base, depth=1)], out)
