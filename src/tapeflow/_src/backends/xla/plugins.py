"""Finding the files of a GPU's plugin and of CUDA, as pip installs them.

A plugin's own module would do this, but it imports JAX.
"""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

_PLATFORMS = ("cuda", "rocm")
# The libraries of each CUDA, in an order in which they load, under NVIDIA's package.
_LIBRARIES = {
    "cuda12": (
        "cuda_runtime/lib/libcudart.so.12",
        "cuda_nvrtc/lib/libnvrtc.so.12",
        "nvjitlink/lib/libnvJitLink.so.12",
        "cublas/lib/libcublasLt.so.12",
        "cublas/lib/libcublas.so.12",
        "cuda_cupti/lib/libcupti.so.12",
        "cusparse/lib/libcusparse.so.12",
        "cusolver/lib/libcusolver.so.11",
        "cufft/lib/libcufft.so.11",
    ),
    "cuda13": (
        "cu13/lib/libcudart.so.13",
        "cu13/lib/libnvrtc.so.13",
        "cu13/lib/libnvJitLink.so.13",
        "cu13/lib/libcublasLt.so.13",
        "cu13/lib/libcublas.so.13",
        "cu13/lib/libcupti.so.13",
        "cu13/lib/libcusparse.so.12",
        "cu13/lib/libcusolver.so.12",
        "cu13/lib/libcufft.so.12",
    ),
}
_LIBRARIES_OF_ANY = (
    "nccl/lib/libnccl.so.2",
    "nvshmem/lib/libnvshmem_host.so.3",
    "cudnn/lib/libcudnn.so.9",
)
_COMPILERS = {"cuda12": "cuda_nvcc/bin/ptxas", "cuda13": "cu13/bin/ptxas"}


class Plugin(NamedTuple):
    platform: str  # Such as "cuda".
    flavor: str  # Such as "cuda13", which is also the name of our extra.
    library: Path

    @property
    def name(self) -> str:
        return f"jax-{self.flavor}-pjrt"

    @property
    def kernels(self) -> str:
        """The package that has the factorizations."""
        return f"jax_{self.flavor}_plugin"


def _files(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return [path for folder in folders for path in Path(folder).glob(pattern)]


def installed() -> list[Plugin]:
    """The plugins, with that of the newest CUDA first."""
    found = [
        Plugin(library.name.split("_")[1], library.parent.name.removeprefix("xla_"), library)
        for library in _files("jax_plugins", "*/xla_*_plugin.so")
    ]
    return sorted((plugin for plugin in found if plugin.platform in _PLATFORMS), reverse=True)


def release(version: str) -> tuple[int, ...]:
    """The numbers of a version, without any suffix."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check_versions(plugin: Plugin) -> None:
    """Raises unless the packages of a CUDA plugin have the version of jaxlib, as they must."""
    if plugin.platform != "cuda":
        return
    wanted = importlib.metadata.version("jaxlib")
    for package in (plugin.name, plugin.kernels.replace("_", "-")):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if release(found := importlib.metadata.version(package)) != release(wanted):
                raise RuntimeError(
                    f"{package} has version {found}, but jaxlib has {wanted}. "
                    f"pip install 'jax[{plugin.flavor}]=={wanted}' makes them match"
                )


def load_libraries(plugin: Plugin) -> None:
    """Loads the CUDA libraries that pip has installed, so that the plugin finds those first.

    It looks for any others on the system's path.
    """
    if plugin.flavor not in _LIBRARIES:
        return
    for pattern in (*_LIBRARIES[plugin.flavor], *_LIBRARIES_OF_ANY):
        for path in _files("nvidia", pattern)[:1]:
            with contextlib.suppress(OSError):  # If it is needed, the plugin will say so.
                ctypes.CDLL(str(path))


def data_folder(plugin: Plugin) -> str | None:
    """Where `ptxas` and `libdevice` are. With None, XLA looks in the system's usual places."""
    if plugin.flavor not in _COMPILERS:
        return None
    installed = (str(path.parents[1]) for path in _files("nvidia", _COMPILERS[plugin.flavor]))
    return os.environ.get("CUDA_ROOT") or next(installed, None)
