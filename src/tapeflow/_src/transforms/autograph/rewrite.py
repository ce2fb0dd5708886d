"""Turning control flow into calls of the runtime, whose names here all start with RUNTIME.

The blocks of a statement become inner functions that share all the variables of the user's
function, so the runtime can read and set those through their cells. Every node keeps its position
in the user's file, and tracebacks follow.
"""

import ast
import contextlib

from tapeflow._src.transforms.autograph import names
from tapeflow._src.transforms.autograph.jumps import (
    RUNTIME,
    Block,
    Located,
    jumps_in,
    template,
    without_jumps,
)
from tapeflow._src.transforms.autograph.names import Flow, Names, Stops
from tapeflow._src.transforms.autograph.source import Definition, Unconvertible

_KEYS = ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.Tuple | ast.UnaryOp
_ARRAY_WRITES = "write", "unstack", "scatter", "split"
_OPTIONS = "set_loop_options"


def _expression(text: str, place: Located, **parts: ast.expr) -> ast.expr:
    (statement,) = template(text, place, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def _binds(node: ast.AST) -> bool:
    """Whether an expression assigns a name, which it could not do from inside a lambda."""
    return any(isinstance(x, ast.NamedExpr) for x in ast.walk(node))


def _is_update(node: ast.Assign) -> bool:
    """Whether an assignment reads its own target, as `self.calls = self.calls + 1` does."""
    inputs = {ast.unparse(x) for x in ast.walk(node.value) if isinstance(x, _KEYS)}
    owners = [x.value if isinstance(x, ast.Subscript) else x for x in node.targets]
    return not inputs.isdisjoint(map(ast.unparse, owners))


def _may_reset(node: ast.Call) -> bool:
    """Whether a call may give places fresh values, which do not come from those of their owner."""
    if isinstance(node.func, ast.Attribute) and node.func.attr in ("clear", "update"):
        owner, values = node.func.value, [*node.args, *node.keywords]
    elif getattr(node.func, "id", "") == "setattr" and node.args:
        owner, values = node.args[0], [*node.args[2:]]
    else:
        return False
    parts = (x for value in values for x in ast.walk(value) if isinstance(x, _KEYS))
    return ast.unparse(owner) not in map(ast.unparse, parts)


def _extended(statement: ast.stmt) -> tuple[str, ...]:
    """The variables and attributes that hold the lists which a statement may extend."""
    found = set()
    for node in names.walk(statement):
        if isinstance(node, ast.AugAssign):
            target: ast.expr = node.target
        elif isinstance(node, ast.Attribute) and node.attr in ("append", "extend"):
            target = node.value
        else:
            continue
        while isinstance(target, ast.Subscript):
            target = target.value
        root = target
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name):
            found.add(ast.unparse(target))
    return tuple(sorted(found))


def _through(function: str, value: ast.expr) -> ast.expr:
    """`value`, passed through a function of the runtime. This is too frequent for `template`."""
    runtime = ast.copy_location(ast.Name(RUNTIME, ast.Load()), value)
    callee = ast.copy_location(ast.Attribute(runtime, function, ast.Load()), value)
    return ast.copy_location(ast.Call(callee, [value], []), value)


def _take_options(body: Block) -> str:
    """Takes `set_loop_options` out of a loop's body, and returns source that evaluates it."""
    for position, node in enumerate(body):
        call = node.value if isinstance(node, ast.Expr) else None
        if isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] == _OPTIONS:
            body[position : position + 1] = template("pass", node)
            arguments = ", ".join(map(ast.unparse, [*call.args, *call.keywords]))
            return f"lambda: {RUNTIME}.LoopOptions({arguments})"
    return f"{RUNTIME}.LoopOptions"


def _check(function: Definition) -> None:
    for node in names.walk(function.body):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            raise Unconvertible("it is a generator")
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in (
            "locals",
            "eval",
            "exec",
        ):
            raise Unconvertible(f"it calls {ast.unparse(node.func)}()")
        if jumps_in(getattr(node, "finalbody", [])):
            raise Unconvertible("it jumps out of a `finally` block")


