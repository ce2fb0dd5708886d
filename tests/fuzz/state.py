"""Random programs of assignments, draws and callbacks, traced against eager."""

import random

import numpy as np

import tapeflow as tf

LEAVES = ["assign", "read", "draw", "numpy", "py", "meddle"]
BLOCKS = ["loop", "map", "cond", "function"]


def _statements(rng, depth):
    """Each is a kind, two variables by number, and the blocks inside it."""
    statements = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(LEAVES + BLOCKS if depth else LEAVES)
        count = 2 if kind == "cond" else int(kind in BLOCKS)
        blocks = [_statements(rng, depth - 1) for _ in range(count)]
        statements.append((kind, rng.randrange(3), rng.randrange(3), blocks))
    return statements


class Machine:
    """Runs statements on a scalar. Every callback notes what it sees."""

    def __init__(self):
        self.variables = [tf.Variable(np.float64(i + 1)) for i in range(3)]
        self.generator = tf.random.Generator.from_seed(1)
        self.log = []

    def draw(self):
        return self.generator.uniform([], dtype=tf.float64)

    def note(self, x):
        self.log.append([float(x), float(self.draw()), *map(float, self.variables)])
        return np.float64(1 + len(self.log) % 3)

    def run(self, statements, x):
        for kind, first, second, blocks in statements:
            x = self.step(kind, self.variables[first], self.variables[second], blocks, x)
        return x

    def step(self, kind, a, b, blocks, x):
        def block(x, number=0):
            return self.run(blocks[number], x)

        def meddle(x):
            a.assign(tf.cos(b * self.note(x)))
            return x

        def call(caller, function):
            return tf.reshape(caller(function, [x], tf.float64), [])

        def assign():
            a.assign(tf.cos(b + x))
            return x

        return {
            "assign": assign,
            "read": lambda: tf.sin(x) + a * 0.5,
            "draw": lambda: x * self.draw(),
            "numpy": lambda: tf.sin(x * call(tf.numpy_function, self.note)),
            "py": lambda: call(tf.py_function, lambda u: tf.sin(u * self.note(u) + self.draw())),
            "meddle": lambda: call(tf.py_function, meddle),
            "loop": lambda: tf.while_loop(
                lambda i, _: i < 2, lambda i, x: (i + 1, block(x)), (0, x)
            )[1],
            "map": lambda: tf.reduce_mean(tf.map_fn(block, tf.stack([x, x + 1]))),
            "cond": lambda: tf.cond(a > b, lambda: block(x), lambda: block(x, 1)),
            "function": lambda: block(x) if tf.executing_eagerly() else tf.function(block)(x),
        }[kind]()


def _outcome(statements, wrap):
    machine = Machine()

    def program(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = machine.run(statements, tf.reshape(x, []))
        return y, *tape.gradient(y, [x, *machine.variables], unconnected_gradients="zero")

    call = wrap(program)
    results = [call(tf.constant(x, tf.float64)) for x in (0.3, 0.8)]
    final = [*map(float, machine.variables), float(machine.draw())]
    return np.concatenate([np.ravel(results), final, np.ravel(machine.log)])


def trial(seed):
    rng = random.Random(seed)
    statements = _statements(rng, 2) + _statements(rng, 2)
    signature = rng.choice([None, [tf.TensorSpec(None, tf.float64)]])
    expected = _outcome(statements, lambda f: f)
    found = _outcome(statements, lambda f: tf.function(f, signature, autograph=False))
    np.testing.assert_allclose(found, expected, 1e-7, 1e-9, err_msg=f"{seed}: {statements}")
