"""Changes to the objects that nothing can read once a traced statement has ended.

The graph need not carry those. It is enough that no other arm or step would see them.
"""

import collections
import gc
import pickle
import random
import types
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.autograph.heap import Change
from tapeflow._src.transforms.autograph.jumps import RUNTIME
from tapeflow._src.transforms.autograph.libraries import is_foreign
from tapeflow._src.transforms.autograph.sharing import converted_frames

_GENERATED = RUNTIME, "_tf_then", "_tf_else", "_tf_test", "_tf_step"
_OPAQUE = Tensor, Trace, types.ModuleType, types.FrameType, types.CodeType


def live_values(unread: Collection[str]) -> Iterator[object]:
    """The variables of the running functions, but for those of the innermost that are `unread`."""
    frames = list(converted_frames())
    for frame in frames:
        is_innermost = frame.f_code.co_qualname == frames[0].f_code.co_qualname
        for name, value in frame.f_locals.items():
            if name not in _GENERATED and not (is_innermost and name in unread):
                yield value


def reachable(roots: Iterable[object]) -> dict[int, object]:
    """What `roots` refer to, by id. Unlike a snapshot, this looks inside libraries' objects."""
    found: dict[int, object] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in found or issubclass(type(value), _OPAQUE):
            continue
        found[id(value)] = value
        if type(value) is types.FunctionType:
            pending += value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        elif not (isinstance(value, type) and is_foreign(str(value.__module__))):
            pending += gc.get_referents(value)
    return found


def put_back(change: Change) -> bool:
    """Undoes a change, and says whether that could be done."""
    owner, old = change.owner, change.old
    if change.place:
        change.place.set(old)
    elif type(owner) is set and isinstance(old, frozenset):
        owner.clear()
        owner.update(old)
    elif (type(owner) is list or type(owner) is collections.deque) and isinstance(old, list):
        owner.clear()
        owner.extend(old)
    elif type(owner) is random.Random and isinstance(old, bytes):
        owner.setstate(pickle.loads(old).getstate())
    elif type(owner) is np.random.RandomState and isinstance(old, bytes):
        owner.set_state(pickle.loads(old).get_state(legacy=False))
    elif type(owner) is np.random.Generator and isinstance(old, bytes):
        owner.bit_generator.state = pickle.loads(old).bit_generator.state
    else:
        return False
    return True
