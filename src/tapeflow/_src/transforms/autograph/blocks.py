"""The functions that users give to `tf.cond`, `tf.while_loop` and their kin.

Such a function hands on only what it returns, so any other change that it makes gets a warning.
"""

import types
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tapeflow._src.ir.trace import PACKAGE, with_autograph
from tapeflow._src.transforms.autograph import calls, uncarried
from tapeflow._src.transforms.autograph.heap import Change, Snapshot
from tapeflow._src.transforms.autograph.ownership import Ownership
from tapeflow._src.transforms.autograph.places import MISSING

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_ADVICE = (
    "return what changes, with a tf.TensorArray in place of a list, or write Python's own `if`, "
    "`while` or `for`, whose changes tf.function carries"
)


def watched(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """The function as a trace is to call it, with warnings for the changes that it makes."""
    converted = with_autograph(function)
    if _is_ours(function):
        return converted

    def call(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        snapshot = Snapshot([("a called function", function)])
        ownership = Ownership(snapshot, {})
        result = converted(*args, **kwargs)
        for change in snapshot.changes():
            if _collects_tensors(change) or (calls.current.roots and _matters(change, ownership)):
                uncarried.warn(change, _ADVICE)
        return result

    return call


def _is_ours(function: object) -> bool:
    """Whether tapeflow stages a loop or branch of its own, as AutoGraph does for a statement."""
    if type(function) is not types.FunctionType or "__wrapped__" in vars(function):
        return False
    return function.__code__.co_filename.startswith(PACKAGE)


def _collects_tensors(change: Change) -> bool:
    """Whether a list has got traced items. Whoever owns it, its length is not what it would be."""
    if not (isinstance(change.old, list) and isinstance(change.new, list)) or change.place:
        return False
    return Snapshot([("", change.new[len(change.old) :])]).has_traced_values()


def _matters(change: Change, ownership: Ownership) -> bool:
    # A tensor that is left in a new attribute is a note, which raises an error if it is used.
    if change.old is MISSING and change.is_traced and not isinstance(change.owner, dict):
        return False
    return not ownership.is_effect(change)
