"""The nodes that have no input."""

import glob
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.composites import CompositeSpec
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import DTypeError, InvalidArgumentError, ShapeError
from tapeflow.data import layouts
from tapeflow.data.layouts import Element, Layout
from tapeflow.data.nodes import INFINITE_CARDINALITY, Failure, Item, Node, Run, Seed, attempt
from tapeflow.data.tables import CHUNK, Column, Positions, counted, tensor_of


def detached(tensor: Tensor) -> Tensor:
    """The same data as a tensor that no tape watches. No gradient passes through a dataset."""
    return tensor_of(to_numpy(tensor), tensor.dtype)


def common_length(lengths: Iterable[int | None]) -> int | None:
    """The first size that the parts of an element share, if any is known."""
    known = [length for length in lengths if length is not None]
    if len(set(known)) > 1:
        raise ShapeError(f"all parts must have the same first size to be sliced, but have {known}")
    return known[0] if known else None


def length_of(tensor: Tensor) -> int:
    if not tensor.dims:
        raise ShapeError(f"cannot slice {tensor.type}, since a scalar has no first axis")
    return len(tensor)


class Elements(Node):
    """Elements that are at hand."""

    def __init__(self, elements: Sequence[Element]) -> None:
        super().__init__()
        self._elements, self.cardinality = elements, len(elements)

    def _items(self, run: Run) -> Iterator[Item]:
        return iter(self._elements)


def single(element: Element) -> Node:
    return Elements([tuple(map(detached, element))])


class Slices(Node):
    """The rows of tensors."""

    def __init__(self, tensors: Element) -> None:
        super().__init__()
        self.cardinality = common_length(map(length_of, tensors)) or 0
        self.columns = [Column(x.dtype, to_numpy(x)) for x in tensors]

    def positions(self, run: Run) -> Iterator[Positions]:
        return counted(0, 1, self.cardinality)


def matching_files(patterns: Tensor) -> Node:
    given = to_numpy(patterns).ravel().tolist()
    names = [name for pattern in given for name in glob.glob(pattern, include_hidden=True)]
    if not names:
        shown = ", ".join(pattern.decode(errors="replace") for pattern in given)
        raise InvalidArgumentError(f"no files match the pattern {shown}")
    return Slices((from_numpy(np.array(sorted(names), object)),))


class Range(Node):
    """Evenly spaced integers, without end if `stop` is None."""

    def __init__(self, start: IntLike, stop: IntLike | None, step: IntLike, dtype: DType) -> None:
        super().__init__()
        self._start, self._step = operator.index(start), operator.index(step)
        self.columns, self.cardinality = [Column(dtype, None)], INFINITE_CARDINALITY
        if stop is not None:
            if self._step == 0:
                raise InvalidArgumentError("the step of a range must not be 0")
            self.cardinality = max(0, -((self._start - operator.index(stop)) // self._step))

    def positions(self, run: Run) -> Iterator[Positions]:
        return counted(self._start, self._step, None if self.cardinality < 0 else self.cardinality)


class Random(Node):
    """Endless integers of 32 random bits."""

    cardinality = INFINITE_CARDINALITY

    def __init__(self, key: IntLike, fixed: bool) -> None:
        super().__init__(seeds=[Seed(key, fixed)])
        self.columns = [Column(dtypes.int64, None)]

    def positions(self, run: Run) -> Iterator[Positions]:
        generator = run.generator(self.seeds[0])
        return (generator.integers(2**32, size=(CHUNK, 1)) for _ in itertools.count())


def _is_one_of(value: object, dtype: DType | None) -> bool:
    """Whether it is a Python number that is exactly an integer or a bool, as a label of 1.0 is."""
    if dtype is dtypes.bool:
        return type(value) in (int, float) and value in (0, 1)
    return dtype is not None and dtype.is_integer and type(value) is float and value.is_integer()


class Generated(Node):
    """What a Python generator yields. With `casts`, its numbers may be of any dtype."""

    def __init__(
        self,
        generator: Callable[..., Iterable[object]],
        arguments: Sequence[Tensor],
        layout: Layout,
        casts: bool,
    ) -> None:
        super().__init__()
        self._generator, self._arguments = generator, arguments
        self._layout, self._casts = layout, casts

    def _items(self, run: Run) -> Iterator[Item]:
        try:
            for value in self._generator(*(x.numpy() for x in self._arguments)):
                yield attempt(self._element, value)
        except Exception as error:
            yield Failure(error)

    def _element(self, value: object) -> Element:
        try:
            leaves = self._layout.matched(value, "what the generator yields")
        except TypeError as error:
            raise DTypeError(str(error)) from None
        pairs = zip(leaves, self._layout.specs, strict=True)
        return tuple(x for leaf, spec in pairs for x in self._parts(leaf, spec))

    def _parts(self, value: TensorLike | layouts.Leaf, spec: layouts.Spec) -> list[Tensor]:
        dtype = spec.dtype if isinstance(spec, TensorSpec | CompositeSpec) else None
        try:
            casts = self._casts or _is_one_of(value, dtype)
            if casts and dtype is not None and dtype is not dtypes.string:
                value = np.asarray(value, dtype.numpy)
            leaf = layouts.as_leaf(value, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise DTypeError(f"the generator yielded a value that is no {spec}: {error}") from None
        if isinstance(leaf, Tensor) and type(spec) is TensorSpec and spec.is_compatible_with(leaf):
            return [leaf]
        if isinstance(spec, CompositeSpec):
            try:
                return layouts.parts_of(spec._conform(leaf))
            except TypeError as error:
                raise DTypeError(f"the generator yielded another value: {error}") from None
        if not Layout(spec).covers(found := Layout(layouts.spec_of(leaf))):
            raise DTypeError(f"the generator yielded {found} where {spec} was declared")
        return layouts.parts_of(leaf)
