"""Devices. Keras's meshes and layouts are not supported: `tf.distribute` spreads work instead."""

from contextlib import AbstractContextManager
from typing import NoReturn

import tapeflow as tf


def device_scope(device_name: str) -> AbstractContextManager[None]:
    return tf.device(device_name.upper() if isinstance(device_name, str) else device_name)


def list_devices(device_type: str | None = None) -> list[str]:
    """Names such as "cpu:0". Without a type, those of the accelerators if there are any."""
    if device_type is None:
        return list_devices("gpu") or list_devices("cpu")
    count = len(tf.config.list_logical_devices(device_type.upper()))
    return [f"{device_type.lower()}:{index}" for index in range(count)]


def get_device_count(device_type: str | None = None) -> int:
    return len(list_devices(device_type))


def num_processes() -> int:
    return 1


def process_id() -> int:
    return 0


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("tapeflow does not run `keras.distribution`; see `tf.distribute`")


initialize = distribute_tensor = _to_backend_mesh = _to_backend_layout = _refuse
