"""Keras's makers of datasets, for our `tf.data`. Keras lists and splits the files itself."""

import functools
import os
from collections.abc import Sequence

import keras
import numpy as np
from keras.src.backend.config import standardize_data_format
from keras.src.utils import dataset_utils, image_dataset_utils

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike

_CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4}


def image_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: str | Sequence[int] | None = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: int | Sequence[int] = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    format: str = "tf",
    verbose: bool = True,
) -> tf.data.Dataset | list[tf.data.Dataset]:
    """Makes a dataset of the images in a directory, which has a folder for each class.

    `help(keras.utils.image_dataset_from_directory)` describes the parameters, after `import keras`.
    A seed gives the split that it gives on TensorFlow.

    Returns:
        A dataset with the attributes `class_names` and `file_paths`, or two for `subset="both"`.
    """
    if format != "tf":
        return keras.utils.image_dataset_from_directory(**locals())
    _check_choice("label_mode", label_mode, ["int", "categorical", "binary", None])
    _check_choice("color_mode", color_mode, list(_CHANNELS))
    if isinstance(labels, str):
        _check_choice("labels", labels, ["inferred"])
    elif labels is not None:
        labels = list(labels)  # Keras shuffles them in place.
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("`crop_to_aspect_ratio` and `pad_to_aspect_ratio` exclude each other")
    dataset_utils.check_validation_split_arg(validation_split, subset, shuffle, seed)
    seed = np.random.randint(10**6) if seed is None else seed
    paths, classes, names = dataset_utils.index_directory(
        directory,
        labels if label_mode else None,
        image_dataset_utils.ALLOWLIST_FORMATS,
        class_names,
        shuffle=shuffle,
        seed=seed,
        follow_links=follow_links,
        verbose=verbose,
    )
    if label_mode == "binary" and names is not None and len(names) != 2:
        raise ValueError(f'`label_mode="binary"` needs two classes, but there are {names}')
    load = functools.partial(
        _load_image,
        channels=_CHANNELS[color_mode],
        size=(image_size, image_size) if isinstance(image_size, int) else tuple(image_size),
        method=interpolation.lower(),
        crop=crop_to_aspect_ratio,
        pad=pad_to_aspect_ratio,
        data_format=standardize_data_format(data_format),
    )

    def part(subset: str | None, shuffle: bool) -> tf.data.Dataset:
        split = dataset_utils.get_training_or_validation_split
        files, numbers = split(paths, classes, validation_split, subset)
        if not files:
            raise ValueError(f"No images found in {directory} for the subset {subset}")
        targets = [] if numbers is None else [_targets(numbers, label_mode, len(names))]
        rows = tf.data.Dataset.from_tensor_slices(([os.fsencode(x) for x in files], *targets))
        data = (rows.shuffle(len(files), seed) if shuffle else rows).map(
            lambda path, *y: (load(path), *y) if y else load(path), tf.data.AUTOTUNE
        )
        data = (data if batch_size is None else data.batch(batch_size)).prefetch(tf.data.AUTOTUNE)
        vars(data).update(class_names=names, file_paths=files)
        return data

    if subset == "both":
        return [part("training", shuffle), part("validation", False)]
    return part(subset, shuffle)


def _check_choice(name: str, value: str | None, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, not {value!r}")


def _targets(classes: TensorLike, label_mode: str | None, count: int) -> tf.Tensor:
    if label_mode == "categorical":
        return tf.one_hot(classes, count)
    if label_mode == "binary":
        return tf.cast(classes, tf.float32)[:, None]
    return tf.convert_to_tensor(classes)


def _load_image(
    path: tf.Tensor,
    channels: int,
    size: tuple[int, ...],
    method: str,
    crop: bool,
    pad: bool,
    data_format: str,
) -> tf.Tensor:
    image = tf.io.decode_image(tf.io.read_file(path), channels, expand_animations=False)
    if pad:
        image = tf.image.resize_with_pad(image, size[0], size[1], method)
    else:
        image = tf.image.resize(_central_part(image, size) if crop else image, size, method)
    image = tf.ensure_shape(image, [*size, channels])
    return tf.transpose(image, [2, 0, 1]) if data_format == "channels_first" else image


def _central_part(image: tf.Tensor, size: tuple[int, ...]) -> tf.Tensor:
    """The largest part in the middle of an image that has the proportions of `size`."""
    height, width = tf.shape(image)[0], tf.shape(image)[1]
    rows = tf.clip_by_value(width * size[0] // size[1], 1, height)
    columns = tf.clip_by_value(height * size[1] // size[0], 1, width)
    return tf.image.resize_with_crop_or_pad(image, rows, columns)


def timeseries_dataset_from_array(
    data: TensorLike,
    targets: TensorLike | None,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    batch_size: int | None = 128,
    shuffle: bool = False,
    seed: int | None = None,
    start_index: int | None = None,
    end_index: int | None = None,
    format: str = "tf",
) -> tf.data.Dataset:
    """Makes a dataset of windows of a series, each with the target at its first step.

    `help(keras.utils.timeseries_dataset_from_array)` describes the parameters, after
    `import keras`.

    Returns:
        A dataset of windows, or of pairs of a window and its target.
    """
    if format != "tf":
        return keras.utils.timeseries_dataset_from_array(**locals())
    series = tf.convert_to_tensor(data)
    first, end = start_index or 0, len(series) if end_index is None else end_index
    if not 0 <= first < end <= len(series):
        raise ValueError(f"cannot take steps {first} to {end} of a series of {len(series)}")
    if min(sequence_length, sequence_stride, sampling_rate) < 1:
        raise ValueError(
            "`sequence_length`, `sequence_stride` and `sampling_rate` must be positive"
        )
    offsets = np.arange(sequence_length) * sampling_rate
    wanted = None if targets is None else tf.convert_to_tensor(targets)
    stop = end - offsets[-1] if wanted is None else min(end - offsets[-1], len(wanted))

    def windows(starts: tf.Tensor) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        x = tf.gather(series, starts[..., None] + offsets)
        return x if wanted is None else (x, tf.gather(wanted, starts))

    starts = tf.data.Dataset.range(first, stop, sequence_stride)
    starts = starts.shuffle(len(series), seed) if shuffle else starts
    return (starts if batch_size is None else starts.batch(batch_size)).map(windows)
