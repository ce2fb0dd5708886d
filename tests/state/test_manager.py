"""CheckpointManager, and resuming a run with its iterator."""

import os
import shutil
import time

import pytest
from state.record_tensorflow import FOLDER

import tapeflow as tf
from tapeflow._src.state.checkpoint import storage


def managed(folder, max_to_keep=2, **options):
    return tf.train.CheckpointManager(
        tf.train.Checkpoint(step=tf.Variable(0)), folder, max_to_keep, **options
    )


def names(folder):
    return sorted(name.removesuffix(".safetensors") for name in os.listdir(folder))


def test_only_the_newest_are_kept_across_restarts_and_moves(tmp_path):
    manager = managed(tmp_path / "a")
    assert (manager.latest_checkpoint, manager.checkpoints) == (None, [])
    for _ in range(3):
        manager.checkpoint.step.assign_add(10)
        manager.save()
    folder = (tmp_path / "a").rename(tmp_path / "b")
    manager = managed(folder)
    assert (
        manager.restore_or_initialize() == tf.train.latest_checkpoint(folder) == f"{folder}/ckpt-3"
    )
    assert int(manager.checkpoint.step) == 30
    assert manager.save() == f"{folder}/ckpt-4"
    assert manager.checkpoints == [f"{folder}/ckpt-3", f"{folder}/ckpt-4"]
    assert names(folder) == ["checkpoint", "ckpt-3", "ckpt-4"]


def test_a_number_that_comes_again_is_the_newest_and_is_not_deleted(tmp_path):
    manager = managed(tmp_path, checkpoint_name="sub/model")
    for number in 7, 8, tf.constant(7), 9:
        manager.save(number)
    assert names(tmp_path / "sub") == ["model-7", "model-9"]
    assert int(manager.checkpoint.save_counter) == 4
    assert tf.train.latest_checkpoint(tmp_path) == f"{tmp_path}/sub/model-9"


def test_it_takes_over_from_a_manager_of_tensorflows(tmp_path):
    folder = shutil.copytree(FOLDER / "managed", tmp_path / "run")
    manager = managed(folder)
    assert manager.checkpoints == [f"{folder}/ckpt-2", f"{folder}/ckpt-3"]
    manager.restore_or_initialize()
    assert int(manager.checkpoint.step) == 30 and manager.save() == f"{folder}/ckpt-4"
    assert names(folder) == ["checkpoint", "ckpt-3.data-00000-of-00001", "ckpt-3.index", "ckpt-4"]


def test_it_deletes_nothing_that_no_manager_saved_in_this_directory(tmp_path):
    plain = tf.train.Checkpoint(step=tf.Variable(0)).save(tmp_path / "run/plain")
    manager = managed(tmp_path / "run", 1)
    assert manager.latest_checkpoint == plain
    manager.save()
    (tmp_path / "copy").mkdir()
    record = f'model_checkpoint_path: "{plain}" all_model_checkpoint_paths: "{plain}"'
    (tmp_path / "copy/checkpoint").write_text(f"{record} all_model_checkpoint_timestamps: 1")
    managed(tmp_path / "copy", 1).save()
    assert names(tmp_path / "run") == ["checkpoint", "ckpt-1", "plain-1"]


def test_one_is_spared_every_few_hours(tmp_path, monkeypatch):
    for hour in range(8):
        monkeypatch.setattr(time, "time", lambda hour=hour: 1e9 + 3600 * hour)
        managed(tmp_path, 1, keep_checkpoint_every_n_hours=2.5).save(hour)
    assert names(tmp_path) == ["checkpoint", "ckpt-3", "ckpt-6", "ckpt-7"]


def test_an_interval_skips_early_saves(tmp_path):
    step, started = tf.Variable(0), []
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(step=step),
        tmp_path,
        None,
        None,
        "c",
        step,
        3,
        lambda: started.append(1),
    )
    assert manager.restore_or_initialize() is None and started == [1]
    for _ in range(8):
        manager.save(step)
        step.assign_add(1)
    assert manager.save(step, check_interval=False) and not manager.save(step, False)
    assert names(tmp_path) == ["c-0", "c-3", "c-6", "c-8", "checkpoint"]


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    manager, replace_file = managed(tmp_path, 1), storage.replace_file
    first = manager.save()

    def full(path, contents):
        if os.path.basename(path) == "checkpoint":
            raise OSError("the disk is full")
        replace_file(path, contents)

    monkeypatch.setattr(storage, "replace_file", full)
    with pytest.raises(OSError, match="full"):
        manager.save()
    assert manager.checkpoints == [first] == [tf.train.latest_checkpoint(tmp_path)]
    assert int(manager.checkpoint.save_counter) == 1


def test_a_damaged_record_is_refused(tmp_path):
    manager = managed(tmp_path)
    manager.save(), manager.save()
    record = tmp_path / "checkpoint"
    record.write_text(record.read_text().replace("ckpt-1", "ckpt-3"))
    with pytest.raises(tf.errors.DataLossError, match="checksum"):
        managed(tmp_path)


@pytest.mark.parametrize("options", [{"max_to_keep": 0}, {"checkpoint_interval": 5}])
def test_bad_settings_are_refused(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        managed(tmp_path, **options)


def test_a_numpy_iterator_is_saved_and_a_dataset_has_nothing_to_save(tmp_path):
    dataset = tf.data.Dataset.range(5)
    checkpoint = tf.train.Checkpoint(dataset=dataset, numbers=dataset.as_numpy_iterator())
    next(checkpoint.numbers)
    path = checkpoint.save(tmp_path / "run")
    assert list(checkpoint.numbers) == [1, 2, 3, 4]
    checkpoint.restore(path).assert_consumed()
    assert list(checkpoint.numbers) == [1, 2, 3, 4]


def test_an_iterator_goes_on_where_it_was_saved(tmp_path):
    def batches():
        noisy = tf.data.Dataset.range(9).shuffle(9).map(lambda x: (x, tf.random.uniform([])))
        return iter(noisy.repeat().batch(4).prefetch(2))

    def read(iterator):
        return [[x.numpy().tolist() for x in next(iterator)] for _ in range(3)]

    first, second = batches(), batches()
    assert read(first) != read(second)
    path = tf.train.Checkpoint(iterator=first).save(tmp_path / "run")
    tf.train.Checkpoint(iterator=second).restore(path).assert_consumed()
    assert read(second) == read(first)
    with pytest.raises(ValueError, match="iterator"):
        tf.train.Checkpoint(iterator=iter(tf.data.Dataset.range(9))).restore(path)
