"""Elements, specs, cardinalities and errors, against those that TensorFlow 2.22 gave."""

import json

import pytest
from data import pipelines

import tapeflow as tf

EXPECTED = json.loads(pipelines.RECORDED.read_text())
DATASETS = pipelines.datasets(tf)


@pytest.mark.parametrize("name", DATASETS)
def test_a_pipeline_gives_what_it_does_in_tensorflow(name):
    assert pipelines.outcome(tf, DATASETS[name]) == EXPECTED[name]


@pytest.mark.parametrize("name", [name for name in DATASETS if "error" not in str(EXPECTED[name])])
def test_a_pipeline_may_be_built_in_a_function(name):
    assert pipelines.outcome(tf, tf.function(DATASETS[name], autograph=False)) == EXPECTED[name]
