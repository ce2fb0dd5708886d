"""Each rewrite fires where it should, and only there, and keeps the values."""

import collections
import dataclasses

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import program, target
from tapeflow._src.backends.cpu.legalize import kernel_cost, legalize
from tapeflow._src.backends.cpu.plans import Plans
from tapeflow._src.compiler.passes.verify import MalformedGraphError, verify
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.compiler.schedule import tiling
from tapeflow._src.compiler.schedule.fusion import schedule
from tapeflow._src.compiler.schedule.memory import Arena, plan_memory
from tapeflow._src.compiler.schedule.steps import LoopNest, Matmul, Take, Tiled
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.interpreter import build, interpret


class Compiled:
    """A function on random inputs, checked against the oracle and open to inspection."""

    def __init__(self, function, *shapes):
        rng = np.random.default_rng(0)
        arrays = [s if isinstance(s, np.ndarray) else rng.uniform(-1, 1, s) for s in shapes]
        tensors = [tf.constant(array) for array in arrays]
        types, options = [x.type for x in tensors], Options(specialize=True)
        self.graph = build(lambda *xs: tf.nest.flatten(function(*xs)), types, options)
        self.optimized = optimize(self.graph)
        self.schedule = schedule(legalize(self.optimized), kernel_cost)
        results = program.compile_program(self.graph)(*tensors)
        for got, want in zip(results, interpret(self.graph, arrays), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9, strict=True)

    @property
    def counts(self):
        return collections.Counter(node.primitive.name for node in self.optimized.nodes)

    @property
    def kinds(self):
        return [type(step) for step in self.schedule.steps]

    @property
    def largest(self):
        return max(x.type.size for node in self.optimized.nodes for x in node.outputs)

    @property
    def arena_bytes(self):
        fused = self.schedule
        return plan_memory(fused.inputs, fused.steps, fused.outputs).arena_bytes

    @property
    def tiled(self):
        steps = program._tiled(self.schedule, Plans(target.Tuning(target.current(), True))).steps
        return [step for step in steps if isinstance(step, Tiled)]


