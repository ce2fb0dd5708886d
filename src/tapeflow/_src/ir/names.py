"""Name scopes: the prefix that the names of new variables and operations get."""

import threading

from tapeflow._src._native import current_trace


class _Prefix(threading.local):
    text = ""


_prefix = _Prefix()


def current_prefix() -> str:
    """The enclosing name scopes, each followed by a slash."""
    return _prefix.text


class name_scope:  # noqa: N801
    """Puts `name/` before the names of the variables and operations that a block creates.

    A graph numbers a scope whose name is taken. A name that ends in a slash is the whole prefix, so
    it enters an earlier scope again, and an empty name leaves every scope.

    Args:
        name: The name of the scope.

    Examples:
        >>> with tf.name_scope("encoder"):
        ...     tf.Variable(0.0, name="bias").name
        'encoder/bias:0'
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise ValueError(f"the name of a scope must be a string, not {name!r}")
        self.name = name
        self._outer: list[str] = []

    def __enter__(self) -> str:
        prefix = self.name
        if prefix and not prefix.endswith("/"):
            trace, path = current_trace(), _prefix.text + prefix
            prefix = (trace.base.unique_name(path) if trace and trace.base else path) + "/"
        self._outer.append(_prefix.text)
        _prefix.text = prefix
        return prefix

    def __exit__(self, *_: object) -> None:
        _prefix.text = self._outer.pop()
