"""Every public callable's docstring answers `help()`: its parameters, its result, and examples."""

import enum
import functools
import importlib
import inspect
import re

import pytest

import tapeflow as tf
from tapeflow._src.exports.namespaces import NAMESPACES

RETURNS_NOTHING = (None, "None", "NoReturn")


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "tapeflow"


def members(cls):
    """The public methods and properties that tapeflow's own classes give `cls`."""
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(names - set(getattr(cls, "_fields", ()))):
        value = getattr(cls, name, None)
        readable = isinstance(value, property | functools.cached_property)
        if not name.startswith("_") and (readable or inspect.isroutine(value)):
            yield name, value


def documented(namespace):
    """The public callables of a namespace, with the members of its classes."""
    module = importlib.import_module(namespace)
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield name, value
            if inspect.isclass(value):
                yield from ((f"{name}.{key}", member) for key, member in members(value))


def section(text, title):
    match = re.search(rf"^(?:{title}):\n((?:(?: .*)?\n)*)", text + "\n", re.MULTILINE)
    return match[1] if match else ""


def described_parameters(text):
    heads = re.findall(r"^ +([\w*, ]+?)(?: \(.*?\))?:\s+\S", section(text, "Args|Attributes"), re.M)
    return {name.strip(" *") for head in heads for name in head.split(",")}


def gaps(value):
    """What the docstring of `value` fails to say."""
    text = inspect.getdoc(value)
    if not text:
        return ["everything"]
    if not callable(value) or isinstance(value, enum.EnumType):
        return []
    try:
        signature = inspect.signature(value)
    except ValueError:  # A native class that is not made by calling it.
        return []
    if inspect.isclass(value) and issubclass(value, tf.errors.OpError):
        text = inspect.getdoc(tf.errors.OpError)  # They all have its constructor.
    wanted = [name for name in signature.parameters if name != "self"]
    missing = [name for name in wanted if name not in described_parameters(text)]
    returns = not inspect.isclass(value) and signature.return_annotation not in RETURNS_NOTHING
    # Without parameters, a summary that starts with "Returns" has said it all.
    said = section(text, "Returns|Yields") or (not wanted and text.startswith("Returns"))
    return [*missing, "Returns"] if returns and not said else missing


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_docstrings_describe_each_parameter_and_the_result(namespace):
    found = {name: gaps(value) for name, value in documented(namespace)}
    assert {name: missing for name, missing in found.items() if missing} == {}


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_a_namespace_with_callables_has_examples(namespace):
    texts = [inspect.getdoc(value) or "" for _, value in documented(namespace)]
    assert not texts or any(">>> " in section(text, "Examples") for text in texts)


def test_gaps_are_found():
    def scale(x, factor) -> float:
        """Scales by factor: a number.

        Args:
            x: A number.
        """

    assert gaps(scale) == ["factor", "Returns"]
