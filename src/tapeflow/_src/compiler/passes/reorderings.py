"""The reductions that can do without a large product, each with its quick and its written form."""

import collections
import functools
from collections.abc import Sequence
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
    smallest_normal,
    stays_in_range,
)
from tapeflow._src.compiler.passes.matching import Users, elements, made_by, scope_of
from tapeflow._src.compiler.passes.networks import (
    MAX_FACTORS,
    Expression,
    Network,
    Read,
    masked,
    product,
    product_cost,
)
from tapeflow._src.compiler.passes.rewriting import Values
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import absolute, div, less, mul, sub
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.statistics import norm, variance
from tapeflow._src.primitives.transcendental import sqrt
from tapeflow._src.templates.buckets import most

_LARGEST_WHOLE = 1 << 22  # Elements. A larger product is repaired in slices, even with no batch.


class Verdict(NamedTuple):
    """Which slices of a contraction passed the checks of its sum of squares."""

    axis: int | None  # The axis of its result that was sliced.
    trusted: Tensor  # A flag for each slice, or one for all.


Verdicts = dict[Node, Verdict]


def _square(x: Tensor) -> Tensor:
    return mul(x, x)


class Reordering:
    """A reduction to the labels `out`, of a product of `operands`."""

    def __init__(self, network: Network, operands: list[Expression], out: Sequence[Label]) -> None:
        self.network, self.operands, self.root = network, operands, network.root
        self.all_out = tuple(out)
        self.out = tuple(label for label in out if label in network.sizes)
        self.parts = [part for operand in operands for part in operand.walk()]
        self.leaves = [leaf for operand in operands for leaf in operand.leaves]
        self.sums = [part for part in self.parts if part.inner]  # The contractions that can cancel.
        self.outer = [label for label in network.sizes if label >= 0]  # Those of the operands.
        written = self.root.inputs[0].dtype
        self.dtype = written if written is dtypes.float64 else dtypes.float32  # Of the quick form.

    @property
    def reads(self) -> list[Symbol]:
        masks = [part.mask for part in self.parts if part.mask]
        return [f.tensor for f in (*self.leaves, *masks) if isinstance(f.tensor, Symbol)]

    @property
    def opened(self) -> list[Expression]:
        return [part for part in self.parts if part.node in self.network.opened]

    @functools.cached_property
    def saving(self) -> float | None:
        """What the quick form saves, which may be negative, or None if there is no such form."""
        present = {label for leaf in self.leaves for label in leaf.labels}
        needed = {*self.outer, *(label for part in self.sums for label in part.inner)}
        reduces = not set(self.outer) <= set(self.out)
        if not self.opened or not reduces or present != needed:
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

    def _factors(self, expressions: Sequence[Expression], values: Values) -> list[Factor]:
        found = [f for part in expressions for f in part.factors(lambda f: f.rebuilt(values))]
        return list(map(self._widened, found))

    def _twice(self, factors: list[Factor], of: Expression) -> list[Factor]:
        """The factors of the square of `of`. The second copy has inner labels of its own."""
        sizes = self.network.sizes
        names: dict[Label | None, Label] = {
            label: self.network.fresh_label(sizes[label]) for label in of.inner_labels
        }
        return factors + [Factor(f.tensor, tuple(names.get(a, a) for a in f.axes)) for f in factors]

    def _slicing(self, labels: Sequence[Label]) -> Label | None:
        """Which of `labels` to repair along: that of the examples, if there is one."""
        largest = max(self.opened, key=lambda part: elements(part.value.tensor))
        choices = [label for label in largest.value.labels if label in labels]
        counts = collections.Counter(label for leaf in largest.leaves for label in leaf.labels)
        best = max(choices, key=counts.__getitem__, default=None)
        large = elements(largest.value.tensor) > _LARGEST_WHOLE
        return best if best is not None and (counts[best] > 1 or large) else None

    def _in_range(
        self, result: Factor, factors: list[Factor], label: Label | None, negligible: float
    ) -> Factor:
        labels = {a for factor in factors for a in factor.labels}
        terms = most(count_of(labels - set(self.out), self.network.sizes))
        return stays_in_range(result, factors, terms, _among(label, self.out), negligible)

    def _repaired(
        self, quick: Factor, trusted: Factor, label: Label | None, values: Values
    ) -> Tensor:
        inputs: dict[Tensor, Tensor] = {x: values[x] for x in self.reads}
        size = 1 if label is None else self.network.sizes[label]
        repair = Repair(self.as_written, inputs, label, size)
        return self._as_result(repair.where_needed(quick, trusted))

    def _as_result(self, result: Factor) -> Tensor:
        return cast(aligned(result, self.all_out), self.root.output.dtype)


