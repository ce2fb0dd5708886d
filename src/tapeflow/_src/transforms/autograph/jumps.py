"""Replacing `break`, `continue` and `return` by flags, which may then become tensors.

A jump sets a flag, and what would have followed it is put under a test of that flag. Where a
branch always jumps, what follows simply moves into the other branch.
"""

import ast
import dataclasses
import itertools
from collections.abc import Sequence

from tapeflow._src.transforms.autograph.names import Code, Stops, walk

RUNTIME = "_tf_runtime"  # The variable through which converted code calls AutoGraph.
RESULT, RETURNED, FLAG = "_tf_result", "_tf_flag_returned", "_tf_flag"
_LOOPS = ast.For | ast.While
_TRIES = ast.Try | ast.TryStar
Block = list[ast.stmt]
Located = ast.stmt | ast.expr


def template(text: str, place: Located, **parts: ast.expr) -> Block:
    """Statements on the first line of `place`, with `parts` in place of those names."""
    module = ast.parse(text)
    for node in ast.walk(module):
        if not isinstance(node, ast.stmt | ast.expr | ast.arg | ast.keyword):
            continue
        node.lineno = node.end_lineno = place.lineno
        node.col_offset = place.col_offset
        node.end_col_offset = place.end_col_offset if place.end_lineno == place.lineno else 1 << 10

    class Filler(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return parts.get(name.id, name)

    return Filler().visit(module).body if parts else module.body


def jumps_in(node: Code) -> set[type]:
    """The kinds of jump that leave a statement or a block."""
    if isinstance(node, Sequence):
        return set().union(*map(jumps_in, node))
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return {type(node)}
    if isinstance(node, _LOOPS):
        return (jumps_in(node.body) & {ast.Return}) | jumps_in(node.orelse)
    return jumps_in([statement for block in _blocks(node) for statement in block])


def _blocks(node: ast.AST) -> list[Block]:
    """The blocks of a compound statement."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    holders = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    fields = "body", "orelse", "finalbody"
    return [getattr(h, field) for h in holders for field in fields if hasattr(h, field)]


def _never_ends(block: Block) -> bool:
    """Whether every way through a block jumps or raises."""
    return any(map(_always_jumps, block))


def _always_jumps(node: ast.stmt) -> bool:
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
        self.stops: dict[ast.AST, str | None] = {}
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
        return [_unless(flag, f"{flag} = True", self.block(block), block[0])]

    def statement(self, node: ast.stmt) -> Block:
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
        skipped = node.orelse if isinstance(node, _TRIES) and jumps_in(node.body) else None
        for block in _blocks(node):
            block[:] = self.guarded(block) if block and block is skipped else self.block(block)
        return [node]

    def loop(self, node: ast.For | ast.While) -> Block:
        number, jumps, orelse = next(self.numbers), jumps_in(node.body), node.orelse
        loop = _Loop(f"{FLAG}_skip{number}", f"{FLAG}_stop{number}")
        reset = template(f"{loop.skip} = {loop.stop} = False", node) if jumps else []
        self.loops.append(loop)
        node.body, node.orelse = reset + self.block(node.body), []
        self.loops.pop()
        self.stops[node] = loop.stop if jumps - {ast.Continue} else None
        if not self.stops[node]:
            return [node, *self.block(orelse)]
        rest = [_unless(loop.stop, "pass", self.block(orelse), node)] if orelse else []
        return [*template(f"{loop.stop} = False", node), node, *rest]


def _unless(flag: str, otherwise: str, block: Block, place: ast.stmt) -> ast.stmt:
    (guard,) = template(f"if {flag}: {otherwise}", place)
    assert isinstance(guard, ast.If)
    guard.orelse = block
    return guard


def _raising(flags: list[str], place: ast.stmt) -> Block:
    return template(" = ".join([*flags, "True"]), place)


def without_jumps(body: Block) -> tuple[Block, Stops]:
    """A function's body, whose only jump is a `return` at its end, and the flags of its loops."""
    lowering, last = _Lowering(), body[-1]
    ending = body[-1:] if isinstance(body[-1], ast.Return) else template("return", body[-1])
    body = [node for node in body if node is not ending[0]]
    if not any(isinstance(node, ast.Return) for node in walk(body)):
        return lowering.block(body) + ending, lowering.stops
    start = template(f"{RETURNED} = False", body[0])
    if ending[0] is not last and isinstance(last, _LOOPS) and ast.Return in jumps_in(last.body):
        # None cannot stand beside the loop's result, so to get past the loop is an error.
        end = template(f"return {RUNTIME}.result_of_loops({RETURNED}, lambda: {RESULT})", last)
        return start + lowering.block(body) + end, lowering.stops
    end = template(f"return {RESULT}", ending[0])
    return start + lowering.block(body + ending) + end, lowering.stops
