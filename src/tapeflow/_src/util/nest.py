"""Nests: sequences and mappings of leaves. None is a leaf, and dicts go by key.

A composite, such as IndexedSlices, is a leaf too, unless its parts are asked for.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import optree

from tapeflow._src._native import Tensor, VariableBase

composite_types: set[type] = set()  # The subclasses of Composite, for native code.
_CONTAINERS, _WITH_COMPOSITES = "tapeflow", "tapeflow with composites"  # Namespaces in optree.
_LEAVES = (Tensor, VariableBase, int, float, str, bytes, type(None))


class Structure(Protocol):
    """The containers of a nest. An optree.PyTreeSpec, whose own types are too narrow to use."""

    @property
    def namespace(self) -> str: ...
    @property
    def num_leaves(self) -> int: ...
    def is_leaf(self) -> bool: ...
    def unflatten(self, leaves: Iterable[Any], /) -> Any: ...
    def flatten_up_to(self, tree: Any, /) -> list[Any]: ...
    def entries(self) -> list[Any]: ...
    def paths(self) -> list[tuple[Any, ...]]: ...
    def one_level(self) -> Any: ...
    def __hash__(self) -> int: ...


def _register(
    cls: type, take_apart: Callable[..., Any], put_together: Callable[..., Any], namespace: str
) -> None:
    with contextlib.suppress(ValueError):  # Another thread came first.
        optree.register_pytree_node(cls, take_apart, put_together, namespace=namespace)


class Composite:
    """A leaf that is made of tensors, which tf.function and control flow see into."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        _register(cls, cls._take_apart, cls._put_together, _WITH_COMPOSITES)
        composite_types.add(cls)

    def _take_apart(self) -> tuple[Sequence[Any], Hashable]:
        """The nests of tensors in it, and everything else, which has to compare by value."""
        raise NotImplementedError

    @classmethod
    def _put_together(cls, static: Any, parts: Sequence[Any]) -> "Composite":
        """Undoes `_take_apart`."""
        raise NotImplementedError


def _container_rules(cls: Any) -> tuple[Any, Any] | None:
    """How to take apart and rebuild a container that optree does not know."""
    if issubclass(cls, Mapping):
        return (
            lambda x: ([x[key] for key in sorted(x)], tuple(sorted(x)), sorted(x)),
            lambda keys, values: cls(dict(zip(keys, values, strict=True))),
        )
    if issubclass(cls, list | tuple | collections.UserList):
        return lambda x: (list(x), None), lambda _, items: cls(items)
    if hasattr(cls, "__attrs_attrs__") and cls.__eq__ is not object.__eq__:
        names = [field.name for field in cls.__attrs_attrs__]
        return lambda x: ([getattr(x, name) for name in names], None), lambda _, items: cls(*items)
    return None


def split(structure: Any, expand_composites: bool = False) -> tuple[list[Any], Structure]:
    """The leaves, and an object whose `unflatten` puts others in their place."""
    namespace = _WITH_COMPOSITES if expand_composites else _CONTAINERS
    leaves, spec = optree.tree_flatten(structure, none_is_leaf=True, namespace=namespace)
    classes: set[Any] = set(map(type, leaves))
    for cls in classes:
        if not issubclass(cls, _LEAVES) and (rules := _container_rules(cls)):
            for space in (_CONTAINERS, _WITH_COMPOSITES):
                _register(cls, *rules, space)
            return split(structure, expand_composites)
    return leaves, spec


def flatten(structure: Any, expand_composites: bool = False) -> list[Any]:
    """The leaves, in the order of `split`."""
    return split(structure, expand_composites)[0]


def is_nested(seq: Any) -> bool:
    """Tells whether a value is a container of leaves.

    Lists, tuples, mappings and attrs classes are. Strings, sets, arrays and tensors are not.

    Args:
        seq: Any value.

    Returns:
        A bool.
    """
    return not split(seq)[1].is_leaf()


def children(node: Any, expand_composites: bool = False) -> dict[Any, Any] | None:
    """The items of a container by key, in sorted order, or by position. None for a leaf."""
    if isinstance(node, _LEAVES):
        return None
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return {key: node[key] for key in optree.utils.total_order_sorted(node)}
    spec = split(node, expand_composites)[1]
    return None if spec.is_leaf() else dict(enumerate(spec.one_level().flatten_up_to(node)))


def like(node: Any, items: dict[Any, Any], expand_composites: bool) -> Any:
    """A container of the kind of `node`, with other children."""
    if type(node) in (list, tuple):
        return type(node)(items.values())
    spec = split(node, expand_composites)[1].one_level()
    keys = spec.entries() if isinstance(node, Mapping) else items
    return spec.unflatten([items[key] for key in keys])


