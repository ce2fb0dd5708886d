"""Counter-based random bits: Threefry-2x32 with 20 rounds (Salmon and others, 2011)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import NoParams
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import bitwise_or, bitwise_xor, shift_left, shift_right
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import Elementwise, add, cast
from tapeflow._src.primitives.layout import reshape

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _threefry(key: Any, counter: Any, ops: Sequence[Any]) -> Any:
    """The cipher over any arithmetic, so that kernels and the reference share its text."""
    plus, xor, either, left, right, convert = ops

    def halves(word: Any) -> list[Any]:
        return [convert(word, dtypes.uint32), convert(right(word, 32), dtypes.uint32)]

    keys, (x, y) = halves(key), halves(counter)
    keys.append(xor(xor(keys[0], keys[1]), _PARITY))
    x, y = plus(x, keys[0]), plus(y, keys[1])
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            x = plus(x, y)
            y = xor(either(left(y, rotation), right(y, 32 - rotation)), x)
        x, y = plus(x, keys[block % 3]), plus(y, plus(keys[(block + 1) % 3], block))
    return either(convert(x, dtypes.uint64), left(convert(y, dtypes.uint64), 32))


def _reference(key: Any, counter: Any) -> Any:
    ops = (np.add, np.bitwise_xor, np.bitwise_or, np.left_shift, np.right_shift)
    return _threefry(key, counter, (*ops, lambda x, dtype: x.astype(dtype.numpy)))


class Threefry(Elementwise[NoParams]):
    """64 random bits for each pair of a uint64 key and a uint64 counter."""

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Any:
        ops = (add, bitwise_xor, bitwise_or, shift_left, shift_right, cast)
        return _threefry(inputs[0], inputs[1], ops)


threefry = Threefry("threefry", _reference, "u")


def random_bits(key: Tensor, dims: Sequence[Any]) -> Tensor:
    """A uint64 tensor of shape `dims`, which depends on nothing but the scalar `key`."""
    return threefry(key, reshape(iota(math.prod(dims), dtypes.uint64), dims))
