"""Symbolic sizes against Python's ints."""

import operator
import random

import pytest

from tapeflow._src._native import first_fit
from tapeflow._src.ir.symbolic_sizes import Evaluation, bounds, ceil_div, larger, quotient, smaller
from tapeflow._src.templates.buckets import least, most, typical
from tapeflow._src.templates.guards import GuardedScope
from tapeflow._src.templates.patterns import make_template

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
ARITHMETIC += [smaller, larger, min, max, lambda a, b: a if a == b else abs(b)]


def formula(seed, values):
    """A few random steps of arithmetic and of branching."""
    rng, values = random.Random(seed), list(values)
    for _ in range(6):
        a, b = rng.choice(values), rng.choice([*values, rng.randrange(-5, 17)])
        values.append(rng.choice(ARITHMETIC)(*rng.sample([a, b], 2)) if a and b else a)
    return tuple(values)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_template_gives_what_ints_do_wherever_its_guards_hold(first):
    served = 0
    for seed in range(first, first + 100):
        rng = random.Random(seed)
        scope = GuardedScope([rng.randrange(2, 12) for _ in range(3)])
        results = formula(seed, scope.variables)
        ends = [(least(x), typical(x), most(x)) for x in results[-2:]]
        template = make_template(scope, results, None)
        for sizes in [
            tuple(scope.examples),
            *(tuple(rng.choices(range(2, 16), k=3)) for _ in range(30)),
        ]:
            found = first_fit([template], sizes)
            assert found is not NotImplemented or list(sizes) != scope.examples
            if found is not NotImplemented:
                served += 1
                assert found == formula(seed, sizes) == tuple(map(Evaluation(sizes), results))
                assert all(
                    bounds(x)[0] <= n <= bounds(x)[1] for x, n in zip(results, found, strict=True)
                )
                assert all(
                    a <= n <= c and a <= b <= c
                    for (a, b, c), n in zip(ends, found[-2:], strict=True)
                )
    assert served > 500


def test_variables_cancel_and_divide_without_guards():
    scope = GuardedScope([5, 7])
    n, m = scope.variables
    assert (n + 1) * (m - 1) * 8 // (m - 1) // 4 is 2 * n + 2
    assert type(n * m - m * n + 3) is int and quotient(n * m + 1, m) is None
    assert ceil_div(64 * n, 16) is 4 * n and n * m > m
    assert all(guard.relation.value != "==" for guard in scope.guards) and not scope.eliminated


def test_a_size_that_is_needed_as_a_number_is_pinned():
    scope = GuardedScope([5, 7])
    assert list(range(scope.variables[0])) == [0, 1, 2, 3, 4]
    template = make_template(scope, scope.variables[1], None)
    assert [first_fit([template], sizes) for sizes in ((5, 9), (6, 9))] == [9, NotImplemented]
