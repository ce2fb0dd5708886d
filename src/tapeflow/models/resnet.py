"""ResNet-50 (He and others, 2015), in the variant that strides in its 3x3 convolutions."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Self, Unpack

import numpy as np

import tapeflow as tf
from tapeflow._src.dispatch.aliases import DTypeLike
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.checkpoint import storage
from tapeflow._src.state.checkpoint.object_graph import variables_by_path
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import NotFoundError, ShapeError
from tapeflow.layers import BatchNormalization, Conv2D, Dense, Layer, MaxPooling2D, Sequential
from tapeflow.layers.base import LayerOptions, Training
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

    def call(self, inputs: Tensor, training: Training = False) -> Tensor:
        return self.normalization(self.convolution(inputs), training)

    def published(self, prefix: str) -> Iterator[tuple[str, Variable | float | None]]:
        """Each weight, under its name in the published file."""
        norm = self.normalization
        yield f"{prefix}.convolution.weight", self.convolution.kernel
        yield f"{prefix}.normalization.weight", norm.gamma
        yield f"{prefix}.normalization.bias", norm.beta
        yield f"{prefix}.normalization.running_mean", norm.moving_mean
        yield f"{prefix}.normalization.running_var", norm.moving_variance


class _Bottleneck(Layer):
    """A residual block that narrows to `width` channels, and widens to four times as many."""

    def __init__(self, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.units = [_Unit(width, 1), _Unit(width, 3, stride), _Unit(4 * width, 1)]
        self.shortcut = _Unit(4 * width, 1, stride) if projects else None

    def call(self, inputs: Tensor, training: Training = False) -> Tensor:
        y = inputs
        for unit in self.units[:-1]:
            y = tf.nn.relu(unit(y, training))
        y = self.units[-1](y, training)
        return tf.nn.relu(y + (self.shortcut(inputs, training) if self.shortcut else inputs))


class ResNet50(Layer):
    """ResNet-50, which maps a batch of images of any size to logits.

    Its weights are random, and are made at the first call or by `build`. For trained ones, use
    `from_pretrained`.

    Args:
        data_format: "channels_last" or "channels_first". The weights are the same in both.
        classes: The number of logits.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> model = tf.models.ResNet50(classes=10)
        >>> model.build([None, 224, 224, 3])
        >>> model.classifier.kernel.shape.as_list()
        [2048, 10]
    """

    def __init__(
        self,
        data_format: str = "channels_last",
        classes: int = 1000,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        kwargs.setdefault("name", "resnet50")
        super().__init__(**kwargs)
        self.data_format, self.classes = data_format, classes
        self._channels = channel_axis(data_format)
        with self.name_scope:
            self.stem, self.pool = _Unit(64, 7, 2), MaxPooling2D(3, 2, padding=1)
            self.stages = [
                Sequential(_Bottleneck(width, 1 if i else stride, i == 0) for i in range(blocks))
                for width, blocks, stride in _STAGES
            ]
            self.classifier = Dense(classes)
        self.trainable = self.trainable  # The setter passes it on to the new sublayers.

    def call(self, inputs: Tensor, training: Training = False) -> Tensor:
        """Classifies images.

        Args:
            inputs: A batch of images: `[batch, height, width, channels]`, or with the channels
                second.
            training: Whether batch normalization uses the batch's statistics, and updates its own.

        Returns:
            Logits of shape `[batch, classes]`.
        """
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
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Makes a model with trained weights.

        The published weights expect RGB values in [0, 1], minus the means (0.485, 0.456, 0.406) and
        divided by the deviations (0.229, 0.224, 0.225).

        Args:
            source: A safetensors file, a folder that holds `model.safetensors`, or the name of a
                Hugging Face repository, which needs `tapeflow[hub]`. The file is one that
                `save_weights` wrote, or is laid out as `microsoft/resnet-50` is.
            data_format: "channels_last", which None also means, or "channels_first".
            dtype: The dtype of the weights, by default float32.

        Returns:
            A built model, with as many classes as the file has.

        Raises:
            NotFoundError: If the file cannot be found or downloaded, or holds other weights.
        """
        path = _weights_file(source)
        arrays = storage.read(path).arrays
        published = any(name.startswith("resnet.") for name in arrays)
        bias = arrays.get(_PUBLISHED_BIAS if published else "classifier/bias")
        with eagerly():  # So that the weights need no session, nor get initialized by one.
            model = cls(data_format, 1000 if bias is None else bias.size, dtype=dtype)
            model.build([1, 3, 32, 32] if model._channels == 1 else [1, 32, 32, 3])
        if published:
            variables = {name: x for name, x in model._published() if isinstance(x, Variable)}
            assign_all(variables, _from_torch(arrays), path)
        else:
            assign_all(variables_by_path(model), arrays, path)
        return model

    def _published(self) -> Iterator[tuple[str, Variable | float | None]]:
        yield from self.stem.published("resnet.embedder.embedder")
        for i, stage in enumerate(self.stages):
            for j, block in enumerate(stage.layers):
                assert isinstance(block, _Bottleneck)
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
