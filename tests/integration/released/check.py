"""Holds tapeflow to its two promises: released programs keep working, and stored data opens whole.

python check.py              checks the installed tapeflow against every release in this folder
python check.py --record ID  writes the files of the installed release to the folder ID
"""

import enum
import inspect
import json
import pickle
import sys
import unittest
from pathlib import Path

import numpy as np

import tapeflow as tf

NAMESPACES = [
    "autodiff",
    "bitwise",
    "compat.v1",
    "compat.v1.layers",
    "compat.v1.losses",
    "compat.v1.nn",
    "compat.v1.nn.rnn_cell",
    "config",
    "config.threading",
    "curvature",
    "debugging",
    "distribute",
    "dtypes",
    "errors",
    "experimental",
    "experimental.dlpack",
    "func",
    "layers",
    "linalg",
    "math",
    "models",
    "nest",
    "nn",
    "optimizers",
    "parallel_for",
    "profiler",
    "random",
    "signal",
    "test",
    "test.experimental",
    "train",
    "xla.experimental",
]
# Members that the manual never offered, and those that come with Python.
NOT_OURS = {
    *["serial", "type", "parts", "part_types", "with_parts", "differentiable", "info", "active"],
    *dir(unittest.TestCase),
    *dir(Exception),
}


def parameters(value):
    if isinstance(value, enum.EnumType):  # Its signature is Python's own, and differs by version.
        return None
    try:
        return [
            [p.name, p.kind.name, p.default is not p.empty]
            for p in inspect.signature(value).parameters.values()
        ]
    except (TypeError, ValueError):
        return None


def public_api():
    """Every exported name, and the public members of exported classes, with their parameters."""
    found = {}
    for space in ["tapeflow", *(f"tapeflow.{name}" for name in NAMESPACES)]:
        module = __import__(space, fromlist=["__all__"])
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{space}.{name}"] = parameters(value)
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and member not in NOT_OURS:
                    found[f"{space}.{name}.{member}"] = parameters(getattr(value, member))
    return found


def still_accepts(old, new):
    if old is None or new is None:
        return True
    kinds = {name: kind for name, kind, _ in new}
    optional = {name for name, kind, default in new if default or kind.startswith("VAR")}
    positional = [
        [name for name, kind, _ in p if kind.startswith("POSITIONAL")] for p in (old, new)
    ]
    in_order = (
        positional[1][: len(positional[0])] == positional[0] or "VAR_POSITIONAL" in kinds.values()
    )
    named = all(
        n in kinds or k.startswith("VAR") or "VAR_KEYWORD" in kinds.values() for n, k, _ in old
    )
    return (
        in_order
        and named
        and kinds.keys() - optional <= {name for name, _, default in old if not default}
    )


def training_run():
    tf.random.set_seed(3)
    layers = tf.layers
    model = layers.Sequential(
        [layers.Dense(5, "tanh"), layers.BatchNormalization(), layers.Dense(2)]
    )
    model.build([None, 3])
    return tf.train.Checkpoint(
        model=model, optimizer=tf.optimizers.Adam(0.05), noise=tf.random.Generator.from_seed(7)
    )


def train(run, steps=3):
    for _ in range(steps):
        x = run.noise.normal([8, 3])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((run.model(x, training=True) - x[:, :2]) ** 2)
        weights = run.model.trainable_variables
        run.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return run


def values(model):
    return np.concatenate([v.numpy().ravel() for v in model.variables])


def draws():
    tf.random.set_seed(11)
    traced = tf.function(lambda: tf.random.uniform([4]))
    seeded = [tf.random.normal([4]), traced(), traced(), tf.random.stateless_normal([4], [1, 2])]
    return np.stack([*seeded, tf.random.Generator.from_seed(5).normal([4])])


def record(folder):
    folder.mkdir()
    run = train(training_run())
    run.write(folder / "checkpoint")
    run.model.save_weights(folder / "weights.safetensors")
    stored = {
        "model": run.model,
        "tensor": tf.constant([[1.5, 2]], tf.bfloat16),
        "variable": tf.Variable([3, 4]),
    }
    stored |= {
        "spec": tf.TensorSpec([None, 2], tf.float64),
        "op": tf.nn.relu,
        "optimizer": run.optimizer,
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored | {"noise": run.noise}))
    saved = values(run.model)
    np.savez(folder / "expected.npz", saved=saved, resumed=values(train(run).model), draws=draws())
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in public_api().items())
    (folder / "api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def check(folder):
    expected, now = np.load(folder / "expected.npz"), public_api()
    then = json.loads((folder / "api.json").read_text())
    broken = [
        name for name, old in then.items() if name not in now or not still_accepts(old, now[name])
    ]
    assert not broken, f"{len(broken)} released names are gone or changed: {broken[:20]}"
    np.testing.assert_allclose(draws(), expected["draws"], 1e-5, err_msg="seeded draws")

    run = training_run()
    run.model.load_weights(folder / "weights.safetensors")
    np.testing.assert_array_equal(values(run.model), expected["saved"], "weights")

    run = training_run()
    status = run.read(folder / "checkpoint")
    np.testing.assert_allclose(
        values(train(run).model), expected["resumed"], 1e-3, 1e-4, err_msg="checkpoint"
    )
    status.assert_consumed()

    stored = pickle.loads((folder / "objects.pickle").read_bytes())
    assert stored["tensor"].dtype == tf.bfloat16 and stored["tensor"].numpy().tolist() == [[1.5, 2]]
    assert stored["variable"].assign_add([1, 1]).numpy().tolist() == [4, 5]
    assert stored["spec"] == tf.TensorSpec([None, 2], tf.float64) and float(stored["op"](-1.0)) == 0
    run = tf.train.Checkpoint(**{name: stored[name] for name in ("model", "optimizer", "noise")})
    np.testing.assert_allclose(
        values(train(run).model), expected["resumed"], 1e-3, 1e-4, err_msg="pickle"
    )
    print(
        f"{folder.name}: {len(then)} names, seeded draws, weights, a checkpoint and a pickle hold"
    )


if __name__ == "__main__":
    here = Path(__file__).parent
    if sys.argv[1:2] == ["--record"]:
        record(here / sys.argv[2])
    for release in sorted(here.glob("*/api.json")):
        check(release.parent)
