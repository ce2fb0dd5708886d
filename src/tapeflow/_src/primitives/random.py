"""Counter-based random bits: Threefry-2x32 with 20 rounds (Salmon and others, 2011)."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import NoParams
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import bitwise_or, bitwise_xor, shift_left, shift_right
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import Elementwise, add, cast
from tapeflow._src.primitives.layout import reshape

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


Word = TypeVar("Word", Tensor, np.ndarray)


def _threefry(
    key: Word,
    counter: Word,
    *,
    plus: Callable[[Word, Word | int], Word],
    xor: Callable[[Word, Word | int], Word],
    either: Callable[[Word, Word], Word],
    left: Callable[[Word, int], Word],
    right: Callable[[Word, int], Word],
    convert: Callable[[Word, DType], Word],
) -> Word:
    """The cipher in terms of the given operations, so that one text serves tensors and arrays."""

    def halves(word: Word) -> list[Word]:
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


def _reference(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    return _threefry(
        key,
        counter,
        plus=np.add,
        xor=np.bitwise_xor,
        either=np.bitwise_or,
        left=np.left_shift,
        right=np.right_shift,
        convert=lambda x, dtype: x.astype(dtype.numpy),
    )


class Threefry(Elementwise[NoParams]):
    """64 random bits for each pair of a uint64 key and a uint64 counter."""

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        key, counter = inputs
        return _threefry(
            key,
            counter,
            plus=add,
            xor=bitwise_xor,
            either=bitwise_or,
            left=shift_left,
            right=shift_right,
            convert=cast,
        )


threefry = Threefry("threefry", _reference, "u")


def random_bits(key: Tensor, dims: Sequence[int]) -> Tensor:
    """A uint64 tensor of shape `dims`, which depends on nothing but the scalar `key`."""
    return threefry(key, reshape(iota(math.prod(dims), dtypes.uint64), dims))
