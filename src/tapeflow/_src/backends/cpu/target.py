"""The processor that kernels are made for."""

import contextlib
import dataclasses
import functools
import pathlib
from collections.abc import Iterator
from typing import NamedTuple

import llvmlite.binding as llvm

from tapeflow._src.compiler.schedule.cost_model import CostModel
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.runtime.threads import available_cores

CORES = available_cores()  # Not the thread count, on which no result may depend.


@dataclasses.dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # Vector registers.
    costs: CostModel = CostModel()

    def lanes(self, dtype: DType) -> int:
        """Narrow types are computed at the width of float32, beside which they mostly stand."""
        return self.vector_bytes // max(dtype.real_dtype.size, 4)

    @property
    def masks_loads(self) -> bool:
        """Whether it can load some lanes of a vector as quickly as all."""
        return self.triple.startswith("x86") and self.vector_bytes >= 32

    @functools.cached_property
    def multiplies_bfloat16(self) -> bool:
        """Whether it sums products of pairs of bfloat16, as quickly as those of single floats.

        We have timed the instruction only on AMD's processors, so Intel's do not use it.
        """
        has_it = self.vector_bytes == 64 and "+avx512bf16" in self.features.split(",")
        return has_it and self.cpu.startswith("znver")

    @functools.cached_property
    def converts_float16(self) -> bool:
        """Whether it has instructions between float16 and float32, which older x86 lacks."""
        if self.triple.startswith("x86"):
            return "+f16c" in self.features.split(",")
        return self.triple.startswith(("aarch64", "arm64"))


class Tuning(NamedTuple):
    """What the plan of a kernel depends on, besides its step."""

    target: Target
    specialize: bool  # Whether to choose among more kinds of kernel, and build sizes into them.
    threaded: bool = True  # False inside a tile, which has one thread.
    shares_kernels: bool = False  # Pass sizes as arguments even so. This does not change the plan.
    relaxed: bool = False  # See `Options`.


def _cache_sizes() -> dict[str, int]:
    """The fields of the cost model that the system reports."""
    found = {}
    for folder in pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            level, size = ((folder / name).read_text().strip() for name in ("level", "size"))
            name = {"2": "core_cache", "3": "shared_cache"}[level]
            found[name] = int(size.removesuffix("K")) << 10
    return found


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # Some systems do not say; the processor's name then implies them.
        features = llvm.FeatureMap()
    width = 64 if features.get("avx512f") else 32 if features.get("avx2") else 16
    registers = 16 if triple.startswith("x86") and width < 64 else 32
    cpu = llvm.get_host_cpu_name()
    return Target(triple, cpu, features.flatten(), width, registers, CostModel(**_cache_sizes()))


def like_host(vector_bytes: int, registers: int, **costs: int) -> Target:
    """The host with other vectors, and optionally other costs such as `core_cache`."""
    changed = host().costs._replace(**costs)
    return dataclasses.replace(
        host(), vector_bytes=vector_bytes, registers=registers, costs=changed
    )


_overrides: list[Target] = []


def current() -> Target:
    return _overrides[-1] if _overrides else host()


@contextlib.contextmanager
def overridden(target: Target) -> Iterator[None]:
    """Compiles for another vector width. LLVM splits wide vectors, so the code runs anywhere."""
    _overrides.append(target)
    try:
        yield
    finally:
        _overrides.pop()
