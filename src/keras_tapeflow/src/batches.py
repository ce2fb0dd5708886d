"""Reading what `fit`, `evaluate` and `predict` are given, a batch of tensors at a time."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import scipy.sparse
from keras.src import tree
from keras.src.trainers.data_adapters import data_adapter_utils, raise_unsupported_arg
from keras.src.trainers.data_adapters.array_slicing import Sliceable, convert_to_sliceable
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

import tapeflow as tf
from keras_tapeflow.src.aliases import Nest, TensorLike
from keras_tapeflow.src.tensors import convert_to_numpy, convert_to_tensor, take_rows

Arrays: TypeAlias = Nest[TensorLike | None]
Batch: TypeAlias = Nest[tf.Tensor | None]


def as_tensors(batch: Arrays) -> Batch:
    return tree.map_structure(_as_tensor, batch, none_is_leaf=False)


def _as_tensor(x: TensorLike) -> TensorLike | tf.SparseTensor:
    if type(x) is np.ndarray:
        return tf.convert_to_tensor(x)
    if isinstance(x, scipy.sparse.sparray | scipy.sparse.spmatrix):
        return tf.sparse.from_scipy(x)
    return x if tf.is_tensor(x) else convert_to_tensor(x)


def weighted_by_class(batch: Arrays, class_weight: Mapping[int, float]) -> Arrays:
    """The batch, with the weight of each label's class as its sample weight."""
    x, y, sample_weight = data_adapter_utils.unpack_x_y_sample_weight(batch)
    if sample_weight is not None:
        raise ValueError(
            "Arguments `sample_weight` and `class_weight` cannot be specified at the same time."
        )
    if tree.is_nested(y):
        raise ValueError("`class_weight` is only supported for Models with a single output.")
    classes = convert_to_numpy(y)
    if classes.ndim > 1:
        classes = classes[..., 0] if classes.shape[-1] == 1 else classes.argmax(-1)
    # Keras looks up each label in Python, and there may be one for each pixel.
    distinct, places = np.unique(classes, return_inverse=True)
    return x, y, data_adapter_utils.class_weight_to_sample_weights(distinct, class_weight)[places]


class _DatasetAdapter(DataAdapter):
    """Shows Keras a `tf.data.Dataset` of ours, which it does not know."""

    def __init__(
        self, dataset: "tf.data.Dataset", class_weight: Mapping[int, float] | None
    ) -> None:
        self._dataset, self._class_weight = dataset, class_weight

    def get_numpy_iterator(self) -> Iterator[Arrays]:
        for batch in self._dataset:
            yield weighted_by_class(batch, self._class_weight) if self._class_weight else batch

    @property
    def num_batches(self) -> int | None:
        count = int(self._dataset.cardinality())
        return None if count < 0 else count


class Epochs(EpochIterator):
    """A pass over it is an epoch. It gives the first step, last step and batches of executions."""

    def __init__(
        self,
        x: object,
        y: Arrays = None,
        sample_weight: Arrays = None,
        class_weight: Mapping[int, float] | None = None,
        **options: object,
    ) -> None:
        self._ragged: tuple[object, ...] = ()  # The arguments, if they hold a ragged tensor.
        if isinstance(x, tf.data.Dataset):
            if y is not None:
                raise_unsupported_arg("y", "the targets", "tf.data.Dataset")
            if sample_weight is not None:
                raise_unsupported_arg("sample_weight", "the sample weights", "tf.data.Dataset")
            x = _DatasetAdapter(x, class_weight)
        elif isinstance(x, Generator):  # Keras reads ahead, and a generator may refill its arrays.
            x = (tree.map_structure(_copied, batch) for batch in x)
        else:
            if any(
                isinstance(leaf, tf.RaggedTensor) for leaf in tree.flatten((x, y, sample_weight))
            ):
                self._ragged = x, y, sample_weight
            # Keras slices arrays well, and would index a tensor by a Python list.
            x, y, sample_weight = tree.map_structure(_as_array, (x, y, sample_weight))
        super().__init__(x, y, sample_weight, class_weight=class_weight, **options)

    def _get_iterator(self) -> Iterator[Arrays]:
        batches = super()._get_iterator()
        if self._ragged:
            batches = map(self._with_ragged_rows, batches)
        # A batch that waits for others must not change when its arrays are refilled.
        return map(as_tensors, batches) if self.steps_per_execution > 1 else batches

    def by_number(self) -> Callable[[np.ndarray], Batch]:
        """For data in arrays, a function from the numbers of examples to a batch of them."""
        arrays = convert_to_sliceable(self.data_adapter._inputs, target_backend="numpy")

        def batch_at(rows: np.ndarray) -> Batch:
            def taken(array: Sliceable) -> np.ndarray:
                return array.convert_to_numpy(array[rows])

            batch = tree.map_structure(taken, arrays, none_is_leaf=False)
            return as_tensors(self._with_ragged_rows(batch) if self._ragged else batch)

        return batch_at

    def _with_ragged_rows(self, batch: Arrays) -> Arrays:
        parts = data_adapter_utils.unpack_x_y_sample_weight(batch)
        return data_adapter_utils.pack_x_y_sample_weight(*map(_ragged_rows, self._ragged, parts))


def _ragged_rows(whole: object, part: Arrays) -> Arrays:
    """`part`, with the rows of each ragged tensor of `whole` in the place of their numbers."""
    if whole is None:
        return part
    pairs = zip(tree.flatten(whole), tree.flatten(part), strict=True)
    leaves = [take_rows(x, rows) if isinstance(x, tf.RaggedTensor) else rows for x, rows in pairs]
    return tree.pack_sequence_as(part, leaves)


def _copied(x: object) -> object:
    return x.copy() if isinstance(x, np.ndarray) else x


def _as_array(x: object) -> object:
    if isinstance(x, tf.RaggedTensor):  # Keras would pad it, so it gets the numbers of the rows.
        return np.arange(int(x.nrows()))
    if isinstance(x, tf.SparseTensor):  # Keras knows how to slice SciPy's matrices.
        return tf.sparse.to_scipy(x) if x.shape.rank == 2 else convert_to_numpy(x)
    return np.asarray(x) if isinstance(x, tf.Tensor | tf.Variable) else x
