"""An mkdocs hook that adds the pages which have no file in docs/: the front, and the reference."""

import importlib
import inspect
from pathlib import Path

from mkdocs.structure.files import File

from tapeflow._src.exports.namespaces import NAMESPACES

ROOT = Path(__file__).parents[1]


def _reference():
    """Yields the title, path and text of a page of mkdocstrings for each namespace."""
    for namespace in sorted(NAMESPACES):
        module, title = importlib.import_module(namespace), namespace.replace("tapeflow", "tf")
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        if names:
            blocks = [f"::: {namespace}.{name}" for name in sorted(names, key=str.lower)]
            text = "\n\n".join([f"# {title}", inspect.getdoc(module), *blocks])
            yield title, f"reference/{title}.md", text


def on_config(config):
    config.nav.append({"Reference": [{title: path} for title, path, _ in _reference()]})


def on_files(files, config):
    pages = {path: text for _, path, text in _reference()}
    for source in "README.md", "CHANGELOG.md", "CONTRIBUTING.md":
        path = "index.md" if source == "README.md" else source
        pages[path] = (ROOT / source).read_text().replace("](docs/", "](")
    pages["LICENSE"] = (ROOT / "LICENSE").read_text()
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))
    return files
