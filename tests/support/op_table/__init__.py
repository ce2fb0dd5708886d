"""The table of ops that drives the generic tests. Each module here adds the entries of a family."""

import dataclasses
import functools
import importlib
import pkgutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

INVALID = "InvalidArgumentError"


@dataclasses.dataclass
class Draw:
    """A tensor argument of a sample, drawn uniformly. Arrays in a sample are tensors as well."""

    shape: tuple
    low: float = -1.0
    high: float = 1.0
    dtype: str = "float64"

    def array(self, rng):
        if self.dtype == "bool":
            return np.asarray(rng.random(self.shape) < 0.5)
        if "int" in self.dtype:
            return np.asarray(rng.integers(self.low, self.high, self.shape), self.dtype)
        values = rng.uniform(self.low, self.high, self.shape)
        if "complex" in self.dtype:
            values = values + 1j * rng.uniform(self.low, self.high, self.shape)
        return np.asarray(values, self.dtype)


def real(*shape, low=-1.0, high=1.0, dtype="float64"):
    return Draw(shape, low, high, dtype)


def positive(*shape):
    return Draw(shape, 0.5, 2.0)


def integers(*shape, low=0, high=5, dtype="int32"):
    return Draw(shape, low, high, dtype)


def booleans(*shape):
    return Draw(shape, dtype="bool")


class Sample:
    """The arguments of one call."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def arrays(self, seed):
        """The sample's tensor arguments, and a function that puts others in their places."""
        rng, found = np.random.default_rng(zlib.crc32(seed.encode())), []

        def visit(value, swap):
            if isinstance(value, Draw | np.ndarray):
                return swap(value)
            if type(value) in (list, tuple):
                return type(value)(visit(item, swap) for item in value)
            return value

        def fill(swap):
            return visit(self.args, swap), {k: visit(v, swap) for k, v in self.kwargs.items()}

        def call(function, values):
            rest = iter(values)
            args, kwargs = fill(lambda _: next(rest))
            return function(*args, **kwargs)

        fill(lambda value: found.append(value.array(rng) if isinstance(value, Draw) else value))
        return found, call


def refused(*args, error=INVALID, **kwargs):
    """A bad input: the arguments of a call, and the name of the exception that it raises."""
    return Sample(*args, **kwargs), error


@dataclasses.dataclass
class Op:
    name: str  # Its public path, such as "nn.relu".
    # Takes the same arguments, with NumPy arrays for tensors. Its results have the op's dtypes,
    # shapes and structure.
    reference: Callable
    samples: Sequence[Sample]
    # Pairs of a sample and the name of the exception that TensorFlow raises for it eagerly.
    bad: Sequence[tuple[Sample, str]]
    aliases: Sequence[str] = ()
    derivatives: int = 2  # The highest order that exists at the samples.
    fixed_shapes: bool = True  # False if the shape of the result depends on the data.
    any_precision: bool = True  # False if float32 arguments mean something else than float64 ones.
    # Called as through(tf, op, *args, **kwargs) in place of the op, to bring the arguments into its
    # domain or to drop what is arbitrary in its results. The reference is of the whole.
    through: Callable | None = None

    def function(self, tf):
        op = resolve(tf, self.name)
        return functools.partial(self.through, tf, op) if self.through else op


def resolve(tf, name):
    return functools.reduce(getattr, name.split("."), tf)


def narrowed(array):
    """The array in single precision, if it has double."""
    narrow = {"float64": np.float32, "complex128": np.complex64}
    return array.astype(narrow.get(array.dtype.name, array.dtype))


def load():
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return [entry for module in modules for entry in module.OPS]


def listed_names():
    """The names of TensorFlow that tapeflow promises, such as "nn.relu"."""
    text = Path(__file__).parent.with_name("api-names.txt").read_text()
    lines = [line.split(":") for line in text.splitlines() if line.startswith("tf")]
    return [
        f"{space}.{name}".removeprefix("tf.") for space, names in lines for name in names.split()
    ]
