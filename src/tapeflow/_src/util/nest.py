"""Nests: sequences and mappings of leaves. None is a leaf, and dicts go by key.

A composite, such as IndexedSlices, is a leaf too, unless its parts are asked for.

optree is slow to import, so each function that needs it imports it.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any, Protocol

from tapeflow._src._native import Tensor, VariableBase

composite_types: set[type] = set()  # The subclasses of Composite, for native code.
_CONTAINERS, _WITH_COMPOSITES = "tapeflow", "tapeflow with composites"  # Namespaces in optree.
_LEAVES = (Tensor, VariableBase, int, float, str, bytes, type(None))


class Structure(Protocol):
    """The containers of a nest. An optree.PyTreeSpec, whose own types are too narrow to use."""

    @property
    def namespace(self) -> str: ...
    @property
    def type(self) -> object: ...
    @property
    def num_leaves(self) -> int: ...
    def is_leaf(self) -> bool: ...
    def unflatten(self, leaves: Iterable[Any], /) -> Any: ...
    def flatten_up_to(self, tree: Any, /) -> list[Any]: ...
    def entries(self) -> list[Any]: ...
    def paths(self) -> list[tuple[Any, ...]]: ...
    def one_level(self) -> Any: ...
    def __hash__(self) -> int: ...


class Composite:
    """A leaf that is made of tensors, which tf.function and control flow see into."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        composite_types.add(cls)

    def _take_apart(self) -> tuple[Sequence[Any], Hashable]:
        """The nests of tensors in it, and everything else, which has to compare by value."""
        raise NotImplementedError

    @classmethod
    def _put_together(cls, static: Any, parts: Sequence[Any]) -> "Composite":
        """Undoes `_take_apart`."""
        raise NotImplementedError


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def flattens_itself(cls: type) -> bool:
    """Whether a class follows TensorFlow's protocol for containers of one's own."""
    return hasattr(cls, "__tf_flatten__") and hasattr(cls, "__tf_unflatten__")


def _flatten_by_protocol(node: Any) -> tuple[Any, Any]:
    metadata, parts = node.__tf_flatten__()
    if not isinstance(parts, tuple | list):
        raise TypeError(
            f"{type(node).__name__}.__tf_flatten__ must return its metadata and a tuple of its "
            f"parts, but the parts are a {type(parts).__name__}"
        )
    return parts, metadata


def _defaultdict_rules(cls: Any) -> tuple[Any, Any]:
    def take_apart(node: collections.defaultdict[Any, Any]) -> tuple[Any, ...]:
        keys = tuple(sorted(node))
        return [node[key] for key in keys], (node.default_factory, keys), keys

    def put_together(static: tuple[Any, Any], values: Sequence[Any]) -> Any:
        try:
            node = cls()
        except TypeError:  # Its constructor wants arguments that only its author knows.
            node = cls.__new__(cls)
        node.clear()
        node.default_factory, keys = static
        node.update(zip(keys, values, strict=True))
        return node

    return take_apart, put_together


def _container_rules(cls: Any, expand_composites: bool) -> tuple[Any, Any] | None:
    """How to take apart and rebuild a container that optree does not know."""
    if issubclass(cls, Composite):
        return (cls._take_apart, cls._put_together) if expand_composites else None
    if issubclass(cls, collections.defaultdict):
        return _defaultdict_rules(cls)
    if issubclass(cls, Mapping):
        return (
            lambda x: ([x[key] for key in sorted(x)], tuple(sorted(x)), sorted(x)),
            lambda keys, values: cls(dict(zip(keys, values, strict=True))),
        )
    if flattens_itself(cls):
        return _flatten_by_protocol, lambda static, parts: cls.__tf_unflatten__(static, (*parts,))
    if issubclass(cls, MappingView):  # It cannot exist without its mapping, so a list stands in.
        return lambda x: (list(x), None), lambda _, items: list(items)
    if issubclass(cls, list | tuple | collections.UserList):
        return lambda x: (list(x), None), lambda _, items: cls(items)
    if hasattr(cls, "__attrs_attrs__") and cls.__eq__ is not object.__eq__:
        names = [field.name for field in cls.__attrs_attrs__]
        return lambda x: ([getattr(x, name) for name in names], None), lambda _, items: cls(*items)
    return None


def split(structure: Any, expand_composites: bool = False) -> tuple[list[Any], Structure]:
    """The leaves, and an object whose `unflatten` puts others in their place."""
    import optree

    namespace = _WITH_COMPOSITES if expand_composites else _CONTAINERS
    leaves, spec = optree.tree_flatten(structure, none_is_leaf=True, namespace=namespace)
    classes: set[Any] = set(map(type, leaves))
    for cls in classes:
        if not issubclass(cls, _LEAVES) and (rules := _container_rules(cls, expand_composites)):
            with contextlib.suppress(ValueError):  # Another thread came first.
                optree.register_pytree_node(cls, *rules, namespace=namespace)
            return split(structure, expand_composites)
    return leaves, spec


def flatten(structure: Any, expand_composites: bool = False) -> list[Any]:
    """The leaves, in the order of `split`."""
    return split(structure, expand_composites)[0]


def is_nested(seq: Any) -> bool:
    """Tells whether a value is a container of leaves.

    Lists, tuples, mappings, their views, attrs classes, and classes with `__tf_flatten__` and
    `__tf_unflatten__` are. Strings, sets, arrays and tensors are not.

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
        from optree.utils import total_order_sorted

        return {key: node[key] for key in total_order_sorted(node)}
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
