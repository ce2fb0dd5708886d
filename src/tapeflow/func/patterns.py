"""Coloured patterns of sparse derivatives, as users see them, and their cache."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from tapeflow._src.ir.types import TensorType
from tapeflow._src.ops.sparse.tensor import SparseTensor
from tapeflow._src.transforms.sparsity.coloring import (
    Coloring,
    Entries,
    Mode,
    color,
    color_symmetric,
)
from tapeflow._src.transforms.sparsity.detection import Function
from tapeflow._src.util.cache import remember
from tapeflow._src.util.errors import ShapeError

if TYPE_CHECKING:
    import scipy.sparse
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

PatternLike: TypeAlias = "SparsityPattern | SparseTensor | scipy.sparse.sparray | ArrayLike"
Method = Mode | Literal["symmetric"]

_PATTERN_LIMIT = 16
_MOST_PIXELS = 512  # Along one side of a plot.
_patterns: dict[Hashable, SparsityPattern] = {}


class SparsityPattern:
    """The entries of a derivative that may be nonzero, and the products that compute them.

    `SparseDerivative.pattern` makes one. It is always a matrix, whose rows and columns are the
    elements of the result and of the argument, in the order of `tf.func.ravel`.

    Args:
        entries: The positions. Internal.
        coloring: Their colours. Internal.

    Examples:
        >>> pattern = tf.func.sparse_jacobian(lambda x: x[1:] * x[:-1]).pattern(tf.ones([100]))
        >>> pattern
        <SparsityPattern 99 x 100, 198 entries, 2 forward and 0 reverse products>
    """

    def __init__(self, entries: Entries, coloring: Coloring) -> None:
        self._entries, self._coloring = entries, coloring

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self._entries.shape

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return len(self._entries.rows)

    @property
    def num_colors(self) -> int:
        """The number of products with a vector that one evaluation takes, in both modes."""
        return self._coloring.forward + self._coloring.reverse

    @property
    def column_colors(self) -> np.ndarray:
        """For each column, the number of the forward product that takes it, or -1 for none."""
        return self._coloring.column_colors.astype(np.int32)

    @property
    def row_colors(self) -> np.ndarray:
        """For each row, the number of the reverse product that takes it, or -1 for none."""
        return self._coloring.row_colors.astype(np.int32)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """Copies the pattern into SciPy.

        Returns:
            A `scipy.sparse.csr_array` that holds True at each entry.
        """
        return _matrix(self._entries)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each entry in the colour of the product that gives it. It needs Matplotlib.

        A pixel of a matrix with over 512 rows or columns stands for a block, and shows one entry.

        Args:
            ax: Matplotlib's axes to draw in. By default, the current ones of `pyplot`.

        Returns:
            The axes.
        """
        if ax is None:
            import matplotlib.pyplot  # An optional library.

            ax = matplotlib.pyplot.gca()
        rows, columns, (height, width) = self._entries
        tall, wide = (min(max(size, 1), _MOST_PIXELS) for size in self.shape)
        image = np.full((tall, wide), np.nan)
        pixels = rows * np.int64(tall) // max(height, 1), columns * np.int64(wide) // max(width, 1)
        image[pixels] = self._products() % 10
        extent = -0.5, max(width, 1) - 0.5, max(height, 1) - 0.5, -0.5
        ax.imshow(image, "tab10", vmin=-0.5, vmax=9.5, interpolation="nearest", extent=extent)
        ax.set_title(f"{self.nnz:,} entries in {self.num_colors:,} colours")
        return ax

    def _products(self) -> np.ndarray:
        """The number of the product that gives each entry."""
        (height, width), coloring = np.maximum(self.shape, 1), self._coloring
        behind = coloring.places - coloring.forward * height
        return np.where(behind < 0, coloring.places // height, coloring.forward + behind // width)

    def __repr__(self) -> str:
        (height, width), coloring = self.shape, self._coloring
        return (
            f"<SparsityPattern {height} x {width}, {self.nnz} entries, "
            f"{coloring.forward} forward and {coloring.reverse} reverse products>"
        )


def _matrix(entries: Entries) -> scipy.sparse.csr_array:
    import scipy.sparse  # It is slow to import.

    rows, columns, shape = entries
    return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _in_order(entries: Entries, mirrored: bool) -> Entries:
    """The entries in row-major order and each once, perhaps with their mirror images."""
    matrix = _matrix(entries)
    found = (matrix + matrix.T if mirrored else matrix).tocsr()
    found.sort_indices()
    rows, columns = found.tocoo().coords
    return Entries(rows, columns, entries.shape)


class GivenPattern:
    """A copy of the positions that a user's pattern holds, in any shape."""

    def __init__(self, pattern: PatternLike) -> None:
        import scipy.sparse  # It is slow to import.

        if isinstance(pattern, SparsityPattern):
            pattern = pattern.to_scipy()
        if isinstance(pattern, SparseTensor):
            self.shape = tuple(pattern.dense_shape.numpy().tolist())
            coordinates = tuple(pattern._checked_indices().numpy().T)
        elif isinstance(pattern, scipy.sparse.sparray | scipy.sparse.spmatrix):
            self.shape, coordinates = pattern.shape, pattern.tocoo().coords
        else:
            array = np.asarray(pattern)
            if array.dtype.kind not in "biufc" or not array.ndim:
                raise TypeError(
                    "a pattern must be a SparsityPattern, a SparseTensor, one of SciPy's sparse "
                    f"arrays or a dense array, not {pattern!r}"
                )
            self.shape, coordinates = array.shape, np.nonzero(array)
        self.flat = np.ravel_multi_index(coordinates, np.maximum(self.shape, 1))

    def entries(self, results: Sequence[TensorType], sources: Sequence[TensorType]) -> Entries:
        height, width = (sum(t.size for t in side) for side in (results, sources))
        shapes: list[tuple[int, ...]] = [(height, width)]
        if len(results) == len(sources) == 1:
            shapes.append((*results[0].dims, *sources[0].dims))
        if self.shape not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise ShapeError(f"the pattern has the shape {list(self.shape)}, but needs {allowed}")
        rows, columns = np.divmod(self.flat, max(width, 1))
        return Entries(rows, columns, (height, width))


def _method(function: Function, mode: Mode, hessian: bool) -> Method:
    if any(t.dtype.is_complex for t in (*function.sources, *function.results)):
        if mode == "reverse":
            raise TypeError("a sparse Jacobian with complex values needs forward mode")
        return "forward"
    if mode == "auto" and function.needs_reverse:
        return "reverse"
    return "symmetric" if hessian and not function.may_have_rules else mode


def pattern_of(
    function: Function, mode: Mode, hessian: bool, given: GivenPattern | None
) -> SparsityPattern:
    """Detects and colours a function's pattern, unless that was done for the same graph."""
    key = function.key, mode, hessian, given
    if (known := _patterns.get(key)) is not None:
        return known
    method = _method(function, mode, hessian)
    if given is not None:
        entries = _in_order(given.entries(function.results, function.sources), hessian)
    else:
        entries = function.entries()
        if hessian or function.may_have_rules:
            entries = _in_order(entries, method == "symmetric")
    coloring = color_symmetric(entries) if method == "symmetric" else color(entries, method)
    return remember(_patterns, key, SparsityPattern(entries, coloring), _PATTERN_LIMIT)
