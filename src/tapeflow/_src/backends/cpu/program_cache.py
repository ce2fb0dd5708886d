"""Whole programs in the disk cache, so that a later process neither plans nor emits them.

A template is stored with what its compilation learned about the sizes. It serves a later one if
the sizes of that pass the same guards.
"""

import contextlib
import functools
from collections.abc import Callable

from tapeflow._src._native import Program
from tapeflow._src.backends.cpu import disk_cache, recipes, target
from tapeflow._src.backends.cpu.fingerprints import (
    Fingerprint,
    NotPortableError,
    code_version,
    fingerprint,
)
from tapeflow._src.backends.cpu.profile import Profile
from tapeflow._src.backends.cpu.recipes import Notebook
from tapeflow._src.ir.graph import Graph
from tapeflow._src.templates.buckets import bucket_of
from tapeflow._src.templates.guards import GuardedScope
from tapeflow._src.templates.patterns import Later
from tapeflow._src.util.collector import importing
from tapeflow._src.util.switches import USES_ARENA, VERIFY

_VARIANTS = 4  # Templates of one graph and one set of buckets, which differ in other guards.


def _key(graph: Fingerprint) -> str | None:
    """All that planning depends on."""
    setting = target.current(), target.CORES, USES_ARENA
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


@functools.cache
def _compiler() -> Callable[[Graph, Notebook], Program | Later]:
    """A process that finds all its programs on disk never imports it."""
    with importing():
        from tapeflow._src.backends.cpu.program import compile_program

    return compile_program


def cached_program(graph: Graph) -> Program | Later:
    """The program for a graph of known shapes, from the disk if possible."""
    notebook = Notebook()
    needs_passes = Profile.active or VERIFY
    found = fingerprint(graph) if disk_cache.is_usable() and not needs_passes else None
    if not found or not (stem := _key(found)):
        return _compiler()(graph, notebook)
    for key in (f"{stem} {variant}" for variant in range(_VARIANTS)):
        if (data := disk_cache.load(key)) is None:
            break
        try:
            if (program := _restored(data, found)) is not None:
                return program
        except Exception:  # Whatever is wrong with an entry, a new one takes its place.
            break
    program = _compiler()(graph, notebook)
    _store(key, program, found, notebook)
    return program
