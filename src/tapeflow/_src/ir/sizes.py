"""Sizes as ops and shape rules see them: tuples of ints, symbolic sizes and UNKNOWN."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, SupportsIndex, TypeAlias, TypeVar, cast

from tapeflow._src.ir.paths import Path, path_of
from tapeflow._src.ir.symbolic_sizes import SymbolicSize, equal, same
from tapeflow._src.util.errors import ShapeError, UnknownSizeError

Indices = SupportsIndex | Iterable[SupportsIndex | None]  # A shape or axes, as an op is given them.
Dims = tuple[Any, ...]
_MAX_RESULTS = 1 << 20
_MAX_SUBSET_RANK = 10  # Up to this rank, a proof lists the sets of axes that unknown ones may be.


class Unknown:
    """A size that is not known yet. Arithmetic on it is unknown too, and asking for it fails."""

    def _unknown(self, *_: "Size") -> "Unknown":
        return self

    def _refuse(self, *_: "Size") -> NoReturn:
        raise UnknownSizeError("a size is needed here that is not known while tracing")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _unknown
    __bool__ = __index__ = __int__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __repr__(self) -> str:
        return "None"


UNKNOWN: Any = Unknown()  # Typed like the items of Dims, so that it can stand among ints.
Size: TypeAlias = int | Unknown
_Size = TypeVar("_Size", bound=Size)


def is_unknown(*sizes: object) -> bool:
    """Whether any of these is UNKNOWN, or a variable that stands for an unknown size in a proof.

    Only the types of the op's results count then. So it can leave out checks, and work that needs
    the number, which is also quicker than asking: each question doubles the paths of the proof.
    The size of a result must then be the right expression, or `some_size`.
    """
    for size in sizes:
        if size is UNKNOWN or (type(size) is SymbolicSize and type(size.scope) is Path):
            return True
    return False


def some_size(*sources: object) -> int:
    """A size of which nothing is known, for one that follows from the unknown `sources`."""
    return path.variable() if (path := path_of(*sources)) else UNKNOWN


def compatible(a: Size, b: Size) -> bool:
    """Whether two sizes are equal, or may turn out to be."""
    return a is b or is_unknown(a, b) or a == b or equal(cast(int, a), cast(int, b))


def all_equal(a: Dims, b: Dims) -> bool:
    """Whether two shapes that have to be equal are, as far as they are known."""
    return len(a) == len(b) and all(map(compatible, a, b))


def merge(a: _Size, b: _Size, what: str = "sizes") -> _Size:
    """The size that `a` and `b` both stand for."""
    if not compatible(a, b):
        raise ShapeError(f"{what} must be equal, but are {a} and {b}")
    return b if is_unknown(a) and b is not UNKNOWN else a


def merge_dims(a: Dims | None, b: Dims | None) -> Dims | None:
    """The most exact shape that satisfies both."""
    if a is None or b is None:
        return b if a is None else a
    if not all_equal(a, b):
        raise ShapeError(f"shapes {list(a)} and {list(b)} are not compatible")
    return tuple(map(merge, a, b))


def common_dims(a: Dims | None, b: Dims | None) -> Dims | None:
    """The most exact shape that covers both."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else UNKNOWN for x, y in zip(a, b, strict=True))


def broadcast_dims(a: Dims, b: Dims) -> Dims:
    if not b or a is b or (len(a) == len(b) and all(map(same, a, b))):
        return a
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    dims = tuple(itertools.starmap(_broadcast_size, pairs))
    if any(size is None for size in dims):
        raise ShapeError(f"shapes {list(a)} and {list(b)} cannot be broadcast together")
    return dims


def _broadcast_size(a: int, b: int) -> int | None:
    if not is_unknown(a, b):
        return b if a == 1 else a if b == 1 or compatible(a, b) else None
    if a is b:
        return a
    if is_unknown(a) and is_unknown(b):
        return some_size(a, b)
    unknown, known = (a, b) if is_unknown(a) else (b, a)
    return unknown if known == 1 else known


def to_size(value: SupportsIndex) -> Any:
    """An integer argument of an op, which may be symbolic or UNKNOWN."""
    return value if value is UNKNOWN or type(value) is SymbolicSize else operator.index(value)


def as_vector(value: Indices) -> Dims:
    """The items of a sequence, or one number by itself. An array of rank 0 is one number."""
    if isinstance(value, Iterable) and getattr(value, "ndim", True):
        return tuple(value)
    return (value,)


def to_dims(shape: Indices) -> Dims:
    """A shape argument of an op; a single number stands for a vector."""
    sizes = as_vector(shape)
    if shape is not None and any(size is None for size in sizes):
        raise ShapeError(f"a shape must be fully known here, but is {list(sizes)}")
    return tuple(map(to_size, sizes))


def to_shape(shape: Indices) -> Dims:
    """Like `to_dims`, for a shape in which no size may be negative."""
    dims = to_dims(shape)
    if any(not is_unknown(size) and size < 0 for size in dims):
        raise ShapeError(f"a size must not be negative, but the shape is {list(dims)}")
    return dims


def to_count(value: SupportsIndex) -> int:
    """How many tensors an op is to return."""
    count = operator.index(value)
    if count > _MAX_RESULTS:
        raise ShapeError(f"an op may return up to {_MAX_RESULTS} tensors, not {count}")
    return count


def to_axis(axis: SupportsIndex, rank: int) -> int:
    if rank and (path := path_of(axis)):
        assert isinstance(axis, SymbolicSize)
        path.require(axis, -rank, rank - 1)
        return operator.index(axis % rank)
    index = operator.index(axis)
    if not -rank <= index < rank:
        raise ShapeError(f"axis {index} is out of range for rank {rank}")
    return index % rank


def to_axes(axis: Indices | None, rank: int) -> tuple[int, ...]:
    """Sorted, distinct axes; None stands for all of them."""
    if axis is None:
        return tuple(range(rank))
    given = to_dims(axis)
    if (path := path_of(*given)) and 1 < len(given) <= rank <= _MAX_SUBSET_RANK:
        known = {to_axis(one, rank) for one in given if not is_unknown(one)}
        subsets = itertools.combinations(range(rank), len(given))
        return path.choose([axes for axes in subsets if known <= set(axes)])
    if path and len(given) > rank:
        raise ShapeError(f"{len(given)} axes are too many for rank {rank}")
    axes = sorted(to_axis(one, rank) for one in given)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axes {list(to_dims(axis))} name an axis twice")
    return tuple(axes)


def replace(values: Sequence[object], index: int, *new: object) -> Dims:
    """`values` with the item at `index` replaced by any number of new ones."""
    return (*values[:index], *new, *values[index + 1 :])
