"""Random Python programs, traced against eager.

They use closures, containers, objects, variables, draws and callbacks inside loops and branches
that tensors control. A trace must give the same results, gradient and counts of effects. It may
refuse a program, or warn of it, only if that has one of the statements in `DOUBTFUL`.
"""

import collections
import functools
import itertools
import linecache
import random
import warnings

import numpy as np

import tapeflow as tf

SETUP = """\
def program(x, n, world):
    a, b, c, count = x[0], x[1], x[2] * 0.5, 0
    h, table, box, rows = [x[0], x[1]], {"u": x[2], "v": 1.0}, Box(x[1]), [x[0]]
    alias, totals, window = h, {"base": x[0]}, collections.deque([x[0], x[2]], 2)
    array, seen, stack, steps = np.zeros(2, np.float32), set(), [1.0] * 500, itertools.count()
    world.box.value, world.box.calls = x[2], 0

    def scaled(y):
        return y * tf.cos(c)

    def shift(y):
        nonlocal b, count
        b, count = tf.sin(b + y), count + 1

    def peek():
        return a

    first_peek = peek

    def peek():
        return b * 0.5

    wrapped, slope = functools.partial(scaled, 0.7), tf.func.grad(scaled)
    stored, push = {"shift": shift, "scaled": scaled}, rows.append
"""
RESULT = """\
return [
    a, b, c, count, *h, *alias, table["u"], table["v"], box.value, box.calls, *window,
    tf.add_n(rows), len(rows), array, len(seen), len(stack), world.box.value, world.box.calls,
    totals.get("extra", -1.0), first_peek(), wrapped(),
]"""
READS = [
    *("a", "b", "c", "x[1]", "h[0]", "alias[1]", 'table["u"]', "box.value", "box.twice"),
    *("window[0]", "rows[-1]", "peek()", "first_peek()", "wrapped()", "slope(a)"),
    *('stored["scaled"](b)', "world.box.value", "tf.cast(count, tf.float32)"),
    *("tf.cast(box.calls, tf.float32)", "tf.convert_to_tensor(array)[0]"),
    *("tf.stop_gradient(world.variable + 0)", "world.generator.uniform([])"),
    *("world.observed(a)", "world.differentiated(b)", "box.add(c)"),
]
# Each E is an expression, and each C a condition.
STATEMENTS = [
    *("a = E", "b = E", "c = E", "a, b = b, E", "shift(E)", 'stored["shift"](E)', "h[1] = E"),
    *("for k in range(2): h[k] = h[k] * 0.5 + E", "h.reverse()", "swap(alias)"),
    *("table.update(u=E)", 'table["v"] += 0.25', 'table |= {"u": E}', "box.add(E)"),
    *('setattr(box, "value", E)', "box.twice = E", "world.box.add(E)", "window.append(E)"),
    *("rows.append(E)", "push(E)", "rows += [E]", "array += 0.5", "world.variable.assign_add(E)"),
    *("world.observed(E)", "a = box.add(E) if C else E", "C and box.add(E) > 0"),
]
DOUBTFUL = [
    *("seen.add(len(seen))", "stack.pop()", "a = a + float(next(steps))", "array[0] += 1"),
    *('totals["extra"] = totals.get("extra", 0.5) * E', "totals.update(extra=2.0)"),
    *("rows.insert(0, E)", "rows[0] = E", "rows = rows + [E]", "table = {**table, 'u': E}"),
]


class Box:
    calls = 0

    def __init__(self, value):
        self.value = value

    def add(self, y):
        self.value, self.calls = tf.sin(self.value + y), self.calls + 1
        return self.value

    @property
    def twice(self):
        return 2 * self.value

    @twice.setter
    def twice(self, y):
        self.value = y / 2


def swap(pair):
    pair[0], pair[1] = pair[1], pair[0]


class World:
    """What outlives a call."""

    def __init__(self):
        self.variable, self.box = tf.Variable(0.25), Box(0.0)
        self.generator, self.calls = tf.random.Generator.from_seed(1), collections.Counter()

    def _counted(self, name, function, y):
        self.calls[name] += 1
        return function(y)

    def observed(self, y):
        call = functools.partial(self._counted, "numpy_function", np.cos)
        return tf.reshape(tf.numpy_function(call, [tf.stop_gradient(y)], tf.float32), [])

    def differentiated(self, y):
        call = functools.partial(self._counted, "py_function", tf.sin)
        return tf.reshape(tf.py_function(call, [y], tf.float32), [])


