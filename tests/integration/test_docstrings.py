"""The examples in docstrings run, with `tf` and `np` imported, and print what they say."""

import ast
import doctest
from pathlib import Path

import numpy as np
import pytest

import tapeflow as tf

PACKAGE = Path(tf.__file__).parent


def examples():
    """Found in the source, because doctest's own search does not take ops for functions."""
    for file in sorted(PACKAGE.rglob("*.py")):
        if ">>>" not in (source := file.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Constant) and ">>> " in str(node.value):
                name = f"{file.relative_to(PACKAGE)}:{node.lineno}"
                yield pytest.param(node.value, str(file), node.lineno, id=name)


@pytest.mark.parametrize(("text", "file", "line"), list(examples()))
def test_an_example_prints_what_it_says(text, file, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(
        text, {"tf": tf, "np": np}, "example", file, line - 1
    )
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.DocTestRunner(optionflags=flags).run(test)
    assert attempted and not failed
