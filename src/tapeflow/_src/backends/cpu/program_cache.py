"""Whole programs in the disk cache, so that a later process neither plans nor emits them.

A template is stored with what its compilation learned about the sizes. It serves a later one if
the sizes of that pass the same guards.
"""

import contextlib
from collections.abc import Callable

from tapeflow._src._native import Program
from tapeflow._src.backends.cpu import disk_cache, recipes
from tapeflow._src.backends.cpu.fingerprints import (
    Fingerprint,
    NotPortableError,
    code_version,
    fingerprint,
)
from tapeflow._src.backends.cpu.recipes import Notebook
from tapeflow._src.ir.graph import Graph
from tapeflow._src.templates.buckets import bucket_of
from tapeflow._src.templates.guards import GuardedScope
from tapeflow._src.templates.patterns import Later

_VARIANTS = 4  # Templates of one graph and one set of buckets, which differ in other guards.


def _key(graph: Fingerprint, setting: object) -> str | None:
    key, scope = f"program {code_version()} {setting} {graph.digest}", graph.scope
    if code_version() is None:
        return None
    if isinstance(scope, GuardedScope):
        buckets = [bucket_of(size) for size in scope.examples]
        return f"{key} {scope.structural} {scope.takes_chances} {buckets} {scope.findings()}"
    return key if scope is None else None


def _restored(data: bytes, graph: Fingerprint) -> Program | Later | None:
    """None if the sizes at hand fail the guards."""
    findings, recipe = recipes.read(data)
    if isinstance(graph.scope, GuardedScope) and not graph.scope.adopt(findings):
        return None
    program = recipes.read(recipe, graph)
    if not isinstance(program, Program | Later):
        raise TypeError("the entry is no program")
    return program


def _store(key: str, program: Program | Later, graph: Fingerprint, notebook: Notebook) -> None:
    findings = graph.scope.findings() if isinstance(graph.scope, GuardedScope) else None
    with contextlib.suppress(NotPortableError, RecursionError):
        recipe = recipes.write(program, graph, notebook)
        disk_cache.save(key, recipes.write((findings, recipe), graph, notebook))


def cached(
    graph: Graph, setting: object, notebook: Notebook, compile_it: Callable[[], Program | Later]
) -> Program | Later:
    """What `compile_it` gives, from the disk if possible.

    It notes its calls in `notebook`. The text of `setting` has all that it depends on, beside the
    graph and the code of this package.
    """
    if not disk_cache.is_usable():
        return compile_it()
    if not (found := fingerprint(graph)) or not (stem := _key(found, setting)):
        return compile_it()
    for key in (f"{stem} {variant}" for variant in range(_VARIANTS)):
        if (data := disk_cache.load(key)) is None:
            break
        try:
            if (program := _restored(data, found)) is not None:
                return program
        except Exception:  # Whatever is wrong with an entry, a new one takes its place.
            break
    program = compile_it()
    _store(key, program, found, notebook)
    return program
