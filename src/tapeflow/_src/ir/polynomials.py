"""Polynomials with integer coefficients, in unknowns that are numbered."""

from collections.abc import Iterable, Mapping

Monomial = tuple[int, ...]  # Its unknowns in rising order, each as often as its power says.
# The terms, from the highest degree to the constant. None has a coefficient of 0.
Polynomial = tuple[tuple[Monomial, int], ...]


def _order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    """Multiplying by a monomial keeps this order, which long division relies on."""
    return -len(term[0]), term[0]


def collect(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    """The sum of any terms."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    return tuple(sorted(kept, key=_order) if len(kept) > 1 else kept)


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def plus_constant(a: Polynomial, value: int) -> Polynomial:
    if a and not a[-1][0]:
        a, value = a[:-1], value + a[-1][1]
    return (*a, ((), value)) if value else a


def scale(a: Polynomial, factor: int) -> Polynomial:
    return tuple([(monomial, factor * c) for monomial, c in a]) if factor else ()


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return collect([(tuple(sorted(m + n)), c * d) for m, c in a for n, d in b])


def shift(a: Polynomial, offsets: Mapping[int, int]) -> Polynomial:
    """The polynomial with each unknown plus its offset in the place of that unknown."""
    terms: list[tuple[Monomial, int]] = []
    for monomial, coefficient in a:
        parts: list[tuple[Monomial, int]] = [((), coefficient)]
        for i in monomial:
            parts = [*(((*m, i), c) for m, c in parts), *((m, c * offsets[i]) for m, c in parts)]
        terms += parts
    return collect(terms)


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for unknown in factor:
        if unknown not in rest:
            return None
        rest.remove(unknown)
    return tuple(rest)


def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a remainder, with the terms that the first term of `b` cannot divide."""
    (lead, unit), quotient, remainder = b[0], [], []
    if not lead:
        whole = [(monomial, c // unit) for monomial, c in a if c % unit == 0]
        return tuple(whole), tuple([term for term in a if term[1] % unit])
    while a:
        monomial, coefficient = a[0]
        rest = _without(monomial, lead)
        if rest is None or coefficient % unit:
            remainder.append(a[0])
            a = a[1:]
        else:
            quotient.append((rest, coefficient // unit))
            a = collect(a + multiply(((rest, -coefficient // unit),), b))
    return tuple(quotient), tuple(remainder)
