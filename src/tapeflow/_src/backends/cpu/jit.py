"""From kernel descriptions to machine code."""

import dataclasses
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import llvmlite
import llvmlite.binding as llvm

from tapeflow._src.backends.cpu import disk_cache, scipy_functions
from tapeflow._src.backends.cpu.ir import Function, module_text
from tapeflow._src.backends.cpu.target import Target
from tapeflow._src.util.cache import remember
from tapeflow._src.util.errors import ResourceExhaustedError

_KERNEL_LIMIT = 4096
# An engine keeps some memory for each library that it ever had, so it is replaced now and then.
# The old one goes when the last program that uses it does.
_LIBRARIES_PER_ENGINE = 128
# Generous bounds on the memory that LLVM takes for a module, and for each byte of its text.
_MODULE_BYTES, _BYTES_PER_CHARACTER = 16 << 20, 128


class Kernel(Protocol):
    """A hashable description, from which code follows. Equal kernels share their code."""

    def emit(self, name: str, target: Target) -> Function: ...


@dataclasses.dataclass(eq=False)
class Library:
    """Object code, which stays loaded for as long as this lives."""

    code: bytes
    names: Sequence[str]
    linked: tuple[llvm.ResourceTracker, llvm.LLJIT]


class Address(int):
    """Where a kernel starts. It knows its library, so that another process can find it again."""

    library: Library
    name: str

    def __new__(cls, library: Library, name: str) -> Self:
        self = super().__new__(cls, library.linked[0][name])
        self.library, self.name = library, name
        return self


class Code(NamedTuple):
    address: Address
    owner: Library


@dataclasses.dataclass
class Statistics:
    kernels: int = 0  # Loaded by this process, from disk or not.
    compiled_modules: int = 0


statistics = Statistics()
_loaded: dict[tuple[Kernel, Target], Code] = {}
_linked: weakref.WeakValueDictionary[bytes, Library] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_engine: llvm.LLJIT | None = None
_libraries = 0

# A child must not start in the middle of a compilation.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.lru_cache(8)
def _machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _require_memory(size: int) -> None:
    """Raises unless `size` bytes can be mapped. LLVM aborts the process if an allocation fails."""
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        raise ResourceExhaustedError(
            f"out of memory: compiling kernels needs {size >> 20} MiB to be free"
        ) from None


def object_code(text: str, target: Target) -> bytes:
    """Kernels are emitted with their vectors and loops as they should be, so no optimizer runs."""
    _require_memory(_MODULE_BYTES + _BYTES_PER_CHARACTER * len(text))
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = target.triple
        return bytes(_machine(target).emit_object(module))


def link(code: bytes, names: Sequence[str]) -> Library:
    """Loads object code, unless it is loaded. `names` are all the kernels in it."""
    with _lock:
        if (library := _linked.get(code)) is None:
            library = _linked[code] = Library(code, names, _link(code, names))
        return library


def _link(code: bytes, names: Sequence[str]) -> tuple[llvm.ResourceTracker, llvm.LLJIT]:
    global _engine, _libraries
    _require_memory(_MODULE_BYTES + len(code))
    if _engine is None or _libraries % _LIBRARIES_PER_ENGINE == 0:
        # Code reaches its constants by 32-bit offsets. JITLink maps the two as one block, whereas
        # LLVM's older linker maps them apart, and aborts if a large array lies between them.
        _engine = llvm.create_lljit_compiler(use_jit_link=True)
    _libraries += 1
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol, address in scipy_functions.symbols_in(code).items():
        builder.import_symbol(symbol, address)
    for name in names:
        builder.export_symbol(name)
    return builder.link(_engine, f"library{_libraries}"), _engine


def load(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, Code]:
    """The code of each kernel. Those that are new are compiled together."""
    with _lock:
        found: dict[Kernel, Code] = {}
        new = []
        for kernel in dict.fromkeys(kernels):
            if known := _loaded.get((kernel, target)):
                found[kernel] = known
            else:
                new.append(kernel)
        if not new:
            return found
        names = [f"kernel{i}" for i in range(len(new))]
        text = module_text(
            [k.emit(name, target) for k, name in zip(new, names, strict=True)], target
        )
        key = f"{llvmlite.__version__} {target}\n{text}"
        if (code := disk_cache.load(key)) is None:
            code = object_code(text, target)
            statistics.compiled_modules += 1
            disk_cache.save(key, code)
        statistics.kernels += len(new)
        library = link(code, names)
        for kernel, name in zip(new, names, strict=True):
            loaded = Code(Address(library, name), library)
            found[kernel] = remember(_loaded, (kernel, target), loaded, _KERNEL_LIMIT)
        return found