def _among(label: Label | None, labels: Sequence[Label]) -> list[Label]:
    return [other for other in labels if other == label]


def _multiplied_sums(expressions: Sequence[Expression]) -> list[Expression]:
    """The sums that are multiplied together in a product. One that is nested in another is not."""
    found = []
    for part in expressions:
        below = _multiplied_sums(part.operands)
        if part.inner:
            found += [part, *below] if len(below) > 1 else [part]
        else:
            found += below
    return found


class Sum(Reordering):
    """Any sum of a product. With one inner sum, every order has the same bound on its error."""

    @functools.cached_property
    def _checked(self) -> tuple[list[Expression], list[Expression]]:
        """The sums that must not cancel, and the factors that weigh their elements."""
        sums = _multiplied_sums(self.operands)
        inside = {part for one in sums for part in one.walk()}
        weights = [part for part in self.parts if not part.node and part not in inside]
        distinct = {(one.node, one.value.axes): one for one in sums}
        return list(distinct.values()) if len(sums) > 1 else [], weights

    def quick_cost(self) -> int | None:
        if len(self.leaves) > MAX_FACTORS:
            return None
        sums, weights = self._checked
        scales = [part.value for part in weights]
        checks = [self._twice(one.leaves, one) + scales for one in sums]
        return sum(product_cost(factors, self.out) for factors in [self.leaves, *checks])

    def as_written(self, read: Read) -> Factor:
        first, *others = (self._widened(operand.as_written(read)) for operand in self.operands)
        return contracted(first, others[0], self.out) if others else summed(first, self.out)

    def _own_checks(self, values: Values) -> list[Factor]:
        sums, weights = self._checked
        scales = [factor.map(absolute) for factor in self._factors(weights, values)]
        flags = []
        for one in sums:
            factors = self._factors([one], values)
            squares = product(self._twice(factors, one) + scales, self.out)
            of_terms = product([factor.map(_square) for factor in factors] + scales, self.out)
            flags.append(cancels_little(squares, of_terms, one.value.tensor.dtype))
            # These squares are not part of the result, so nothing else sees them underflow.
            flags.append(of_terms.map(lambda x: less(smallest_normal(x.dtype), x)))
        return flags

    def rebuilt(self, values: Values, verdicts: Verdicts) -> Tensor:
        label, flags = self._slicing(self.outer), self._own_checks(values)
        for part in self.sums:
            # A slice whose norm was taken as written is summed as written, by the same steps. So
            # both see the same rounding errors, and dividing by the norm gives a norm of 1.
            if part.node in verdicts:
                axis, trusted = verdicts[part.node]
                along = None if axis is None else part.value.axes[axis]
                label = along if along is None or along in self.outer else label
                flags.append(labelled(trusted, [along]))
        kept, factors = _among(label, self.outer), self._factors(self.operands, values)
        if flags and label not in self.out and (sound := all_of(flags, kept)).labels:
            factors = masked(factors, sound)
        quick = product(factors, self.out)
        flags.append(self._in_range(quick, factors, label, smallest_normal(self.dtype)))
        return self._repaired(quick, all_of(flags, kept), label, values)


