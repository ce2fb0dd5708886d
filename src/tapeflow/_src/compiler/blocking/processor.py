"""What a back end tells the planner of blocks."""

from collections.abc import Callable
from typing import NamedTuple

from tapeflow._src.ir.graph import Node


class Processor(NamedTuple):
    cores: int
    core_cache: int
    shared_cache: int
    cost: Callable[[Node], int | None]  # Of an elementwise node, or None if no kernel can hold it.
