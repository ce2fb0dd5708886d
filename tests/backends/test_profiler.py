import json

import pytest

import tapeflow as tf


def model(x):
    return tf.tanh(x @ x)


def test_a_profile_names_each_kernel_and_the_line_that_made_it(tmp_path):
    f, x = tf.function(model), tf.ones([40, 40])
    f(x)
    with tf.profiler.Profile() as profile:
        for _ in range(3):
            f(x)
    f(x)
    rows = {row.kernel.name.split()[0]: row for row in profile.rows()}
    assert {name: row.calls for name, row in rows.items()} == {"contract": 3, "tanh": 3}
    assert rows["contract"].kernel.flops == 2 * 40**3
    assert rows["tanh"].kernel.bytes == 2 * 40 * 40 * 4
    assert f"tanh at {__file__}:{model.__code__.co_firstlineno + 1}" in profile.table()

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == 6 and all(event["ph"] == "X" and event["dur"] > 0 for event in events)


def test_profiles_do_not_nest():
    with tf.profiler.Profile(), pytest.raises(RuntimeError, match="already"):
        tf.profiler.Profile().__enter__()
