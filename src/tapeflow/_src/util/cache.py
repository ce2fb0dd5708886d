"""A bound for the dicts that serve as caches."""

from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(cache: dict[Key, Any], key: Key, value: Value, limit: int) -> Value:
    """Stores and returns `value`, dropping the oldest entries when there are over `limit`.

    Plain dicts, because native code reads some of them and a hit must cost nothing.
    """
    if len(cache) >= limit:
        for old in list(cache)[: max(1, limit // 4)]:
            cache.pop(old, None)
    cache[key] = value
    return value
