import contextlib
import copy
import functools
import json
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tapeflow as tf
from tapeflow._src.state.checkpoint import storage

Checkpoint = tf.train.Checkpoint
FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint-v1"


class Lazy(tf.Module):
    """Makes its variables in its first call, in an attribute, a list and a dict."""

    def __init__(self, start):
        super().__init__()
        self.start, self.scale, self.shifts, self.named = start, None, [], {}

    def __call__(self, x):
        if self.scale is None:
            self.scale = tf.Variable(self.start)
            for i in range(2):
                self.shifts.append(tf.Variable(self.start + i))
            self.named["a/b"] = [tf.Variable(self.start * 10)]
        return x * self.scale + self.shifts[0] * self.shifts[1] + self.named["a/b"][0]


def built(start):
    model = Lazy(start)
    model(0.0)
    return model


def all_dtypes():
    return {
        "half": tf.constant([1.5], tf.bfloat16),
        "complex": tf.constant(np.array([[1 + 2j]])),
        "text": tf.constant([b"\xff\x00", b""]),
        "flag": tf.constant(True),
        "nothing": tf.zeros([0, 2], tf.uint8),
    }


def assert_restores_the_fixture(path):
    values = all_dtypes()
    blank = {name: tf.Variable(tf.zeros_like(value)) for name, value in values.items()}
    model = built(0.0)
    Checkpoint(model=model, others=blank).restore(path).assert_consumed()
    assert float(model(1.0)) == 28
    for name, value in values.items():
        np.testing.assert_array_equal(blank[name].numpy(), value.numpy())


def test_modules_nests_and_every_dtype_come_back(tmp_path):
    others = {name: tf.Variable(value) for name, value in all_dtypes().items()}
    assert_restores_the_fixture(Checkpoint(model=built(2.0), others=others).save(tmp_path / "a"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_still_loads(version):
    assert_restores_the_fixture(FIXTURE.with_name(f"checkpoint-v{version}"))


@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "compiled"])
def test_variables_that_are_made_later_get_their_values(tmp_path, run):
    path, model = Checkpoint(built(2.0)).write(tmp_path / "a"), Lazy(0.0)
    status = Checkpoint(model).read(path).assert_existing_objects_matched()
    with pytest.raises(AssertionError, match="shifts/1"):
        status.assert_consumed()
    assert float(run(model)(tf.constant(1.0))) == 28
    status.assert_consumed()
    assert len(model.variables) == 4
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert float(clone(1.0)) == 28


def test_a_later_restoration_replaces_one_that_still_waits(tmp_path):
    checkpoint = Checkpoint()
    for start in (3.0, 2.0):
        checkpoint.restore(Checkpoint(model=built(start)).save(tmp_path / str(start)))
    checkpoint.model = Lazy(0.0)
    assert float(checkpoint.model(1.0)) == 28


def test_a_shared_variable_is_found_by_either_way(tmp_path):
    shared, fresh = tf.Variable(5), tf.Variable(0)
    path = Checkpoint(first=shared, second=[shared]).write(tmp_path / "a")
    Checkpoint(second=[fresh]).read(path).assert_consumed()
    assert int(fresh) == 5


def test_saves_are_numbered_across_runs(tmp_path):
    assert tf.train.latest_checkpoint(tmp_path) is None
    for run in range(1, 4):
        checkpoint = Checkpoint(step=tf.Variable(0))
        checkpoint.restore(tf.train.latest_checkpoint(tmp_path))
        assert int(checkpoint.step.assign_add(1)) == run
        assert checkpoint.save(tmp_path / "a") == str(tmp_path / f"a-{run}")


def test_the_status_names_what_was_missed(tmp_path):
    path = Checkpoint(old=tf.Variable(1)).save(tmp_path / "a")
    status = Checkpoint(new=tf.Variable(0)).restore(path).expect_partial()
    with pytest.raises(AssertionError, match="new"):
        status.assert_existing_objects_matched()
    with pytest.raises(AssertionError, match="no variable"):
        status.assert_nontrivial_match()


