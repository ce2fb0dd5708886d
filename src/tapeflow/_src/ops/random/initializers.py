"""Objects that make the first values of variables."""

from typing import Any, Self

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation
from tapeflow._src.ops.random import stateful as random
from tapeflow._src.ops.random import stateless


class Initializer:
    """Called as `initializer(shape, dtype)`. Its attributes are its constructor's arguments."""

    kinds = "biufc"

    def __call__(self, shape: Any, dtype: Any = dtypes.float32, **kwargs: Any) -> Tensor:
        """Returns a tensor of `shape`, or of `partition_shape` if that keyword is given."""
        if unknown := kwargs.keys() - {"partition_shape", "partition_offset"}:
            raise TypeError(f"an initializer takes no keyword {unknown.pop()!r}")
        dtype = dtypes.as_dtype(dtype)
        if dtype.kind not in self.kinds:
            raise ValueError(f"{type(self).__name__} cannot make {dtype.name} values")
        return self._make(kwargs.get("partition_shape", shape), dtype)

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """Returns what `from_config` needs to make an equal initializer."""
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Makes an initializer from the result of `get_config`."""
        return cls(**{key: value for key, value in config.items() if key != "dtype"})


class zeros_initializer(Initializer):  # noqa: N801
    """Makes zeros."""

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return creation.zeros(shape, dtype)


class ones_initializer(Initializer):  # noqa: N801
    """Makes ones."""

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        return creation.ones(shape, dtype)


class constant_initializer(Initializer):  # noqa: N801
    """Repeats a scalar, or lays out a list or array in the shape asked for.

    With `support_partition`, a call may ask for only the block of `partition_shape` that starts at
    `partition_offset`.
    """

    def __init__(self, value: Any = 0, support_partition: bool = False) -> None:
        if not (np.isscalar(value) or isinstance(value, list | tuple | np.ndarray)):
            raise TypeError(f"value must be a scalar, list or array, not a {type(value).__name__}")
        self.value, self.support_partition = value, support_partition

    def __call__(self, shape: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
        """Returns a tensor of `shape`, which by default has the dtype of the value."""
        if kwargs and not self.support_partition:
            raise ValueError(f"{', '.join(kwargs)} needs support_partition=True")
        whole = creation.constant(self.value, dtype, shape)
        sizes = kwargs.get("partition_shape", ())
        starts = kwargs.get("partition_offset", [0] * len(sizes))
        block = tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))
        return whole[block] if block else whole

    def get_config(self) -> dict[str, Any]:
        return {"value": self.value}


class random_normal_initializer(Initializer):  # noqa: N801
    """Draws from a normal distribution. With a `seed`, every call gives the same values."""

    kinds = "f"

    def __init__(self, mean: Any = 0.0, stddev: Any = 0.05, seed: int | None = None) -> None:
        self.mean, self.stddev, self.seed = mean, stddev, seed

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        if self.seed is None:
            return random.normal(shape, self.mean, self.stddev, dtype)
        return stateless.stateless_normal(shape, [self.seed, 0], self.mean, self.stddev, dtype)


class random_uniform_initializer(Initializer):  # noqa: N801
    """Draws evenly from `minval` up to, but short of, `maxval`. A `seed` fixes the values."""

    kinds = "iuf"

    def __init__(self, minval: Any = -0.05, maxval: Any = 0.05, seed: int | None = None) -> None:
        self.minval, self.maxval, self.seed = minval, maxval, seed

    def _make(self, shape: Any, dtype: DType) -> Tensor:
        if self.seed is None:
            return random.uniform(shape, self.minval, self.maxval, dtype)
        return stateless.stateless_uniform(shape, [self.seed, 0], self.minval, self.maxval, dtype)
