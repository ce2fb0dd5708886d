"""Checkpoints that TensorFlow 2.22 wrote. record_tensorflow.py says what is in them."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from state.record_tensorflow import (
    FOLDER,
    NARROW,
    NOT_IN_ONE_FILE,
    OPTIMIZERS,
    TABLE,
    arrays,
    line,
    train,
)

import tapeflow as tf

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def blank(array):
    return tf.Variable(np.full_like(array, b"?" if array.dtype == object else 1))


def copied(name, folder):
    for path in FOLDER.glob(f"{name}.*"):
        shutil.copy(path, folder)
    return folder / name


def test_every_dtype_is_restored():
    variables = {name: blank(array) for name, array in arrays().items()}
    tf.train.Checkpoint(all=variables).restore(FOLDER / "dtypes").assert_consumed()
    for name, array in arrays().items():
        np.testing.assert_array_equal(variables[name].numpy(), array, strict=True)


def test_a_counter_of_64_bits_fits_a_narrower_variable():
    counter = blank(arrays()["int32"])
    tf.train.Checkpoint(all={"int64": counter}).restore(FOLDER / "dtypes").expect_partial()
    np.testing.assert_array_equal(counter.numpy(), arrays()["int32"], strict=True)


def test_a_shared_variable_is_found_by_either_path_and_when_it_is_made_later():
    checkpoint = tf.train.Checkpoint()
    status = checkpoint.restore(FOLDER / "dtypes")
    checkpoint.again = blank(arrays()["int8"])
    np.testing.assert_array_equal(checkpoint.again, arrays()["int8"])
    with pytest.raises(AssertionError, match="all/bool"):
        status.assert_existing_objects_matched().assert_consumed()


def test_a_reader_gives_the_same_for_their_file_and_for_ours(tmp_path):
    variables = {name: tf.Variable(array) for name, array in arrays().items()}
    ours = tf.train.Checkpoint(all=variables, again=variables["int8"]).write(tmp_path / "ours")
    listed = tf.train.list_variables(FOLDER / "dtypes")
    assert listed == [("_CHECKPOINTABLE_OBJECT_GRAPH", []), *tf.train.list_variables(ours)]
    for reader in tf.train.load_checkpoint(FOLDER / "dtypes"), tf.train.load_checkpoint(ours):
        assert reader.get_variable_to_dtype_map()[f"all/bfloat16{VALUE}"] is tf.bfloat16
        assert reader.get_variable_to_shape_map()[f"all/empty{VALUE}"] == [0, 2]
        assert type(reader.get_tensor(f"all/a.Sb..c é{VALUE}")) is np.float32
        reader.get_tensor(f"again{VALUE}")[:] = 0
        np.testing.assert_array_equal(reader.get_tensor(f"again{VALUE}"), arrays()["int8"])
        assert reader.has_tensor(f"again{VALUE}") and not reader.has_tensor("again")
        with pytest.raises(tf.errors.NotFoundError, match="Key again not found"):
            reader.get_tensor("again")
    by_other_path = tf.train.load_variable(ours, f"all/int8{VALUE}")
    np.testing.assert_array_equal(by_other_path, arrays()["int8"])


def test_types_that_no_tensor_has_here_are_read_exactly():
    found = [tf.train.load_variable(FOLDER / "narrow", name) for name in (*NARROW, "qint8")]
    assert [x.tolist() for x in found] == [[0.5, -3], [0.5, -3], [1, -3]]
    assert [x.dtype for x in found] == [np.float32, np.float32, np.int8]


def test_slices_are_joined_across_shards():
    table = blank(TABLE)
    tf.train.Checkpoint(table=table).restore(FOLDER / "shards").assert_consumed()
    np.testing.assert_array_equal(table, TABLE)
    np.testing.assert_array_equal(tf.train.load_variable(FOLDER / "names", "table:0"), TABLE)


@pytest.mark.parametrize("path", ["", "variables/variables", "variables/variables.index"])
def test_a_saved_models_variables_are_restored(path):
    model = line(tf, 0.0)
    tf.train.Checkpoint(model).restore(FOLDER / "saved_model" / path).assert_consumed()
    assert np.array(model.weights).tolist() == [[1, 2], [3, 4]]
    assert (f"weights/0{VALUE}", [2]) in tf.train.list_variables(FOLDER / "saved_model" / path)


def test_a_file_without_objects_is_matched_by_names_now_and_later():
    model = tf.Module()
    model.parts = {"layers": []}
    with tf.name_scope("dense"):
        model.w = tf.Variable([[0.0, 0.0]], name="kernel")
        status = tf.train.Checkpoint(model=model).restore(FOLDER / "names")
        assert model.w.numpy().tolist() == [[1, 2]]
        model.parts["layers"].append(tf.Variable([0.0, 0.0], name="bias"))
    assert model.parts["layers"][0].numpy().tolist() == [3, 4]
    with pytest.raises(AssertionError, match="table"):
        status.assert_existing_objects_matched().assert_consumed()
    model.table = tf.Variable(tf.zeros(TABLE.shape), name="table")
    np.testing.assert_array_equal(model.table, TABLE)
    status.assert_consumed()


def test_the_oldest_format_is_read_too(tmp_path):
    path = shutil.copy(FOLDER / "one_file.ckpt", tmp_path)
    reader = tf.train.load_checkpoint(path)
    for name in arrays().keys() - NOT_IN_ONE_FILE:
        np.testing.assert_array_equal(reader.get_tensor(name), arrays()[name], strict=True)
    table = tf.Variable(tf.zeros(TABLE.shape), name="table")
    tf.train.Checkpoint(x=table).restore(path).assert_existing_objects_matched()
    np.testing.assert_array_equal(table, TABLE)
    os.truncate(path, 1000)
    with pytest.raises(tf.errors.DataLossError, match="cut off"):
        tf.train.load_checkpoint(path)


def test_names_that_do_not_fit_change_nothing():
    bias, twin = (tf.Variable([0.0, 0.0], name="dense/bias") for _ in range(2))
    for other in twin, tf.Variable(0.0, name="table"):
        with pytest.raises(ValueError, match="several are called|for 'table'"):
            tf.train.Checkpoint(a=bias, b=other).restore(FOLDER / "names")
        assert not bias.numpy().any()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("library", ["keras3", "keras2", "legacy"])
def test_training_goes_on_from_the_slots_of_their_optimizers(library, name):
    model, optimizer = line(tf, 0.0), getattr(tf.optimizers, name)(9.0, **OPTIMIZERS[name])
    status = tf.train.Checkpoint(model=model, optimizer=optimizer).read(
        FOLDER / f"{library}-{name}"
    )
    is_guess = library == "keras2"  # Its optimizers do not say which variable a slot is for.
    with pytest.warns(RuntimeWarning, match="order") if is_guess else contextlib.nullcontext():
        found = train(tf, model, optimizer, 3, order=1 if is_guess else -1)
    np.testing.assert_allclose(found, np.load(FOLDER / "later.npz")[f"{library}-{name}"], 1e-5)
    status.assert_existing_objects_matched()
    if library != "legacy":  # That saves its settings too, which are no variables here.
        status.assert_consumed()


def test_a_generator_is_restored_and_an_iterator_says_that_it_is_not():
    iterator, generator = iter(tf.data.Dataset.range(9)), tf.random.Generator.from_seed(0)
    with pytest.warns(RuntimeWarning, match="'iterator' is not restored"):
        status = tf.train.Checkpoint(iterator=iterator, generator=generator).read(
            FOLDER / "stateful"
        )
    assert generator.state.numpy().tolist() == [5, 0, 0]
    with pytest.raises(AssertionError, match="iterator"):
        status.assert_consumed()
    with pytest.raises(tf.errors.UnimplementedError, match="TensorFlow's own"):
        tf.train.load_variable(FOLDER / "stateful", "iterator/.ATTRIBUTES/ITERATOR_STATE")


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_a_cut_or_flipped_byte_is_found_and_changes_nothing(suffix, tmp_path):
    prefix = copied("keras3-SGD", tmp_path)
    file, model = prefix.with_suffix(suffix), line(tf, 0.0)
    whole = file.read_bytes()
    damaged = [whole[:size] for size in range(0, len(whole), 23)]
    padding = range(len(whole) - 44, len(whole) - 8) if suffix == ".index" else ()  # The footer's.
    for at in set(range(0, len(whole), 3)).difference(padding):
        damaged.append(whole[:at] + bytes([whole[at] ^ (1 << at % 8)]) + whole[at + 1 :])
    for contents in damaged:
        file.write_bytes(contents)
        with pytest.raises(tf.errors.DataLossError, match=file.name):
            tf.train.Checkpoint(model=model).restore(prefix)
    assert not np.any(model.weights)


def test_a_missing_or_cut_shard_raises_what_it_does_in_tensorflow(tmp_path):
    prefix, shard = copied("shards", tmp_path), tmp_path / "shards.data-00001-of-00003"
    shard.write_bytes(b"")
    with pytest.raises(IndexError, match="cut off"):
        tf.train.load_variable(prefix, f"table{VALUE}")
    shard.unlink()
    with pytest.raises(tf.errors.NotFoundError, match=shard.name):
        tf.train.Checkpoint(table=blank(TABLE)).restore(prefix)


def test_a_path_that_holds_no_checkpoint_says_so(tmp_path):
    with pytest.raises(ValueError, match="names no checkpoint"):
        tf.train.load_checkpoint(tmp_path)
    with pytest.raises(tf.errors.NotFoundError, match="no file"):
        tf.train.load_checkpoint(tmp_path / "ckpt-1")
    with pytest.raises(tf.errors.NotFoundError, match="use latest_checkpoint"):
        tf.train.Checkpoint().restore(FOLDER / "managed")


@pytest.mark.parametrize("stored", ["/gone/run/ckpt-3", "C:\\\\run\\\\ckpt-3", "./ckpt-3"])
def test_the_latest_checkpoint_is_found_in_a_directory_that_has_moved(stored, tmp_path):
    folder = shutil.copytree(FOLDER / "managed", tmp_path / "run")
    (folder / "checkpoint").write_bytes(f'model_checkpoint_path: "{stored}"\r\n'.encode())
    assert tf.train.load_variable(folder, f"step{VALUE}") == 30
    for text in "", 'model_checkpoint_path: "ckpt', "\0\0":
        (folder / "checkpoint").write_text(text)
        with pytest.raises(tf.errors.DataLossError, match="does not name"):
            tf.train.latest_checkpoint(folder)
