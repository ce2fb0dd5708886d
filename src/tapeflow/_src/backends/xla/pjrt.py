"""All that is asked of jaxlib: its PJRT client compiles modules, holds arrays, and runs them."""

from __future__ import annotations  # jaxlib moves its classes from one version to the next.

import functools
import importlib.util
import os
import pathlib
import types
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import numpy as np

from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.runtime.dlpack import from_dlpack
from tapeflow._src.runtime.settings import settings
from tapeflow._src.util.errors import FailedPreconditionError, OpError, ResourceExhaustedError

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # XLA would log each client that it starts.
try:
    import jaxlib._jax as _jax
    from jaxlib import xla_client
except ImportError as error:
    raise ImportError("running on XLA needs jaxlib: pip install 'tapeflow[xla]'") from error

_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "rocm": 10}
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Unsharded(_jax.SingleDeviceSharding):
    """jaxlib leaves these two members for its caller to supply."""

    memory_kind = None

    def _to_xla_hlo_sharding(self, rank: int) -> xla_client.HloSharding:
        return xla_client.HloSharding.replicate()


def _described(of: TensorType) -> types.SimpleNamespace:
    return types.SimpleNamespace(shape=of.dims, dtype=of.dtype.numpy, weak_type=False)


def _translated(error: Exception) -> OpError:
    out_of_memory = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    return (ResourceExhaustedError if out_of_memory else OpError)(f"XLA failed: {error}")


class Engine:
    """One device of a PJRT client, on any platform."""

    def __init__(self, client: _jax.Client, device: _jax.Device, platform: str) -> None:
        self._client, self._device, self._process = client, device, os.getpid()
        self._sharding = _Unsharded(device)
        self.dlpack_location = _DLPACK_TYPES[platform], device.local_hardware_id or 0

    def _call(
        self,
        function: Callable[_Arguments, _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        if os.getpid() != self._process:
            raise FailedPreconditionError(
                "XLA's threads do not survive a fork; start processes with the spawn method"
            )
        try:
            return function(*args, **kwargs)
        except _jax.JaxRuntimeError as error:
            raise _translated(error) from None

    def _load(self, module: str) -> _jax.LoadedExecutable:
        options = xla_client.CompileOptions()
        options.device_assignment = xla_client.DeviceAssignment.create(
            np.array([[self._device.id]])
        )
        if settings.deterministic:
            options.env_option_overrides = [("xla_gpu_deterministic_ops", True)]
        return self._call(self._client.compile_and_load, module, [self._device], options)

    def compile(
        self, module: str, results: Sequence[TensorType]
    ) -> Callable[..., list[_jax.Array]]:
        """A function from a list of arrays on the device to another."""
        loaded = self._load(module)
        # Left to describe the results by itself, jaxlib would look for jax at every call.
        handlers = [
            _jax.array_result_handler(_described(t), self._sharding, True, _skip_checks=True)
            for t in results
        ]

        def run(arrays: list[_jax.Array]) -> list[_jax.Array]:
            running = self._call(loaded.execute_sharded, arrays)
            return self._call(running.consume_with_handlers, handlers)

        return run

    def optimized_hlo(self, module: str) -> str:
        return str(self._load(module).get_hlo_text())

    def put(self, tensor: Tensor) -> _jax.Array:
        """An array on the device. On a CPU it may share the tensor's memory."""
        described, arrays = _described(tensor.type), [to_numpy(tensor)]
        put = functools.partial(_jax.batched_device_put, enable_x64=True)
        return self._call(put, described, self._sharding, arrays, [self._device])

    def get(self, array: _jax.Array) -> Tensor:
        """A host tensor with an array's data, which it shares if that is in host memory."""
        if self.dlpack_location[0] == _DLPACK_TYPES["cpu"]:
            return from_dlpack(self.export(array, None))
        return from_numpy(self._call(array._single_device_array_to_np_array_did_copy)[0], False)

    def export(self, array: _jax.Array, stream: int | None) -> object:
        """A DLPack capsule."""
        return self._call(_jax.buffer_to_dlpack_managed_tensor, array, stream)

    def wait(self) -> None:
        if os.getpid() == self._process:
            self._call(_jax.batched_block_until_ready, self._client.live_arrays())


def cpu_engine() -> Engine:
    client: _jax.Client = xla_client.make_cpu_client(asynchronous=False)
    return Engine(client, client.local_devices()[0], "cpu")


def gpu_engines() -> list[Engine]:
    """The GPUs of the first PJRT plugin that works. Only its library is loaded, not its module."""
    plugins = importlib.util.find_spec("jax_plugins")
    for folder in (plugins and plugins.submodule_search_locations) or ():
        for library in sorted(pathlib.Path(folder).glob("*/xla_*_plugin.so"), reverse=True):
            if (platform := library.name.split("_")[1]) not in _DLPACK_TYPES:
                continue
            try:
                client = _plugin_client(platform, library)
            except RuntimeError as error:
                warnings.warn(f"the {platform} plugin found no GPU: {error}", stacklevel=2)
            else:
                return [Engine(client, device, platform) for device in client.local_devices()]
    return []


def _plugin_client(platform: str, library: pathlib.Path) -> _jax.Client:
    if not xla_client.pjrt_plugin_loaded(platform):
        xla_client.load_pjrt_plugin_dynamically(platform, str(library))
    if not xla_client.pjrt_plugin_initialized(platform):
        xla_client.initialize_pjrt_plugin(platform)
    # Memory is taken as it is needed, so that several ranks can share a GPU.
    return xla_client.make_c_api_client(platform, {"preallocate": False})


def to_hlo(module: str) -> str:
    return str(_jax.mlir.mlir_module_to_xla_computation(module).as_hlo_text())
