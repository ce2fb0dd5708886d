"""Pipelines whose results TensorFlow and tapeflow must agree on.

Run this file with a Python that has TensorFlow to record its answers in pipelines.json.
"""

import collections
import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_suffix(".json")
Point = collections.namedtuple("Point", "x y")
ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)


def datasets(tf):
    """Functions that make a dataset, by name."""
    data = tf.data.Dataset
    slices, numbers = data.from_tensor_slices, data.range

    def words():
        yield from ([1], [2, 3, 4], [], [5, 6])

    def ragged():
        return data.from_generator(words, output_signature=tf.TensorSpec([None], tf.int32))

    def unknown(count):
        """Unlike a range, it is read one element at a time."""
        spec = tf.TensorSpec([], tf.int64)
        return data.from_generator(lambda: range(count), output_signature=spec)

    def nested():
        return tf.ragged.constant([[[1, 2], []], [], [[3], [4, 5, 6]]])

    def sparse():
        return tf.SparseTensor([[0, 1], [2, 0], [2, 3]], [1.0, 2.0, 3.0], [3, 4])

    def collatz(x):
        steps = 0
        while x > 1:
            x = x // 2 if x % 2 == 0 else 3 * x + 1
            steps += 1
        return steps

    def inverse(x):
        return tf.debugging.check_numerics(1.0 / x, "inverse")

    def with_a_zero():
        return slices([1.0, 2.0, 4.0, 0.0, 8.0, 16.0]).map(inverse)

    def copies(x):
        return data.from_tensors(x).repeat(x % 4)

    def bucketed(**options):
        return ragged().bucket_by_sequence_length(
            lambda x: tf.shape(x)[0], [2, 5], [2, 2, 1], **options
        )

    return {
        "slices of a matrix": lambda: slices(ROWS),
        "slices of lists": lambda: slices([[1, 2], [3, 4]]),
        "slices of a nest": lambda: slices(
            ({"b": [1, 2], "a": ["x", "y"]}, Point([1.0, 2.0], ROWS[:2]))
        ),
        "slices of nothing": lambda: slices(np.zeros([0, 3])).batch(2),
        "slices beside None": lambda: slices(([1, 2], None)).batch(2),
        "slices of datasets": lambda: slices([numbers(2), numbers(5, 7)]).flat_map(lambda x: x),
        "batches of strings": lambda: slices(["a", "bc", "d"]).batch(2),
        "stacked strings": lambda: slices(["a", "bc", "d"]).filter(lambda x: True).batch(2),
        "one element": lambda: data.from_tensors(([1, 2], {"a": 3.0})),
        "range down": lambda: numbers(7, -3, -4),
        "range of floats": lambda: numbers(1, 4, output_type=tf.float32),
        "range that is empty": lambda: numbers(5, 1),
        "range with no step": lambda: numbers(1, 5, 0),
        "counter": lambda: data.counter(10, -3, tf.int32).take(3),
        "generator": ragged,
        "generator with types": lambda: data.from_generator(
            lambda n, s: ((i + 0.5, s) for i in range(n)), (tf.int32, tf.string), ((), ()), (2, "s")
        ),
        "generator of dicts": lambda: data.from_generator(
            lambda: [{"a": np.ones(2)}], output_signature={"a": tf.TensorSpec([2])}
        ),
        "generator of another shape": lambda: data.from_generator(
            words, output_signature=tf.TensorSpec([1], tf.int32)
        ),
        "zip": lambda: data.zip((numbers(5), {"a": slices(ROWS).skip(3)})).batch(2),
        "zip of arguments": lambda: data.zip(numbers(3).repeat(), unknown(4)),
        "enumerate": lambda: slices((["a", "b"], [1, 2])).enumerate(5),
        "concatenate": lambda: slices([[1, 2]]).concatenate(slices([[3], [4]])),
        "concatenate endless": lambda: numbers(2).concatenate(numbers(1).repeat()).take(4),
        "map of tuples": lambda: slices(([1, 2], [3, 4])).map(lambda a, b: [a + b, {"c": 1.5}]),
        "map of named tuples": lambda: slices(Point([1, 2], [3, 4])).map(lambda p: p.x * p.y),
        "map with control flow": lambda: numbers(1, 8).map(collatz, num_parallel_calls=3),
        "map to other sizes": lambda: numbers(3).map(tf.range, tf.data.AUTOTUNE),
        "map in Python": lambda: numbers(3).map(
            lambda x: tf.numpy_function(np.square, [x], tf.int64)
        ),
        "filter": lambda: numbers(7).filter(lambda x: x % 3 == 0),
        "take_while": lambda: slices([1, 2, 9, 3]).take_while(lambda x: x < 5),
        "scan": lambda: numbers(4).scan(np.int64(1), lambda s, x: (s + x, (s, x))),
        "scan that grows": lambda: numbers(3).scan(
            tf.zeros([0], tf.int64), lambda s, x: (tf.concat([s, [x]], 0), s)
        ),
        "flat_map": lambda: slices(ROWS[:2]).flat_map(slices),
        "flat_map with a closure": lambda: numbers(1, 3).flat_map(
            lambda n: numbers(n + 1).map(lambda x: x * n).batch(n)
        ),
        "interleave": lambda: numbers(9).interleave(copies, 3, 2),
        "interleave on threads": lambda: numbers(9).interleave(copies, 3, 2, 2),
        "interleave one by one": lambda: numbers(9).interleave(copies, 2),
        "batch": lambda: numbers(7).batch(3),
        "batch and drop": lambda: slices(ROWS).batch(4, drop_remainder=True),
        "batch of batches": lambda: unknown(9).batch(2, True).batch(3),
        "batch of other shapes": lambda: ragged().batch(2),
        "batch of size 0": lambda: numbers(3).batch(0),
        "batch across passes": lambda: numbers(3).repeat(3).skip(1).shard(2, 1).batch(3),
        "padded": lambda: ragged().padded_batch(3),
        "padded to a shape": lambda: ragged().padded_batch(3, 4, -1, True),
        "padded nests": lambda: data.zip((ragged(), slices([["a"]] * 4))).padded_batch(
            2, ([None], [2]), (7, "-")
        ),
        "padded too little": lambda: ragged().padded_batch(2, [2]),
        "unbatch": lambda: slices((ROWS, ROWS[:, 0])).batch(4).unbatch(),
        "unbatch of known sizes": lambda: slices(ROWS).unbatch(),
        "rebatch": lambda: numbers(8).batch(4).rebatch([1, 2]),
        "window": lambda: numbers(7).window(3),
        "window that slides": lambda: numbers(7).window(3, 1, 2, True),
        "window with a rest": lambda: numbers(7).window(2, 1, 3),
        "window with gaps": lambda: numbers(8).window(2, 3),
        "window of a nest": lambda: slices({"a": [1, 2, 3], "b": ROWS[:3]}).window(2),
        "window batched": lambda: (
            slices(([1, 2, 3], [4, 5, 6]))
            .window(2, 1)
            .flat_map(lambda a, b: data.zip((a, b)).batch(2))
        ),
        "groups": lambda: numbers(9).group_by_window(
            lambda x: -x % 3, lambda _, xs: xs.batch(9), 2
        ),
        "buckets": bucketed,
        "buckets to boundaries": lambda: bucketed(pad_to_bucket_boundary=True),
        "repeat nothing": lambda: numbers(0).repeat(),
        "repeat nothing unknown": lambda: unknown(0).repeat(),
        "repeat never": lambda: unknown(3).repeat(0),
        "take all": lambda: unknown(3).take(-1),
        "take more": lambda: numbers(3).take(5),
        "take of unknown": lambda: unknown(5).take(2),
        "skip all": lambda: numbers(3).skip(-1),
        "skip and shard": lambda: unknown(9).skip(2).shard(3, 1),
        "shard out of range": lambda: numbers(3).shard(2, 2),
        "shuffle of one": lambda: numbers(4).shuffle(1),
        "shuffle of none": lambda: numbers(4).shuffle(0),
        "cache and prefetch": lambda: unknown(3).cache().repeat(2).prefetch(2),
        "unique": lambda: slices([3, 1, 3, 2, 1]).unique(),
        "choose": lambda: data.choose_from_datasets(
            [numbers(2), numbers(5, 9)], numbers(2).repeat()
        ),
        "choose to the end": lambda: data.choose_from_datasets(
            [numbers(2), numbers(5, 9)], numbers(2).repeat(5), False
        ),
        "ragged slices": lambda: slices((nested(), [1, 2, 3])),
        "ragged rows": lambda: slices(tf.ragged.constant([["a"], [], ["b", "c"]])),
        "ragged rows batched": lambda: slices(tf.ragged.constant([[1], [], [2, 3]])).batch(2),
        "ragged slices batched": lambda: slices(nested()).map(lambda x: x + 1).batch(2),
        "ragged unbatched": lambda: data.from_tensors(nested()).unbatch().unbatch(),
        "ragged generated": lambda: data.from_generator(
            lambda: nested(), output_signature=tf.RaggedTensorSpec([None, None], tf.int32)
        ).batch(3),
        "ragged_batch": lambda: data.zip(ragged(), slices(ROWS)).ragged_batch(3),
        "sparse slices": lambda: slices({"s": sparse(), "d": [1, 2, 3]}),
        "sparse batched": lambda: slices(sparse()).batch(2).map(lambda x: x * 2.0),
        "sparse of other sizes": lambda: (
            numbers(1, 4).map(lambda n: tf.SparseTensor([[n - 1]], [n], [n])).batch(3)
        ),
        "an error": with_a_zero,
        "errors ignored": lambda: with_a_zero().ignore_errors(),
        "errors ignored in a zip": lambda: with_a_zero().enumerate().ignore_errors(),
        "errors ignored in a batch": lambda: with_a_zero().batch(2).ignore_errors(),
        "asserted too long": lambda: unknown(2).apply(tf.data.experimental.assert_cardinality(3)),
        "asserted too short": lambda: unknown(2).apply(tf.data.experimental.assert_cardinality(1)),
    }


