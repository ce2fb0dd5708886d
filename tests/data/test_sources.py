"""Data as users hold it, caches, and bad arguments."""

import numpy as np
import pandas as pd
import pytest

import tapeflow as tf

Dataset = tf.data.Dataset


def values(dataset):
    return [np.asarray(x).tolist() for x in dataset]


def test_pandas_columns_are_sliced_by_position():
    table = pd.DataFrame({"age": [30, 40], "name": ["Ann", "Zoë"], "m": [1.5, 2.0]}, index=[7, 3])
    table["kind"] = pd.Categorical(["a", "b"])
    rows = list(Dataset.from_tensor_slices(dict(table)).as_numpy_iterator())
    assert rows[1] == {"age": 40, "name": "Zoë".encode(), "m": 2.0, "kind": b"b"}
    assert list(rows[1]) == list(table.columns)
    assert values(Dataset.from_tensor_slices(table[["age", "m"]])) == [[30, 1.5], [40, 2.0]]
    table.loc[3, "name"] = None
    with pytest.raises(ValueError, match=r"(?s)cannot convert.*\['name'\]"):
        Dataset.from_tensor_slices(dict(table))


@pytest.mark.parametrize("dtype", [tf.bool, tf.uint8, tf.bfloat16, tf.float16, tf.complex128])
def test_any_dtype_and_layout_of_an_array_is_kept(dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype.as_numpy_dtype).T[::-1]
    rows = Dataset.from_tensor_slices(array)
    stream = rows.concatenate(rows.take(0))
    for batches in rows.batch(4), stream.batch(4), stream.padded_batch(4):
        batch = batches.get_single_element()
        assert batch.dtype == dtype and (batch.numpy() == array).all()


def test_a_dataset_shares_no_memory_with_what_users_can_change():
    array = np.zeros((2, 1))

    def reusing():
        for i in range(2):
            array[0] = i + 1
            yield array[0]

    rows = Dataset.from_tensor_slices(array)
    assert values(Dataset.from_generator(reusing, tf.float64).batch(2)) == [[[1.0], [2.0]]]
    next(rows.as_numpy_iterator())[:] = 9
    tf.Variable(next(iter(rows))).scatter_add(tf.IndexedSlices(np.ones(1), [0]))
    assert values(rows) == [[0.0], [0.0]]


def test_files_are_listed_by_strings_and_paths(tmp_path):
    names = [str(tmp_path / name).encode() for name in (".c.txt", "a b.txt", "é.txt")]
    for name in [*names, tmp_path / "other.csv"]:
        open(name, "w").close()
    assert values(Dataset.list_files(tmp_path / "*.txt", shuffle=False)) == names
    assert sorted(values(Dataset.list_files([f"{tmp_path}/*.txt", "nowhere/*"]))) == names
    with pytest.raises(tf.errors.InvalidArgumentError, match="no files match.*png"):
        Dataset.list_files(tmp_path / "*.png")


def test_len_needs_a_known_and_finite_length():
    assert len(Dataset.range(10).batch(4)) == 3 and Dataset.range(0)
    with pytest.raises(TypeError, match="infinite"):
        len(Dataset.range(1).repeat())
    with pytest.raises(TypeError, match="unknown"):
        len(Dataset.range(1).filter(lambda _: True))


def counted_words(passes):
    def words():
        passes.append(None)
        yield from (("a", [1.0]), ("bc", []), ("", [2.0, 3.0]))

    return Dataset.from_generator(words, (tf.string, tf.float32))


def as_lists(dataset):
    return [(word, numbers.tolist()) for word, numbers in dataset.as_numpy_iterator()]


@pytest.mark.parametrize("in_file", [False, True])
def test_a_cache_keeps_only_a_whole_pass(in_file, tmp_path):
    passes = []
    cached = counted_words(passes).cache(tmp_path / "words" if in_file else "")
    assert len(as_lists(cached.take(2))) == 2 and list(tmp_path.iterdir()) == []
    assert as_lists(cached) == as_lists(cached) == as_lists(counted_words([]))
    assert len(passes) == 2


def test_a_cache_file_serves_later_datasets_unless_it_is_damaged_or_another_s(tmp_path):
    prefix, file, passes = tmp_path / "words", tmp_path / "words.tapeflow-cache", []
    assert as_lists(counted_words([]).cache(prefix)) == as_lists(
        counted_words(passes).cache(prefix)
    )
    assert passes == []
    with pytest.raises(tf.errors.InvalidArgumentError, match="caches another dataset"):
        list(Dataset.range(3).cache(prefix))
    whole = file.read_bytes()
    for damaged in b"", whole[:-8], whole[:-20], whole[:-10] + b"?" + whole[-9:], b"\xff" * 20:
        file.write_bytes(damaged)
        with pytest.raises(tf.errors.DataLossError):
            list(counted_words([]).cache(prefix))


