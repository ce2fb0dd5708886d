"""Which names a piece of code reads and writes, and which values are still needed after it."""

import ast
from collections.abc import Iterator, Mapping, Sequence

Code = ast.AST | Sequence[ast.AST]
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Stops = Mapping[ast.AST, str | None]  # For each loop, the flag that ends it early.
Names = frozenset[str]
NOTHING: Names = frozenset()
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DEFERRED = (*_FUNCTIONS, ast.ClassDef, ast.GeneratorExp)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def walk(root: Code) -> Iterator[ast.AST]:
    """The nodes of a tree or list of trees, without the insides of functions and classes."""
    pending = [root] if isinstance(root, ast.AST) else list(root)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]  # Its target has a scope of its own.
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)


def writes(root: Code) -> Names:
    """The names that code binds or deletes."""
    found: set[str | None] = set()
    for node in walk(root):
        if isinstance(node, ast.Name):
            found.add(None if isinstance(node.ctx, ast.Load) else node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        else:  # Definitions, handlers and patterns.
            found.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return frozenset(name for name in found if name)


def declared(
    body: Code, kinds: tuple[type[ast.Global | ast.Nonlocal], ...] = (ast.Global, ast.Nonlocal)
) -> Names:
    """The names in a function's `global` and `nonlocal` statements."""
    return frozenset(name for node in walk(body) if isinstance(node, kinds) for name in node.names)


def parameters(function: Function) -> list[str]:
    given = function.args
    every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [parameter.arg for parameter in every if parameter]


def reads(node: Code | None) -> Names:
    """The outside names that code reads. A function counts as reading them where it is made."""
    if isinstance(node, Sequence):
        return NOTHING.union(*map(reads, node))
    if isinstance(node, ast.Name):
        return frozenset([node.id]) if isinstance(node.ctx, ast.Load) else NOTHING
    if isinstance(node, _FUNCTIONS):
        local = (writes(node.body) | set(parameters(node))) - declared(node.body)
        return reads([node.args, *getattr(node, "decorator_list", ())]) | (reads(node.body) - local)
    found = reads(list(ast.iter_child_nodes(node))) if node else NOTHING
    if isinstance(node, _COMPREHENSIONS):
        targets = writes([generator.target for generator in node.generators])
        return (found - targets) | reads(node.generators[0].iter)
    if isinstance(node, ast.AugAssign | ast.Delete):
        return found | writes(node)
    return found


def _held_by(node: ast.For | ast.With) -> Names:
    if isinstance(node, ast.For):
        return reads(node.iter)
    return reads(node.items) | writes(node.items)


def _read_by_escaping(body: Code, captures: Mapping[ast.AST, Names]) -> Names:
    """The names read by inner functions that are not only called, and so may be kept anywhere."""
    nodes = list(walk(body))
    callees = {x.func for x in nodes if isinstance(x, ast.Call)}
    passed = {x.id for x in nodes if isinstance(x, ast.Name) and x not in callees}
    found = NOTHING
    for node, names in captures.items():
        is_plain = isinstance(node, ast.FunctionDef) and not node.decorator_list
        if not (is_plain and passed.isdisjoint(writes(node))):
            found |= names
    return found


class Flow:
    """The data flow of one function's body, which must have no jumps left in it."""

    def __init__(self, body: list[ast.stmt], stops: Stops) -> None:
        self.stops = stops
        self.shared = declared(body)  # Names that outlive the call.
        self.after: dict[ast.AST, Names] = {}  # What is needed once an `if` or a loop has ended.
        self.within: dict[ast.AST, Names] = {}  # What is needed when a step of a loop starts.
        # What calling each inner function reads and writes, by the name that it is known by.
        self._closures: dict[str, tuple[Names, Names]] = {}
        for node in walk(body):
            function = node.value if isinstance(node, ast.Assign) else node
            if isinstance(function, _FUNCTIONS):
                effects = reads(function), declared(function.body, (ast.Nonlocal,))
                self._closures.update(dict.fromkeys(writes(node), effects))
        # What each piece of code that may run later reads.
        self._captures: dict[ast.AST, Names] = {
            node: reads(node) for node in walk(body) if isinstance(node, _DEFERRED)
        }
        self._variables = writes(body) - self.shared
        self._escaping = _read_by_escaping(body, self._captures)
        # A `for` and a `with` keep objects that no name need hold.
        self._holders = [
            (set(walk(node.body)), _held_by(node))
            for node in walk(body)
            if isinstance(node, ast.For | ast.With)
        ]
        self._block(body, NOTHING, self.shared)

    def unread_after(self, statement: ast.stmt, own: Names) -> Names:
        """Of the variables and the parameters in `own`, those that no later code can read."""
        held = (names for inside, names in self._holders if statement in inside)
        return (self._variables | own).difference(self.after[statement], self._escaping, *held)

    def captured_outside(self, statement: ast.stmt) -> Names:
        """The names that closures read which are made elsewhere than in a statement."""
        inside = set(walk(statement))
        return NOTHING.union(*(read for x, read in self._captures.items() if x not in inside))

    def reads(self, node: Code) -> Names:
        """Like `reads`, with what the inner functions that the code names will read."""
        found = new = reads(node)
        while new:
            called = [self._closures[name][0] for name in new if name in self._closures]
            new = NOTHING.union(*called) - found
            found |= new
        return found

    def writes(self, node: Code) -> Names:
        """Like `writes`, with what the inner functions that the code names will assign."""
        called = [self._closures[name][1] for name in self.reads(node) if name in self._closures]
        return writes(node).union(*called)

    def _block(self, block: list[ast.stmt], live: Names, always: Names) -> Names:
        """What is needed before a block, if `live` is after it and `always` is throughout."""
        for statement in reversed(block):
            live = self._statement(statement, live | always, always)
        return live | always

    def _statement(self, node: ast.stmt, live: Names, always: Names) -> Names:
        self.after[node] = live
        if isinstance(node, ast.If):
            arms = self._block(node.body, live, always) | self._block(node.orelse, live, always)
            return self._before(node.test, arms)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, live, always)
        if isinstance(node, ast.With):
            return self._before(node.items, self._block(node.body, live, always))
        if isinstance(node, ast.Try | ast.TryStar):
            live = self._block(node.finalbody, live, always)
            handlers = [self._block(h.body, live, always) | reads(h.type) for h in node.handlers]
            rescue = always.union(self.reads(node.finalbody), *handlers)
            return self._block(node.body + node.orelse, live, rescue)
        if isinstance(node, ast.Match):
            cases = [
                self._before([c.pattern, c.guard or c.pattern], self._block(c.body, live, always))
                for c in node.cases
            ]
            return live.union(self.reads(node.subject), *cases)
        return self._before(node, live)

    def _before(self, node: Code, live: Names) -> Names:
        return (live - writes(node)) | self.reads(node)

    def _loop(self, node: ast.For | ast.While, live: Names, always: Names) -> Names:
        stop = frozenset(filter(None, [self.stops[node]]))
        within = NOTHING
        for _ in range(2):  # The second pass knows what the next step needs.
            if isinstance(node, ast.For):
                between = stop | live | within
                within = self._before(node.target, self._block(node.body, between, always))
            else:
                between = stop | self._before(node.test, live | within)
                within = self._block(node.body, between, always)
        self.within[node] = within
        return between | self.reads(node.iter) if isinstance(node, ast.For) else between
