"""The class Dataset. Each method works out the layout of its result, and makes a node."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, Nest, TensorLike
from tapeflow._src.dispatch.convert import convert_to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.indexing import gather
from tapeflow._src.ops.math.arithmetic import cast
from tapeflow._src.ops.math.reductions import reduce_sum
from tapeflow._src.primitives.effects import check
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.transforms.autograph.datasets import Collection
from tapeflow._src.util import nest
from tapeflow._src.util.errors import InvalidArgumentError
from tapeflow.data import (
    arguments,
    batching,
    buffering,
    combining,
    folding,
    functions,
    mapping,
    ordering,
    sources,
    stacking,
)
from tapeflow.data.arguments import Paths, flag, integer, key_for, optional_integer
from tapeflow.data.cursors import Cursor
from tapeflow.data.file_cache import FileCache
from tapeflow.data.functions import ElementFunction
from tapeflow.data.handles import HANDLE, call, handle_for
from tapeflow.data.iterators import Iterator, NumpyIterator
from tapeflow.data.layouts import Element, Layout, common_layout, map_leaves
from tapeflow.data.nodes import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Node
from tapeflow.data.opaque import Opaque, OpaqueSpec
from tapeflow.data.options import Options

_Result = TypeVar("_Result")
_INDEX = TensorSpec([], dtypes.int64)
_COUNT = TensorType(dtypes.int64, ())


class Dataset(Opaque[Node], Collection, Trackable):
    """A sequence of elements that is computed as it is read.

    Make one with a static method such as `from_tensor_slices`. The other methods give new datasets,
    and leave this one as it is. Each `for` loop or `iter` starts a new pass, eagerly or inside a
    `tf.function`. `len` gives the number of elements if that is known and finite.

    An element is a tensor, a sparse or ragged tensor, a dataset or None, or tuples and dicts of
    these. A list counts as one tensor. No gradient passes through a dataset.

    A function that is given to a method is traced once, at that call, as by `tf.function`. If the
    elements are plain tuples, it gets their items as separate arguments.

    Examples:
        >>> squares = tf.data.Dataset.range(5).map(lambda x: x * x).batch(2)
        >>> [batch.numpy().tolist() for batch in squares]
        [[0, 1], [4, 9], [16]]
    """

    def __init__(self) -> None:
        raise TypeError("make a Dataset with a static method, such as Dataset.from_tensor_slices")

    # Sources

    @staticmethod
    def from_tensors(tensors: object, name: str | None = None) -> Dataset:
        """Makes a dataset of one element.

        Args:
            tensors: The element. Arrays in it are copied.
            name: Ignored.

        Returns:
            The dataset.
        """
        layout, element = Layout.of(tensors)
        return _made(layout, sources.single, element)

    @staticmethod
    def from_tensor_slices(tensors: object, name: str | None = None) -> Dataset:
        """Makes a dataset of the slices of tensors along their first axis.

        Args:
            tensors: Tensors, arrays, lists or pandas columns with the same first size, alone or in
                tuples and dicts. Arrays are copied once. A list of datasets gives those datasets.
            name: Ignored.

        Returns:
            A dataset whose elements have the structure of `tensors`.

        Raises:
            ValueError: If a part is a scalar, or the first sizes differ.

        Examples:
            >>> table = {"width": [1.5, 2.0], "label": ["cat", "dog"]}
            >>> first = next(iter(tf.data.Dataset.from_tensor_slices(table)))
            >>> float(first["width"]), first["label"].numpy()
            (1.5, b'cat')
        """
        if isinstance(tensors, list) and tensors and isinstance(tensors[0], Dataset):
            layout = Layout(DatasetSpec(_common(tensors).element_spec))
            return _made(layout, sources.Elements, [(x._handle(),) for x in tensors])
        layout, element = Layout.of(tensors)
        sliced, length = stacking.unbatched(layout)
        if all(isinstance(spec, TensorSpec | None) for spec in sliced.specs):
            return _made(sliced, sources.Slices, element)
        whole = _made(layout, sources.single, element)
        return _made(sliced, batching.Unbatch, whole, layout, length)

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[object]],
        output_types: Nest[DTypeLike] | None = None,
        output_shapes: object = None,
        args: Sequence[TensorLike] | None = None,
        output_signature: object = None,
        name: str | None = None,
    ) -> Dataset:
        """Makes a dataset of what Python code yields.

        Each value is copied and checked. An exception in the generator reaches the reader as it is,
        and ends the pass.

        Args:
            generator: A function that returns an iterable. It is called anew for each pass.
            output_types: A nest of dtypes, in place of `output_signature`. Numbers are cast to
                them.
            output_shapes: The shapes that go with `output_types`. By default they are unknown.
            args: Tensors, which the function gets as NumPy data. Strings come as `bytes`.
            output_signature: A nest of specs, which each value has to fit.
            name: Ignored.

        Returns:
            The dataset.

        Examples:
            >>> def rows():
            ...     yield from ([1], [2, 3])
            >>> spec = tf.TensorSpec([None], tf.int32)
            >>> padded = tf.data.Dataset.from_generator(rows, output_signature=spec).padded_batch(2)
            >>> padded.get_single_element().numpy().tolist()
            [[1, 0], [2, 3]]
        """
        if not callable(generator):
            raise TypeError(
                f"generator must be a function that makes an iterable, not {generator!r}"
            )
        layout = arguments.generator_layout(output_types, output_shapes, output_signature)
        given = [convert_to_tensor(x) for x in (() if args is None else args)]
        casts = output_signature is None
        return _made(layout, functools.partial(sources.Generated, generator), given, layout, casts)

    @staticmethod
    def range(
        *args: IntLike, output_type: DTypeLike = dtypes.int64, name: str | None = None
    ) -> Dataset:
        """Makes a dataset of evenly spaced integers.

        Args:
            *args: `stop`, or `start, stop`, or `start, stop, step`, as for Python's `range`.
            output_type: The dtype that the numbers are cast to.
            name: Ignored.

        Returns:
            A dataset of scalars.
        """
        if not 1 <= len(args) <= 3:
            raise ValueError(f"Dataset.range takes 1 to 3 numbers, but got {len(args)}")
        bounds = [integer(x, "a bound of the range") for x in args]
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return _counting(start, stop, step, output_type)

    @staticmethod
    def counter(
        start: IntLike = 0,
        step: IntLike = 1,
        dtype: DTypeLike = dtypes.int64,
        name: str | None = None,
    ) -> Dataset:
        """Makes a dataset that counts without end.

        Args:
            start: The first number.
            step: The distance to each next one.
            dtype: The dtype of the numbers.
            name: Ignored.

        Returns:
            A dataset of scalars.
        """
        return _counting(integer(start, "start"), None, integer(step, "step"), dtype)

    @staticmethod
    def random(
        seed: IntLike | None = None,
        rerandomize_each_iteration: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """Makes an endless dataset of random integers below 2**32, such as seeds for stateless ops.

        Args:
            seed: Decides the numbers. By default `tf.random.set_seed` does.
            rerandomize_each_iteration: Whether each pass gives other numbers. If it is None, they
                differ unless there is a seed.
            name: Ignored.

        Returns:
            A dataset of int64 scalars.
        """
        fixed = _is_fixed(seed, rerandomize_each_iteration)
        return _made(Layout(_INDEX), sources.Random, key_for(seed), fixed)

    @staticmethod
    def list_files(
        file_pattern: Paths,
        shuffle: bool | None = None,
        seed: IntLike | None = None,
        name: str | None = None,
    ) -> Dataset:
        """Makes a dataset of the names of the files that match patterns now.

        Args:
            file_pattern: A string or a path with the wildcards `*`, `?` and `[...]`, or a list of
                them. A wildcard matches names that start with a dot too, and never a slash.
            shuffle: False for sorted names. By default each pass has another random order.
            seed: The seed for that order.
            name: Ignored.

        Returns:
            A dataset of string scalars.

        Raises:
            InvalidArgumentError: If nothing matches.
        """
        layout = Layout(TensorSpec([], dtypes.string))
        names = _made(layout, sources.matching_files, arguments.paths(file_pattern))
        return names.shuffle(UNKNOWN_CARDINALITY, seed) if shuffle is None or shuffle else names

    @staticmethod
    def zip(*args: object, datasets: object = None, name: str | None = None) -> Dataset:
        """Pairs up the elements of datasets, until the shortest ends.

        Args:
            *args: Datasets, or one nest of tuples and dicts of them.
            datasets: That nest, as a keyword.
            name: Ignored.

        Returns:
            A dataset whose elements are nested as the datasets are.

        Examples:
            >>> pairs = tf.data.Dataset.zip(tf.data.Dataset.range(9), tf.data.Dataset.range(5, 7))
            >>> [(int(a), int(b)) for a, b in pairs]
            [(0, 5), (1, 6)]
        """
        if bool(args) == (datasets is not None):
            raise TypeError("Dataset.zip takes datasets either by position or as `datasets`")
        given = datasets if not args else args[0] if len(args) == 1 else args
        inputs, structure = nest.split(map_leaves(_checked, given))
        if not inputs:
            raise ValueError("Dataset.zip needs at least one dataset")
        layout = Layout(structure.unflatten([x.element_spec for x in inputs]))
        return _made(layout, combining.Zip, *inputs)

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence[Dataset], choice_dataset: Dataset, stop_on_empty_dataset: bool = True
    ) -> Dataset:
        """Takes each element from the dataset that an index names.

        Args:
            datasets: Datasets with elements of one structure and the same dtypes.
            choice_dataset: Integer scalars, each a position among `datasets`.
            stop_on_empty_dataset: Whether naming a dataset that has ended is the end, or is
                skipped.

        Returns:
            The dataset.
        """
        layout, spec = _common(datasets), _checked(choice_dataset).element_spec
        if not isinstance(spec, TensorSpec) or not spec.dtype.is_integer or spec.shape.rank:
            raise TypeError(f"choice_dataset must have integer scalars, not {spec}")
        return _made(layout, combining.Choose, stop_on_empty_dataset, choice_dataset, *datasets)

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset],
        weights: TensorLike | Dataset | None = None,
        seed: IntLike | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = None,
    ) -> Dataset:
        """Takes each element from a dataset that is picked at random.

        Args:
            datasets: Datasets with elements of one structure and the same dtypes.
            weights: The odds of each dataset, or a dataset of such vectors. By default all are
                even.
            seed: Decides the picks. By default `tf.random.set_seed` does.
            stop_on_empty_dataset: Whether picking a dataset that has ended is the end. If not, the
                others go on.
            rerandomize_each_iteration: Whether each pass picks anew. If it is None, it does unless
                there is a seed.

        Returns:
            The dataset.
        """
        layout = _common(datasets)
        if not isinstance(weights, Dataset):
            odds = convert_to_tensor([1.0] * len(datasets) if weights is None else weights)
            if not odds.shape.is_compatible_with([len(datasets)]):
                raise ValueError(f"{len(datasets)} datasets need as many weights, not {odds.type}")
            weights = Dataset.from_tensors(odds).repeat()
        settings = stop_on_empty_dataset, key_for(seed), _is_fixed(seed, rerandomize_each_iteration)
        return _made(layout, combining.Sample, *settings, weights, *datasets)

    # Reading

    def __iter__(self) -> Iterator:
        if current_trace() is None:
            return Iterator._of(self._layout, Cursor(self._target))
        [handle] = self._call(lambda node: [handle_for(Cursor(node))], [HANDLE], "iter", True)
        return Iterator._of(self._layout, handle)

    def as_numpy_iterator(self) -> NumpyIterator:
        """Starts a pass whose tensors are copied to NumPy. It works only eagerly.

        Returns:
            An iterator of arrays, NumPy scalars and `bytes`, nested as the elements are.
        """
        if current_trace():
            raise RuntimeError("as_numpy_iterator works only eagerly, not while tracing")
        if any(isinstance(spec, OpaqueSpec) for spec in self._layout.specs):
            raise TypeError(f"NumPy has no form for the datasets in {self._layout}")
        return NumpyIterator(self)

    def cardinality(self) -> Tensor:
        """Counts the elements, as far as that is possible without reading them.

        Returns:
            An int64 scalar: the count, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`.
        """
        if not isinstance(self._held, Symbol):
            return _cardinality(self._held)[0]
        return self._call(_cardinality, [_COUNT], "cardinality")[0]

    def __len__(self) -> int:
        count = self._target.cardinality
        if count < 0:
            reason = "is infinite" if count == INFINITE_CARDINALITY else "has an unknown length"
            raise TypeError(f"the dataset {reason}")
        return count

    def __bool__(self) -> bool:
        return True

    def get_single_element(self, name: str | None = None) -> Any:
        """Reads a dataset that has exactly one element.

        Args:
            name: Ignored.

        Returns:
            The element.

        Raises:
            InvalidArgumentError: If there is none, or more than one.
        """
        return self._layout.pack(self._call(_only, self._layout.types, "get_single_element", True))

    def reduce(
        self,
        initial_state: object,
        reduce_func: Callable[[Any, Any], object],
        name: str | None = None,
    ) -> Any:
        """Folds all elements into one value. Unlike a `for` loop, it has no gradient.

        Args:
            initial_state: The first state, which is a nest like an element.
            reduce_func: Takes a state and an element, and returns the next state, with the same
                structure and dtypes. Its shapes may change.
            name: Ignored.

        Returns:
            The last state.

        Examples:
            >>> int(tf.data.Dataset.range(5).reduce(np.int64(0), lambda total, x: total + x))
            10
        """
        layout, state = Layout.of(initial_state)
        fold = folding.trace(folding.reducing(reduce_func), layout, self._layout, "reduce")
        operands = fold.function, state
        last = self._call(folding.last_state, fold.state.types, "reduce", True, operands)
        return fold.state.pack(last)

    # Transformations that call functions

    def map(
        self,
        map_func: Callable[..., object],
        num_parallel_calls: IntLike | None = None,
        deterministic: bool | None = None,
        synchronous: bool | None = None,
        use_unbounded_threadpool: bool = False,
        name: str | None = None,
    ) -> Dataset:
        """Applies a function to each element.

        Random ops in it draw anew for each element and each pass, and `tf.random.set_seed` makes
        them repeatable with any number of threads. To run Python for each element, call
        `tf.py_function` or `tf.numpy_function` in it.

        Args:
            map_func: Takes an element, and returns the new one. A list counts as a tuple here.
            num_parallel_calls: How many threads call it. With `tf.data.AUTOTUNE`, one for each
                core, unless it is too quick to gain from that. A function that assigns variables is
                always called in order, by one thread.
            deterministic: Ignored. The order of the elements is always kept.
            synchronous: True forbids `num_parallel_calls`.
            use_unbounded_threadpool: Ignored.
            name: Ignored.

        Returns:
            The dataset of the results.
        """
        if synchronous and num_parallel_calls is not None:
            raise ValueError("a synchronous map cannot have num_parallel_calls")
        function, layout = functions.trace(
            map_func, self._layout, "map", lambda x: tuple(x) if isinstance(x, list) else x
        )
        calls = optional_integer(num_parallel_calls, "num_parallel_calls")
        return _made(layout, mapping.Map, self, function, calls)

    def filter(self, predicate: Callable[..., object], name: str | None = None) -> Dataset:
        """Keeps the elements for which a condition holds.

        Args:
            predicate: Takes an element, and returns a bool scalar.
            name: Ignored.

        Returns:
            The dataset.
        """
        function = _scalar_function(predicate, self._layout, dtypes.bool, "filter")
        return self._then(mapping.Filter, function, False)

    def take_while(self, predicate: Callable[..., object], name: str | None = None) -> Dataset:
        """Ends before the first element for which a condition fails.

        Args:
            predicate: Takes an element, and returns a bool scalar.
            name: Ignored.

        Returns:
            The dataset.
        """
        function = _scalar_function(predicate, self._layout, dtypes.bool, "take_while")
        return self._then(mapping.Filter, function, True)

    def scan(
        self,
        initial_state: object,
        scan_func: Callable[[Any, Any], object],
        name: str | None = None,
    ) -> Dataset:
        """Applies a function to each element, and hands a state from each call to the next.

        Args:
            initial_state: The state at the start of each pass, which is a nest like an element.
            scan_func: Takes a state and an element, and returns the next state and the new element.
            name: Ignored.

        Returns:
            The dataset of the new elements.
        """
        layout, state = Layout.of(initial_state)
        fold = folding.trace(scan_func, layout, self._layout, "scan")
        return _made(fold.output, mapping.Scan, self, fold.function, state)

    def flat_map(self, map_func: Callable[..., Dataset], name: str | None = None) -> Dataset:
        """Makes a dataset of each element, and reads those one after another.

        Args:
            map_func: Takes an element, and returns a dataset.
            name: Ignored.

        Returns:
            The dataset.

        Examples:
            >>> counts = tf.data.Dataset.range(1, 4).flat_map(tf.data.Dataset.range)
            >>> [int(x) for x in counts]
            [0, 0, 1, 0, 1, 2]
        """
        function, layout = _dataset_function(map_func, self._layout, "flat_map")
        return _made(layout, mapping.FlatMap, self, function)

    def interleave(
        self,
        map_func: Callable[..., Dataset],
        cycle_length: IntLike | None = None,
        block_length: IntLike | None = None,
        num_parallel_calls: IntLike | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """Makes a dataset of each element, and reads several of those in turn.

        Args:
            map_func: Takes an element, and returns a dataset.
            cycle_length: How many datasets are open at a time. By default, one for each core, so
                give it for an order that is the same on every machine.
            block_length: How many elements each gives in its turn, by default 1.
            num_parallel_calls: How many threads read the open datasets ahead, or
                `tf.data.AUTOTUNE`.
            deterministic: Ignored. The order is the same with and without threads.
            name: Ignored.

        Returns:
            The dataset.
        """
        function, layout = _dataset_function(map_func, self._layout, "interleave")
        cycle = optional_integer(cycle_length, "cycle_length")
        block = optional_integer(block_length, "block_length")
        calls = optional_integer(num_parallel_calls, "num_parallel_calls")
        return _made(layout, mapping.Interleave, self, function, cycle, block, calls)

    def group_by_window(
        self,
        key_func: Callable[..., object],
        reduce_func: Callable[[Tensor, Dataset], Dataset],
        window_size: IntLike | None = None,
        window_size_func: Callable[[Tensor], object] | None = None,
        name: str | None = None,
    ) -> Dataset:
        """Collects elements by a key, and transforms each group when it is full.

        The groups that are left at the end follow in the order of their keys.

        Args:
            key_func: Takes an element, and returns an integer scalar.
            reduce_func: Takes a key and a dataset of the group's elements, and returns a dataset.
            window_size: How many elements fill a group.
            window_size_func: Takes a key and returns that number, in place of `window_size`.
            name: Ignored.

        Returns:
            The elements of the datasets that `reduce_func` makes.
        """
        if (window_size is None) == (window_size_func is None):
            raise ValueError("give either window_size or window_size_func")
        size_func, method = window_size_func or (lambda key: window_size), "group_by_window"
        key = _scalar_function(key_func, self._layout, dtypes.int64, method)
        size = _scalar_function(size_func, Layout(_INDEX), dtypes.int64, method)
        reduce, layout = _dataset_function(reduce_func, Layout((_INDEX, self._type_spec)), method)
        return _made(layout, mapping.GroupByWindow, self, key, reduce, size)

    def apply(self, transformation_func: Callable[[Dataset], Dataset]) -> Dataset:
        """Calls a function on the whole dataset, which lets it be part of a chain of methods.

        Args:
            transformation_func: Takes a dataset, and returns one.

        Returns:
            What it returns.
        """
        result = transformation_func(self)
        if not isinstance(result, Dataset):
            raise TypeError(f"transformation_func must return a dataset, not {result!r}")
        return result

    # Batches

    def batch(
        self,
        batch_size: IntLike,
        drop_remainder: bool | Tensor = False,
        num_parallel_calls: IntLike | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Dataset:
        """Stacks consecutive elements along a new first axis. Dense parts must agree in shape.

        Args:
            batch_size: How many elements make a batch.
            drop_remainder: Whether to leave out a last batch that is smaller. Only then does
                `element_spec` have the first size.
            num_parallel_calls: Ignored. A batch is one copy for each part.
            deterministic: Ignored.
            name: Ignored.

        Returns:
            The dataset of batches.
        """
        size, drops = integer(batch_size, "batch_size"), flag(drop_remainder)
        length = arguments.batch_length(size, drops)
        layout = self._layout.mapped(lambda spec: stacking.batched_spec(spec, length))
        return _made(layout, batching.Batch, self, [size], drops, self._layout, layout)

    def padded_batch(
        self,
        batch_size: IntLike,
        padded_shapes: object = None,
        padding_values: object = None,
        drop_remainder: bool | Tensor = False,
        name: str | None = None,
    ) -> Dataset:
        """Stacks consecutive elements, after padding each at the end of its axes.

        Args:
            batch_size: How many elements make a batch.
            padded_shapes: For each part of an element, the shape to pad to. None or -1 stands for
                the largest size in the batch. By default they are the shapes in `element_spec`. An
                element that is larger raises DataLossError.
            padding_values: A scalar for each part, or one for all. By default 0 or the empty
                string.
            drop_remainder: Whether to leave out a last batch that is smaller.
            name: Ignored.

        Returns:
            The dataset of batches.
        """
        size, drops = integer(batch_size, "batch_size"), flag(drop_remainder)
        specs, length = self._layout.specs, arguments.batch_length(size, drops)
        wanted = arguments.padded_shapes(self._layout, padded_shapes)
        shapes = list(map(arguments.shape_vector, wanted, specs))
        fillers = arguments.padding_values(self._layout, padding_values)
        layout = self._layout.with_specs(
            TensorSpec([length] + static, spec.dtype)
            for (_, static), spec in zip(shapes, specs, strict=True)
        )
        vectors = [vector for vector, _ in shapes]
        return _made(layout, batching.PaddedBatch, self, size, drops, vectors, fillers)

    def ragged_batch(
        self,
        batch_size: IntLike,
        drop_remainder: bool | Tensor = False,
        row_splits_dtype: DTypeLike = dtypes.int64,
        name: str | None = None,
    ) -> Dataset:
        """Stacks consecutive elements, as ragged tensors where their sizes may differ.

        Args:
            batch_size: How many elements make a batch.
            drop_remainder: Whether to leave out a last batch that is smaller.
            row_splits_dtype: int32 or int64, for the parts that become ragged: those with a size
                of None in `element_spec`.
            name: Ignored.

        Returns:
            The dataset of batches.

        Examples:
            >>> tf.data.Dataset.range(3).map(tf.range).ragged_batch(3).get_single_element()
            <tf.RaggedTensor [[], [0], [0, 1]]>
        """
        size, drops = integer(batch_size, "batch_size"), flag(drop_remainder)
        length, splits = arguments.batch_length(size, drops), dtypes.as_dtype(row_splits_dtype)
        layout = self._layout.mapped(lambda spec: stacking.ragged_spec(spec, length, splits))
        return _made(layout, batching.Batch, self, [size], drops, self._layout, layout)

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., object],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: object = None,
        padding_values: object = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool | Tensor = False,
        name: str | None = None,
    ) -> Dataset:
        """Batches elements of similar lengths together, so that little padding is needed.

        Args:
            element_length_func: Takes an element, and returns its length.
            bucket_boundaries: Rising lengths, at each of which a new bucket starts.
            bucket_batch_sizes: The batch size of each bucket, so one more than there are
                boundaries.
            padded_shapes: As for `padded_batch`.
            padding_values: As for `padded_batch`.
            pad_to_bucket_boundary: Whether to pad to the longest length that the bucket takes, not
                the longest in the batch. All elements must then be shorter than the last boundary.
            no_padding: Whether to use `batch` in place of `padded_batch`.
            drop_remainder: Whether to leave out each bucket's last batch if it is smaller.
            name: Ignored.

        Returns:
            The dataset of batches.
        """
        if len(bucket_batch_sizes) != len(bucket_boundaries) + 1:
            raise ValueError("bucket_batch_sizes must have one more item than bucket_boundaries")
        bounds = convert_to_tensor(bucket_boundaries, dtypes.int64)
        sizes = convert_to_tensor(bucket_batch_sizes, dtypes.int64)

        def bucket_of(*element: object) -> Tensor:
            length = with_autograph(element_length_func)(*element)
            length = arguments.scalar(length, dtypes.int64, "element_length_func")
            return reduce_sum(cast(bounds <= length, dtypes.int64))

        def batches(bucket: Tensor, group: Dataset) -> Dataset:
            if no_padding:
                return group.batch(gather(sizes, bucket), drop_remainder)
            shapes = padded_shapes
            if pad_to_bucket_boundary:
                check(bucket < len(bounds), "an element is not shorter than the last boundary")
                shapes = arguments.filled(self._layout, shapes, gather(bounds, bucket) - 1)
            return group.padded_batch(gather(sizes, bucket), shapes, padding_values, drop_remainder)

        return self.group_by_window(bucket_of, batches, None, lambda bucket: gather(sizes, bucket))

    def unbatch(self, name: str | None = None) -> Dataset:
        """Splits each element along its first axis, on which all its parts must agree.

        Args:
            name: Ignored.

        Returns:
            The dataset of the slices.
        """
        layout, length = stacking.unbatched(self._layout)
        return _made(layout, batching.Unbatch, self, self._layout, length)

    def rebatch(
        self,
        batch_size: TensorLike,
        drop_remainder: bool | Tensor = False,
        name: str | None = None,
    ) -> Dataset:
        """Makes batches of another size out of batches.

        Args:
            batch_size: The new size, or a list of sizes that are used in turn.
            drop_remainder: Whether to leave out a last batch that is smaller.
            name: Ignored.

        Returns:
            The dataset of batches.
        """
        given, single = convert_to_tensor(batch_size), self.unbatch()
        sizes = [integer(x, "batch_size") for x in (given if given.dims else [given])]
        if not sizes:
            raise ValueError("rebatch needs at least one batch size")
        drops = flag(drop_remainder)
        lengths = {arguments.batch_length(size, drops) for size in sizes}
        length = lengths.pop() if len(lengths) == 1 else None
        layout = single._layout.mapped(lambda spec: stacking.batched_spec(spec, length))
        return _made(layout, batching.Batch, single, sizes, drops, single._layout, layout)

    def window(
        self,
        size: IntLike,
        shift: IntLike | None = None,
        stride: IntLike = 1,
        drop_remainder: bool | Tensor = False,
        name: str | None = None,
    ) -> Dataset:
        """Groups elements into windows, which may overlap.

        Args:
            size: How many elements a window has.
            shift: The distance between the starts of two windows, by default `size`.
            stride: The distance between two elements of a window.
            drop_remainder: Whether to leave out the last windows if they are smaller.
            name: Ignored.

        Returns:
            A dataset whose elements have a dataset in the place of each tensor.

        Examples:
            >>> windows = tf.data.Dataset.range(4).window(3, shift=1, drop_remainder=True)
            >>> [x.numpy().tolist() for x in windows.flat_map(lambda window: window.batch(3))]
            [[0, 1, 2], [1, 2, 3]]
        """
        distance = integer(size if shift is None else shift, "shift")
        settings = integer(size, "size"), distance, integer(stride, "stride"), flag(drop_remainder)
        layout = self._layout.mapped(DatasetSpec)
        return _made(layout, batching.Window, self, *settings, self._layout)

    # Order and choice

    def shuffle(
        self,
        buffer_size: IntLike,
        seed: IntLike | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> Dataset:
        """Draws each element at random from a buffer, which the input keeps full.

        Args:
            buffer_size: How many elements the buffer holds. For a uniform shuffle it must hold them
                all, as it does with `cardinality()`, even if that is unknown.
            seed: Decides the orders, though they are not TensorFlow's. Datasets of one length with
                the same seed and buffer size get the same ones. By default `tf.random.set_seed`
                decides.
            reshuffle_each_iteration: Whether each pass has another order. So that parts of it do
                not mix, set this to False before splitting a dataset with `take` and `skip`.
            name: Ignored.

        Returns:
            The dataset.
        """
        fixed = reshuffle_each_iteration is not None and not reshuffle_each_iteration
        size = integer(buffer_size, "buffer_size")
        return self._then(ordering.Shuffle, size, key_for(seed), fixed)

    def repeat(self, count: IntLike | None = None, name: str | None = None) -> Dataset:
        """Goes through the dataset several times.

        Args:
            count: How often. None or -1 means without end.
            name: Ignored.

        Returns:
            The dataset.
        """
        return self._then(ordering.Repeat, -1 if count is None else integer(count, "count"))

    def take(self, count: IntLike, name: str | None = None) -> Dataset:
        """Keeps the first elements.

        Args:
            count: How many at most. -1 keeps all.
            name: Ignored.

        Returns:
            The dataset.
        """
        return self._then(ordering.Take, integer(count, "count"))

    def skip(self, count: IntLike, name: str | None = None) -> Dataset:
        """Leaves out the first elements.

        Args:
            count: How many. -1 leaves out all.
            name: Ignored.

        Returns:
            The dataset.
        """
        return self._then(ordering.skip, integer(count, "count"))

    def shard(self, num_shards: IntLike, index: IntLike, name: str | None = None) -> Dataset:
        """Keeps one of every `num_shards` elements, as each of several workers would.

        Args:
            num_shards: How many parts there are.
            index: The position of this part's first element.
            name: Ignored.

        Returns:
            The dataset.
        """
        return self._then(
            ordering.shard, integer(num_shards, "num_shards"), integer(index, "index")
        )

    def enumerate(self, start: IntLike = 0, name: str | None = None) -> Dataset:
        """Numbers the elements.

        Args:
            start: The first number.
            name: Ignored.

        Returns:
            A dataset of pairs of an int64 scalar and an element.
        """
        return Dataset.zip(Dataset.counter(start), self)

    def concatenate(self, dataset: Dataset, name: str | None = None) -> Dataset:
        """Appends another dataset.

        Args:
            dataset: Its elements must have the same structure and dtypes. Shapes may differ.
            name: Ignored.

        Returns:
            The dataset.
        """
        return _made(_common([self, dataset]), combining.Concatenate, self, dataset)

    def unique(self, name: str | None = None) -> Dataset:
        """Keeps the first of equal elements, each of which must be a tensor of integers or strings.

        Args:
            name: Ignored.

        Returns:
            The dataset.
        """
        spec = self.element_spec
        if not isinstance(spec, TensorSpec) or not (
            spec.dtype.is_integer or spec.dtype is dtypes.string
        ):
            raise TypeError(f"unique needs tensors of integers or strings, not {spec}")
        return self._then(buffering.Unique)

    def ignore_errors(self, log_warning: bool = False, name: str | None = None) -> Dataset:
        """Leaves out each element that raises an exception, such as that of a damaged file.

        Args:
            log_warning: Whether to give a RuntimeWarning for each.
            name: Ignored.

        Returns:
            The dataset.
        """
        return self._then(buffering.IgnoreErrors, bool(log_warning))

    # Speed

    def cache(self, filename: Paths = "", name: str | None = None) -> Dataset:
        """Keeps the elements of the first whole pass, and gives those in all later ones.

        A pass that is given up, or that has an error, is not kept. Shuffle after this, not before.

        Args:
            filename: If it is given, the elements are kept in `<filename>.tapeflow-cache` and not
                in memory. Later processes use that file too, until it is deleted.
            name: Ignored.

        Returns:
            The dataset.
        """
        path = arguments.paths(filename)
        if (known := static_value(path)) is not None and known.item() == b"":
            return self._then(buffering.cache)
        if any(isinstance(spec, OpaqueSpec) for spec in self._layout.specs):
            raise TypeError(f"a file cannot cache the datasets in {self._layout}")
        return self._then(FileCache, path, self._layout)

    def prefetch(self, buffer_size: IntLike, name: str | None = None) -> Dataset:
        """Computes elements on another thread, while the reader works on earlier ones.

        Args:
            buffer_size: How many elements to keep ready, or `tf.data.AUTOTUNE` for a few.
            name: Ignored.

        Returns:
            A dataset of the same elements.
        """
        return self._then(buffering.Prefetch, integer(buffer_size, "buffer_size"))

    def with_options(self, options: Options, name: str | None = None) -> Dataset:
        """Attaches TensorFlow's hints, which change nothing here.

        Args:
            options: A `tf.data.Options`.
            name: Ignored.

        Returns:
            A dataset of the same elements.
        """
        if not isinstance(options, Options):
            raise TypeError(f"options must be a tf.data.Options, not {options!r}")
        return self._then(buffering.WithOptions, copy.deepcopy(options))

    def options(self) -> Options:
        """Returns a copy of the options of this dataset and its inputs. The later ones win."""
        return functools.reduce(Options.merge, self._target.options, Options())

    # For AutoGraph, and for the methods above

    def _reader(self) -> Iterator:
        return iter(self)

    def _length(self) -> int | Tensor:
        if not isinstance(self._held, Symbol):
            return len(self)
        count = self.cardinality()
        check(count >= 0, "len needs a dataset whose length is known and finite")
        return count

    def _zipped(self, *others: Collection) -> Dataset:
        return Dataset.zip((self, *others))

    @classmethod
    def _spec_class(cls) -> type[DatasetSpec]:
        return DatasetSpec

    def _then(self, build: Callable[..., Node], *operands: object) -> Dataset:
        """A transformation that keeps the layout."""
        return _made(self._layout, build, self, *operands)

    def _call(
        self,
        function: Callable[..., Sequence[Tensor]],
        types: Sequence[TensorType],
        name: str,
        effects: bool = False,
        operands: Sequence[object] = (),
    ) -> Sequence[Tensor]:
        """Calls or stages function(node, *operands)."""
        return call(functools.partial(_on_nodes, function), [self, *operands], types, name, effects)


class DatasetSpec(OpaqueSpec):
    """Stands for any dataset whose elements fit some specs, as in an `input_signature`.

    It is also the spec of an element that is itself a dataset, such as a window.

    Args:
        element_spec: A nest of specs.
        dataset_shape: Must be empty, since a dataset is a scalar.
    """

    def __init__(self, element_spec: object, dataset_shape: Sequence[int] = ()) -> None:
        if len(dataset_shape):
            raise ValueError(f"a dataset is a scalar, and has no shape {dataset_shape}")
        super().__init__(element_spec)

    @classmethod
    def _value_class(cls) -> type[Dataset]:
        return Dataset

    @staticmethod
    def from_value(value: Dataset) -> DatasetSpec:
        """Describes a dataset.

        Args:
            value: The dataset.

        Returns:
            The spec with its `element_spec`.
        """
        return DatasetSpec(_checked(value).element_spec)


def cardinality(dataset: Dataset) -> Tensor:
    """Counts the elements of a dataset, as `Dataset.cardinality` does.

    Args:
        dataset: The dataset.

    Returns:
        An int64 scalar: the count, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`.
    """
    return dataset.cardinality()


def assert_cardinality(expected_cardinality: IntLike) -> Callable[[Dataset], Dataset]:
    """Tells a dataset its length, so that `len` works and Keras can show progress.

    Args:
        expected_cardinality: The number of elements. A pass that finds more or fewer raises
            FailedPreconditionError.

    Returns:
        A function for `Dataset.apply`.

    Examples:
        >>> even = tf.data.Dataset.range(10).filter(lambda x: x % 2 == 0)
        >>> len(even.apply(tf.data.experimental.assert_cardinality(5)))
        5
    """
    count = integer(expected_cardinality, "expected_cardinality")
    return lambda dataset: dataset._then(buffering.AssertCardinality, count)


def _on_nodes(function: Callable[..., _Result], *operands: object) -> _Result:
    return function(*(x._target if isinstance(x, Dataset) else x for x in operands))


def _made(layout: Layout, build: Callable[..., Node], *operands: object) -> Dataset:
    """The dataset of build(*operands), which gets a node in the place of each dataset."""
    if current_trace() is None:
        return Dataset._of(layout, _on_nodes(build, *operands))
    [handle] = call(lambda *xs: [handle_for(_on_nodes(build, *xs))], operands, [HANDLE], "dataset")
    return Dataset._of(layout, handle)


def _checked(value: object) -> Dataset:
    if not isinstance(value, Dataset):
        hint = "; use a tuple for several" if isinstance(value, list) else ""
        raise TypeError(f"expected a dataset, got a {type(value).__name__}{hint}")
    return value


def _common(datasets: Sequence[object]) -> Layout:
    if not datasets:
        raise ValueError("at least one dataset is needed")
    return common_layout([_checked(x)._layout for x in datasets])


def _counting(
    start: int | Tensor, stop: int | Tensor | None, step: int | Tensor, dtype: DTypeLike
) -> Dataset:
    spec = TensorSpec([], dtype)
    if not (spec.dtype.is_integer or spec.dtype.is_floating):
        raise TypeError(f"cannot count in {spec.dtype.name}")
    return _made(Layout(spec), sources.Range, start, stop, step, spec.dtype)


def _is_fixed(seed: IntLike | None, rerandomize: bool | None) -> bool:
    return seed is not None if rerandomize is None else not rerandomize


def _cardinality(node: Node) -> list[Tensor]:
    return [convert_to_tensor(node.cardinality, dtypes.int64)]


def _only(node: Node) -> Element:
    cursor = Cursor(node)
    if (element := cursor.take()) is None:
        raise InvalidArgumentError("get_single_element: the dataset is empty")
    if cursor.take() is not None:
        raise InvalidArgumentError("get_single_element: the dataset has more than one element")
    return element


def _scalar_function(
    function: Callable[..., object], layout: Layout, dtype: dtypes.DType, name: str
) -> ElementFunction:
    what = f"the function of Dataset.{name}"
    return functions.trace(function, layout, name, lambda x: arguments.scalar(x, dtype, what))[0]


def _dataset_function(
    function: Callable[..., object], layout: Layout, name: str
) -> tuple[ElementFunction, Layout]:
    """Also returns the layout of the elements of the datasets that it makes."""

    def finish(result: object) -> Dataset:
        if not isinstance(result, Dataset):
            raise TypeError(f"the function of Dataset.{name} must return a dataset, not {result!r}")
        return result

    traced, result = functions.trace(function, layout, name, finish)
    return traced, result.specs[0]._layout
