"""Products of many factors, summed over some of their labels: what they cost, and in which order.

A lookup counts as a product with a one-hot factor, which is never made: to multiply by it is to
gather from the other factors, or to scatter into the result. Costs are in multiply-adds of a large
matmul.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import (
    ELEMENT_COST,
    Factor,
    Label,
    aligned,
    combined,
    contracted,
    reduced,
    summed,
    volume,
)
from tapeflow._src.compiler.passes.matching import checked_indices
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import absolute, equal
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import full
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.templates.buckets import typical

MAX_FACTORS = 6  # The search for the best order of more would take too long.


class OneHot(NamedTuple):
    """A factor that is 1 where the position along `label` equals the index, and 0 elsewhere."""

    indices: Factor
    label: Label
    size: int

    def picks_from(self, factor: Factor) -> Factor:
        """`factor` at the indices, whose labels take the place of `label`."""
        if self.label not in factor.labels:
            return factor
        shared = [a for a in factor.labels if a in self.indices.labels]
        own = [a for a in self.indices.labels if a not in shared]
        order = shared + [a for a in factor.labels if a not in shared]
        axis = order.index(self.label)
        table, indices = aligned(factor, order), aligned(self.indices, shared + own)
        picked = gather(table, indices, axis, len(shared))
        return Factor(picked, (*order[:axis], *own, *order[axis + 1 :]))


class Monomial(NamedTuple):
    """A product of factors. Some other factor has all the labels of each one-hot's indices."""

    factors: tuple[Factor, ...]
    one_hots: tuple[OneHot, ...] = ()

    @property
    def labels(self) -> set[Label]:
        return {a for f in self.factors for a in f.labels} | {one.label for one in self.one_hots}

    def times(self, other: "Monomial") -> "Monomial":
        return Monomial(self.factors + other.factors, self.one_hots + other.one_hots)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Monomial":
        """The product after an elementwise function of each factor, which must keep 0 and 1."""
        return Monomial(tuple(f.map(function) for f in self.factors), self.one_hots)

    def renamed(self, names: Mapping[Label | None, Label]) -> "Monomial":
        def rename(factor: Factor) -> Factor:
            return Factor(factor.tensor, tuple(names.get(a, a) for a in factor.axes))

        one_hots = [
            OneHot(rename(one.indices), names.get(one.label, one.label), one.size)
            for one in self.one_hots
        ]
        return Monomial(tuple(map(rename, self.factors)), tuple(one_hots))

    def masked(self, mask: Factor) -> "Monomial":
        """Zero outside the mask, in all the factors that have its labels: 0 times NaN is NaN."""
        covers = set(mask.labels).issubset
        if not any(covers(f.labels) for f in self.factors):
            dtype = self.factors[0].tensor.dtype
            return self.times(Monomial((mask.map(lambda x: cast(x, dtype)),)))
        factors = (masked(f, mask) if covers(f.labels) else f for f in self.factors)
        return Monomial(tuple(factors), self.one_hots)

    def peaks(self, kept: Sequence[Label]) -> list[Factor]:
        """The largest magnitudes in each factor, along the labels that it shares or that are kept.

        A factor's sum of squares is taken along the same axes, so one pass serves all the checks.
        """
        labels = [a for factor in self.factors for a in factor.labels]
        shared = {*kept, *(a for a in labels if labels.count(a) > 1)}
        return [reduced(reduce_max, factor.map(absolute), shared) for factor in self.factors]

    def total(self, out: Sequence[Label]) -> Factor:
        """The product, summed down to those of the labels in `out` that it has."""
        if not self.one_hots:
            return _product(self.factors, out)
        one, rest = self.one_hots[0], self._at_first_indices()
        if one.label not in out:
            return rest.total(out)
        batch = [a for a in one.indices.labels if a in out]
        lookups = [a for a in one.indices.labels if a not in out]
        row = [a for a in out if a in rest.labels and a not in batch]
        rows = aligned(rest.total(batch + lookups + row), batch + lookups + row)
        dims = (*rows.dims[: len(batch)], one.size, *rows.dims[len(batch + lookups) :])
        indices, axis = aligned(one.indices, batch + lookups), len(batch)
        table = scatter(full(dims, 0, rows.dtype), indices, rows, "add", axis, axis)
        return Factor(table, (*batch, one.label, *row))

    def _at_first_indices(self) -> "Monomial":
        """The other factors, where the first one-hot is 1."""
        (one, *others), dtype = self.one_hots, self.factors[0].tensor.dtype

        def meet(*indices: Tensor) -> Tensor:
            return cast(equal(*(checked_indices(x, one.size) for x in indices)), dtype)

        met = [combined(meet, one.indices, o.indices) for o in others if o.label == one.label]
        left = tuple(other for other in others if other.label != one.label)
        return Monomial((*map(one.picks_from, self.factors), *met), left)

    def cost(self, out: Sequence[Label]) -> int:
        """Of `total`."""
        groups, out = [f.labels for f in self.factors], tuple(out)
        sizes = {label: size for f in self.factors for label, size in f.sizes.items()}
        sizes |= {one.label: one.size for one in self.one_hots}
        groups += [(*one.indices.labels, one.label) for one in self.one_hots]
        extra = 0
        for one in reversed(self.one_hots):
            if one.label in out:
                extra += ELEMENT_COST * volume([a for a in out if a in sizes], sizes)
            groups, out = [_picked(labels, one) for labels in groups], _picked(out, one)
        extra += ELEMENT_COST * volume(groups[0], sizes) if len(groups) == 1 else 0
        return extra + sum(step.cost for step in _steps(groups, out, sizes))


