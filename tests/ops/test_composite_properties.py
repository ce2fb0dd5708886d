"""Random ragged tensors against plain lists, and random sparse ones against SciPy and NumPy."""

import itertools
import random

import numpy as np
import pytest
import scipy.sparse

import tapeflow as tf

SEEDS = range(4)  # Each new shape is compiled, so a case costs far more than its size suggests.


def random_lists(rng, rank, longest=3):
    if not rank:
        return rng.randint(-9, 9)
    return [random_lists(rng, rank - 1, longest) for _ in range(rng.randint(0, longest))]


def mapped(f, *trees):
    if not isinstance(trees[0], list):
        return f(*trees)
    return [mapped(f, *items) for items in zip(*trees, strict=True)]


def at_depth(depth, f, *trees):
    if not depth:
        return f(*trees)
    return [at_depth(depth - 1, f, *items) for items in zip(*trees, strict=True)]


def scalars(tree):
    return [x for item in tree for x in scalars(item)] if isinstance(tree, list) else [tree]


def overlaid(trees, rank, combine):
    """Combines trees of one rank at each position that any of them has."""
    if not rank:
        return combine(trees)
    columns = itertools.zip_longest(*trees)
    return [overlaid([x for x in items if x is not None], rank - 1, combine) for items in columns]


def sliced(tree, keys):
    return [sliced(item, keys[1:]) for item in tree[keys[0]]] if keys else tree


def as_lists(x):
    return x.to_list() if isinstance(x, tf.RaggedTensor) else x.numpy().tolist()


class Ragged:
    """A random ragged tensor. Each `check_` gives a function of it, and the lists to expect."""

    def __init__(self, rng):
        self.rng, self.rank = rng, rng.randint(2, 4)
        self.lists = [random_lists(rng, self.rank - 1) for _ in range(rng.choice([0, 1, 3, 4]))]
        self.axis = rng.randrange(self.rank)

    def tensor(self, lists, rank=None):
        depth = (rank or self.rank) - 1
        return tf.ragged.constant(lists, tf.int32, depth)

    def check_slices(self):
        def bound():
            return self.rng.choice([None, None, -4, -2, -1, 0, 1, 2, 5])

        steps = [None, None, 1, 2, -1, -2]
        keys = tuple(slice(bound(), bound(), self.rng.choice(steps)) for _ in range(self.axis + 1))
        return lambda x: x[keys], sliced(self.lists, keys)

    def check_sum(self):
        def total(items):
            return overlaid(items, self.rank - self.axis - 1, sum)

        return lambda x: tf.reduce_sum(x, self.axis), at_depth(self.axis, total, self.lists)

    def check_maximum_over_two_axes(self):
        def largest(items):
            return max(scalars(items), default=tf.int32.min)

        expected = at_depth(self.rank - 2, largest, self.lists)
        return lambda x: tf.reduce_max(x, [-1, -2]), expected

    def check_broadcasting_of_a_value_for_each_row(self):
        depth = max(self.axis, 1)
        axes = list(range(depth, self.rank))

        def centred(tree):
            return mapped(lambda value: value - sum(scalars(tree)), tree)

        expected = at_depth(depth, centred, self.lists)
        return lambda x: x - tf.reduce_sum(x, axes, keepdims=True), expected

    def check_broadcasting_of_a_whole_tensor(self):
        factors = tf.reshape([2, 3], [2] + [1] * self.rank)
        return lambda x: factors * x, [mapped(lambda v, k=k: k * v, self.lists) for k in (2, 3)]

    def other_from(self, axis):
        """Lists that agree with these along the axes before `axis`."""
        return at_depth(axis, lambda _: random_lists(self.rng, self.rank - axis), self.lists)

    def check_concat(self):
        other = self.other_from(self.axis)
        expected = at_depth(self.axis, lambda a, b: a + b + a, self.lists, other)
        return lambda x: tf.concat([x, self.tensor(other), x], self.axis), expected

    def check_stack(self):
        other = self.other_from(self.axis)
        expected = at_depth(self.axis, lambda a, b: [a, b], self.lists, other)
        return lambda x: tf.stack([x, self.tensor(other)], self.axis), expected

    def check_gather(self):
        def draw(items):
            return self.rng.choices(range(len(items)), k=self.rng.randint(0, 3)) if items else []

        picks = at_depth(self.axis, draw, self.lists)
        expected = at_depth(self.axis, lambda xs, at: [xs[i] for i in at], self.lists, picks)
        indices = self.tensor(picks, self.axis + 1)
        return lambda x: tf.gather(x, indices, batch_dims=self.axis), expected

    def check_mask(self):
        mask = at_depth(self.axis + 1, lambda _: self.rng.randint(0, 1), self.lists)
        expected = at_depth(self.axis, lambda *xs: [*itertools.compress(*xs)], self.lists, mask)
        return lambda x: tf.ragged.boolean_mask(x, self.tensor(mask, self.axis + 1) > 0), expected

    def check_tile_and_reverse(self):
        multiples = [2 if axis == self.axis else 1 for axis in range(self.rank)]
        expected = at_depth(self.axis, lambda items: items[::-1] * 2, self.lists)
        return lambda x: tf.tile(tf.reverse(x, [self.axis]), multiples), expected

    def check_merging(self):
        axis = min(self.axis, self.rank - 2)
        expected = at_depth(axis, lambda items: sum(items, []), self.lists)
        return lambda x: x.merge_dims(axis, axis + 1), expected

    def check_padding_and_back(self):
        def there_and_back(x):
            return tf.RaggedTensor.from_tensor(x.to_tensor(), list(x.nested_row_lengths()))

        return there_and_back, self.lists


