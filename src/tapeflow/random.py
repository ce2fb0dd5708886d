"""Random numbers."""

from tapeflow._api.absent import refusing
from tapeflow._src.ops.random.stateful import (
    categorical,
    gamma,
    normal,
    poisson,
    shuffle,
    truncated_normal,
    uniform,
)
from tapeflow._src.ops.random.stateless import (
    fold_in,
    split,
    stateless_categorical,
    stateless_gamma,
    stateless_normal,
    stateless_poisson,
    stateless_truncated_normal,
    stateless_uniform,
)
from tapeflow._src.ops.random.streams import set_seed
from tapeflow._src.state.generator import Generator

__all__ = [
    "Generator",
    "categorical",
    "fold_in",
    "gamma",
    "normal",
    "poisson",
    "set_seed",
    "shuffle",
    "split",
    "stateless_categorical",
    "stateless_gamma",
    "stateless_normal",
    "stateless_poisson",
    "stateless_truncated_normal",
    "stateless_uniform",
    "truncated_normal",
    "uniform",
]
__getattr__ = refusing(__name__)