def gradient(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tf.convert_to_tensor(tape.gradient(y, x))


def test_equal_calls_merge_and_neutral_operands_go():
    compiled = Compiled(lambda x: tf.exp(x) * 1.0 + (tf.exp(tf.negative(-x)) - 0.0), [5])
    assert compiled.counts == {"exp": 1, "add": 1}


def test_a_small_power_is_a_product():
    assert Compiled(lambda x: tf.pow(x, tf.constant(3.0, tf.float64)), [5]).counts == {"mul": 2}


def test_work_is_done_before_it_is_broadcast():
    compiled = Compiled(lambda x: tf.tanh(tf.broadcast_to(x, [100, 5])), [5])
    assert [n.output.dims for n in compiled.optimized.nodes if n.primitive.name == "tanh"] == [(5,)]


def test_the_gradient_of_a_split_is_a_concatenation():
    def f(x):
        a, b, c = tf.split(x, 3, axis=1)
        return tf.sin(a) * b * c

    counts = Compiled(lambda x: gradient(f, x), [4, 6]).counts
    assert counts["concat"] == 1 and not counts["pad"]


def test_the_gradient_of_a_gather_is_added_in_place():
    def f(total, x, rows):
        return total + gradient(lambda x: tf.sin(tf.gather(x, rows)), x)

    compiled = Compiled(f, [50, 3], [50, 3], np.array([4, 4, 9]))
    sums = [n.output.dims for n in compiled.optimized.nodes if n.primitive.name == "add"]
    assert Take in compiled.kinds and (50, 3) not in sums


def test_a_transpose_goes_into_a_sum_of_contractions():
    compiled = Compiled(lambda a, b, c: tf.transpose(a @ b + c @ b), [20, 30], [30, 40], [20, 30])
    assert not compiled.counts["permute"]


def test_transposes_go_into_a_contraction():
    compiled = Compiled(lambda a, b: tf.transpose(a) @ tf.transpose(b), [20, 30], [40, 20])
    assert compiled.kinds == [Matmul] and not compiled.counts["permute"]


def test_only_the_part_of_a_product_that_is_read_is_computed():
    assert Compiled(lambda a, b: (a @ b)[:, 8:16], [30, 4], [4, 32]).largest == 30 * 8
    halves = Compiled(lambda a, b: tf.split(a @ b, 2, axis=1), [30, 4], [4, 32])
    assert halves.counts["contract"] == 1


def clipped_sum(x, w):
    grads = tf.vectorized_map(lambda row: gradient(lambda w: tf.tanh(row @ w), w), x)
    scale = tf.math.rsqrt(1 + tf.reduce_sum(grads * grads, [1, 2]))
    return tf.reduce_sum(grads * scale[:, None, None], 0)


@pytest.mark.parametrize("tokens", [1, 3])
def test_clipped_gradients_are_never_stored(tokens):
    assert Compiled(clipped_sum, [16, tokens, 96], [96, 80]).largest == 96 * 80


def test_gradients_over_many_tokens_are_stored_because_gram_matrices_cost_more():
    assert Compiled(clipped_sum, [8, 40, 64], [64, 96]).largest == 8 * 64 * 96


def test_a_sum_of_outer_products_is_one_contraction():
    def f(*xs):
        return tf.add_n(
            [tf.einsum("bi,bj->bij", a, b) for a, b in zip(xs[:3], xs[3:], strict=True)]
        )

    assert Compiled(f, *[[6, 20]] * 6).counts["contract"] == 1


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("stride", "dilation", "overlaps"), [(1, 1, 0), (1, 2, 0), (2, 1, 1)])
def test_an_input_gradient_is_a_convolution_at_stride_one(padding, stride, dilation, overlaps):
    def f(x, w):
        return gradient(lambda x: tf.nn.conv2d(x, w, stride, padding, dilations=dilation) ** 2, x)

    assert Compiled(f, [2, 9, 8, 8], [3, 2, 8, 5]).counts["overlap_add"] == overlaps


def test_the_input_gradient_of_a_depthwise_convolution_is_one_too():
    def f(x, w):
        return gradient(lambda x: tf.nn.depthwise_conv2d(x, w, [1, 1, 1, 1], "SAME") ** 2, x)

    assert not Compiled(f, [2, 6, 7, 9], [3, 2, 9, 2]).counts["overlap_add"]


def test_an_input_gradient_that_would_be_mostly_padding_adds_its_windows():
    def f(x, w):
        return gradient(lambda x: tf.nn.conv2d(x, w, 1, "VALID") ** 2, x)

    assert Compiled(f, [2, 6, 6, 8], [3, 3, 8, 32]).counts["overlap_add"] == 1


def test_a_product_writes_its_result_transposed():
    def f(x, y):
        return tf.transpose(tf.matmul(x, y), [0, 2, 1])

    assert Compiled(f, [2, 20, 9], [2, 9, 30]).kinds == [Matmul]
    assert Compiled(f, [2, 3, 9], [2, 9, 30]).kinds == [Matmul, LoopNest]
    assert Compiled(lambda x, y: [f(x, y), x @ y], [2, 20, 9], [2, 9, 30]).counts["contract"] == 1


def test_the_tangent_of_an_input_gradient_is_convolutions_too():
    def f(x, w, tangent):
        with tf.autodiff.ForwardAccumulator(w, tangent) as accumulator:
            g = gradient(lambda x: tf.nn.conv2d(x, w, 1, "SAME") ** 2, x)
        return accumulator.jvp(g)

    assert not Compiled(f, [2, 6, 6, 8], [3, 3, 8, 5], [3, 3, 8, 5]).counts["overlap_add"]


def test_a_long_chain_of_views_does_not_exhaust_the_stack():
    def f(x):
        for _ in range(600):
            x = x[1:]
        return x

    assert len(Compiled(f, [700]).kinds) < 10