@pytest.mark.parametrize("check", [name for name in vars(Ragged) if name.startswith("check_")])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_ragged_op_agrees_with_lists(check, seed):
    case = Ragged(random.Random(f"{check} {seed}"))
    function, expected = getattr(case, check)()
    if seed % 4 == 3:
        spec = tf.RaggedTensorSpec([None] * case.rank, tf.int32)
        function = tf.function(function, [spec], autograph=False)
    assert as_lists(function(case.tensor(case.lists))) == expected, case.lists


def random_matrix(rng, shape):
    """Entries in any order, some of which share a position."""
    count = rng.choice([0, 7, 7]) if all(shape) else 0
    indices = rng.integers(0, np.maximum(shape, 1), (count, 2))
    values = rng.integers(-5, 6, count).astype(float)
    reference = scipy.sparse.coo_array((values, tuple(indices.T)), shape=shape)
    return tf.SparseTensor(indices, values, shape), reference


def is_sorted(x):
    indices = x.indices.numpy().tolist()
    return indices == sorted(indices)


@pytest.mark.parametrize("seed", SEEDS)
def test_sparse_ops_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    rows, columns = shape = [(3, 4), (3, 4), (0, 4), (4, 1)][seed % 4]
    (a, p), (b, q) = random_matrix(rng, shape), random_matrix(rng, shape)
    dense, axis = rng.integers(-3, 4, (columns, 2)).astype(float), int(rng.integers(2))
    start, size = rng.integers(0, 3, 2), rng.integers(0, 6, 2)
    in_order = [
        (tf.sparse.reorder(a), p),
        (tf.sparse.transpose(a), p.T),
        (tf.sparse.add(a, b), p + q),
        (tf.sparse.maximum(a, b), p.maximum(q)),
        (tf.sparse.concat(axis, [a, b]), [scipy.sparse.vstack, scipy.sparse.hstack][axis]([p, q])),
        (tf.sparse.from_scipy(p.tocsc()), p),
    ]
    as_they_were = [
        (tf.sparse.reshape(a, [columns, rows]), p.reshape(columns, rows)),
        (tf.sparse.slice(a, start, size), p.tocsr()[tuple(map(slice, start, start + size))]),
        (a * dense[:, 0], p * dense[:, 0]),
    ]
    assert all(is_sorted(x) for x, _ in in_order)
    for x, expected in in_order + as_they_were:
        np.testing.assert_array_equal(
            tf.sparse.to_scipy(x).toarray(), expected.toarray(), strict=True
        )
    for x, expected in [
        (tf.sparse.sparse_dense_matmul(a, dense), p.toarray() @ dense),
        (tf.sparse.sparse_dense_matmul(dense, a, True, True), dense.T @ p.toarray().T),
        (tf.sparse.reduce_sum(a, axis), p.toarray().sum(axis)),
        (tf.sparse.add(q.toarray(), a), (p + q).toarray()),
    ]:
        np.testing.assert_array_equal(x, expected, strict=True)
