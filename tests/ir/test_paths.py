"""The paths through code that asks about unknown sizes cover what any real sizes would do."""

import itertools
import operator

import numpy as np

from tapeflow._src.ir.paths import Path
from tapeflow._src.ir.symbolic_sizes import bounds
from tapeflow._src.util.errors import ShapeError

ARITHMETIC = [operator.add, operator.sub, operator.mul]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt]


def answers(seed, a, b):
    """Asks four random questions about small expressions, some of which come up twice."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    terms = [a, b, a // 2, b % 3, 2 * a - 3]
    terms += [pick(ARITHMETIC)(pick(terms), pick(terms)) for _ in range(2)]
    return tuple(
        pick(COMPARISONS)(pick(terms) * pick([1, -2, 3]), pick([*terms, 0, 1, 4])) for _ in range(4)
    )


def test_any_sizes_take_a_path_whose_bounds_hold_them():
    for seed in range(50):
        found, path = {}, Path()
        while path:
            a, b = path.variable(), path.variable((-9, 9))
            try:
                taken = answers(seed, a, b)
                found.setdefault(taken, []).append((bounds(a), bounds(b)))
            except ShapeError:  # The answers contradict each other.
                pass
            path = path.following()
        for a, b in itertools.product(range(6), range(-3, 5)):
            boxes = found[answers(seed, a, b)]
            assert any(x[0] <= a <= x[1] and y[0] <= b <= y[1] for x, y in boxes), (seed, a, b)


def test_a_question_is_not_asked_twice():
    path = Path()
    size = path.variable()
    assert (size > 4, size >= 3, size == 0, 2 * size > 9) == (True, True, False, True)
    assert len(path.counts) == 1
