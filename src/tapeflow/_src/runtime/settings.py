"""The process-wide switches of `tf.config`."""

import warnings

from tapeflow._src.runtime.backend import forget_programs
from tapeflow._src.runtime.devices import PhysicalDevice, device_of


class _Settings:
    soft_placement: bool = False
    deterministic: bool = False
    tensor_float_32: bool = False


settings = _Settings()


def set_soft_device_placement(enabled: bool) -> None:
    """Chooses what `tf.device` does with a device that this machine lacks.

    Args:
        enabled: If true, the block runs on the CPU. If false, `tf.device` raises NotFoundError.
            That is the default, unlike in TensorFlow.

    Examples:
        >>> tf.config.set_soft_device_placement(True)
        >>> with tf.device("GPU:99"):
        ...     tf.ones([]).device
        '/job:localhost/replica:0/task:0/device:CPU:0'
        >>> tf.config.set_soft_device_placement(False)
    """
    settings.soft_placement = bool(enabled)


def get_soft_device_placement() -> bool:
    """Returns whether `tf.device` takes the CPU in place of a device that is missing."""
    return settings.soft_placement


def enable_op_determinism() -> None:
    """Makes a program give the same bits on every run, or else fail.

    Ops on the CPU always repeat their results. From this call on, a random op that has no seed,
    neither its own nor one from `tf.random.set_seed`, raises RuntimeError, and XLA is told to use
    only its deterministic GPU kernels. Call it first: what is already compiled stays as it is.
    """
    settings.deterministic = True


def _check_gpu(device: PhysicalDevice) -> None:
    if device_of(device).kind != "GPU":
        raise ValueError(f"memory growth is a setting of GPUs, not of {device.name}")


def set_memory_growth(device: PhysicalDevice, enable: bool) -> None:
    """Asks that a GPU's memory be taken only as it is needed, which tapeflow always does.

    Args:
        device: A GPU from `tf.config.list_physical_devices`.
        enable: False asks for all of the memory at the start, and gets a warning instead.

    Raises:
        ValueError: If the device is not a GPU of this machine.

    Examples:
        >>> for gpu in tf.config.list_physical_devices("GPU"):
        ...     tf.config.experimental.set_memory_growth(gpu, True)
    """
    _check_gpu(device)
    if not enable:
        warnings.warn("tapeflow always takes GPU memory as it needs it", RuntimeWarning, 2)


def get_memory_growth(device: PhysicalDevice) -> bool:
    """Tells whether a GPU's memory is taken only as it is needed.

    Args:
        device: A GPU from `tf.config.list_physical_devices`.

    Returns:
        Always True.
    """
    _check_gpu(device)
    return True


def enable_tensor_float_32_execution(enabled: bool) -> None:
    """Allows or forbids rounding the factors of float32 products to TensorFloat-32.

    That format has 10 bits of mantissa. NVIDIA's GPUs from Ampere on use it to speed up matrix
    products and convolutions, and other devices ignore it. It is forbidden by default, unlike in
    TensorFlow. Programs that clip per-example gradients, or hold another product that the compiler
    reorders and guards, keep full precision. A change makes functions compile again.

    Args:
        enabled: Whether it is allowed.

    Examples:
        >>> tf.config.experimental.enable_tensor_float_32_execution(True)
        >>> tf.config.experimental.tensor_float_32_execution_enabled()
        True
        >>> tf.config.experimental.enable_tensor_float_32_execution(False)
    """
    if settings.tensor_float_32 != bool(enabled):
        settings.tensor_float_32 = bool(enabled)
        forget_programs()


def tensor_float_32_execution_enabled() -> bool:
    """Returns whether a GPU may round the factors of float32 products to TensorFloat-32."""
    return settings.tensor_float_32