def plain(tf, value):
    """A value or a spec as JSON, with its containers, dtypes and shapes."""
    if isinstance(value, dict):
        return {key: plain(tf, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [type(value).__name__, *(plain(tf, item) for item in value)]
    if value is None or type(value).__name__ == "NoneTensorSpec":
        return None
    if isinstance(value, tf.data.Dataset):
        return ["dataset", *(plain(tf, item) for item in value)]
    if isinstance(value, tf.data.DatasetSpec):
        return ["dataset of", plain(tf, value.element_spec)]
    if isinstance(value, tf.TypeSpec):
        return f"{type(value).__name__} {value.dtype.name}{value.shape}"
    if isinstance(value, tf.RaggedTensor):
        return f"ragged {value.ragged_rank} {value.row_splits.dtype.name} {value.to_list()}"
    if isinstance(value, tf.SparseTensor):
        return [plain(tf, x) for x in (value.indices, value.values, value.dense_shape)]
    return f"{value.dtype.name}{value.shape} {np.asarray(value).tolist()}"


def outcome(tf, make):
    """What a dataset says of itself, and its elements up to any error."""
    found = []
    try:
        dataset = make()
        found += [plain(tf, dataset.element_spec), int(dataset.cardinality())]
        for element in dataset:
            found.append(plain(tf, element))
    except tf.errors.OpError as error:
        found.append(f"error {error.error_code}")
    return found


if __name__ == "__main__":
    import tensorflow

    answers = {name: outcome(tensorflow, make) for name, make in datasets(tensorflow).items()}
    lines = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
