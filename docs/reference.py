"""An mkdocs hook that writes the API reference from docstrings, a page for each namespace.

It looks at the live objects, because many ops are made by functions and have no `def` to read.
"""

import functools
import importlib
import inspect
import itertools
import pkgutil
import types

import tapeflow


def members(module):
    names = getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]
    found = {name: getattr(module, name) for name in sorted(names)}
    return {name: x for name, x in found.items() if not isinstance(x, types.ModuleType)}


def namespaces():
    """The public modules by name: those that have `__all__`, in packages that have it too."""
    found = [tapeflow]
    for package in found:
        for child in pkgutil.iter_modules(getattr(package, "__path__", [])):
            if not child.name.startswith("_"):
                module = importlib.import_module(f"{package.__name__}.{child.name}")
                found += [module] * hasattr(module, "__all__")
    return {module.__name__.replace("tapeflow", "tf", 1): module for module in found}


def methods(cls):
    """The public methods and properties that tapeflow's own classes give `cls`."""
    ours = [base for base in cls.__mro__[::-1] if base.__module__.startswith("tapeflow")]
    found = {name: getattr(cls, name, None) for base in ours for name in vars(base)}
    readable = property | functools.cached_property
    return {
        name: x
        for name, x in sorted(found.items())
        if not name.startswith("_") and (callable(x) or isinstance(x, readable))
    }


def _call(name, value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return name
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _prose(value):
    """A docstring as Markdown, with its examples fenced."""
    paragraphs = (inspect.getdoc(value) or "").split("\n\n")
    return [f"```pycon\n{text}\n```" if text.startswith(">>>") else text for text in paragraphs]


def _section(space, name, value):
    if not callable(value):
        return [f"## {name}", f"`{space}.{name}` is the constant `{value!r}`."]
    parts = [f"## {name}", f"```\n{_call(f'{space}.{name}', value)}\n```", *_prose(value)]
    for method, member in methods(value).items() if isinstance(value, type) else ():
        parts += [f"**`{_call(f'{name}.{method}', member)}`**", *_prose(member)]
    return parts


def pages():
    """Yields the path and text of each page."""
    for space, module in namespaces().items():
        sections = [_section(space, *member) for member in members(module).items()]
        if sections:
            parts = [f"# {space}", *_prose(module), *itertools.chain(*sections)]
            yield f"reference/{space}.md", "\n\n".join(parts) + "\n"


def on_files(files, config):
    from mkdocs.structure.files import File

    for path, text in pages():
        files.append(File.generated(config, path, content=text))
    return files
