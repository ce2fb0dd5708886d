"""A griffe extension that describes the public names from the live objects.

Griffe reads source, where an op that a factory makes is only an assignment, and a native class has
no methods. So the reference shows what `help()` shows.
"""

import ast
import enum
import functools
import importlib
import inspect
import textwrap

import griffe

from tapeflow._src.exports.namespaces import NAMESPACES


def _docstring(value):
    text = inspect.getdoc(value)
    return griffe.Docstring(text) if text else None


def _written_annotations(function):
    """Annotations as the source spells them, since at run time an alias has lost its name."""
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError, TypeError):
        return {}
    if not isinstance(node, ast.FunctionDef):
        return {}
    found = {arg.arg: arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
    found["return"] = node.returns
    return {name: ast.unparse(each).replace("'", "") for name, each in found.items() if each}


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    if isinstance(parameter.default, enum.Enum):
        return str(parameter.default)
    return getattr(parameter.default, "__name__", repr(parameter.default))


def _function(name, value):
    function = griffe.Function(name, docstring=_docstring(value))
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # Native code may give no signature.
        return function
    annotations = _written_annotations(value)
    function.returns = annotations.get("return")
    for each in parameters:
        kind = griffe.ParameterKind[each.kind.name.lower()]
        details = {"annotation": annotations.get(each.name), "default": _default(each)}
        function.parameters.add(griffe.Parameter(each.name, kind=kind, **details))
    return function


def _class(name, cls):
    described = griffe.Class(name, docstring=_docstring(cls))
    constructor = cls.__init__ if inspect.isfunction(cls.__init__) else cls.__new__
    if inspect.isfunction(constructor):
        described.set_member("__init__", _function("__init__", constructor))
        described["__init__"].docstring = None  # The class's own docstring has the arguments.
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tapeflow")]
    for key in sorted({key for base in ours for key in vars(base) if not key.startswith("_")}):
        member = getattr(cls, key, None)
        if isinstance(member, property | functools.cached_property):
            described.set_member(key, griffe.Attribute(key, docstring=_docstring(member)))
        elif inspect.isroutine(member):
            described.set_member(key, _function(key, member))
        elif isinstance(member, enum.Enum | str):
            described.set_member(key, griffe.Attribute(key, value=repr(member)))
    return described


def _describe(name, value):
    if inspect.isclass(value):
        return _class(name, value)
    return _function(name, value) if callable(value) else griffe.Attribute(name, value=repr(value))


class LiveObjects(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        for namespace in NAMESPACES:
            live, module = importlib.import_module(namespace), pkg.modules_collection[namespace]
            module.docstring = _docstring(live)
            for name in live.__all__:
                if not inspect.ismodule(value := getattr(live, name)):
                    module.members.pop(name, None)
                    module.set_member(name, _describe(name, value))
