"""Finding the syntax tree of a code object."""

import ast
import functools
import linecache
import os
import time
from collections.abc import Iterator
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda
_STARTED = time.time()


class Unconvertible(Exception):
    """A function has to run as it is. The message completes "it was not converted because"."""


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object, and all those that are defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _definitions(node: ast.AST, line: int) -> Iterator[Definition]:
    """The functions that start on a line, outermost first."""
    if isinstance(node, Definition):
        first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        if first == line:
            yield node
    for child in ast.iter_child_nodes(node):
        start = 0 if hasattr(child, "decorator_list") else getattr(child, "lineno", 0)
        if start <= line <= getattr(child, "end_lineno", line):
            yield from _definitions(child, line)


def _spans(node: ast.Lambda, code: CodeType) -> bool:
    """Whether the body of a lambda holds every instruction of the code."""
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    places = [[number or 0 for number in place] for place in code.co_positions() if place[3]]
    return all(start <= (line, left) and (last, right) <= end for line, last, left, right in places)


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def _was_edited(code: CodeType, text: str) -> bool:
    """Whether the file has changed since the code was compiled from it."""
    name = code.co_filename
    if not os.path.exists(name) or os.path.getmtime(name) < _STARTED:
        return False
    compiled = nested_code(compile(text, name, "exec", dont_inherit=True))
    return not any(code == other for other in compiled)


def definition_of(code: CodeType, namespace: dict[str, object]) -> Definition:
    """The tree of a function, which the caller may change."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, namespace))
    try:
        found = list(_definitions(_parsed(text), code.co_firstlineno))
        edited = _was_edited(code, text)
    except SyntaxError:
        found, edited = [], True
    if edited:
        raise Unconvertible("its file has changed since it was imported")
    if code.co_name == "<lambda>":
        found = [node for node in found if isinstance(node, ast.Lambda) and _spans(node, code)]
    else:
        found = [node for node in found if getattr(node, "name", None) == code.co_name]
    if not found:
        raise Unconvertible("its source code is not available")
    return _copy(found[-1])


def _copy(node: Any) -> Any:
    """Several times faster than `copy.deepcopy`."""
    if isinstance(node, list):
        return list(map(_copy, node))
    if not isinstance(node, ast.AST):
        return node
    return ast.copy_location(type(node)(*(_copy(getattr(node, f)) for f in node._fields)), node)


def class_name_of(code: CodeType) -> str:
    """The innermost class around a function, which Python mangles its private names with."""
    path = code.co_qualname.split(".")
    pairs = zip(path, path[1:], strict=False)
    return next((a for a, b in reversed(list(pairs)) if "<" not in a and b != "<locals>"), "_")
