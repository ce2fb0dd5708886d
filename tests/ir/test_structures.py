"""Nests, shapes and specs. The expected values are what TensorFlow gives."""

import collections
import types

import pytest

import tapeflow as tf

Point = collections.namedtuple("Point", "x y")
Size = collections.namedtuple("Size", "x y")


class Stack(list):
    pass


def test_mappings_go_by_key_and_keep_their_order():
    ordered = collections.OrderedDict(b=1, a=2)
    others = [collections.UserDict(z=3), types.MappingProxyType({"k": 4}), Stack([5]), {6}, "ab"]
    assert tf.nest.flatten([ordered, *others, None]) == [2, 1, 3, 4, 5, {6}, "ab", None]
    for mapping in (ordered, dict(ordered)):
        packed = tf.nest.pack_sequence_as(mapping, [5, 6])
        assert (type(packed), list(packed.items())) == (type(mapping), [("b", 6), ("a", 5)])


def test_a_map_pairs_leaves_and_keeps_the_first_containers():
    first = Point(Stack([1]), collections.OrderedDict(b=2, a=3))
    result = tf.nest.map_structure(max, first, Point([4], {"a": 0, "b": 5}))
    assert result == ([4], {"b": 5, "a": 3})
    assert [type(result), *map(type, result)] == [Point, Stack, collections.OrderedDict]


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        ([1], (1,), TypeError),
        (Point(1, 2), Size(1, 2), TypeError),
        (Point(1, 2), (1, 2), TypeError),
        ({"a": 1}, {"b": 1}, ValueError),
        ([[]], [], ValueError),
        ([1], [[1]], ValueError),
    ],
)
def test_structures_that_differ(a, b, error):
    with pytest.raises(error, match="differ at path"):
        tf.nest.assert_same_structure(a, b)
    if error is TypeError:
        tf.nest.assert_same_structure(a, b, check_types=False)


def test_a_composite_is_a_leaf_unless_it_is_expanded():
    slices = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([0]), tf.constant([3, 2]))
    assert tf.nest.flatten([slices]) == [slices]
    doubled = tf.nest.map_structure(lambda x: x * 2, slices, expand_composites=True)
    assert doubled.dense_shape.numpy().tolist() == [6, 4]


def test_shapes_combine_what_they_know():
    shape, unknown = tf.TensorShape([None, 3]), tf.TensorShape(None)
    assert shape.merge_with([2, None]) == [2, 3]
    assert shape.most_specific_common_supertype([[2, 3], [2, 4]]) == [None, None]
    assert unknown.with_rank(2) == [None, None] and shape.with_rank_at_least(2) is shape
    assert shape.is_subtype_of(unknown) and not unknown.is_subtype_of(shape)
    assert [size.value for size in shape.dims] == [None, 3] and tf.TensorShape(shape.dims) == shape
    assert tf.TensorSpec([2, 3]).is_subtype_of(tf.TensorSpec(shape))
    assert tf.TensorSpec([2]).most_specific_common_supertype([tf.TensorSpec([2], "int32")]) is None


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("with_rank", [1]),
        ("with_rank_at_least", [3]),
        ("with_rank_at_most", [1]),
        ("assert_same_rank", [[1]]),
        ("assert_is_compatible_with", [[2, 4]]),
        ("assert_is_fully_defined", []),
    ],
)
def test_a_shape_refuses_what_contradicts_it(method, arguments):
    with pytest.raises(ValueError, match="shape"):
        getattr(tf.TensorShape([None, 3]), method)(*arguments)
