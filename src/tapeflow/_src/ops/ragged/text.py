"""A ragged tensor as text."""

import textwrap
from collections.abc import Callable, Sequence

import numpy as np


def rows_text(components: Sequence[np.ndarray]) -> str:
    """Nested lists, from flat values and splits. It follows NumPy's options for printing."""
    flat, *splits = components
    options = np.get_printoptions()
    crowded = max(x.size for x in components) > options["threshold"]
    edge = options["edgeitems"] if crowded else None

    def listed(items: range, show: Callable[[int], str], indent: int) -> str:
        if edge is not None and len(items) > 2 * edge:
            texts = [*map(show, items[:edge]), "...", *map(show, items[len(items) - edge :])]
        else:
            texts = list(map(show, items))
        line = ", ".join(texts)
        if "\n" not in line and len(line) + indent <= options["linewidth"]:
            return f"[{line}]"
        if not any(text.startswith("[") for text in texts):
            return f"[{line}]"
        return "[" + textwrap.indent(",\n".join(texts), " ")[1:] + "]"

    def dense(array: np.ndarray | np.generic | bytes, indent: int) -> str:
        if isinstance(array, np.ndarray):
            return listed(range(len(array)), lambda i: dense(array[i], indent + 1), indent)
        return str(array)

    def item(level: int, index: int) -> str:
        if level == len(splits):
            return dense(flat[index], level + 1)
        row = range(splits[level][index], splits[level][index + 1])
        return listed(row, lambda i: item(level + 1, i), level + 1)

    return listed(range(len(splits[0]) - 1), lambda i: item(0, i), 0)