@pytest.mark.parametrize("misfit", [[0.0, 0.0], 0])
def test_a_misfit_leaves_every_variable_as_it_was(tmp_path, misfit):
    path = Checkpoint(a=tf.Variable(1.0), b=tf.Variable(2.0)).write(tmp_path / "a")
    a = tf.Variable(0.0)
    with pytest.raises(ValueError, match=r"float32\[\] for 'b'"):
        Checkpoint(a=a, b=tf.Variable(misfit)).read(path)
    assert float(a) == 0


@pytest.mark.parametrize(
    ("damage", "error", "text"),
    [
        (lambda data: data[:-1], tf.errors.DataLossError, "cut off in 'w'"),
        (lambda data: data[:-1] + b"\1", tf.errors.DataLossError, "'w' does not match"),
        (lambda data: data[:5], tf.errors.DataLossError, "damaged"),
        (lambda data: pickle.dumps(print), tf.errors.DataLossError, "damaged"),
        (
            lambda data: data.replace(b'n":"2"', b'n":"3"'),
            tf.errors.UnimplementedError,
            "version 3",
        ),
        (lambda data: safetensors.numpy.save({}), tf.errors.DataLossError, "not a checkpoint"),
    ],
)
def test_a_bad_file_changes_nothing(tmp_path, damage, error, text):
    file = Path(Checkpoint(w=tf.Variable([1.0, 2.0])).write(tmp_path / "a") + ".safetensors")
    file.write_bytes(damage(file.read_bytes()))
    w = tf.Variable([0.0, 0.0])
    with pytest.raises(error, match=text):
        Checkpoint(w=w).read(file)
    assert not w.numpy().any()


def flips(file, bits):
    """Gives the file each version of itself in which one of some bits of one byte is flipped."""
    whole = file.read_bytes()
    with file.open("r+b", buffering=0) as open_file:
        for at, byte in enumerate(whole):
            for value in [*(byte ^ (1 << bit) for bit in bits), byte]:
                open_file.seek(at)
                open_file.write(bytes([value]))
                yield f"byte {at} as {value}"


def assert_no_flip_loads_other_values(file, load, variables, bits=range(8)):
    def values():
        return [x.numpy().tobytes() if x.dtype != tf.string else list(x.numpy()) for x in variables]

    blanks, blank = [x.read_value() for x in variables], values()
    load()
    expected = values()
    assert expected != blank
    for flip in flips(file, bits):
        for variable, value in zip(variables, blanks, strict=True):
            variable.assign(value)
        try:
            load()
        except (tf.errors.DataLossError, tf.errors.UnimplementedError):
            assert values() == blank, flip
        else:
            assert values() == expected, flip


@pytest.mark.parametrize("kind", ["checkpoint", "weights"])
def test_no_flipped_bit_loads_other_values(tmp_path, kind):
    module, file = tf.Module(), tmp_path / "a.safetensors"
    module.pair = [tf.Variable(1.0), tf.Variable(2.0)]
    if kind == "weights":
        tf.models.save_weights(module, file)
        load = functools.partial(tf.models.load_weights, module, file)
    else:
        Checkpoint(a=module.pair, shared=module.pair[::-1]).write(tmp_path / "a")
        load = functools.partial(Checkpoint(shared=module.pair[::-1]).read, file)
    for variable in module.pair:
        variable.assign(0.0)
    assert_no_flip_loads_other_values(file, load, module.pair)


def test_no_flipped_bit_of_version_1_loads_other_values(tmp_path):
    file = Path(shutil.copy(f"{FIXTURE}.safetensors", tmp_path))
    others = {name: tf.Variable(tf.zeros_like(value)) for name, value in all_dtypes().items()}
    model = built(0.0)
    load = functools.partial(Checkpoint(model=model, others=others).read, file)
    assert_no_flip_loads_other_values(file, load, [*model.variables, *others.values()], [0])


def test_no_flipped_bit_names_another_checkpoint_as_the_latest(tmp_path):
    checkpoint = Checkpoint(step=tf.Variable(0))
    paths = [checkpoint.save(tmp_path / "a") for _ in range(3)]
    for _ in flips(tmp_path / "checkpoint", range(8)):
        with contextlib.suppress(tf.errors.DataLossError):
            assert tf.train.latest_checkpoint(tmp_path) == paths[-1]
    (tmp_path / "checkpoint").write_text('{"latest": "a-2"}')  # As version 1 wrote it.
    assert tf.train.latest_checkpoint(tmp_path) == paths[1]


