"""Rules that give the static shape of an op's results where its own code cannot prove one.

A rule takes those arguments of the op that it names. Operands come as they were given, and static
arguments as Python values, with UNKNOWN for each part that is not known. It returns the shape of
all results, or None if it has nothing to say.
"""

from collections.abc import Callable

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.sizes import UNKNOWN, Dims, Indices, as_vector, is_unknown, to_size
from tapeflow._src.ir.symbolic_sizes import bounds
from tapeflow._src.ir.trace import Trace

ShapeRule = Callable[..., Dims | None]


def of_rank(rank: int) -> ShapeRule:
    return lambda: (UNKNOWN,) * rank


def as_given(shape: Indices) -> Dims | None:
    """The shape that an argument spells out. A size of -1 is left open."""
    if shape is UNKNOWN:
        return None
    dims = map(to_size, as_vector(shape))
    return tuple(UNKNOWN if is_unknown(n) or bounds(n)[0] < 0 else n for n in dims)


def shape_of(x: TensorLike) -> Dims | None:
    """The static shape of an operand."""
    with Trace():  # What converting it stages is thrown away.
        return to_tensor(x).dims


def rank_of(x: TensorLike) -> Dims | None:
    """A shape of which only the rank is known, which is that of `x`."""
    dims = shape_of(x)
    return dims and (UNKNOWN,) * len(dims)


def reduced(axis: Indices | None, keepdims: bool | None) -> Dims | None:
    """A reduction over all axes gives a scalar."""
    return () if axis is None and keepdims is not UNKNOWN and not keepdims else None