class Writer:
    def __init__(self, seed):
        self.rng, self.counters = random.Random(seed), []
        self.is_doubtful = self.rng.random() < 0.25
        self.statements = self.rng.sample(STATEMENTS, 6)
        if self.is_doubtful:
            self.statements += self.rng.sample(DOUBTFUL, 2)
        self.reads = self.rng.sample(READS, 6)

    def expression(self):
        first, second = self.rng.choices(self.reads, k=2)
        return f"tf.sin({first} {self.rng.choice('+-*')} {second} + {self.rng.random():.2f})"

    def condition(self):
        if self.rng.random() < 0.4:
            return f"{self.expression()} > 0.37"
        return f"({' + '.join(['n', *self.counters])}) % 2 == {self.rng.randrange(2)}"

    def simple(self):
        parts = {"E": self.expression, "C": self.condition}
        return "".join(parts[x]() if x in parts else x for x in self.rng.choice(self.statements))

    def block(self, depth):
        return [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth)]

    def statement(self, depth):
        kind = self.rng.choice(["if", "loop", "jump"]) if self.rng.random() > depth * 0.4 else ""
        if kind == "loop":
            return self.loop(depth)
        if kind == "jump" and self.counters:
            return [f"if {self.condition()}: {self.rng.choice(['break', 'continue'])}"]
        if not kind:
            return [self.simple()]
        lines = [f"if {self.condition()}:", *indented(self.block(depth + 1))]
        if self.rng.random() < 0.5:
            lines += ["else:", *indented(self.block(depth + 1))]
        return lines

    def loop(self, depth):
        i = f"i{depth}"
        header = self.rng.choice(
            [
                [f"for {i} in tf.range(n):"],
                [f"for {i} in tf.constant([2, 1]):"],
                [f"for {i} in range(2):"],
                [f"{i} = 0", f"while {i} < n:", f"    {i} += 1"],
            ]
        )
        self.counters.append(i)
        body = self.block(depth + 1)
        self.counters.pop()
        return header + indented(body)

    def source(self):
        return SETUP + "\n".join(indented(self.block(0) + RESULT.splitlines())) + "\n"


def indented(lines):
    return ["    " + line for line in lines]


def compiled(source):
    """The program, with its source where AutoGraph looks for it."""
    name = "<a random program>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {**globals(), "itertools": itertools}
    exec(compile(source, name, "exec"), namespace)
    return namespace["program"]


def observations(program, wrap, with_gradient):
    world = World()

    def run(x, n):
        with tf.GradientTape() as tape:
            if with_gradient:
                tape.watch(x)
            results = [tf.cast(y, tf.float32) for y in program(x, n, world)]
        if with_gradient:
            results.append(tape.gradient(results, x))
        return tf.concat([tf.reshape(y, [-1]) for y in results], 0)

    run, found = wrap(run), []
    for n in (2, 0, 3):
        values = run(tf.constant([0.3, -0.8, 1.1]) + 0.1 * n, tf.constant(n)).numpy()
        state = [float(world.variable), float(world.generator.uniform([]))]
        found.append((np.append(values, state), dict(world.calls)))
    return found


def trial(seed):
    writer = Writer(seed)
    source, with_gradient = writer.source(), seed % 3 == 0
    program, about = compiled(source), f"seed {seed}:\n{source.removeprefix(SETUP)}"
    expected = observations(program, lambda f: f, with_gradient)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "a loop or branch")
            found = observations(program, tf.function, with_gradient)
    except (TypeError, ValueError, RuntimeWarning, tf.errors.InvalidArgumentError) as error:
        assert writer.is_doubtful, f"refused with {error!r}, {about}"
        return
    for (values, calls), (right_values, right_calls) in zip(found, expected, strict=True):
        np.testing.assert_allclose(values, right_values, rtol=2e-3, atol=2e-3, err_msg=about)
        assert calls == right_calls, f"callbacks ran {calls} and not {right_calls} times, {about}"
