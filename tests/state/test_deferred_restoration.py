"""Variables that are made after a checkpoint was restored, in every kind of container."""

import collections
import copy
import gc
import pickle
import types
import weakref
from pathlib import Path

import pytest

import tapeflow as tf

Checkpoint = tf.train.Checkpoint
Pair = collections.namedtuple("Pair", "first second")
pytestmark = pytest.mark.filterwarnings("error")


class Stack(list):
    def __init__(self, label):
        super().__init__()
        self.label = label

    def push(self, value):
        list.append(self, value)


class Fields(dict):
    __setattr__ = dict.__setitem__


def in_module(variable):
    module = tf.Module()
    module.weight = variable
    return module


def in_later_module(m, i, v):
    m.c.insert(0, tf.Module())
    m.c[0].weight = v


# How to make the empty container `m.c`, and how to add the variable `v` as number `i`.
WAYS = {
    "ordered": (collections.OrderedDict, lambda m, i, v: m.c.update({f"k{i}": v})),
    "default": (lambda: collections.defaultdict(list), lambda m, i, v: m.c[i % 2].append(v)),
    "setdefault": (dict, lambda m, i, v: m.c.setdefault("a", {}).setdefault(i, []).append(v)),
    "union": (dict, lambda m, i, v: setattr(m, "c", m.c.__ior__({i: v}))),
    "user dict": (collections.UserDict, lambda m, i, v: m.c.__setitem__(i, v)),
    "user list": (collections.UserList, lambda m, i, v: m.c.append(v)),
    "deque": (collections.deque, lambda m, i, v: m.c.appendleft(v)),
    "in tuples": (lambda: (1, ([],)), lambda m, i, v: m.c[1][0].append(v)),
    "named tuple": (lambda: Pair([], {}), lambda m, i, v: m.c.second.update({i: v})),
    "insert last": (list, lambda m, i, v: m.c.insert(i, v)),
    "insert first": (list, lambda m, i, v: m.c.insert(0, in_module(v))),
    "insert a lazy module": (list, in_later_module),
    "slice": (list, lambda m, i, v: m.c.__setitem__(slice(i, None), [v])),
    "extend": (list, lambda m, i, v: m.c.extend(x for x in [v] if len(m.c) == i)),
    "add in place": (list, lambda m, i, v: setattr(m, "c", m.c.__iadd__([v]))),
    "prepend": (tuple, lambda m, i, v: setattr(m, "c", (v, *m.c))),
    "preallocated": (lambda: [None] * 3, lambda m, i, v: m.c.__setitem__(i - 3, v)),
    "list subclass": (lambda: Stack("label"), lambda m, i, v: m.c.push(v)),
    "dict subclass": (Fields, lambda m, i, v: setattr(m.c, f"k{i}", v)),
}


def saved(tmp_path, make, add):
    module = tf.Module()
    module.c = make()
    for i in range(3):
        add(module, i, tf.Variable(i + 1.0))
    return Checkpoint(m=module).write(tmp_path / "a")


@pytest.mark.parametrize("attached", ["before", "after"])
@pytest.mark.parametrize("way", WAYS)
def test_any_way_of_filling_a_container_restores(tmp_path, way, attached):
    make, add = WAYS[way]
    module = tf.Module()
    if attached == "before":
        module.c = make()
    status = Checkpoint(m=module).read(saved(tmp_path, make, add))
    if attached == "after":
        module.c = make()
    assert isinstance(module.c, type(make()))
    variables = [tf.Variable(0.0) for _ in range(3)]
    for i, variable in enumerate(variables):
        add(module, i, variable)
    assert list(map(float, variables)) == [1, 2, 3]
    status.assert_consumed()
    assert type(module.c) is type(make())


def waiting_list(tmp_path):
    module = tf.Module()
    module.c = original = []
    status = Checkpoint(m=module).read(saved(tmp_path, *WAYS["insert last"]))
    return module, original, status


def test_another_reference_to_the_container_stays_valid(tmp_path):
    module, original, status = waiting_list(tmp_path)
    module.c.append(tf.Variable(0.0))
    assert float(original[0]) == 1
    original += [tf.Variable(0.0), tf.Variable(0.0)]
    with pytest.warns(RuntimeWarning, match="another reference"):
        assert list(map(float, module.c)) == [1, 2, 3]
    assert module.c is original
    status.assert_consumed()


def test_a_waiting_container_acts_as_its_original(tmp_path):
    module, _, _ = waiting_list(tmp_path)
    module.c.append(tf.Variable(0.0))
    assert tf.stack(module.c).numpy().tolist() == [1]
    assert tf.nest.map_structure(float, module.c) == [1]
    assert float(tf.function(lambda xs: xs[0] + 1)(module.c)) == 2
    assert len(module.variables) == len([0] + module.c) - 1 == 1
    for clone in (
        copy.copy(module.c),
        copy.deepcopy(module).c,
        pickle.loads(pickle.dumps(module.c)),
    ):
        assert type(clone) is list and clone is not module.c and float(clone[0]) == 1


def test_a_misfit_is_not_added_and_changes_nothing(tmp_path):
    module, original, _ = waiting_list(tmp_path)
    good = tf.Variable(0.0)
    with pytest.raises(ValueError, match="m/c/1"):
        module.c.extend([good, tf.Variable([0.0])])
    assert not original and float(good) == 0
    module.c.append(good)
    assert float(good) == 1


def test_a_removal_leaves_the_others_as_they_are(tmp_path):
    module, _, _ = waiting_list(tmp_path)
    module.c += [tf.Variable(0.0), tf.Variable(0.0)]
    module.c[1].assign(7.0)
    del module.c[0]
    assert float(module.c[0]) == 7


def test_a_holder_that_cannot_be_watched_says_so(tmp_path):
    path = Checkpoint(m={"a": [tf.Variable(1.0)]}).write(tmp_path / "a")
    with pytest.warns(RuntimeWarning, match="cannot be watched"):
        Checkpoint(m=types.MappingProxyType({"a": []})).read(path)


def test_a_waiting_model_is_freed(tmp_path):
    module = weakref.ref(waiting_list(tmp_path)[0])
    gc.collect()
    assert module() is None


def test_weights_of_version_1_load_without_their_deques():
    module = in_module(tf.Variable(0.0))
    module.queue = collections.deque([tf.Variable(0.0)])
    with pytest.warns(RuntimeWarning, match="queue/0"):
        tf.models.load_weights(module, Path(__file__).parent / "fixtures/deque-v1.safetensors")
    assert float(module.weight) == 1


def test_weights_in_a_deque_are_saved(tmp_path):
    module = in_module(collections.deque([tf.Variable(1.0)]))
    tf.models.save_weights(module, tmp_path / "a")
    module.weight[0].assign(0.0)
    tf.models.load_weights(module, tmp_path / "a")
    assert float(module.weight[0]) == 1
