"""Guard pages, a slice of the fuzzer, and refusals past the limits."""

import signal

import numpy as np
import pytest
from support.scripts import check_script, run_script

import tapeflow as tf
from fuzz.run import fuzz


@pytest.mark.parametrize(("side", "offset"), [("after", 12), ("before", -1)])
def test_one_byte_beyond_a_buffer_hits_its_guard(tmp_path, side, offset):
    script = f"""
    import ctypes
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    x = tf.constant([1, 2, 3]) + 1
    address = np.frombuffer(x, np.int32).ctypes.data
    print(ctypes.string_at(address, 12) == np.int32([2, 3, 4]).tobytes(), flush=True)
    ctypes.memmove(ctypes.create_string_buffer(1), address + {offset}, 1)
    """
    job = run_script(tmp_path, script, TAPEFLOW_GUARD=side)
    assert job.stdout == "True\n" and -job.returncode in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.parametrize(("kind", "trials"), [("programs", 30), ("arguments", 400)])
def test_the_fuzzer_finds_nothing(kind, trials, capsys):
    assert fuzz(kind, 0, trials, seconds=600) == 0
    assert f"in {trials} trials" in capsys.readouterr().out, "the time ran out first"


def test_a_tiled_program_runs_between_guards():
    assert fuzz("programs", 166958439, 1, seconds=600) == 0


def test_more_axes_than_numpys_iterators_take():
    x = np.arange(1, 5).reshape([1] * 40 + [2, 2])
    diagonal = tf.function(
        lambda x: tf.einsum("...ii->...i", x), [tf.TensorSpec([None] * 42, tf.int64)]
    )
    assert diagonal(x).numpy().ravel().tolist() == [1, 4]
    assert tf.complex(1.0 * x, 2.0 * x).numpy().ravel().tolist() == [1 + 2j, 2 + 4j, 3 + 6j, 4 + 8j]


def test_what_is_past_a_limit_is_refused(tmp_path):
    script = """
    import pytest
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    deep = 1.0
    for _ in range(100_000):
        deep = [deep]
    exhausted = tf.errors.ResourceExhaustedError
    for error, words, call in [
        (ValueError, "64 axes", lambda: tf.reshape(1.0, [1] * 65)),
        (exhausted, "2\\\\^60", lambda: tf.ones([2**31, 2**31])),
        (exhausted, "cannot allocate", lambda: tf.ones([2**40])),
        (exhausted, "cannot allocate", lambda: tf.ones([2**31])),
        (ValueError, "up to 1048576", lambda: tf.split(tf.ones([0]), 2**31)),
        (ValueError, "up to 1048576", lambda: tf.unstack(tf.ones([2**31, 0]))),
        (ValueError, "up to 1048576", lambda: tf.dynamic_partition([1], [0], 2**24)),
        (ValueError, "cannot convert", lambda: tf.constant(deep)),
        ((RecursionError, ValueError), None, lambda: tf.function(lambda x: x)(deep)),
    ]:
        with pytest.raises(error, match=words):
            call()
        assert int(tf.reduce_sum([1, 2])) == 3
    """
    check_script(tmp_path, script)