def test_the_name_that_the_format_reserves_is_refused(tmp_path):
    with pytest.raises(ValueError, match="reserves"):
        Checkpoint(**{"__metadata__": tf.Variable(1.0)}).write(tmp_path / "a")
    assert not list(tmp_path.iterdir())


def foreign_file(path, dtype, shape, data):
    header = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    return path


def test_narrow_floats_load_or_are_called_unsupported(tmp_path):
    module, path = tf.Module(), tmp_path / "a"
    module.a = tf.Variable([0.0, 0.0])
    for dtype, expected in (("F8_E4M3", [1.5, -2]), ("F8_E5M2", [1, -2])):
        tf.models.load_weights(module, foreign_file(path, dtype, [2], b"\x3c\xc0"))
        assert module.a.numpy().tolist() == expected
    with pytest.raises(tf.errors.UnimplementedError, match="F4"):
        tf.models.load_weights(module, foreign_file(path, "F4", [2], b"\0"))


def test_bad_arguments(tmp_path):
    with pytest.raises(tf.errors.NotFoundError, match="absent"):
        Checkpoint().restore(tmp_path / "absent")
    with pytest.raises(ValueError, match="'step'"):
        Checkpoint(step=3)
    checkpoint = Checkpoint(table={1.5: tf.Variable(1)})
    with pytest.raises(ValueError, match="table/1.5"):
        checkpoint.save(tmp_path / "a")
    assert int(checkpoint.save_counter) == 0
    with pytest.raises(NotImplementedError, match="eagerly"):
        tf.function(lambda: Checkpoint().write(tmp_path / "a"))()


KILLED_SAVE = """
import resource, signal, sys, tapeflow as tf
checkpoint = tf.train.Checkpoint(w=tf.Variable(tf.ones([100_000])))
checkpoint.save(sys.argv[1])
checkpoint.w.assign(checkpoint.w + 1)
checkpoint.save_counter.assign(0)
# The system kills this process once a file grows past the limit: in the middle of the save.
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
checkpoint.save(sys.argv[1])
"""


def test_a_kill_during_a_save_leaves_the_file_before(tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path / "a"], check=False)
    assert process.returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in tmp_path.glob(".*.partial")] == [200_000]
    w = tf.Variable(tf.zeros([100_000]))
    Checkpoint(w=w).restore(tf.train.latest_checkpoint(tmp_path)).assert_consumed()
    assert (w.numpy() == 1).all()


def test_files_are_plain_safetensors_both_ways(tmp_path):
    safetensors.numpy.save_file({"x": np.arange(3)}, tmp_path / "theirs")
    assert storage.read(tmp_path / "theirs")[0]["x"].tolist() == [0, 1, 2]
    assert safetensors.numpy.load_file(f"{FIXTURE}.safetensors")["model/shifts/1"] == 3


def test_a_generator_goes_on_where_it_was_saved(tmp_path):
    saved, fresh = tf.random.Generator.from_seed(1), tf.random.Generator.from_seed(2)
    saved.normal([3])
    Checkpoint(random=fresh).read(Checkpoint(random=saved).write(tmp_path / "a")).assert_consumed()
    np.testing.assert_array_equal(fresh.normal([3]), saved.normal([3]))


def test_training_goes_on_as_if_it_had_not_stopped(tmp_path):
    def start():
        return Checkpoint(model=Lazy(1.0), optimizer=tf.optimizers.Adam(0.1))

    def train(run):
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = run.model(2.0) ** 2
            variables = run.model.trainable_variables
            run.optimizer.apply_gradients(
                zip(tape.gradient(loss, variables), variables, strict=True)
            )
        return [float(v) for v in variables]

    first, second = start(), start()
    train(first)
    status = second.restore(first.save(tmp_path / "a"))
    assert train(second) == train(first)
    status.assert_consumed()
