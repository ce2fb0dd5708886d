# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.random.stateful import categorical as categorical
from tapeflow._src.ops.random.stateful import gamma as gamma
from tapeflow._src.ops.random.stateful import normal as normal
from tapeflow._src.ops.random.stateful import poisson as poisson
from tapeflow._src.ops.random.stateful import shuffle as shuffle
from tapeflow._src.ops.random.stateful import truncated_normal as truncated_normal
from tapeflow._src.ops.random.stateful import uniform as uniform
from tapeflow._src.ops.random.stateless import fold_in as fold_in
from tapeflow._src.ops.random.stateless import split as split
from tapeflow._src.ops.random.stateless import stateless_binomial as stateless_binomial
from tapeflow._src.ops.random.stateless import stateless_categorical as stateless_categorical
from tapeflow._src.ops.random.stateless import stateless_gamma as stateless_gamma
from tapeflow._src.ops.random.stateless import stateless_normal as stateless_normal
from tapeflow._src.ops.random.stateless import stateless_poisson as stateless_poisson
from tapeflow._src.ops.random.stateless import stateless_truncated_normal as stateless_truncated_normal
from tapeflow._src.ops.random.stateless import stateless_uniform as stateless_uniform
from tapeflow._src.ops.random.streams import set_seed as set_seed
from tapeflow._src.state.generator import Generator as Generator
from tapeflow._src.state.generator import get_global_generator as get_global_generator
from tapeflow._src.state.generator import set_global_generator as set_global_generator

__all__ = [
    "Generator",
    "categorical",
    "fold_in",
    "gamma",
    "get_global_generator",
    "normal",
    "poisson",
    "set_global_generator",
    "set_seed",
    "shuffle",
    "split",
    "stateless_binomial",
    "stateless_categorical",
    "stateless_gamma",
    "stateless_normal",
    "stateless_poisson",
    "stateless_truncated_normal",
    "stateless_uniform",
    "truncated_normal",
    "uniform",
]
