"""Objects that make the first values of variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation
from tapeflow._src.ops.random import stateful as random
from tapeflow._src.ops.random import stateless


class _Partition(TypedDict, total=False):
    """The block of a variable that a call is to make."""

    partition_shape: Sequence[int]
    partition_offset: Sequence[int]


class Initializer:
    """Called as `initializer(shape, dtype)`. Its attributes are its constructor's arguments."""

    kinds = "biufc"

    def __call__(
        self, shape: ShapeLike, dtype: DTypeLike = dtypes.float32, **kwargs: Unpack[_Partition]
    ) -> Tensor:
        """Makes the first value of a variable.

        Args:
            shape: The shape of the variable.
            dtype: The dtype of the result.
            **kwargs: `partition_shape`, the shape to make in place of `shape`, and
                `partition_offset`, which is ignored.

        Returns:
            A tensor of `shape`, or of `partition_shape` if that is given.

        Raises:
            ValueError: If this initializer cannot make values of `dtype`.
        """
        if unknown := kwargs.keys() - {"partition_shape", "partition_offset"}:
            raise TypeError(f"an initializer takes no keyword {unknown.pop()!r}")
        dtype = dtypes.as_dtype(dtype)
        if dtype.kind not in self.kinds:
            raise ValueError(f"{type(self).__name__} cannot make {dtype.name} values")
        return self._make(kwargs.get("partition_shape", shape), dtype)

    def _make(self, shape: ShapeLike, dtype: DType) -> Tensor:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """Returns what `from_config` needs to make an equal initializer.

        Returns:
            The constructor's arguments, by name.
        """
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Makes an initializer from the result of `get_config`.

        Args:
            config: The constructor's arguments, by name. A "dtype" among them is ignored.

        Returns:
            A new initializer of this class.
        """
        return cls(**{key: value for key, value in config.items() if key != "dtype"})


class zeros_initializer(Initializer):  # noqa: N801
    """Makes zeros of a numeric or bool dtype, when called as `initializer(shape, dtype)`.

    Examples:
        >>> tf.zeros_initializer()([2], tf.int32).numpy().tolist()
        [0, 0]
    """

    def _make(self, shape: ShapeLike, dtype: DType) -> Tensor:
        return creation.zeros(shape, dtype)


class ones_initializer(Initializer):  # noqa: N801
    """Makes ones of a numeric or bool dtype, when called as `initializer(shape, dtype)`.

    Examples:
        >>> tf.ones_initializer()([2]).numpy().tolist()
        [1.0, 1.0]
    """

    def _make(self, shape: ShapeLike, dtype: DType) -> Tensor:
        return creation.ones(shape, dtype)


class constant_initializer(Initializer):  # noqa: N801
    """Repeats a scalar, or lays out a list or array in the shape asked for.

    Args:
        value: A scalar, or a list, tuple or NumPy array with as many elements as that shape has.
        support_partition: Whether a call may ask for only one block of the tensor.

    Raises:
        TypeError: If `value` is anything else, such as a tensor.

    Examples:
        >>> tf.constant_initializer([1, 2, 3, 4])([2, 2]).numpy().tolist()
        [[1, 2], [3, 4]]
    """

    def __init__(self, value: TensorLike = 0, support_partition: bool = False) -> None:
        if not (np.isscalar(value) or isinstance(value, list | tuple | np.ndarray)):
            raise TypeError(f"value must be a scalar, list or array, not a {type(value).__name__}")
        self.value, self.support_partition = value, support_partition

    def __call__(
        self, shape: ShapeLike, dtype: DTypeLike | None = None, **kwargs: Unpack[_Partition]
    ) -> Tensor:
        """Makes the first value of a variable.

        Args:
            shape: The shape of the variable.
            dtype: The dtype of the result, by default that of the value.
            **kwargs: With `support_partition`, the `partition_shape` of a block and the
                `partition_offset` at which it starts.

        Returns:
            A tensor of `shape`, or the block of it that was asked for.
        """
        if kwargs and not self.support_partition:
            raise ValueError(f"{', '.join(kwargs)} needs support_partition=True")
        whole = creation.constant(self.value, dtype, shape)
        sizes = kwargs.get("partition_shape", ())
        starts = kwargs.get("partition_offset", [0] * len(sizes))
        block = tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))
        return whole[block] if block else whole

    def get_config(self) -> dict[str, Any]:
        """Returns what `from_config` needs to make an initializer of the same value.

        Returns:
            A dict with the key "value", and with "support_partition" if that is set.
        """
        if self.support_partition:
            return {"value": self.value, "support_partition": True}
        return {"value": self.value}


class random_normal_initializer(Initializer):  # noqa: N801
    """Draws floats from a normal distribution, when called as `initializer(shape, dtype)`.

    Args:
        mean: The mean of the distribution.
        stddev: Its standard deviation.
        seed: With an integer, every call gives the same values. With None, calls draw from the
            stream that `tf.random.set_seed` controls.

    Examples:
        >>> tf.Variable(tf.random_normal_initializer(stddev=0.1)([3, 2])).shape
        TensorShape([3, 2])
    """

    kinds = "f"

    def __init__(
        self, mean: TensorLike = 0.0, stddev: TensorLike = 0.05, seed: int | None = None
    ) -> None:
        self.mean, self.stddev, self.seed = mean, stddev, seed

    def _make(self, shape: ShapeLike, dtype: DType) -> Tensor:
        if self.seed is None:
            return random.normal(shape, self.mean, self.stddev, dtype)
        return stateless.stateless_normal(shape, [self.seed, 0], self.mean, self.stddev, dtype)


class random_uniform_initializer(Initializer):  # noqa: N801
    """Draws floats or integers evenly from a range, when called as `initializer(shape, dtype)`.

    Args:
        minval: The lower limit, which is included.
        maxval: The upper limit, which is not. For an integer dtype, both must be integers.
        seed: With an integer, every call gives the same values. With None, calls draw from the
            stream that `tf.random.set_seed` controls.
    """

    kinds = "iuf"

    def __init__(
        self, minval: TensorLike = -0.05, maxval: TensorLike | None = 0.05, seed: int | None = None
    ) -> None:
        self.minval, self.maxval, self.seed = minval, maxval, seed

    def _make(self, shape: ShapeLike, dtype: DType) -> Tensor:
        if self.seed is None:
            return random.uniform(shape, self.minval, self.maxval, dtype)
        return stateless.stateless_uniform(shape, [self.seed, 0], self.minval, self.maxval, dtype)
