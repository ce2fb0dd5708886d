#!/usr/bin/env python3
"""Times Keras's `fit` on tapeflow, TensorFlow, JAX and PyTorch, and compares the losses.

    python keras_fit.py --only lstm --peers DIR

DIR holds one virtual environment per peer, each with Keras (see peers.sh). Every back end starts
from the same weights and sees the same batches. The time is that of a step in the median epoch
after the first, which compiles. `lead` is the best peer's time over tapeflow's.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

# Each contender's back end, its environment among the peers, and `jit_compile`.
CONTENDERS = {
    "tapeflow": ("tapeflow", None, "auto"),
    "tf": ("tensorflow", "tf", False),
    "tf-xla": ("tensorflow", "tf", True),
    "jax": ("jax", "jax", True),
    "torch": ("torch", "torch", False),
}
CLASSES, WORDS = 10, 2000
TOLERANCE = 0.01  # Of the first epoch's loss. Later, rounding has moved the weights apart.


def dense(keras, draw):
    layers = keras.layers
    hidden = [layers.Dense(512, "relu"), layers.Dense(256, "relu")]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(CLASSES)]), draw(128, 784)


def convnet(keras, draw):
    layers = keras.layers
    stack = [keras.Input((28, 28, 1))]
    for filters in 32, 64:
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(CLASSES)]), draw(128, 28, 28, 1)


def lstm(keras, draw):
    layers = keras.layers
    stack = [layers.Embedding(WORDS, 64), layers.LSTM(128), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((64,), dtype="int32"), *stack]), draw(64, 64, words=True)


def transformer(keras, draw):
    layers = keras.layers
    tokens = keras.Input((64,), dtype="int32")
    x = layers.Embedding(WORDS, 128)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    logits = layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x))
    return keras.Model(tokens, logits), draw(32, 64, words=True)


MODELS = {model.__name__: model for model in (dense, convnet, lstm, transformer)}


def prepared(keras, name, args):
    """A compiled model, and the arguments of its `fit`."""
    rng = np.random.default_rng(0)

    def draw(batch, *shape, words=False):
        size = (args.steps * max(2, round(batch * args.scale)), *shape)
        return rng.integers(WORDS, size=size, dtype=np.int32) if words else rng.random(size, "f")

    model, x = MODELS[name](keras, draw)
    for weight in model.trainable_weights:
        if len(weight.shape) > 1:
            weight.assign(rng.normal(0, 0.05, weight.shape).astype(np.float32))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], jit_compile=CONTENDERS[args.worker][2])
    y = rng.integers(CLASSES, size=len(x), dtype=np.int32)
    return model, {"x": x, "y": y, "batch_size": len(x) // args.steps, "shuffle": False}


def work(args):
    import keras

    model, data = prepared(keras, args.only, args)
    times = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    history = model.fit(**data, epochs=1 + args.epochs, verbose=0, callbacks=[clock]).history
    first, *later = np.diff(times)
    row = {"first": first, "step": statistics.median(later) / args.steps}
    print("ROW", json.dumps({**row, "loss": history["loss"][0]}))


def launch(args, contender, name):
    backend, peer, _ = CONTENDERS[contender]
    python = os.path.join(args.peers, peer, "bin/python") if peer else sys.executable
    command = [python, __file__, "--worker", contender, "--only", name]
    for option in "steps", "epochs", "scale":
        command += [f"--{option}", str(getattr(args, option))]
    # The OPENBLAS_ variables may pin it to an older processor's kernels.
    env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    env |= {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
    with tempfile.TemporaryDirectory() as cache:  # The first epoch has no warm compile cache.
        try:
            env["TAPEFLOW_CACHE_DIR"] = cache
            done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=1800)
        except (OSError, subprocess.TimeoutExpired) as error:
            return {"error": str(error)[:120]}
    if row := re.search(r"^ROW (.*)", done.stdout, re.MULTILINE):
        return json.loads(row[1])
    return {"error": (done.stderr.strip().splitlines() or ["died"])[-1][:120]}


def mark_disagreement(rows):
    """Fails each contender whose loss no other back end confirms."""
    losses = {who: row["loss"] for who, row in rows.items() if "loss" in row}
    for who, loss in losses.items():
        others = [x for other, x in losses.items() if CONTENDERS[other][0] != CONTENDERS[who][0]]
        if others and not np.isclose(loss, others, rtol=TOLERANCE).any():
            rows[who]["error"] = f"the loss is {loss:.5f}, and not {others[0]:.5f}"


def report(name, rows):
    """Prints a model's rows and returns the lead, which is 0 if any contender failed."""
    times = {who: row["step"] for who, row in rows.items() if "error" not in row}
    complete, ours = len(times) == len(rows), times.pop("tapeflow", None)
    lead = min(times.values()) / ours if complete and ours and times else 0.0
    print(f"{name}: lead {lead:.2f}x")
    for who, row in rows.items():
        figures = row.get("error") or (
            f"{1e3 * row['step']:8.2f} ms   first epoch {row['first']:6.2f} s"
            f"   loss {row['loss']:.5f}"
        )
        print(f"    {who:<10}{figures}", flush=True)
    return lead


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    peers = os.environ.get("PEERS", os.path.expanduser("~/.cache/tapeflow-peers"))
    parser.add_argument("--peers", default=peers, metavar="DIR")
    parser.add_argument("--only", default="", help="a regular expression for the models")
    parser.add_argument("--contenders", default=",".join(CONTENDERS))
    parser.add_argument("--steps", type=int, default=40, help="the steps in an epoch")
    parser.add_argument("--epochs", type=int, default=5, help="the epochs that are timed")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the batch sizes")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(args)
        return
    leads = []
    for name in filter(re.compile(args.only).search, MODELS):
        rows = {who: launch(args, who, name) for who in args.contenders.split(",")}
        mark_disagreement(rows)
        leads.append(report(name, rows))
    print(f"geometric mean {np.prod(leads) ** (1 / len(leads)):.2f}x, least {min(leads):.2f}x")


if __name__ == "__main__":
    main()
