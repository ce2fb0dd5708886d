"""AutoGraph: rewrites Python's control flow so that it can depend on traced tensors.

`source` finds a function's syntax tree. `jumps` replaces break, continue and return by flags, and
`rewrite` turns each statement into a call of `conditions` or `loops`, with its blocks as inner
functions. Those calls behave as Python does, until they meet a traced tensor.
"""

import importlib
from collections.abc import Callable
from typing import Any

import tapeflow._src._native as _native


def _on_first_use(hook: str) -> Callable[[Any], Any]:
    """Stands in until `conversion`, which is slow to import, has registered the real hook."""

    def load_and_call(argument: Any) -> Any:
        importlib.import_module(f"{__name__}.conversion")
        return _native.hooks[hook](argument)

    return load_and_call


_native.hooks.update({hook: _on_first_use(hook) for hook in ("convert", "why_not_converted")})
