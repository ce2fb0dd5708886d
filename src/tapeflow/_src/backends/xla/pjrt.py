"""All that is asked of jaxlib: its PJRT client compiles modules, holds arrays, and runs them.

None of these calls is public, so a new version of jaxlib means changes here and nowhere else.
`make jaxlibs` runs the tests on each version.
"""

from __future__ import annotations  # jaxlib moves its classes from one version to the next.

import functools
import itertools
import operator
import os
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tapeflow._src.backends.xla import plugins
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.runtime.dlpack import from_dlpack
from tapeflow._src.runtime.settings import settings
from tapeflow._src.util.errors import (
    DataLossError,
    FailedPreconditionError,
    OpError,
    ResourceExhaustedError,
)

_OLDEST, _NEWEST = (0, 10), (0, 12)
_SUPPORTED = "jaxlib 0.10 to 0.12: pip install 'tapeflow[xla]'"

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # XLA would log each client that it starts.
try:
    from jaxlib.version import __version__
except ImportError as error:
    raise ImportError(f"running on XLA needs {_SUPPORTED}") from error
_VERSION = plugins.release(__version__)
_MISMATCH = f"jaxlib has version {__version__}, but tapeflow is made for {_SUPPORTED}"
if _VERSION < _OLDEST:
    raise ImportError(_MISMATCH)
if _VERSION[:2] > _NEWEST:
    warnings.warn(_MISMATCH, RuntimeWarning, stacklevel=2)

import jaxlib.cpu_feature_guard as cpu_feature_guard  # noqa: E402

cpu_feature_guard.check_cpu_features()  # Without AVX, the next import would end the process.

import jaxlib._jax as _jax  # noqa: E402
from jaxlib import lapack, plugin_support, xla_client  # noqa: E402

Array: TypeAlias = "_jax.Array"

_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "rocm": 10}
# The most of a GPU's memory that XLA may take. The rest is for CUDA's libraries.
_MEMORY_FRACTION = 0.95


class _Unsharded(_jax.SingleDeviceSharding):
    """jaxlib leaves these two members for its caller to supply."""

    memory_kind = None

    def _to_xla_hlo_sharding(self, rank: int) -> xla_client.HloSharding:
        return xla_client.HloSharding.replicate()


def _described(of: TensorType) -> types.SimpleNamespace:
    return types.SimpleNamespace(shape=of.dims, dtype=of.dtype.numpy, weak_type=False)


class _Calling:
    """A block that calls XLA, whose errors become ours."""

    def __init__(self) -> None:
        self.process = os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self.process:
            raise FailedPreconditionError(
                "XLA's threads do not survive a fork; start processes with the spawn method"
            )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError | ValueError) and "deleted or donated" in str(error):
            raise DataLossError(
                "a variable lost its value when XLA failed in a call that was updating it; "
                "assign it again, or restore a checkpoint"
            ) from None
        if isinstance(error, _jax.JaxRuntimeError):
            out_of_memory = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
            raise (ResourceExhaustedError if out_of_memory else OpError)(
                f"XLA failed: {error}"
            ) from None


class Launcher:
    """A module that is ready to run."""

    def __init__(
        self, loaded: _jax.LoadedExecutable, collect: Callable[[object], list[Array]]
    ) -> None:
        self._loaded, self._collect = loaded, collect

    def __call__(self, arrays: list[Array]) -> Iterator[Array]:
        """An iterator over the results, which runs no Python code.

        The module is launched when the first is asked for, which must be in a `calling` block.
        """
        launches = map(self._loaded.execute_sharded, [arrays])
        return itertools.chain.from_iterable(map(self._collect, launches))

    def allocated_bytes(self) -> int:
        """The memory that a run takes beyond that of its arguments."""
        sizes = self._loaded.get_compiled_memory_stats()
        return int(
            sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        )


