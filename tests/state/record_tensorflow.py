"""Writes fixtures/tensorflow/. Run it with a Python that has TensorFlow and tf_keras.

The tests build the same objects with tapeflow, and restore them from those files.
"""

import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np

FOLDER = Path(__file__).parent / "fixtures/tensorflow"
DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 complex128""".split()  # noqa: SIM905
NARROW = {"float8_e5m2": ml_dtypes.float8_e5m2, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}
NOT_IN_ONE_FILE = "uint32", "uint64", "bfloat16"
TABLE = np.arange(900, dtype=np.int16).reshape(300, 3)
OPTIMIZERS = {"Adam": {"amsgrad": True}, "SGD": {"momentum": 0.5}}


def arrays():
    numbers = np.array([[0, 1, -2.5], [3, 100, 7]])
    found = {
        name: (numbers * (1 + 2j) if "complex" in name else abs(numbers)).astype(name)
        for name in DTYPES
    }
    strings = np.array([b"", b"\0\xff", "é".encode() * 100], object)
    return found | {"strings": strings, "empty": np.zeros([0, 2]), "a/b.c é": np.float32(1.5)}


def line(tf, start):
    model = tf.Module()
    model.weights = [tf.Variable([start, 2 * start]), tf.Variable([3 * start, 4 * start])]
    return model


def train(tf, model, optimizer, steps, order=1):
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model.weights[0] ** 2 * model.weights[1] + model.weights[1] ** 2)
        variables = model.weights[::order]
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return np.array([x.numpy() for x in model.weights])


def record_values(tf):
    variables = {name: tf.Variable(array) for name, array in arrays().items()}
    tf.train.Checkpoint(all=variables, again=variables["int8"]).write("dtypes")
    narrow = [tf.constant(np.array([0.5, -3], dtype)) for dtype in NARROW.values()]
    narrow.append(tf.bitcast(tf.constant([1, -3], tf.int8), tf.qint8))
    names = [*NARROW, "qint8"]
    tf.raw_ops.SaveV2(
        prefix="narrow", tensor_names=names, shape_and_slices=[""] * 3, tensors=narrow
    )
    policy = tf.train.experimental.MaxShardSizePolicy(700)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(table=tf.Variable(TABLE)).write("shards", options)
    model = line(tf, 1.0)
    tf.saved_model.save(model, "saved_model")
    os.remove("saved_model/fingerprint.pb")
    iterator, generator = iter(tf.data.Dataset.range(9)), tf.random.Generator.from_seed(5)
    tf.train.Checkpoint(iterator=iterator, generator=generator).write("stateful")


def record_names(tf):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("dense/kernel", initializer=[[1.0, 2.0]])
        v1.get_variable("dense/bias", initializer=[3.0, 4.0])
        table = v1.get_variable("table", TABLE.shape, partitioner=v1.fixed_size_partitioner(2))
        session.run(v1.global_variables_initializer())
        session.run(table.assign(tf.constant(TABLE, tf.float32)))
        v1.train.Saver().save(session, "./names", write_meta_graph=False, write_state=False)
        old = {name: tf.Variable(x) for name, x in arrays().items() if name not in NOT_IN_ONE_FILE}
        session.run([x.initializer for x in old.values()])
        saver = v1.train.Saver(old | {"table": table}, write_version=v1.train.SaverDef.V1)
        saver.save(session, "./one_file.ckpt", write_meta_graph=False, write_state=False)


def record_training(tf, libraries):
    later = {}
    for library, optimizers in libraries.items():
        for name, settings in OPTIMIZERS.items():
            model, optimizer = line(tf, 1.0), getattr(optimizers, name)(0.05, **settings)
            train(tf, model, optimizer, 3)
            tf.train.Checkpoint(model=model, optimizer=optimizer).write(f"{library}-{name}")
            later[f"{library}-{name}"] = train(tf, model, optimizer, 3)
    np.savez("later.npz", **later)
    step = tf.Variable(0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=step), "managed", max_to_keep=2)
    for _ in range(3):
        step.assign_add(10)
        manager.save()


if __name__ == "__main__":
    import tensorflow
    import tf_keras

    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.chdir(FOLDER)
    record_values(tensorflow)
    record_names(tensorflow)
    kinds = {"keras2": tf_keras.optimizers, "legacy": tf_keras.optimizers.legacy}
    record_training(tensorflow, {"keras3": tensorflow.keras.optimizers, **kinds})
