"""The public names: all that are promised exist, tools can see them, and ops are tested."""

import importlib
import inspect
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import op_table

import tapeflow as tf
from tapeflow._src.exports import namespaces, table

ROOT = Path(__file__).parents[2]
MODULES = [importlib.import_module(namespace) for namespace in namespaces.NAMESPACES]
PUBLIC = {
    f"{module.__name__}.{name}".removeprefix("tapeflow."): getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}

OP_NAMESPACES = {
    "",
    "image",
    "io",
    "nn.experimental",
    "bitwise",
    "dtypes",
    "linalg",
    "math",
    "nn",
    "ragged",
    "random",
    "signal",
    "sparse",
}
# The other functions there take functions, have effects, or give no tensor.
NOT_OPS = """
    case cond foldl foldr map_fn scan switch_case vectorized_map while_loop
    custom_gradient function grad_pass_through gradients hessians recompute_grad
    Assert control_dependencies group no_op numpy_function print py_function random.set_seed
    as_dtype broadcast_static_shape convert_to_tensor get_static_value is_tensor
    register_tensor_conversion_function random.get_global_generator random.set_global_generator
    assert_equal assert_greater assert_less assert_rank get_logger timestamp
    signal.inverse_stft_window_fn linalg.matrix_function
    io.read_file io.write_file
    sparse.from_scipy sparse.to_scipy type_spec_from_value
    device executing_eagerly init_scope inside_function
"""


def test_every_public_op_is_in_the_table():
    names = [entry.name for entry in op_table.load()] + NOT_OPS.split()
    covered = {id(op_table.resolve(tf, name)) for name in names}
    functions = {name: x for name, x in PUBLIC.items() if callable(x) and not isinstance(x, type)}
    missing = [
        name
        for name, x in functions.items()
        if name.rpartition(".")[0] in OP_NAMESPACES and id(x) not in covered
    ]
    assert missing == []


def test_the_table_has_each_op_once_and_its_aliases_are_the_same_function():
    entries = op_table.load()
    assert len({entry.name for entry in entries}) == len(entries)
    assert [a for e in entries for a in e.aliases if PUBLIC[a] is not PUBLIC[e.name]] == []


def test_every_promised_name_exists():
    classes = {name: x for name, x in PUBLIC.items() if inspect.isclass(x)}
    members = {f"{name}.{member}" for name, cls in classes.items() for member in dir(cls)}
    assert set(op_table.listed_names()) - PUBLIC.keys() - members == set()


def test_the_stubs_are_current():
    stubs = runpy.run_path(str(ROOT / "tools/stubs.py"))
    stale = [n for n in table.EXPORTS if stubs["stub_path"](n).read_text() != stubs["stub_text"](n)]
    assert not stale, "run `make stubs`"


def test_a_type_checker_sees_every_public_name_and_no_other(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import tapeflow as tf", *(f"_ = id(tf.{name})" for name in PUBLIC), "tf.nn.relu7"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line for line in report.splitlines() if "user.py" in line and "error:" in line]
    assert len(errors) == 1 and 'no attribute "relu7"' in errors[0], report


def test_dir_lists_the_public_names_and_namespaces_only():
    assert dir(tf) == sorted({path.split(".")[0] for path in PUBLIC})
    assert dir(tf.nn) == tf.nn.__all__


def test_each_module_at_the_top_is_a_namespace():
    modules = {module.name for module in pkgutil.iter_modules(tf.__path__)}
    keras = (namespace.removeprefix("tapeflow.") for namespace in table.KERAS_MODULES)
    assert modules == {"_src", *namespaces.children("tapeflow"), *keras}


def test_no_stage_is_an_attribute():
    for module in pkgutil.iter_modules(tf._src.__path__):
        stage = importlib.import_module(f"tapeflow._src.{module.name}")
        assert getattr(tf, module.name, None) is not stage
    assert "_src" not in tf.__all__ and tf.Graph.__name__ == "Graph"


@pytest.mark.parametrize("namespace", table.PICKLED)
def test_what_pickles_hold_has_a_public_path(namespace):
    for export in namespaces.exports(namespace, table.PICKLED):
        value = getattr(importlib.import_module(namespace), export.name)
        assert (value.__module__, value.__qualname__) == (namespace, export.name)


@pytest.mark.parametrize("name", ["queue", "sets", "linalg.LinearOperator", "nn.nce_loss"])
def test_a_name_that_is_left_out_points_to_the_manual(name):
    with pytest.raises(AttributeError, match="leaves out.*docs/differences.md"):
        op_table.resolve(tf, name)
