"""The public names: all that are promised exist, are documented, and are tested if they are ops."""

import importlib.util
import inspect
from pathlib import Path

import pytest
from support import op_table

import tapeflow as tf

_spec = importlib.util.spec_from_file_location("_", Path(__file__).parents[2] / "docs/reference.py")
reference = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(reference)

PUBLIC = {
    f"{space}.{name}".removeprefix("tf."): value
    for space, module in reference.namespaces().items()
    for name, value in reference.members(module).items()
}


OP_NAMESPACES = {"", "bitwise", "dtypes", "linalg", "math", "nn", "random", "signal"}
# The other functions there take functions, have effects, or give no tensor.
NOT_OPS = """
    case cond foldl foldr map_fn scan switch_case vectorized_map while_loop
    custom_gradient function grad_pass_through gradients hessians recompute_grad
    Assert control_dependencies group no_op numpy_function print py_function random.set_seed
    as_dtype broadcast_static_shape convert_to_tensor get_static_value is_tensor
    device executing_eagerly init_scope inside_function
"""


def test_every_public_op_is_in_the_table():
    names = [entry.name for entry in op_table.load()] + NOT_OPS.split()
    covered = {id(PUBLIC[name]) for name in names}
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
    assert [name for name in op_table.listed_names() if name not in PUBLIC] == []


def test_everything_public_has_a_docstring():
    assert [name for name, x in PUBLIC.items() if callable(x) and not inspect.getdoc(x)] == []


def test_the_reference_shows_signatures_methods_and_examples():
    pages = dict(reference.pages())
    assert (
        "tf.linalg.solve(matrix, rhs, adjoint=False, name=None)" in pages["reference/tf.linalg.md"]
    )
    assert "```pycon\n>>> tf.linalg.solve(" in pages["reference/tf.linalg.md"]
    assert "Checkpoint.save(file_prefix, options=None)" in pages["reference/tf.train.md"]


@pytest.mark.parametrize(
    "name", ["data", "keras", "sparse", "linalg.LinearOperator", "nn.ctc_loss"]
)
def test_a_name_that_is_left_out_points_to_the_manual(name):
    with pytest.raises(AttributeError, match="leaves out.*docs/differences.md"):
        op_table.resolve(tf, name)
