"""The CPU back end agrees with the NumPy oracle on random graphs."""

import dataclasses
import os

import pytest
from support.random_programs import LARGE, RandomProgram

from tapeflow._src.backends.cpu import target
from tapeflow._src.backends.cpu.program import compile_program
from tapeflow._src.ir.graph import Options

# `make fuzz` and long runs ask for more.
COUNT = int(os.environ.get("TAPEFLOW_RANDOM_PROGRAMS", 120))
OPTIONS = [Options(specialize=True), Options(), Options(specialize=True), Options(optimize=False)]


def check(program, seed):
    program.check(compile_program(dataclasses.replace(program.graph, options=OPTIONS[seed % 4])))


@pytest.mark.parametrize("seed", range(COUNT))
def test_small_and_empty_tensors(seed):
    check(RandomProgram(seed), seed)


@pytest.mark.parametrize("seed", range(COUNT // 2))
def test_tensors_large_enough_for_threads_and_blocks(seed):
    check(RandomProgram(seed, LARGE, limit=300_000, steps=8), seed)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
@pytest.mark.parametrize("seed", range(COUNT // 8))
def test_every_vector_width(seed, vector_bytes, registers):
    # Tiny caches make small tensors take the paths of large ones.
    caches = {"core_cache": 8 << 10, "shared_cache": 32 << 10}
    with target.overridden(target.like_host(vector_bytes, registers, **caches)):
        check(RandomProgram(1000 + seed, LARGE, limit=40_000, steps=8), seed)
