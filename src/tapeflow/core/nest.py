"""Nests: lists, tuples, named tuples and dicts of leaves. None is a leaf, and dicts go by key."""

from collections.abc import Callable, Iterable
from typing import Any

import optree

Structure = Any  # An optree.PyTreeSpec, whose own types are too narrow to be of use.


def split(structure: Any) -> tuple[list[Any], Structure]:
    """The leaves, and an object whose `unflatten` puts others in their place."""
    return optree.tree_flatten(structure, none_is_leaf=True)


def flatten(structure: Any, expand_composites: bool = False) -> list[Any]:
    """Returns the leaves of a nest in order."""
    return split(structure)[0]


def is_nested(seq: Any) -> bool:
    """Returns whether `seq` is a container of leaves."""
    return not optree.tree_is_leaf(seq, none_is_leaf=True)


def pack_sequence_as(
    structure: Any, flat_sequence: Iterable[Any], expand_composites: bool = False
) -> Any:
    """Returns a nest like `structure`, with the leaves taken from `flat_sequence`."""
    leaves, spec = list(flat_sequence), split(structure)[1]
    if len(leaves) != spec.num_leaves:
        raise ValueError(f"the structure has {spec.num_leaves} leaves, but got {len(leaves)}")
    return spec.unflatten(leaves)


def assert_same_structure(
    nest1: Any, nest2: Any, check_types: bool = True, expand_composites: bool = False
) -> None:
    """Raises unless two nests differ only in their leaves."""
    (paths1, _, spec1), (paths2, _, spec2) = (
        optree.tree_flatten_with_path(nest, none_is_leaf=True) for nest in (nest1, nest2)
    )
    if paths1 != paths2:
        path = min(set(paths1) ^ set(paths2) or paths1, key=len)
        raise ValueError(f"the structures differ at path {list(path)}: {spec1} and {spec2}")
    if check_types and spec1 != spec2:
        raise TypeError(f"the structures have different container types: {spec1} and {spec2}")


def map_structure(func: Callable[..., Any], *structure: Any, **kwargs: Any) -> Any:
    """Applies `func` to the matching leaves of one or more nests."""
    if not structure:
        raise ValueError("map_structure needs at least one structure")
    first, spec = split(structure[0])
    for other in structure[1:]:
        assert_same_structure(structure[0], other, **kwargs)
    return spec.unflatten(map(func, first, *map(flatten, structure[1:])))
