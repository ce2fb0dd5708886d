"""Finds the saved slots of a variable that a checkpoint does not tie any to."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import TensorType
from tapeflow._src.state.checkpoint.object_graph import Edges, Tie
from tapeflow._src.state.tracking import Slots
from tapeflow._src.state.variables import Variable


def warn_of_guess(optimizer: str, problem: str) -> None:
    warnings.warn(
        f"the file does not tell which variables the slots of {optimizer or 'root'!r} belong to: "
        f"{problem}. A file that is saved now ties them to the variables that are saved with them, "
        "and is restored exactly along with those.",
        RuntimeWarning,
        stacklevel=2,
    )


def was_narrower(saved: TensorType | None, slot: TensorType) -> bool:
    """Whether a float32 slot was saved in 16 bits, as Adam's were by the first release."""
    if saved is None or slot.dtype is not dtypes.float32:
        return False
    return saved.dtype in (dtypes.float16, dtypes.bfloat16) and saved.dims == slot.dims


class SlotGuesser:
    """Matches the slots that one optimizer saved by their types, then names, then order."""

    def __init__(
        self, path: str, ties: list[Tie] | None, edges: Edges, types: Mapping[str, TensorType]
    ) -> None:
        self._path, self._edges, self._types = path, edges, types
        self._warned = False
        # How many saved variables have each type. Any of them may own slots of version 1.
        self._claimants: Counter[TensorType] = Counter()
        if ties is None:
            ties = [Tie(slots) for slots in edges.get(edges[path].get("slots", "/"), {}).values()]
            state = {at for tie in ties for at in edges.get(tie.slots, {}).values()}
            state.update(edges[path].values())
            self._claimants.update(type for at, type in types.items() if at not in state)
        self.ties = ties
        self.tied = {tie.variable: tie for tie in ties if tie.variable}  # By the variable's path.

    def _fits(self, tie: Tie, slots: Slots) -> bool:
        saved = self._edges.get(tie.slots, {})
        shared = saved.keys() & slots.keys()
        return bool(shared) and all(
            (t := self._types.get(saved[k])) is slots[k].type or was_narrower(t, slots[k].type)
            for k in shared
        )

    def guess(
        self,
        variable: Variable,
        slots: Slots,
        open_ties: Sequence[Tie],
        unused: Mapping[str, np.ndarray],
    ) -> Tie | None:
        """Picks one of the `open_ties` whose slots are unused. Warns unless that is certain."""
        fitting = [tie for tie in open_ties if self._fits(tie, slots)]
        # Another restoration of the same file may have given the variable its saved value.
        proven = [tie for tie in fitting if _has_value(variable, unused.get(tie.variable or "/"))]
        rivals = proven or fitting
        rivals = [tie for tie in rivals if tie.name == variable.name] or rivals
        free = [tie for tie in rivals if self._is_free(tie, unused)]
        if not rivals:
            is_stranger = not self._claimants[variable.type]
            if is_stranger and any(self._is_free(tie, unused) for tie in open_ties):
                self._warn(f"none fit {variable.name}, whose slots are left as they are")
            return None
        is_alone = len(rivals) == len(free) == 1 and self._claimants[variable.type] <= 1
        if not is_alone or (free[0].variable is not None and not proven):
            self._warn(
                f"those of type {variable.type} go out in order of first use, "
                "which is right only if that is the order of the run that saved them"
            )
        return free[0] if free else None

    def _is_free(self, tie: Tie, unused: Mapping[str, np.ndarray]) -> bool:
        return all(at in unused for at in self._edges.get(tie.slots, {}).values())

    def _warn(self, problem: str) -> None:
        if not self._warned:
            warn_of_guess(self._path, problem)
            self._warned = True


def type_of(array: np.ndarray) -> TensorType:
    return TensorType(dtypes.as_dtype(array.dtype), array.shape)


def _has_value(variable: Variable, array: np.ndarray | None) -> bool:
    return array is not None and np.array_equal(variable.numpy(), array)