class SumOfSquares(Reordering):
    """The Gram form: sum((A'B)^2) = sum(AA' * BB'). The one operand is what is squared."""

    def __init__(self, network: Network, operands: list[Expression], out: Sequence[Label]) -> None:
        super().__init__(network, operands, out)
        # For the norm of an outer product, the quick form only reads each factor. In float64 that
        # costs no more, and squares of narrower floats cannot leave the range.
        separate = not self.sums and all(set(self.out) <= set(f.labels) for f in self.leaves)
        self.has_room = separate and self.dtype is not dtypes.float64
        if self.has_room:
            self.dtype = dtypes.float64

    def quick_cost(self) -> int | None:
        factors = self._twice(self.leaves, self.operands[0])
        return product_cost(factors, self.out) if len(factors) <= MAX_FACTORS else None

    def as_written(self, read: Read) -> Factor:
        return summed(self._widened(self.operands[0].as_written(read)).map(_square), self.out)

    def _label(self) -> Label | None:
        return self._slicing(self.outer)

    def _negligible(self) -> float:
        return smallest_normal(self.dtype)

    def _finish(self, squares: Factor, factors: list[Factor]) -> tuple[Factor, list[Factor]]:
        """The result from the sum of squares, and any more checks that it needs."""
        return squares, []

    def rebuilt(self, values: Values, verdicts: Verdicts) -> Tensor:
        label, factors = self._label(), self._factors(self.operands, values)
        doubled = self._twice(factors, self.operands[0])
        squares = product(doubled, self.out)
        quick, flags = self._finish(squares, factors)
        if not self.has_room:
            flags.append(self._in_range(squares, doubled, label, self._negligible()))
        if self.sums:
            of_terms = product([factor.map(_square) for factor in factors], self.out)
            flags.append(cancels_little(squares, of_terms, self.sums[0].value.tensor.dtype))
        if not flags:
            return self._as_result(quick)
        trusted = all_of(flags, _among(label, self.out))
        for part in self.sums:
            if part.node and (label is None or label in part.value.axes):
                axis = None if label is None else part.value.axes.index(label)
                verdicts[part.node] = Verdict(axis, trusted.tensor)
        return self._repaired(quick, trusted, label, values)


class Norm(SumOfSquares):
    def as_written(self, read: Read) -> Factor:
        return reduced(norm, self.operands[0].as_written(read), self.out)

    def _label(self) -> Label | None:
        return self._slicing(self.out)

    def _negligible(self) -> float:
        return 0.0  # The root of a square that underflows is an ordinary number.

    def _finish(self, squares: Factor, factors: list[Factor]) -> tuple[Factor, list[Factor]]:
        norms = squares.map(lambda x: sqrt(cast(x, dtypes.float64)))
        # Beyond this, an element may be infinite in its own dtype, and the norm has to show that.
        largest = min(float(part.value.tensor.dtype.max) for part in self.opened)
        return norms, [norms.map(lambda x: less(x, largest / 2))]


class Variance(SumOfSquares):
    """The mean square less the squared mean, where the two are far enough apart."""

    def quick_cost(self) -> int | None:
        cost = super().quick_cost()
        return None if cost is None else cost + product_cost(self.leaves, self.out)

    def as_written(self, read: Read) -> Factor:
        return reduced(variance, self.operands[0].as_written(read), self.out)

    def _label(self) -> Label | None:
        return next((a for a in self.opened[0].value.labels if a in self.out), None)

    def _finish(self, squares: Factor, factors: list[Factor]) -> tuple[Factor, list[Factor]]:
        count = count_of(set(self.outer) - set(self.out), self.network.sizes)
        mean, mean_square = (
            total.map(lambda x: div(x, count)) for total in (product(factors, self.out), squares)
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


def reordering_of(root: Node, users: Users) -> Reordering:
    """The form of a contraction, a sum, a norm or a variance."""
    if root.primitive is contract:
        x, y = root.inputs
        operands, out = [*operands_of(x, y, root.params.left, root.params.right)], root.params.out
    else:
        labels = range(len(root.inputs[0].dims))
        operands = [labelled(root.inputs[0], labels)]
        out = tuple(label for label in labels if label not in root.params.axes)
    network = Network(root, users)
    for operand in operands:
        network.sizes |= operand.sizes
    if root.primitive in (norm, variance):
        kind = Norm if root.primitive is norm else Variance
        return kind(network, [network.open(operands[0], depth=1)], out)
    if base := _squared(operands, root):
        return SumOfSquares(network, [network.open(base, depth=1)], out)
    return Sum(network, list(map(network.open, operands)), out)
