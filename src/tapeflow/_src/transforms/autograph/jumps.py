"""Replacing `break`, `continue` and `return` by flags, which may then become tensors.

A jump sets a flag, and what would have followed it is put under a test of that flag. Where a
branch always jumps, what follows simply moves into the other branch.
"""

import ast
import dataclasses
import itertools
from typing import Any

from tapeflow._src.transforms.autograph.names import walk

RESULT, RETURNED, FLAG = "_tf_result", "_tf_flag_returned", "_tf_flag"
_LOOPS = ast.For | ast.While
Block = list[ast.stmt]


def template(text: str, place: Any, **parts: Any) -> Block:
    """Statements on the first line of `place`, with `parts` in place of those names."""
    module = ast.parse(text)
    node: Any
    for node in ast.walk(module):
        node.lineno = node.end_lineno = place.lineno
        node.col_offset = place.col_offset
        node.end_col_offset = place.end_col_offset if place.end_lineno == place.lineno else 1 << 10

    class Filler(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> Any:
            return parts.get(name.id, name)

    return Filler().visit(module).body if parts else module.body  # type: ignore[no-any-return]


def jumps_in(node: Any) -> set[type]:
    """The kinds of jump that leave a statement or a block."""
    if isinstance(node, list):
        return set().union(*map(jumps_in, node))
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return {type(node)}
    if isinstance(node, _LOOPS):
        return (jumps_in(node.body) & {ast.Return}) | jumps_in(node.orelse)
    return jumps_in([block for _, block in _blocks(node)])


def _blocks(node: Any) -> list[tuple[Any, Block]]:
    """The blocks of a compound statement, each with the node that holds it."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    holders = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    fields = "body", "orelse", "finalbody"
    return [(h, getattr(h, field)) for h in holders for field in fields if hasattr(h, field)]


def _never_ends(block: Block) -> bool:
    """Whether every way through a block jumps or raises."""
    return any(map(_always_jumps, block))


def _always_jumps(node: Any) -> bool:
    if isinstance(node, ast.If):
        return _never_ends(node.body) and _never_ends(node.orelse)
    if isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value:
        return ast.Break not in jumps_in(node.body)
    return isinstance(node, ast.Return | ast.Break | ast.Continue | ast.Raise)


@dataclasses.dataclass
class _Loop:
    skip: str  # The flag that ends this step.
    stop: str  # The flag that ends the loop.


class _Lowering:
    def __init__(self) -> None:
        self.loops: list[_Loop] = []
        self.numbers = itertools.count()

    def block(self, block: Block) -> Block:
        lowered: Block = []
        for position, node in enumerate(block, 1):
            rest = [] if _always_jumps(node) else block[position:]
            jumps = jumps_in(node)
            if jumps and isinstance(node, ast.If) and _never_ends(node.body + node.orelse):
                (node.orelse if _never_ends(node.body) else node.body).extend(rest)
                rest = []
            lowered += self.statement(node)
            if jumps and rest:
                return lowered + self.guarded(rest)
            if not rest:
                break
        return lowered

    def guarded(self, block: Block) -> Block:
        """The block, lowered, under a test that no jump has happened."""
        flag = self.loops[-1].skip if self.loops else RETURNED
        # The assignment tells the branch what it would otherwise only have as a tensor.
        guard: Any = template(f"if {flag}: {flag} = True", block[0])[0]
        guard.orelse = self.block(block)
        return [guard]

    def statement(self, node: Any) -> Block:
        if isinstance(node, ast.Continue):
            return _raising([self.loops[-1].skip], node)
        if isinstance(node, ast.Break):
            return _raising([self.loops[-1].skip, self.loops[-1].stop], node)
        if isinstance(node, ast.Return):
            flags = [flag for loop in self.loops for flag in (loop.skip, loop.stop)]
            value = {"VALUE": node.value} if node.value else {}
            result = template(f"{RESULT} = {'VALUE' if value else None}", node, **value)
            return result + _raising([RETURNED, *flags], node)
        if isinstance(node, _LOOPS):
            return self.loop(node)
        jumps_before_else = isinstance(node, ast.Try | ast.TryStar) and jumps_in(node.body)
        for holder, block in _blocks(node):
            is_else = jumps_before_else and holder is node and block and block is node.orelse
            block[:] = self.guarded(block) if is_else else self.block(block)
        return [node]

    def loop(self, node: Any) -> Block:
        number, jumps, orelse = next(self.numbers), jumps_in(node.body), node.orelse
        loop = _Loop(f"{FLAG}_skip{number}", f"{FLAG}_stop{number}")
        reset = template(f"{loop.skip} = {loop.stop} = False", node) if jumps else []
        self.loops.append(loop)
        node.body, node.orelse = reset + self.block(node.body), []
        self.loops.pop()
        node.stop = loop.stop if jumps - {ast.Continue} else None
        if not node.stop:
            return [node, *self.block(orelse)]
        guard: Any = template(f"if {loop.stop}: pass", node)[0]
        guard.orelse = self.block(orelse)
        return [*template(f"{loop.stop} = False", node), node, *[guard] * bool(orelse)]


def _raising(flags: list[str], place: ast.stmt) -> Block:
    return template(" = ".join([*flags, "True"]), place)


def without_jumps(body: Block) -> Block:
    """A function's body, whose only jump is a `return` at its end.

    Each loop gets an attribute `stop`, which names the flag that ends it early, or is None.
    """
    ending = body[-1:] if isinstance(body[-1], ast.Return) else template("return", body[-1])
    body = [node for node in body if node is not ending[0]]
    if not any(isinstance(node, ast.Return) for node in walk(body)):
        return _Lowering().block(body) + ending
    start, end = template(f"{RETURNED} = False", body[0]), template(f"return {RESULT}", ending[0])
    return start + _Lowering().block(body + ending) + end
