"""Seeded calls of public ops: a sample from the op table, with some arguments spoiled."""

import contextlib
import inspect
import random

import numpy as np
from support import op_table
from support.op_table.composites import Made

import tapeflow as tf

OPS = op_table.load()
# What a refusal may be. Anything else is an accident inside the library.
REFUSALS = (tf.errors.OpError, TypeError, ValueError, IndexError, OverflowError, MemoryError)
NUMBERS = [0, 1, -1, 2, -2, 3, 7, -9, 65, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63), 2**70]
NUMBERS += [0.0, 0.5, -1.5, 1e300, float("nan"), float("inf"), True, 1j]
OTHERS = [None, "", "text", b"\xff", [], [[]], [1, [2]], [None], {}, ..., len, tf.string, tf.int8]
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "complex64"]


class RandomCall:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.entry = OPS[seed % len(OPS)]
        sample = rng.choice(self.entry.samples)
        # Composite arguments stay as recipes until the call, so that their entries can be spoiled.
        self.kind_of_sample = type(sample)
        arrays, call = op_table.Sample.arrays(sample, str(seed))
        # Changes to all tensors alike get past the checks that operands agree, and into kernels.
        if rng.random() < 0.4:
            how = rng.random()
            arrays = [self.spoil_array(x, random.Random(how)) for x in arrays]
        self.args, self.kwargs = call(lambda *args, **kwargs: (list(args), kwargs), arrays)
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            self.spoil_argument()
        self.mode = rng.choice(["eager", "eager", "gradient", "compiled", "unknown sizes"])

    def __str__(self):
        def show(x):
            if isinstance(x, np.ndarray):
                return f"{x.dtype}{list(x.shape)}" + (f"={x.tolist()}" if 0 < x.size < 7 else "")
            return f"[{', '.join(map(show, x))}]" if isinstance(x, list | tuple) else repr(x)

        named = [f"{name}={show(value)}" for name, value in self.kwargs.items()]
        return f"{self.entry.name}({', '.join([*map(show, self.args), *named])}), {self.mode}"

    def spoil_argument(self):
        names = list(inspect.signature(op_table.resolve(tf, self.entry.name)).parameters)
        optional = [] if self.entry.through else names[len(self.args) :]
        key = self.rng.choice([*range(len(self.args)), *self.kwargs] * 2 + optional or ["name"])
        if isinstance(key, int):
            self.args[key] = self.spoil(self.args[key])
        else:
            self.kwargs[key] = self.spoil(self.kwargs.get(key, 1))

    def spoil(self, value):
        rng = self.rng
        if type(value) is tuple and value and isinstance(value[0], Made):
            return value[0], self.spoil_array(value[1], rng)
        if rng.random() < 0.15:
            return rng.choice(OTHERS + NUMBERS)
        if isinstance(value, np.ndarray):
            return self.spoil_array(value, rng)
        if isinstance(value, list | tuple) and value:
            i = rng.randrange(len(value))
            # A long axis twice over would be millions of draws, which is slow and not wrong.
            extra = 2 if type(value[i]) is int and value[i] > 1000 else value[i]
            middle = rng.choice([[], [value[i], extra], *[[self.spoil(value[i])]] * 4])
            return [*value[:i], *middle, *value[i + 1 :]]
        return rng.choice(NUMBERS)

    @staticmethod
    def spoil_array(x, rng):
        how = rng.choice(["dtype", "size", "size", "rank", "value", "value"])
        if how == "dtype":
            dtype = rng.choice([*DTYPES, "bytes", tf.bfloat16.as_numpy_dtype])
            return np.resize(np.arange(3), x.shape).astype(dtype)
        if how == "value" and x.size and x.dtype.kind in "iufc":
            x = x.copy()
            value = np.array(rng.choice([n for n in NUMBERS if n != 2**70]))
            x.reshape(-1)[rng.randrange(x.size)] = value.astype(x.dtype)
            return x
        shape = list(x.shape)
        if how == "rank":
            shape = rng.choice([shape[1:], [], [2, *shape], [*shape, 1], [1] * 30 + shape])
        elif shape:
            shape[rng.randrange(len(shape))] = rng.choice([0, 0, 1, 2, 17, 65])
        return np.resize(x, shape)

    def run(self):
        arrays, call = self.kind_of_sample(*self.args, **self.kwargs).arrays("")
        tensors = [tf.constant(x) for x in arrays]

        def function(*values):
            return call(self.entry.function(tf), values)

        if self.mode == "gradient":
            moving = [x for x in tensors if x.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(moving)
                results = tf.nest.flatten(function(*tensors))
            targets = [y for y in results if tf.is_tensor(y) and y.dtype.is_floating]
            try:
                return tape.gradient(targets, moving)
            except LookupError as error:
                # This class itself says that the op has no derivative. A KeyError is an accident.
                if type(error) is not LookupError:
                    raise
        specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in tensors]
        signature = specs if self.mode == "unknown sizes" else None
        compiled = tf.function(function, signature, autograph=False)
        return (function if self.mode == "eager" else compiled)(*tensors)

    def check(self):
        with contextlib.suppress(*REFUSALS):
            self.run()
