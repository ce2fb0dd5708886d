"""A random graph of primitives at many sizes, through the templates that the first ones made.

It must give what the NumPy oracle does, and the bits of a fresh compile.
"""

import dataclasses
import random

import numpy as np
from support.random_programs import LARGE, RandomProgram
from support.templates import BUCKETS

from tapeflow._src._native import Executable, first_fit
from tapeflow._src.backends.cpu import target
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.interpreter import interpret
from tapeflow._src.ir.symbolic_sizes import Evaluation
from tapeflow._src.templates import generalizing
from tapeflow._src.templates.patterns import SCOPE

_MOST_ELEMENTS = 400_000
_SIZES = [n for bucket in BUCKETS[2:] for n in bucket] + [256, 257, 1021]


def _neighbour(size, others, rng):
    nearby = [size - 1, size + 1, size + rng.randrange(size), size - rng.randrange(size) // 2]
    return max(2, rng.choice(rng.choices([nearby, others, _SIZES], [6, 1, 2])[0]))


def _instances(template, rng, count):
    """The template's graph at other sizes that pass its guards."""
    scope = template.notes.scope
    sizes = list(scope.examples)
    free = [i for i, solved in enumerate(scope.solved) if solved is scope.variables[i]]
    for _ in range(20 * count):
        trying = list(sizes)
        for i in rng.sample(free, min(len(free), rng.choice([1, 1, 2, 4]))):
            trying[i] = _neighbour(sizes[i], sizes, rng)
        trying = tuple(map(Evaluation(trying), scope.solved))
        instance = first_fit([template], trying) if min(trying) > 1 else NotImplemented
        if instance is NotImplemented:
            continue
        values = [*instance.graph.inputs, *(y for n in instance.graph.nodes for y in n.outputs)]
        if count and max(x.type.size for x in values) <= _MOST_ELEMENTS:
            sizes, count = trying, count - 1
            yield instance


def _inputs(program, graph, seed):
    rng, arrays = np.random.default_rng(seed), []
    for x, old in zip(graph.inputs, program.arrays, strict=True):
        if x.dtype.is_integer:  # Positions: an axis that had two still has.
            arrays.append(
                rng.integers(min(2, old.max(initial=0) + 1), size=x.dims, dtype=old.dtype)
            )
        else:
            arrays.append(rng.uniform(-1, 1, x.dims).astype(old.dtype))
    return arrays


def _check(instance, arrays, fresh):
    tensors = list(map(from_numpy, arrays))
    actual = list(map(to_numpy, instance(*tensors)))
    for got, want in zip(actual, interpret(instance.graph, arrays), strict=True):
        tolerance = 2e-4 if got.dtype == np.float32 else 1e-11
        scale = 1 + np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=instance.graph)
    if fresh:
        generic = Executable(instance.generic.graph)
        generic.derived[SCOPE] = instance.generic.derived[SCOPE]
        again = Executable(generic, instance.sizes)(*tensors)
        assert [to_numpy(y).tobytes() for y in again] == [y.tobytes() for y in actual]


def trial(seed):
    rng = random.Random(seed)
    program = RandomProgram(seed, *rng.choice([(), (LARGE, 40_000, 8), (LARGE, 300_000, 8)]))
    graph = dataclasses.replace(program.graph, options=Options(specialize=rng.random() < 0.5))
    varying = [i for i in range(len(graph.inputs)) if not i or rng.random() < 0.9]
    caches = rng.choice([{}, {"core_cache": 8 << 10, "shared_cache": 32 << 10}])
    machine = target.like_host(*rng.choice([(16, 16), (16, 32), (32, 16), (64, 32)]), **caches)
    generalizing._families.clear()
    with target.overridden(machine):
        first = generalizing.executable_for_any_size(graph, varying)
        program.check(first)
        if first.generic:
            ((template,),) = generalizing._families.values()
            for i, instance in enumerate(_instances(template, rng, 4)):
                _check(instance, _inputs(program, instance.graph, seed), fresh=i % 2)