def _picked(labels: tuple[Label, ...], one: OneHot) -> tuple[Label, ...]:
    if one.label not in labels:
        return labels
    return tuple(a for a in dict.fromkeys(labels + one.indices.labels) if a != one.label)


def masked(factor: Factor, mask: Factor) -> Factor:
    return combined(lambda condition, x: select(condition, x, 0), mask, factor)


def total_of(monomials: Sequence[Monomial], out: Sequence[Label]) -> Factor:
    """The sum of the monomials' totals."""
    return functools.reduce(functools.partial(combined, add), [m.total(out) for m in monomials])


class _Step(NamedTuple):
    first: int  # Two positions in the list of factors, whose product goes to its end.
    second: int
    labels: tuple[Label, ...]
    cost: int


def _steps(
    factors: Sequence[tuple[Label, ...]], out: Sequence[Label], sizes: dict[Label, int]
) -> list[_Step]:
    extents = tuple((label, typical(size)) for label, size in sizes.items())
    return _search(tuple(factors), tuple(out), extents) if len(factors) > 1 else []


@functools.lru_cache(256)
def _search(
    factors: tuple[tuple[Label, ...], ...],
    out: tuple[Label, ...],
    extents: tuple[tuple[Label, int], ...],
) -> list[_Step]:
    import opt_einsum  # Slow to import, and only large graphs get here.

    groups, sizes, steps = list(factors), dict(extents), []
    search = opt_einsum.paths.optimal if len(groups) <= MAX_FACTORS else opt_einsum.paths.greedy
    for pair in search(list(map(frozenset, groups)), frozenset(out) & set(sizes), sizes):
        first, second = sorted(pair)
        b, a = groups.pop(second), groups.pop(first)
        needed = {*out, *itertools.chain(*groups)}
        groups.append(tuple(label for label in dict.fromkeys(a + b) if label in needed))
        moved = sum(volume(labels, sizes) for labels in (a, b, groups[-1]))
        steps.append(_Step(first, second, groups[-1], volume(a + b, sizes) + ELEMENT_COST * moved))
    return steps


def _product(factors: Sequence[Factor], out: Sequence[Label]) -> Factor:
    left = list(factors)
    sizes = {label: size for factor in factors for label, size in factor.sizes.items()}
    for step in _steps([f.labels for f in factors], out, sizes):
        b, a = left.pop(step.second), left.pop(step.first)
        left.append(contracted(a, b, step.labels if left else out))
    return summed(left[0], out)