def test_convolution_stores_no_windows():
    compiled = Compiled(lambda x, w: tf.nn.conv2d(x, w, 1, "VALID"), [2, 9, 9, 8], [3, 3, 8, 8])
    assert compiled.kinds == [Matmul] and compiled.arena_bytes == 0


def test_a_long_sum_with_a_small_result_is_split_between_threads():
    compiled = Compiled(lambda a, b: tf.matmul(a, b, transpose_a=True), [8192, 24], [8192, 20])
    assert compiled.kinds == [Matmul, LoopNest]


def test_views_chains_and_reductions_fuse_into_one_loop():
    def f(x, y):
        z = tf.tanh(tf.transpose(x)[::-1] * y + 1)
        return tf.reduce_sum(z, 1), tf.reduce_max(z * z, 1), tf.exp(z)

    assert Compiled(f, [60, 50], [60]).kinds == [LoopNest]


def deep(x, w):
    for _ in range(4):
        x = tf.tanh(x @ w)
    return x


@pytest.mark.parametrize("batch", [2048, 1999])
def test_a_chain_over_a_batch_is_tiled_in_little_memory(batch):
    (tiled,) = Compiled(deep, [batch, 48], [48, 48]).tiled
    assert sum(size * count for _, size, count in tiled.parts) == batch
    assert len(tiled.writes) == 1


def test_the_tail_of_a_large_product_runs_on_each_tile_of_its_result():
    def f(x, w, bias):
        return tf.nn.relu(x @ w + bias)

    rows = target.current().costs.core_cache // 128
    (tiled,) = Compiled(f, [rows, 16], [16, 64], [64]).tiled
    assert len(tiled.writes) == 1
    assert not Compiled(f, [rows // 8, 16], [16, 64], [64]).tiled


def test_steps_that_mix_the_batch_stay_outside_its_tiles():
    def f(x, w):
        y = deep(x, w)
        return deep(y - tf.reduce_mean(y, 0), w), gradient(lambda w: deep(x, w), w)

    assert Compiled(f, [1000, 48], [48, 48]).tiled


def test_buffers_are_reused_along_a_chain():
    assert Compiled(deep, [64, 48], [48, 48]).arena_bytes == 2 * 64 * 48 * 8


def test_an_arena_never_hands_out_a_byte_twice():
    rng, arena, live = np.random.default_rng(0), Arena(), []
    for _ in range(500):
        if live and rng.random() < 0.45:
            arena.give_back(*live.pop(rng.integers(len(live))))
        else:
            size = int(rng.integers(1, 50))
            start = arena.take(size)
            assert start + size <= arena.size
            assert all(start + size <= other or other + n <= start for other, n in live)
            live.append((start, size))


def test_the_verifier_finds_a_value_read_too_early():
    graph = Compiled(lambda x: tf.exp(tf.sin(x)), [3]).graph
    with pytest.raises(MalformedGraphError, match="before it is made"):
        verify(dataclasses.replace(graph, nodes=graph.nodes[::-1]))


def test_a_long_chain_that_is_not_worth_tiling_is_not_looked_at_for_each_link(monkeypatch):
    def chain(x, weights):
        state = x[0]
        for t in range(1, 60):
            state = tf.tanh(x[t] @ weights + state @ weights)
        return state

    looked_at = []
    monkeypatch.setattr(tiling, "_MOST_WASTED", 50)
    monkeypatch.setattr(tiling, "_if_worthwhile", lambda r, *_: looked_at.extend(r.steps))
    tf.function(chain)(tf.ones([60, 16, 16]), tf.eye(16))
    assert 50 < len(looked_at) <= 3 * len(set(looked_at))


def test_a_large_value_that_leaves_the_arena_takes_the_block_of_one_that_has_died():
    def layers(x, w):
        for _ in range(3):
            x = tf.nn.softmax(x @ w)
        return tf.sort(x)[:, 0]

    fused, size = Compiled(layers, [2048, 128], [128, 128]).schedule, 2048 * 128 * 8
    plan = plan_memory(fused.inputs, fused.steps, fused.outputs)
    assert plan.arena_bytes < size and plan.footprint < 3.5 * size