def rewrite(function: Definition, class_name: str) -> None:
    """Converts a function in place. `class_name` is what its private names are mangled with."""
    _check(function)
    if isinstance(function, ast.Lambda):
        function.body = _Rewriter(function, [], {}, class_name).visit(function.body)
        return
    docstring = function.body[:1] if ast.get_docstring(function, clean=False) else []
    body, stops = without_jumps(function.body)
    rewriter = _Rewriter(function, body, stops, class_name)
    # A name that only inner functions assign has to be declared local here.
    lines = [f"{name}: None" for name in sorted(names.writes(body) - rewriter.flow.shared)]
    lines += [f"global {name}" for name in rewriter.globals]
    lines += [f"nonlocal {name}" for name in rewriter.flow.shared - rewriter.globals]
    function.body = docstring + template("\n".join(lines), function) + rewriter.block(body)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: Definition, body: Block, stops: Stops, class_name: str) -> None:
        self.flow, self.globals = Flow(body, stops), names.declared(body, (ast.Global,))
        self.first_parameter = names.parameters(function)[:1]
        self.class_name = class_name
        # The caller may hold any argument, but not the dict of the keywords.
        self.keywords = frozenset([function.args.kwarg.arg] if function.args.kwarg else [])
        self.parameters = frozenset(names.parameters(function)) - self.keywords

    def block(self, block: Block) -> Block:
        self.generic_visit(module := ast.Module(block, []))
        return module.body

    def _function(self, header: str, block: Block, place: ast.stmt) -> ast.stmt:
        lines = [
            f"{'global' if name in self.globals else 'nonlocal'} {name}"
            for name in sorted(names.writes(block))
        ]
        (function,) = template(f"def {header}: {'; '.join(lines) or 'pass'}", place)
        assert isinstance(function, ast.FunctionDef)
        function.body += self.block(block)
        return function

    def _mangled(self, name: str) -> str:
        private = name.startswith("__") and not name.endswith("__") and self.class_name.strip("_")
        return f"_{self.class_name.lstrip('_')}{name}" if private else name

    def _fields(self, node: ast.stmt, written: Names) -> str:
        """Source for the attributes and items that are assigned, of objects that stay the same."""
        fields = {}
        for target in names.walk(node):
            if isinstance(target, ast.Attribute | ast.Subscript) and type(target.ctx) is ast.Store:
                simple = all(
                    isinstance(x, _KEYS) for x in ast.walk(target) if isinstance(x, ast.expr)
                )
                if simple and written.isdisjoint(names.reads(target)):
                    if isinstance(target, ast.Attribute):
                        kind, key = "Attribute", repr(self._mangled(target.attr))
                    else:
                        kind, key = "Item", f"({ast.unparse(target.slice)})"
                    owner = ast.unparse(target.value)
                    fields[ast.unparse(target)] = f"lambda: {RUNTIME}.{kind}({owner}, {key})"
        return "{" + ", ".join(f"{label!r}: {place}" for label, place in fields.items()) + "}"

    def _state(self, node: ast.stmt, *options: str) -> str:
        """Source for a function that describes a statement; see `Statement`."""
        written = self.flow.writes(node)
        after, within = self.flow.after[node], self.flow.within.get(node, names.NOTHING)
        groups = after, within, self.flow.shared, self.flow.captured_outside(node)
        arguments = [f"lambda: [{', '.join(sorted(written))}]", self._fields(node, written)]
        arguments += [repr(tuple(map(self._mangled, written & group))) for group in groups]
        unread = self.flow.unread_after(node, self.keywords) - self.parameters
        arguments += [repr(_extended(node)), repr(tuple(map(self._mangled, sorted(unread))))]
        return f"lambda: {RUNTIME}.Statement({', '.join([*arguments, *options])})"

    def visit_Assign(self, node: ast.Assign) -> Block:
        """Tells the runtime of a place that may outlive the call, and now has a fresh value."""
        shared = sorted(names.writes(node.targets) & self.flow.shared)
        fields = self._fields(node, names.writes(node))
        is_noted = (shared or fields != "{}") and not _is_update(node)
        self.generic_visit(node)
        if not is_noted:
            return [node]
        call = f"{RUNTIME}.note_assigned(lambda: [{', '.join(shared)}], {fields})"
        return [node, *template(call, node)]

    def visit_If(self, node: ast.If) -> Block:
        call = f"{RUNTIME}.if_(TEST, _tf_then, _tf_else, {self._state(node)})"
        return [
            self._function("_tf_then()", node.body, node),
            self._function("_tf_else()", node.orelse, node),
            *template(call, node, TEST=self.visit(node.test)),
        ]

    def _loop(self, node: ast.stmt, kind: str, head: ast.expr, body: Block, header: str) -> Block:
        flag = self.flow.stops[node]
        stop = f"lambda: {flag}" if flag else None
        state = self._state(node, _take_options(body))
        call = f"{RUNTIME}.{kind}(HEAD, _tf_step, {stop}, {state})"
        return [self._function(header, body, node), *template(call, node, HEAD=self.visit(head))]

    def visit_While(self, node: ast.While) -> Block:
        loop = self._loop(node, "while_", _expression("_tf_test", node), node.body, "_tf_step()")
        test = template("return TEST", node.test, TEST=node.test)
        return [self._function("_tf_test()", test, node), *loop]

    def visit_For(self, node: ast.For) -> Block:
        body = template("TARGET = _tf_item", node, TARGET=node.target) + node.body
        return self._loop(node, "for_", node.iter, body, "_tf_step(_tf_item)")

    def visit_Assert(self, node: ast.Assert) -> ast.Assert:
        text = f"assertion failed: {ast.unparse(node.test)}"
        text += f": {node.msg.value!s}" if isinstance(node.msg, ast.Constant) else ""
        node.test = _expression(f"{RUNTIME}.holds(X, {text!r})", node, X=self.visit(node.test))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Block:
        """A shared name may not have an annotation."""
        if node.value is None:
            return template("pass", node)
        return self.block(template("X = Y", node, X=node.target, Y=node.value))

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Block:
        return template("pass", node)  # `rewrite` has moved it to the top.

    visit_Nonlocal = visit_Global  # noqa: N815

    def visit_FunctionDef(self, node: Definition) -> Definition:
        # If it fails and is called, that finds the reason again and remembers it.
        with contextlib.suppress(Unconvertible):
            rewrite(node, self.class_name)
        return node

    visit_Lambda = visit_FunctionDef  # noqa: N815

    def visit_ClassDef(self, node: ast.stmt) -> ast.stmt:
        return node  # Methods are converted when they are called.

    visit_AsyncFunctionDef = visit_ClassDef  # noqa: N815

    def visit_Call(self, node: ast.Call) -> ast.Call:
        if getattr(node.func, "id", "") == "super" and not node.args and self.first_parameter:
            node.args = [_expression(name, node) for name in ("__class__", *self.first_parameter)]
            return node
        may_reset = _may_reset(node)
        self.generic_visit(node)
        node.func = _through("callee", node.func)  # The call itself stays in the user's frame.
        if may_reset:
            node.func = _through("assigning", node.func)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        """Eagerly a TensorArray changes in place, so code that drops the result seems to work."""
        call = node.value
        is_write = isinstance(call, ast.Call) and getattr(call.func, "attr", "") in _ARRAY_WRITES
        self.generic_visit(node)
        if is_write:
            node.value = _through("dropped", node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.Subscript:
        self.generic_visit(node)
        node.value = _through("subscripted", node.value)
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        """`[x, *xs]` takes the items as they are, so their number need not be known."""
        self.generic_visit(node)
        starred = [x for x in node.elts if isinstance(x, ast.Starred)]
        if not starred or not isinstance(node.ctx, ast.Load):
            return node
        for element in starred:
            element.value = _through("held", element.value)
        return _through("copy_of", node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        if _binds(node.body) or _binds(node.orelse):
            return node
        call = f"{RUNTIME}.choose(TEST, lambda: A, lambda: B)"
        return _expression(call, node, TEST=node.test, A=node.body, B=node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        if any(map(_binds, node.values[1:])):
            return node
        call = f"{RUNTIME}.{'and_' if isinstance(node.op, ast.And) else 'or_'}(A, lambda: B)"
        result = node.values[-1]
        for value in reversed(node.values[:-1]):
            result = _expression(call, node, A=value, B=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        is_not = isinstance(node.op, ast.Not)
        return _expression(f"{RUNTIME}.not_(X)", node, X=node.operand) if is_not else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """`a < b < c` is `a < b and b < c`, with `b` computed once."""
        self.generic_visit(node)
        if len(node.ops) == 1 or _binds(node):
            return node
        call = _expression(f"{RUNTIME}.compare(X)", node, X=node.left)
        assert isinstance(call, ast.Call)
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            test = _expression("a < b", node)
            assert isinstance(test, ast.Compare)
            test.ops = [operator]
            call.args.append(
                _expression("(lambda a, b: TEST, lambda: X)", node, TEST=test, X=operand)
            )
        return call
