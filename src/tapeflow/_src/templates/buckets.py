"""What planning may know of a symbolic size: its bucket, and never its example.

Cost models read `typical`, which is one number for all the sizes in a bucket. So a plan serves the
whole bucket, and does not depend on which of its sizes came first. An int is a bucket of its own.
"""

from collections.abc import Iterable

from tapeflow._src.ir.symbolic_sizes import (
    Evaluation,
    SymbolicSize,
    bounds,
    equal,
    quotient,
    variables_in,
)
from tapeflow._src.templates.guards import Bucket, GuardedScope

_ANY_SIZE = 32
_LOOSE = 8  # The widest ratio of the ends of a bucket, for each factor of its sizes.


def bucket_of(value: int) -> Bucket:
    """From one power of 4 to the next, so that each is on one side of the widths of vectors."""
    if value < 4:
        return Bucket(value, value, value) if value < 2 else Bucket(2, 3, 3)
    least = 1 << (value.bit_length() - 1) // 2 * 2
    return Bucket(least, 2 * least, 4 * least - 1)


def _own_bucket(size: SymbolicSize, scope: GuardedScope) -> Bucket:
    if size < 0:
        return Bucket(-most(-size), -typical(-size), -least(-size))
    found = bucket_of(scope.example(size))
    guarded = found.least <= size <= found.most
    assert guarded
    return found


def _scope_of(size: SymbolicSize) -> GuardedScope:
    assert isinstance(size.scope, GuardedScope)
    return size.scope


def _around(size: SymbolicSize, usual: int) -> Bucket:
    low, high = bounds(size)
    return Bucket(low, min(max(low, usual), high), high)


def _bucket(size: SymbolicSize) -> Bucket:
    scope = size.scope
    if not isinstance(scope, GuardedScope):  # No program comes of this, so any number will do.
        return _around(size, _ANY_SIZE)
    if scope.assumed_size:
        return _around(size, scope.assumed_size)
    if size not in scope.buckets:
        scope.buckets[size] = _from_variables(size, scope)
    return scope.buckets[size]


def _from_variables(size: SymbolicSize, scope: GuardedScope) -> Bucket:
    usual: dict[int, int] = {}
    for variable in variables_in(size):
        low, usual[variable], high = bucket_of(scope.examples[variable])
        scope.narrow(variable, low, high)
    least, most = bounds(size)
    # The buckets of the variables may say too little of a difference between them.
    subtracts = any(c < 0 for monomial, c in size.terms if monomial)
    if least < 1 or (subtracts and most > least * _LOOSE ** len(size.terms[0][0])):
        return _own_bucket(size, scope)
    try:
        typical = Evaluation(usual)(size)
    except ZeroDivisionError:
        return _own_bucket(size, scope)
    return Bucket(least, min(max(typical, least), most), most)


def typical(size: int) -> int:
    return _bucket(size).typical if type(size) is SymbolicSize else size


def least(size: int) -> int:
    return _bucket(size).least if type(size) is SymbolicSize else size


def most(size: int) -> int:
    return _bucket(size).most if type(size) is SymbolicSize else size


def coarsely(size: int) -> Bucket:
    """The bucket of a size, which for an int is that of a variable with its value."""
    return _bucket(size) if type(size) is SymbolicSize else bucket_of(size)


def exactly(size: int) -> Bucket:
    """The bucket of a size, which for an int holds that alone."""
    return _bucket(size) if type(size) is SymbolicSize else Bucket(size, size, size)


def reaches(size: int, threshold: int) -> bool:
    """size >= threshold, for a choice between plans that are both right."""
    exact = type(size) is SymbolicSize and _scope_of(size).takes_chances
    return (size if exact else typical(size)) >= threshold


def divides(unit: int, size: int) -> bool:
    """Whether a shortcut may count on `size` being a multiple of `unit`."""
    if quotient(size, unit) is not None:
        return True
    return type(size) is SymbolicSize and _scope_of(size).takes_chances and equal(size % unit, 0)


def splits(unit: int, size: int) -> bool:
    """Like `divides`, where `size // unit` has to be an exact factor of the expression.

    A variable that is found to be a multiple is one for all to see when the work is done again.
    """
    return divides(unit, size) and quotient(size, unit) is not None


def _nesting_order(size: int) -> tuple[int, int]:
    if type(size) is not SymbolicSize:
        return size, 0
    return _scope_of(size).example(size), len(size.terms[0][0])


def by_nesting(sizes: Iterable[int]) -> list[int]:
    """Sorts sizes of which each divides the next. Others come out in an order that means nothing.

    This reads the example, but such sizes have the same order at every example.
    """
    ordered = list(sizes)
    ordered.sort(key=_nesting_order if SymbolicSize in map(type, ordered) else None)
    return ordered