def test_ragged_batch_takes_several_axes_of_unknown_size():
    arrays = [np.ones([n + 1, n, 2]) for n in range(3)]
    dataset = Dataset.from_generator(lambda: arrays, tf.float32, [None, None, 2]).ragged_batch(3)
    assert dataset.element_spec == tf.RaggedTensorSpec([None, None, None, 2], ragged_rank=2)
    assert dataset.get_single_element().to_list() == [x.tolist() for x in arrays]


def test_a_long_chain_of_concatenations_is_no_deep_recursion():
    dataset = Dataset.range(0)
    for i in range(1100):
        dataset = dataset.concatenate(Dataset.range(i, i + 1))
    assert values(dataset) == list(range(1100))


def test_options_are_merged_and_misspelt_ones_refused():
    first, second = tf.data.Options(), tf.data.Options()
    first.deterministic, first.threading.private_threadpool_size = True, 2
    second.experimental_deterministic = False
    merged = Dataset.range(3).with_options(first).batch(1).with_options(second).options()
    assert (merged.deterministic, merged.threading.private_threadpool_size) == (False, 2)
    with pytest.raises(AttributeError):
        first.determinstic = False


NUMBERS = Dataset.range(4)
BAD_CALLS = [
    (lambda: Dataset.from_tensor_slices(([1, 2], [3])), ValueError, "same first size"),
    (lambda: Dataset.from_tensor_slices(1), ValueError, "scalar"),
    (lambda: Dataset.from_tensor_slices({}), ValueError, "no tensor"),
    (lambda: Dataset.from_tensor_slices([[1], [2, 3]]), ValueError, "ragged"),
    (lambda: Dataset.from_generator(iter([]), tf.int32), TypeError, "must be a function"),
    (lambda: Dataset.from_generator(list), TypeError, "output_signature"),
    (lambda: Dataset.from_generator(list, output_signature=tf.int32), TypeError, "specs"),
    (lambda: Dataset.from_generator(lambda: [1], (tf.int32, tf.int32)), TypeError, "structure"),
    (lambda: Dataset.from_generator(lambda: [None], tf.string), TypeError, "yielded"),
    (lambda: Dataset.range(), ValueError, "1 to 3"),
    (lambda: Dataset.zip([NUMBERS, NUMBERS]), TypeError, "use a tuple"),
    (lambda: Dataset.sample_from_datasets([NUMBERS], [-1.0]), tf.errors.OpError, "negative"),
    (lambda: NUMBERS.take(1.5), TypeError, "count must be an integer"),
    (lambda: NUMBERS.map(3), TypeError, "callable"),
    (lambda: NUMBERS.map(abs, 0), tf.errors.InvalidArgumentError, "num_parallel_calls"),
    (lambda: NUMBERS.map(lambda x: x.numpy()), AttributeError, "no value while tracing"),
    (lambda: NUMBERS.filter(lambda x: x), ValueError, "bool scalar"),
    (lambda: NUMBERS.flat_map(abs), TypeError, "must return a dataset"),
    (lambda: NUMBERS.scan(0.0, lambda s, x: (x, x)), TypeError, "like the initial one"),
    (lambda: NUMBERS.concatenate(NUMBERS.enumerate()), TypeError, "one structure"),
    (lambda: NUMBERS.repeat().shuffle(-2), tf.errors.InvalidArgumentError, "infinite"),
    (lambda: NUMBERS.padded_batch(2, [3]), ValueError, "cannot be padded"),
    (lambda: NUMBERS.window(2).batch(2), TypeError, "flat_map"),
    (lambda: NUMBERS.get_single_element(), tf.errors.InvalidArgumentError, "more than one"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[x[2] for x in BAD_CALLS])
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        list(call())


def test_a_generator_may_spell_a_label_as_another_kind_of_number():
    def read(numbers, dtype):
        spec = tf.TensorSpec([], dtype)
        return values(Dataset.from_generator(lambda: numbers, output_signature=spec))

    assert read([1.0, -3.0], tf.int32) == [1, -3] and read([1, 0.0], tf.bool) == [True, False]
    for number, dtype in (1.5, tf.int32), (2, tf.bool), (300.0, tf.uint8), (1e30, tf.int64):
        with pytest.raises(TypeError, match="yielded"):
            read([number], dtype)