def leaves_by_key(structure: Any, expand_composites: bool = False) -> list[Any]:
    """Lists the leaves of a nest, depth first.

    Those of any mapping come in the sorted order of their keys. None is a leaf.

    Args:
        structure: A nest, or one leaf.
        expand_composites: Whether to take the tensors inside an IndexedSlices or a TensorArray as
            leaves.

    Returns:
        A list of the leaves.

    Examples:
        >>> tf.nest.flatten({"b": (2, None), "a": [1]})
        [1, 2, None]
    """
    items = children(structure, expand_composites)
    if items is None:
        return [structure]
    return [leaf for item in items.values() for leaf in leaves_by_key(item, expand_composites)]


def _rebuilt(node: Any, leaves: Iterator[Any], expand_composites: bool) -> Any:
    items = children(node, expand_composites)
    if items is None:
        return next(leaves)
    items = {key: _rebuilt(item, leaves, expand_composites) for key, item in items.items()}
    return like(node, items, expand_composites)


def pack_sequence_as(
    structure: Any, flat_sequence: Iterable[Any], expand_composites: bool = False
) -> Any:
    """Arranges leaves in the form of a nest, which undoes `flatten`.

    Args:
        structure: The nest whose containers to copy.
        flat_sequence: The new leaves, in the order of `flatten`.
        expand_composites: Whether to take the tensors inside an IndexedSlices or a TensorArray as
            leaves.

    Returns:
        A nest like `structure`.

    Raises:
        ValueError: If the number of leaves differs.

    Examples:
        >>> tf.nest.pack_sequence_as({"b": 0, "a": (0, 0)}, [1, 2, 3])
        {'b': 3, 'a': (1, 2)}
    """
    if isinstance(flat_sequence, str | bytes):
        raise TypeError(f"expected a sequence of leaves, got {flat_sequence!r}")
    leaves, count = list(flat_sequence), len(flatten(structure, expand_composites))
    if len(leaves) != count:
        raise ValueError(f"the structure has {count} leaves, but got {len(leaves)}")
    return _rebuilt(structure, iter(leaves), expand_composites)


def _kind(node: Any) -> Any:
    """What has to be equal for two containers to count as one type."""
    if isinstance(node, Mapping):
        return Mapping
    if isinstance(node, list):
        return list
    return (type(node).__name__, node._fields) if hasattr(node, "_fields") else type(node)


def assert_same_structure(
    nest1: Any, nest2: Any, check_types: bool = True, expand_composites: bool = False
) -> None:
    """Checks that two nests have their leaves in the same places.

    Args:
        nest1: A nest.
        nest2: Another nest.
        check_types: Whether containers must be of one kind too, so that a list is not a tuple.
        expand_composites: Whether to take the tensors inside an IndexedSlices or a TensorArray as
            leaves.

    Raises:
        ValueError: If the nests differ in depth, length or keys.
        TypeError: If `check_types` is set and their containers differ.
    """
    pending: list[tuple[Any, Any, Sequence[Any]]] = [(nest1, nest2, [])]
    while pending:
        a, b, path = pending.pop()
        left, right = children(a, expand_composites), children(b, expand_composites)
        if left is None and right is None:
            continue
        place = f"the structures differ at path {path}"
        if left is None or right is None:
            raise ValueError(f"{place}: only one of {a!r} and {b!r} is nested")
        if check_types and _kind(a) != _kind(b):
            raise TypeError(f"{place}: a {type(a).__name__} and a {type(b).__name__}")
        if len(left) != len(right) or (
            _kind(a) is _kind(b) is Mapping and list(left) != list(right)
        ):
            raise ValueError(f"{place}: one has the items {list(left)}, and one {list(right)}")
        pending += [
            (x, y, [*path, k]) for (k, x), y in zip(left.items(), right.values(), strict=True)
        ]


def map_structure(func: Callable[..., Any], *structure: Any, **kwargs: bool) -> Any:
    """Applies a function to the matching leaves of one or more nests.

    Args:
        func: Takes one leaf from each nest.
        *structure: Nests of one structure.
        **kwargs: `check_types` and `expand_composites`, as in `assert_same_structure`.

    Returns:
        The results, in a nest like the first.

    Examples:
        >>> tf.nest.map_structure(lambda x, y: x + y, {"a": [1, 2]}, {"a": [10, 20]})
        {'a': [11, 22]}
    """
    if not callable(func):
        raise TypeError(f"func must be callable, not {func!r}")
    if not structure:
        raise ValueError("map_structure needs at least one structure")
    if unknown := kwargs.keys() - {"check_types", "expand_composites"}:
        raise ValueError(f"map_structure has no keyword {min(unknown)!r}")
    expand = kwargs.get("expand_composites", False)
    for other in structure[1:]:
        assert_same_structure(structure[0], other, **kwargs)
    results = list(map(func, *(leaves_by_key(one, expand) for one in structure)))
    return _rebuilt(structure[0], iter(results), expand)
