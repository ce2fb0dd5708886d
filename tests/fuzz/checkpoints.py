"""A run that stops, is restored and goes on, against the same run without a stop.

Variables are made at their first use, in random nests of containers, and are trained in any order.
"""

import collections
import copy
import pickle
import random
import tempfile
import warnings

import tapeflow as tf

Pair = collections.namedtuple("Pair", "first second")
SEQUENCES = [list, collections.deque, collections.UserList]
MAPPINGS = [
    dict,
    collections.OrderedDict,
    collections.UserDict,
    lambda: collections.defaultdict(int),
]
OPTIMIZERS = [
    lambda: tf.optimizers.SGD(0.1, momentum=0.9),
    lambda: tf.optimizers.Adam(0.1),
    lambda: tf.optimizers.AdamW(0.1, amsgrad=True),
]


def member(holder, key, make):
    """The member at a key, which is made if it is missing."""
    if isinstance(holder, tf.Module):
        if not hasattr(holder, f"a{key}"):
            setattr(holder, f"a{key}", make())
        return getattr(holder, f"a{key}")
    if isinstance(holder, tuple):
        return member(holder[key % 2], key, make)
    if isinstance(holder, collections.abc.Mapping):
        if key not in holder:
            holder[key] = make()
        return holder[key]
    while len(holder) <= key:
        holder.insert(len(holder), None)
    if holder[key] is None:
        holder[key] = make()
    return holder[key]


def holder_at(seed, path):
    """An empty holder, whose kind depends only on its place."""
    rng = random.Random(f"{seed} {path}")
    container = rng.choice(SEQUENCES + MAPPINGS)
    kinds = [tf.Module, container, container, lambda: Pair(container(), (container(), container()))]
    return rng.choice(kinds)()


def variable_at(model, seed, path):
    for depth in range(1, len(path)):
        model = member(model, path[depth - 1], lambda depth=depth: holder_at(seed, path[:depth]))
    return member(model, path[-1], lambda: tf.Variable([1.0, 2.0]))


def train(run, seed, steps):
    values = []
    for step in steps:
        pairs = [(gradient, variable_at(run.model, seed, path)) for path, gradient in step]
        run.optimizer.apply_gradients(pairs)
        values += [variable.numpy().tolist() for _, variable in pairs]
    return values


def trial(seed):
    rng = random.Random(seed)
    depth, optimizer = rng.randint(1, 4), rng.choice(OPTIMIZERS)
    paths = sorted({tuple(rng.randrange(3) for _ in range(depth)) for _ in range(6)})

    def steps(count):
        chosen = [rng.sample(paths, rng.randint(1, len(paths))) for _ in range(count)]
        return [[(path, [rng.gauss(0, 1), 1.0]) for path in step] for step in chosen]

    whole, resumed = (
        tf.train.Checkpoint(model=tf.Module(), optimizer=optimizer()) for _ in range(2)
    )
    before, after = steps(rng.randint(1, 3)), steps(3)
    train(whole, seed, before)
    # Some of the saved variables exist already, and may have slots.
    known = [pair for step in before for pair in step]
    train(resumed, seed, [[pair] for pair in rng.sample(known, rng.randint(0, len(known)))])
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
        path = whole.save(f"{folder}/run")
        for _ in range(rng.randint(1, 2)):
            status = resumed.restore(path)
        after.append([(path, [1.0, 1.0]) for path in paths])
        assert train(resumed, seed, after) == train(whole, seed, after), f"seed {seed}"
        if {path for path, _ in known} == set(paths):
            status.assert_consumed()
        clone = rng.choice([copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])(resumed)
        after = steps(2)
        assert train(clone, seed, after) == train(whole, seed, after), f"a copy, seed {seed}"
