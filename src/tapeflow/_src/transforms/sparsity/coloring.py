"""Colourings: which columns or rows of a sparse matrix one product can give together.

Columns that share no row can be added up and told apart again, so one Jacobian-vector product gives
all the columns of a colour. Rows and vector-Jacobian products work the same way.
"""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src.transforms.sparsity.facts import indices

Mode = Literal["auto", "forward", "reverse"]
UNSEEDED = -1  # The colour of a column or row that no product takes.
# A vector-Jacobian product stores values and adds up cotangents, so it costs somewhat more.
_REVERSE_COST = 1.25


class Entries(NamedTuple):
    """The positions of a matrix that may be nonzero, each once."""

    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]

    def transposed(self) -> "Entries":
        return Entries(self.columns, self.rows, (self.shape[1], self.shape[0]))

    def where(self, mask: np.ndarray) -> "Entries":
        return Entries(self.rows[mask], self.columns[mask], self.shape)

    def row_sizes(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.shape[0])


def _count(colors: np.ndarray) -> int:
    return int(colors.max(initial=UNSEEDED)) + 1


@dataclasses.dataclass(frozen=True, eq=False)
class Coloring:
    """The seeds of the products, and where each entry stands among their results.

    Those are laid end to end: first the forward ones by colour, and then the reverse ones.
    """

    column_colors: np.ndarray
    row_colors: np.ndarray
    places: np.ndarray

    @property
    def forward(self) -> int:
        return _count(self.column_colors)

    @property
    def reverse(self) -> int:
        return _count(self.row_colors)


def _column_colors(entries: Entries) -> np.ndarray:
    if not len(entries.rows):
        return np.full(entries.shape[1], UNSEEDED, np.int32)
    found = _native.color_columns(indices(entries.rows), indices(entries.columns), *entries.shape)
    return np.frombuffer(found, np.int32)


def _split(entries: Entries, backwards: np.ndarray) -> Coloring:
    """Takes the entries that are marked by reverse mode, and the others by forward mode.

    The marked entries must be whole rows, or else the others whole columns.
    """
    (height, width), rows, columns = entries.shape, entries.rows, entries.columns
    if not backwards.any():
        colors = _column_colors(entries)
        return Coloring(
            colors, np.full(height, UNSEEDED), colors[columns] * np.int64(height) + rows
        )
    ahead, behind = entries.where(~backwards), entries.where(backwards).transposed()
    column_colors, row_colors = _seeded(ahead), _seeded(behind)
    start = _count(column_colors) * height
    places = np.where(
        backwards,
        start + row_colors[rows] * np.int64(width) + columns,
        column_colors[columns] * np.int64(height) + rows,
    )
    return Coloring(column_colors, row_colors, places)


def _seeded(entries: Entries) -> np.ndarray:
    """Colours for the columns that have entries. The others may hold those of the other mode."""
    return np.where(entries.transposed().row_sizes() > 0, _column_colors(entries), UNSEEDED)


def _best_cut(sizes: np.ndarray, each: float, rest: float) -> tuple[float, int]:
    """The size above which rows are best taken one by one, and the least that all would then cost.

    Each of those costs `each`, and the others `rest` for each entry of the longest.
    """
    longer = len(sizes) - np.cumsum(np.bincount(sizes, minlength=1))
    costs = each * longer + rest * np.arange(len(longer))
    return float(costs.min()), int(costs.argmin())


def color(entries: Entries, mode: Mode) -> Coloring:
    """A colouring for a Jacobian. Left the choice, it takes the cheapest that it finds.

    That may use both modes: a few long rows would force many colours on the columns, but take only
    a few reverse products, and the same holds the other way round.
    """
    count = len(entries.rows)
    if mode != "auto":
        return _split(entries, np.full(count, mode == "reverse"))
    across, down = entries.row_sizes(), entries.transposed().row_sizes()
    row_cost, row_cut = _best_cut(across, _REVERSE_COST, 1)
    column_cost, column_cut = _best_cut(down, 1, _REVERSE_COST)
    widest, tallest = across.max(initial=0), down.max(initial=0)
    # Each way comes with a bound below its cost, so that few have to be tried.
    ways = [(widest, np.zeros(count, bool)), (_REVERSE_COST * tallest, np.ones(count, bool))]
    if 0 < row_cut < widest:
        ways.append((row_cost, across[entries.rows] > row_cut))
    if 0 < column_cut < tallest:
        ways.append((column_cost, down[entries.columns] <= column_cut))
    ways.sort(key=lambda way: way[0])
    best = _split(entries, ways[0][1])
    for bound, backwards in ways[1:]:
        if bound < _cost(best):
            best = min(best, _split(entries, backwards), key=_cost)
    return best


def _cost(coloring: Coloring) -> float:
    return coloring.forward + _REVERSE_COST * coloring.reverse


def color_symmetric(entries: Entries) -> Coloring:
    """A star colouring for a symmetric matrix, which reads each entry or its mirror image."""
    size, rows, columns = entries.shape[0], entries.rows, entries.columns
    edges = entries.where(rows != columns)
    stars = _native.color_stars(indices(edges.rows), indices(edges.columns), size)
    colors = np.frombuffer(stars, np.int32)
    # Of the two ends of an edge, the one with the lower colour is alone with it in the other's row.
    direct = colors[columns] <= colors[rows]
    read = np.where(direct, colors[columns], colors[rows])
    used = np.bincount(read, minlength=_count(colors)) > 0
    renumbered = np.where(used, np.cumsum(used) - 1, UNSEEDED)
    places = renumbered[read] * size + np.where(direct, rows, columns)
    best = Coloring(renumbered[colors], np.full(size, UNSEEDED), places)
    if entries.row_sizes().max(initial=0) < best.forward:
        return min(best, color(entries, "forward"), key=_cost)
    return best
