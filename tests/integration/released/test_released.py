"""The two promises: released programs keep working, and what a release stored opens whole."""

import pickle
import pickletools
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import SAMPLES, observed, public_callables

from tapeflow._src.exports.namespaces import NAMESPACES

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/api.json"))
STORED = {release: pickle.loads((release / "samples.pickle").read_bytes()) for release in RELEASES}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same(found, expected):
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for x, y in zip(found, expected, strict=True):
        if x.dtype.kind in "fc":
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(x, y)


def internal_paths(data):
    """The modules of tapeflow that a pickle names, other than the public namespaces."""
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    modules = {text.partition(":")[0] for text in texts if text.startswith("tapeflow")}
    return modules - set(NAMESPACES)


def test_names_draws_weights_and_checkpoints_hold():
    subprocess.run([sys.executable, HERE / "check.py"], check=True)


@pytest.mark.parametrize(
    ("release", "name"),
    [pytest.param(r, name, id=f"{r.name}-{name}") for r in RELEASES for name in STORED[r][0]],
)
def test_an_old_pickle_behaves_as_it_did(release, name):
    data, expected = STORED[release][0][name]
    loaded = pickle.loads(data)
    assert not internal_paths(pickle.dumps(loaded))
    assert_same(observed(name, loaded), expected)


@each_release
def test_an_old_pickle_of_a_function_or_class_gives_the_public_one(release):
    now, then = public_callables(release), STORED[release][1]
    assert len(then) > 400
    assert [path for path, data in then.items() if pickle.loads(data) is not now[path]] == []


@each_release
def test_an_old_pickle_can_be_the_first_import_and_adds_no_attributes(release):
    code = f"""
import pickle, sys
objects, callables = pickle.loads(open({str(release / "samples.pickle")!r}, "rb").read())
assert "tapeflow" not in sys.modules
pickle.loads(objects["variable"][0])
list(map(pickle.loads, callables.values()))
import tapeflow as tf
old = "backends core derive dispatch graph_mode ops transforms".split()
assert not [name for name in old if hasattr(tf, name)]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_new_pickle_names_public_paths_only_and_opens_whole(name):
    value = SAMPLES[name][0]()
    data = pickle.dumps(value)
    assert not internal_paths(data)
    assert_same(observed(name, pickle.loads(data)), observed(name, value))


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_public_functions_and_classes_pickle_by_a_public_path(namespace):
    module = pkgutil.resolve_name(namespace)
    for value in filter(callable, (getattr(module, name) for name in module.__all__)):
        data = pickle.dumps(value)
        assert not internal_paths(data) and pickle.loads(data) is value


def test_the_scan_sees_internal_paths():
    data, _ = STORED[HERE / "7871f42"][0]["module"]
    assert {"tapeflow.ops.activations", "tapeflow.ops.variables"} <= internal_paths(data)
