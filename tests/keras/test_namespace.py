"""`tf.keras` starts Keras on our back end, or says why it cannot."""

import os
import subprocess
import sys

import pytest

import tapeflow as tf


def failure(code, **variables):
    command = [sys.executable, "-c", f"import sys, types, tapeflow as tf\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    return done.stderr.splitlines()[-1] if done.returncode else None


def test_every_form_of_import_gives_keras_own_modules():
    code = """
assert "keras" not in sys.modules and "keras" not in dir(tf)
from tapeflow.keras.layers import Dense
import tapeflow.keras.applications.mobilenet_v2 as mobilenet
from tapeflow.losses import Huber
import keras
assert keras.backend.backend() == "tapeflow" and "tensorflow" not in sys.modules
assert Dense is keras.layers.Dense and Huber is tf.keras.losses.Huber
assert mobilenet is keras.applications.mobilenet_v2
assert all(m.__name__.startswith("keras") for n, m in sys.modules.items() if "tapeflow.keras" in n)
"""
    assert failure(code, KERAS_BACKEND="tensorflow") is None


def test_the_short_names_are_those_of_tensorflow():
    assert tf.losses is tf.keras.losses and tf.metrics is tf.keras.metrics
    assert tf.initializers is tf.keras.initializers
    assert tf.losses.MSE is tf.losses.mse and tf.keras.preprocessing.sequence.pad_sequences


def test_keras_on_another_back_end_is_named():
    code = """
backend = types.SimpleNamespace(backend=lambda: "jax")
sys.modules["keras"] = types.SimpleNamespace(backend=backend)
tf.losses
"""
    assert "already imported on its jax back end" in failure(code)


@pytest.mark.parametrize("answer", ["raise metadata.PackageNotFoundError", "return '3.9.2'"])
def test_a_missing_or_old_keras_says_what_to_install(answer):
    code = f"""
from importlib import metadata
def version(name): {answer}
metadata.version = version
tf.keras
"""
    assert "pip install 'tapeflow[keras]'" in failure(code)
