"""TensorFlow's hints for running a pipeline. They are kept and checked, and change nothing."""

from __future__ import annotations

import copy
import dataclasses
import enum


class AutoShardPolicy(enum.IntEnum):
    """How TensorFlow's strategies divide a dataset. Here nothing does: use `Dataset.shard`."""

    OFF = -1
    AUTO = 0
    FILE = 1
    DATA = 2
    HINT = 3


@dataclasses.dataclass(slots=True)
class _Group:
    def _take(self, other: _Group) -> None:
        """Copies the options that are set in `other`."""
        for field in dataclasses.fields(self):
            value = getattr(other, field.name)
            if isinstance(value, _Group):
                getattr(self, field.name)._take(value)
            elif value is not None:
                setattr(self, field.name, value)


@dataclasses.dataclass(slots=True)
class _Autotune(_Group):
    enabled: bool | None = None
    cpu_budget: int | None = None
    ram_budget: int | None = None
    initial_parallelism: int | None = None
    min_parallelism: int | None = None


@dataclasses.dataclass(slots=True)
class _Distribute(_Group):
    auto_shard_policy: AutoShardPolicy | None = None
    num_devices: int | None = None


@dataclasses.dataclass(slots=True)
class _Optimization(_Group):
    apply_default_optimizations: bool | None = None
    filter_fusion: bool | None = None
    filter_parallelization: bool | None = None
    inject_prefetch: bool | None = None
    map_and_batch_fusion: bool | None = None
    map_and_filter_fusion: bool | None = None
    map_fusion: bool | None = None
    map_parallelization: bool | None = None
    noop_elimination: bool | None = None
    parallel_batch: bool | None = None
    seq_interleave_prefetch: bool | None = None
    shuffle_and_repeat_fusion: bool | None = None


@dataclasses.dataclass(slots=True)
class _Threading(_Group):
    max_intra_op_parallelism: int | None = None
    private_threadpool_size: int | None = None


@dataclasses.dataclass(slots=True, init=False, repr=True)
class Options(_Group):
    """Hints for `Dataset.with_options`, which are set as attributes.

    It has TensorFlow's `deterministic`, `experimental_slack`, `experimental_warm_start`, and the
    groups `autotune`, `threading`, `experimental_distribute` and `experimental_optimization`. None
    of them changes how a pipeline runs: elements always come in their deterministic order.

    Examples:
        >>> options = tf.data.Options()
        >>> options.deterministic = False
        >>> tf.data.Dataset.range(3).with_options(options).batch(2).options().deterministic
        False
    """

    deterministic: bool | None
    experimental_slack: bool | None
    experimental_warm_start: bool | None
    autotune: _Autotune
    threading: _Threading
    experimental_distribute: _Distribute
    experimental_optimization: _Optimization

    def __init__(self) -> None:
        self.deterministic = self.experimental_slack = self.experimental_warm_start = None
        self.autotune, self.threading = _Autotune(), _Threading()
        self.experimental_distribute = _Distribute()
        self.experimental_optimization = _Optimization()

    @property
    def experimental_deterministic(self) -> bool | None:
        """An older name for `deterministic`."""
        return self.deterministic

    @experimental_deterministic.setter
    def experimental_deterministic(self, value: bool | None) -> None:
        self.deterministic = value

    def merge(self, options: Options) -> Options:
        """Combines two sets of options.

        Args:
            options: Those that win where both are set.

        Returns:
            New options.
        """
        merged = copy.deepcopy(self)
        merged._take(options)
        return merged
