"""The primitives that pass values between ranks.

They are linear maps of all the ranks' values together, and their transposes are those of the whole
map. So a gradient is that of the sum of every rank's target.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Call, Params
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.util.errors import DTypeError, ShapeError
from tapeflow.distribute.world import Parts, current_world, rank, size


class Collective(Primitive[Params]):
    """All ranks must pass equal parameters. `parts` is only there for that comparison."""

    linear = True

    def infer(self, types: Sequence[TensorType], params: Params) -> TensorType:
        (x,) = types
        if x.dtype is dtypes.string:
            raise DTypeError("strings cannot be sent between ranks")
        return x

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(*call.inputs, params=call.params)

    def has_effects(self, params: Params) -> bool:
        return size() > 1  # The other ranks wait for it, whether or not this one needs the result.

    def expand(self, inputs: Sequence[Tensor], params: Params) -> Tensor:
        (x,) = inputs
        return NotImplemented if size() > 1 else x


class SumParams(NamedTuple):
    parts: Parts


class Sum(Collective[SumParams]):
    name = "all_reduce"

    def __call__(self, x: Tensor, parts: Parts = ()) -> Tensor:
        if not x.dtype.is_numeric:
            raise DTypeError(f"cannot sum {x.dtype.name} over ranks")
        narrow = x.dtype.is_floating and x.dtype.size == 2  # MPI has no sum for these.
        return cast(
            self.bind(cast(x, dtypes.float32) if narrow else x, params=SumParams(parts)), x.dtype
        )

    def reference(self, arrays: Sequence[np.ndarray], params: SumParams) -> np.ndarray:
        (x,) = arrays
        world = current_world()
        return world.sum(x, params.parts) if world else x

    def transpose(self, call: Call[SumParams], cotangent: Tensor, index: int) -> Tensor:
        return self(cotangent)


class GatherParams(NamedTuple):
    lengths: tuple[int, ...]
    parts: Parts


class Gather(Collective[GatherParams]):
    """Joins values along their first axis, whose length on each rank is in `lengths`."""

    name = "all_gather"

    def __call__(self, x: Tensor, lengths: Sequence[int], parts: Parts = ()) -> Tensor:
        return self.bind(x, params=GatherParams(tuple(lengths), parts))

    def infer(self, types: Sequence[TensorType], params: GatherParams) -> TensorType:
        (x,) = types
        lengths = params.lengths
        if len(lengths) != size() or not sizes.compatible(x.dims[0], lengths[rank()]):
            raise ShapeError(
                f"sizes {list(lengths)} do not fit {size()} ranks, "
                f"of which rank {rank()} has size {x.dims[0]}"
            )
        return TensorType(super().infer(types, params).dtype, (sum(lengths), *x.dims[1:]))

    def reference(self, arrays: Sequence[np.ndarray], params: GatherParams) -> np.ndarray:
        (x,) = arrays
        world = current_world()
        return world.gather(x, params.lengths, params.parts) if world else x

    def transpose(self, call: Call[GatherParams], cotangent: Tensor, index: int) -> Tensor:
        return own_part(rank_sum(cotangent), call.params.lengths)

    def batch(self, call: Call[GatherParams], batched: Sequence[bool], size: int) -> Tensor:
        whole = self.bind(layout.move_axis(call.inputs[0], 0, 1), params=call.params)
        return layout.move_axis(whole, 1, 0)


class BroadcastParams(NamedTuple):
    root: int
    parts: Parts


class Broadcast(Collective[BroadcastParams]):
    name = "rank_broadcast"

    def __call__(self, x: Tensor, root: int, parts: Parts) -> Tensor:
        if not 0 <= root < size():
            raise ShapeError(f"the root must be a rank below {size()}, not {root}")
        return self.bind(x, params=BroadcastParams(root, parts))

    def reference(self, arrays: Sequence[np.ndarray], params: BroadcastParams) -> np.ndarray:
        (x,) = arrays
        world = current_world()
        return world.broadcast(x, params.root, params.parts) if world else x

    def transpose(self, call: Call[BroadcastParams], cotangent: Tensor, index: int) -> Tensor:
        # A select, not a Python branch, so that higher derivatives are alike on all ranks.
        is_root = constant(rank() == call.params.root, dtypes.bool)
        return select(is_root, rank_sum(cotangent), 0)


rank_sum, rank_gather, rank_broadcast = Sum(), Gather(), Broadcast()


def own_part(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """This rank's rows of a tensor that is split into parts of the given lengths."""
    return layout.narrow(x, 0, sum(lengths[: rank()]), lengths[rank()])
