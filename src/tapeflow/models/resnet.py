"""ResNet-50 (He and others, 2015), in the variant that strides in its 3x3 convolutions."""

import os
import re
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

import tapeflow as tf
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state.checkpoint import storage
from tapeflow._src.state.checkpoint.object_graph import variables_by_path
from tapeflow._src.util.errors import NotFoundError, ShapeError
from tapeflow.layers import BatchNormalization, Conv2D, Dense, Layer, MaxPooling2D, Sequential
from tapeflow.layers.choices import channel_axis
from tapeflow.layers.weights import assign_all

_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # Width, blocks, first stride.
_PUBLISHED_KERNEL, _PUBLISHED_BIAS = "classifier.1.weight", "classifier.1.bias"


class _Unit(Layer):
    """A convolution and its normalization."""

    def __init__(self, filters: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = Conv2D(
            filters, size, stride, size // 2, use_bias=False, kernel_initializer="he_normal"
        )
        self.normalization = BatchNormalization(momentum=0.9, epsilon=1e-5)

    def call(self, inputs: Any, training: Any = False) -> Any:
        return self.normalization(self.convolution(inputs), training)

    def published(self, prefix: str) -> Iterator[tuple[str, Any]]:
        """Each weight, under its name in the published file."""
        norm = self.normalization
        yield f"{prefix}.convolution.weight", self.convolution.kernel
        yield f"{prefix}.normalization.weight", norm.gamma
        yield f"{prefix}.normalization.bias", norm.beta
        yield f"{prefix}.normalization.running_mean", norm.moving_mean
        yield f"{prefix}.normalization.running_var", norm.moving_variance


class _Bottleneck(Layer):
    def __init__(self, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.units = [_Unit(width, 1), _Unit(width, 3, stride), _Unit(4 * width, 1)]
        self.shortcut = _Unit(4 * width, 1, stride) if projects else None

    def call(self, inputs: Any, training: Any = False) -> Any:
        y = inputs
        for unit in self.units[:-1]:
            y = tf.nn.relu(unit(y, training))
        y = self.units[-1](y, training)
        return tf.nn.relu(y + (self.shortcut(inputs, training) if self.shortcut else inputs))


class ResNet50(Layer):
    """Maps a batch of images, of any size, to logits: `model(images, training=False)`.

    The weights are the same in both data formats. They are made at the first call, or by `build`.
    """

    def __init__(
        self, data_format: str = "channels_last", classes: int = 1000, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "resnet50", **kwargs})
        self.data_format, self.classes = data_format, classes
        self._channels = channel_axis(data_format)
        with self.name_scope:
            self.stem, self.pool = _Unit(64, 7, 2), MaxPooling2D(3, 2, padding=1)
            self.stages = [
                Sequential(_Bottleneck(width, 1 if i else stride, i == 0) for i in range(blocks))
                for width, blocks, stride in _STAGES
            ]
            self.classifier = Dense(classes)
        self.trainable = self.trainable

    def call(self, inputs: Any, training: Any = False) -> Any:
        if inputs.shape.rank != 4:
            raise ShapeError(f"{self.name} takes a batch of images, not shape {inputs.shape}")
        y = tf.transpose(inputs, [0, 2, 3, 1]) if self._channels == 1 else inputs
        y = self.pool(tf.nn.relu(self.stem(y, training)))
        for stage in self.stages:
            y = stage(y, training)
        return self.classifier(tf.reduce_mean(y, [1, 2]))

    @classmethod
    def from_pretrained(
        cls,
        source: storage.PathLike = "microsoft/resnet-50",
        data_format: str = "channels_last",
        dtype: Any = None,
    ) -> Self:
        """Returns a model with the weights in a safetensors file, a folder or a hub repository.

        The file is one that `save_weights` wrote, or is laid out as `microsoft/resnet-50` is. Those
        weights expect RGB values in [0, 1], less (0.485, 0.456, 0.406), over (0.229, 0.224, 0.225).
        """
        path = _weights_file(source)
        arrays, _ = storage.read(path)
        published = any(name.startswith("resnet.") for name in arrays)
        bias = arrays.get(_PUBLISHED_BIAS if published else "classifier/bias")
        with eagerly():  # So that the weights need no session, nor get initialized by one.
            model = cls(data_format, 1000 if bias is None else bias.size, dtype=dtype)
            model.build([1, 3, 32, 32] if model._channels == 1 else [1, 32, 32, 3])
        if published:
            assign_all(dict(model._published()), _from_torch(arrays), path)
        else:
            assign_all(variables_by_path(model), arrays, path)
        return model

    def _published(self) -> Iterator[tuple[str, Any]]:
        yield from self.stem.published("resnet.embedder.embedder")
        for i, stage in enumerate(self.stages):
            for j, block in enumerate(stage.layers):
                prefix = f"resnet.encoder.stages.{i}.layers.{j}"
                for k, unit in enumerate(block.units):
                    yield from unit.published(f"{prefix}.layer.{k}")
                if block.shortcut:
                    yield from block.shortcut.published(f"{prefix}.shortcut")
        yield _PUBLISHED_KERNEL, self.classifier.kernel
        yield _PUBLISHED_BIAS, self.classifier.bias


def _from_torch(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Turns kernels from [outputs, inputs, *window] to [*window, inputs, outputs]."""
    return {
        name: np.moveaxis(x, (0, 1), (-1, -2)) if x.ndim > 1 else x
        for name, x in arrays.items()
        if not name.endswith("num_batches_tracked")
    }


def _weights_file(source: storage.PathLike) -> storage.PathLike:
    if os.path.isdir(source):
        return os.path.join(source, "model.safetensors")
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not is_id or os.path.exists(source) or str(source).endswith(".safetensors"):
        return source
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ImportError(f"downloading {source} needs `pip install tapeflow[hub]`") from None
    try:
        return hf_hub_download(str(source), "model.safetensors")
    except Exception as error:  # The client's errors have no common class.
        raise NotFoundError(f"{source} is no file, and could not be downloaded: {error}") from error