class Engine:
    """One device of a PJRT client, on any platform.

    `library` names the factorizations that it has, and `data_folder` is that of CUDA.
    """

    def __init__(
        self,
        client: _jax.Client,
        device: _jax.Device,
        platform: str,
        library: str | None,
        data_folder: str | None = None,
    ) -> None:
        self._client, self._device, self._data_folder = client, device, data_folder
        self._sharding, self.calling = _Unsharded(device), _Calling()
        self.library = library
        self.dlpack_location = _DLPACK_TYPES[platform], device.local_hardware_id or 0

    @property
    def is_in_host_memory(self) -> bool:
        return self.dlpack_location[0] == _DLPACK_TYPES["cpu"]

    @functools.cached_property
    def false(self) -> Array:
        return self.put(from_numpy(np.array(False)))

    def _load(self, module: str) -> _jax.LoadedExecutable:
        options = xla_client.CompileOptions()
        options.device_assignment = xla_client.DeviceAssignment.create(
            np.array([[self._device.id]])
        )
        # Otherwise a cast to a narrower float and back may round nothing.
        overrides = [("xla_allow_excess_precision", False)]
        if settings.deterministic:
            overrides.append(("xla_gpu_deterministic_ops", True))
        options.env_option_overrides = overrides
        if self._data_folder:
            options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = self._data_folder
        if 'call_target_name = "lapack_' in module:
            lapack._lapack.initialize()  # It imports SciPy, so it waits until it is needed.
        with self.calling:
            return self._client.compile_and_load(module, [self._device], options)

    def compile(self, module: str, results: Sequence[TensorType]) -> Launcher:
        loaded = self._load(module)
        # Left to describe the results by itself, jaxlib would look for jax at every call.
        extra = {"_skip_checks": True} if _VERSION < (0, 11) else {}
        handlers = [
            _jax.array_result_handler(_described(t), self._sharding, True, **extra) for t in results
        ]
        return Launcher(loaded, operator.methodcaller("consume_with_handlers", handlers))

    def optimized_hlo(self, module: str) -> str:
        return str(self._load(module).get_hlo_text())

    def put(self, tensor: Tensor) -> Array:
        """An array on the device. On a CPU it may share the tensor's memory."""
        described, arrays = _described(tensor.type), [to_numpy(tensor)]
        with self.calling:
            return _jax.batched_device_put(
                described, self._sharding, arrays, [self._device], enable_x64=True
            )

    def copy(self, array: Array) -> Array:
        """An array on the device that shares no memory."""
        devices, always = _jax.DeviceList((self._device,)), _jax.ArrayCopySemantics.ALWAYS_COPY
        with self.calling:
            return _jax.batched_copy_array_to_devices_with_sharding(
                [array], [devices], [self._sharding], [always]
            )[0]

    def is_ready(self, array: Array) -> bool:
        with self.calling:
            return bool(array.is_ready())

    def wait_for(self, arrays: list[Array]) -> None:
        with self.calling:
            _jax.batched_block_until_ready(arrays)

    def get(self, array: Array) -> Tensor:
        """A host tensor with an array's data, which it shares if that is in host memory."""
        if self.is_in_host_memory:
            return from_dlpack(self.export(array, None))
        with self.calling:
            return from_numpy(array._single_device_array_to_np_array_did_copy()[0], False)

    def export(self, array: Array, stream: int | None) -> object:
        """A DLPack capsule."""
        with self.calling:
            return _jax.buffer_to_dlpack_managed_tensor(array, stream)

    def wait(self) -> None:
        if os.getpid() != self.calling.process:
            return
        with self.calling:
            while True:
                arrays = self._client.live_arrays()
                try:
                    _jax.batched_block_until_ready(arrays)
                    return
                except (RuntimeError, ValueError):
                    # Another thread may have handed one to a module since they were listed.
                    if not any(array.is_deleted() for array in arrays):
                        raise


def cpu_engine() -> Engine:
    client: _jax.Client = xla_client.make_cpu_client(asynchronous=False)
    for name, routine, api_version in lapack.registrations()["cpu"]:
        xla_client.register_custom_call_target(name, routine, "cpu", api_version)
    return Engine(client, client.local_devices()[0], "cpu", "lapack")


def _lend_factorizations(plugin: plugins.Plugin, c_api: object) -> str | None:
    """Tells a plugin of cuSOLVER's routines, and returns the library's name, if it is installed."""
    extension, solver, linalg = (
        plugin_support.maybe_import_plugin_submodule([plugin.kernels], name, check_version=False)
        for name in ("cuda_plugin_extension", "_solver", "_linalg")
    )
    if extension is None or solver is None or linalg is None:
        return None
    typed = {name: routine for name, routine in solver.registrations().items() if "_ffi" in name}
    for name, routine in (typed | linalg.registrations()).items():
        extension.register_custom_call_target(c_api, name, routine, "CUDA", 1)
    return "cusolver"


def _client_options(plugin: plugins.Plugin) -> dict[str, str | int | list[int] | float | bool]:
    """XLA's environment variables apply, except that memory is only taken as it is needed."""
    options = {"memory_fraction": _MEMORY_FRACTION, **xla_client.generate_pjrt_gpu_plugin_options()}
    if plugin.platform != "cuda":
        del options["platform_name"]
    return options | {"preallocate": False}


def gpu_engines(plugin: plugins.Plugin) -> list[Engine]:
    plugins.load_libraries(plugin)
    # A name can be loaded only once, so the platform's own is left for JAX, should it come later.
    name = f"tapeflow_{plugin.flavor}"
    c_api = xla_client.load_pjrt_plugin_dynamically(name, str(plugin.library))
    xla_client.initialize_pjrt_plugin(name)
    library, folder = _lend_factorizations(plugin, c_api), plugins.data_folder(plugin)
    client = xla_client.make_c_api_client(name, _client_options(plugin))
    return [Engine(client, d, plugin.platform, library, folder) for d in client.local_devices()]


def to_hlo(module: str) -> str:
    return str(_jax.mlir.mlir_module_to_xla_computation(module).as_hlo_text())
