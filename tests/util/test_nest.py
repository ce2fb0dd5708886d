"""Containers beyond lists, tuples and dicts."""

import collections
import dataclasses

import pytest

import tapeflow as tf


@dataclasses.dataclass
class Scaled:
    unit: str
    amount: object

    def __tf_flatten__(self):
        return (self.unit,), (self.amount,)

    @classmethod
    def __tf_unflatten__(cls, static, parts):
        return cls(*static, *parts)


class Counts(collections.defaultdict):
    def __init__(self):
        super().__init__(int)
        self.title = "counts"


class Groups(collections.defaultdict):
    def __init__(self, factory, **items):
        super().__init__(factory, items)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_views_keep_their_order_and_come_back_as_lists(kind):
    table = kind(b=1, a=[2, 3])
    assert tf.nest.flatten(table.keys()) == ["b", "a"]
    assert tf.nest.flatten(table.items()) == ["b", 1, "a", 2, 3]
    assert tf.nest.map_structure(lambda x: -x, table.values()) == [-1, [-2, -3]]


def test_a_view_as_an_argument_shows_its_present_items():
    table, total = {"a": tf.constant(1)}, tf.function(tf.add_n)
    view = table.values()
    assert int(total(view)) == 1
    table["b"] = tf.constant(2)
    assert int(total(view)) == 3


def test_subclasses_of_defaultdict_keep_their_class_and_factory():
    counts = Counts()
    counts["b"], counts["a"] = 1, 2
    doubled = tf.nest.map_structure(lambda x: 2 * x, counts)
    assert (type(doubled), doubled.title, doubled) == (Counts, "counts", {"a": 4, "b": 2})
    assert doubled["c"] == 0
    groups = tf.function(lambda x: x)(Groups(list, a=tf.constant(1)))
    assert type(groups) is Groups and int(groups["a"]) == 1 and groups["b"] == []


class TestFlattenProtocol:
    def test_its_parts_are_nests(self):
        value = Scaled("m", {"y": 1, "x": Scaled("s", 2)})
        assert tf.nest.flatten(value) == [2, 1]
        assert tf.nest.pack_sequence_as(value, [5, 6]) == Scaled("m", {"y": 6, "x": Scaled("s", 5)})

    def test_a_function_is_traced_for_each_metadata_only(self):
        metres = tf.function(lambda s: Scaled("m", s.amount * {"m": 1, "km": 1000}[s.unit]))
        found = [metres(Scaled(u, tf.constant(n))) for u, n in (("m", 1), ("m", 2), ("km", 3))]
        assert [int(x.amount) for x in found] == [1, 2, 3000]
        assert metres.experimental_get_tracing_count() == 2

    def test_one_that_compares_by_identity_is_opened_too(self):
        class Plain(Scaled):
            __eq__, __hash__ = object.__eq__, object.__hash__

        read, value = tf.function(lambda s: s.amount + 0), Plain("m", tf.constant(1))
        read(value)
        value.amount = tf.constant(2)
        assert int(read(value)) == 2

    def test_a_concrete_function_refuses_other_metadata(self):
        concrete = tf.function(lambda s: s.amount).get_concrete_function(Scaled("m", tf.ones([])))
        assert float(concrete(Scaled("m", tf.constant(2.0)))) == 2
        with pytest.raises(TypeError, match="metadata"):
            concrete(Scaled("km", tf.constant(2.0)))

    def test_it_passes_through_loops_and_gradients(self):
        @tf.function
        def slope(s):
            with tf.GradientTape() as tape:
                tape.watch(s)
                t = s
                for _ in tf.range(2):
                    t = Scaled(t.unit, t.amount * s.amount)
            return tape.gradient(t.amount, s)

        found = slope(Scaled("m", tf.constant(2.0)))
        assert (found.unit, float(found.amount)) == ("m", 12)
