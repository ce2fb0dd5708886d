"""Pairwise matrices, such as attention's scores, in blocks of rows."""

import sys

import numpy as np
import pytest
from fuzz import pairwise
from fuzz.pairwise import attention, check, derivative, operands, small_blocks
from fuzz.readers import READERS
from support.derivatives import grad

import tapeflow as tf
from tapeflow._src.autodiff.vjp import with_residuals
from tapeflow._src.backends.cpu.legalize import cost_in_block
from tapeflow._src.compiler.blocking.processor import Processor
from tapeflow._src.compiler.blocking.replacing import in_blocks
from tapeflow._src.compiler.pipeline import optimize

PROCESSOR = Processor(4, 1 << 20, 32 << 20, cost_in_block)


def planned(f, *shapes):
    """The graph that the planner makes at real sizes. Nothing is run."""
    specs = [x if isinstance(x, tf.TensorSpec) else tf.TensorSpec(x) for x in shapes]
    graph = optimize(tf.function(f, autograph=False).get_concrete_function(*specs).graph)
    return in_blocks(graph, PROCESSOR)


def all_nodes(graph):
    for node in graph.nodes:
        yield node
        for inner in node.graphs:
            yield from all_nodes(inner)


def largest(graph):
    return max(x.type.size for node in all_nodes(graph) for x in node.outputs)


def skips_columns(graph):
    """Whether some block of 8,192 tokens has no more than a quarter of them."""
    shapes = [node.output.dims for node in all_nodes(graph) if node.primitive.name == "exp"]
    return min(map(max, shapes)) <= 2048


@pytest.mark.parametrize(
    ("spelling", "order"),
    [
        ({}, 2),
        ({"layers": 2}, 1),
        ({"scores": "einsum", "mask": "band", "fill": "added"}, 1),
        ({"scores": "transposed", "mask": "window", "fill": "infinite"}, 0),
        ({"scores": "capped", "weights": "dropout"}, 0),
    ],
    ids=str,
)
def test_attention_takes_linear_memory_however_it_is_spelled(spelling, order):
    graph = planned(derivative(attention(**spelling), order), *[[8, 8192, 64]] * 3)
    assert largest(graph) <= 8 * 8192 * 64 * 4
    assert skips_columns(graph)


def test_a_tape_around_a_function_does_not_keep_its_scores():
    concrete = tf.function(attention()).get_concrete_function(*[tf.TensorSpec([8, 4096, 64])] * 3)
    assert max(x.type.size for x in with_residuals(concrete.graph).outputs) == 8 * 4096 * 64


@pytest.mark.parametrize("name", ["nearest_neighbours", "sorted_rows", "neighbour_embedding"])
def test_nor_does_it_keep_distances_or_their_order(name):
    specs = [tf.TensorSpec([2, 4096, 8])] * 3
    concrete = tf.function(READERS[name], autograph=False).get_concrete_function(*specs)
    assert max(x.type.size for x in with_residuals(concrete.graph).outputs) <= 2 * 4096 * 8


def test_a_contrastive_loss_takes_linear_memory():
    def loss(x, y):
        logits = tf.matmul(x, y, transpose_b=True)
        both = tf.reduce_logsumexp(logits, 0) + tf.reduce_logsumexp(logits, 1)
        return tf.reduce_mean(both - 2 * tf.reduce_sum(x * y, 1))

    assert largest(planned(derivative(loss, 1), *[[16384, 32]] * 2)) <= 16384**2 // 16


@pytest.mark.parametrize("kept", [128, 127])
def test_large_logits_are_not_stored(kept):
    def gradient(x, w, labels):
        def loss(xs):
            logits = tf.matmul(*xs, transpose_b=True)[:, :kept]
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

        return grad(loss)([x, w])

    labels = tf.TensorSpec([32, kept], tf.int32)
    assert largest(planned(gradient, [32, 128, 768], [50257, 768], labels)) == 50257 * 768


def test_a_matrix_that_is_returned_or_cheap_to_keep_stays_whole():
    def hidden_layer(x, up, down):
        return tf.reduce_sum(tf.nn.softmax(tf.reduce_mean(tf.tanh(x @ up) @ down, 0)) ** 2)

    def returned(q, k):
        return tf.nn.softmax(tf.matmul(q, k, transpose_b=True))

    for graph in (
        planned(derivative(hidden_layer, 1), [4096, 512], [512, 2048], [2048, 512]),
        planned(returned, *[[4096, 16]] * 2),
    ):
        assert not any(node.graphs for node in graph.nodes)


@pytest.mark.parametrize("seed", [0, 2, 12])
def test_random_chains_match_numpy(seed):
    pairwise.trial(seed)


def test_one_template_serves_a_bucket_of_lengths():
    f, counts = derivative(attention(), 0), []
    with small_blocks(rows=8) as plans:
        compiled = tf.function(f, [tf.TensorSpec([4, None, 3], tf.float64)] * 3, autograph=False)
        for length in (70, 64, 127, 128, 255):
            arrays = operands(length, (4,), length, length)
            np.testing.assert_allclose(compiled(*arrays), *pairwise.as_written(f, arrays))
            counts.append(len(plans))
    assert plans[-1].bounds and len(set(counts)) == 1


def test_scores_that_outweigh_an_added_mask_are_not_skipped():
    f = derivative(attention(fill="added"), 0)
    q, k, v = operands(0, (2,), 32, 32)
    with small_blocks() as plans:
        compiled = tf.function(f, autograph=False)
        for scale in (1, 300):
            arrays = [q * scale, k * scale, v]
            np.testing.assert_allclose(compiled(*arrays), *pairwise.as_written(f, arrays))
    assert plans[0].share < 1


def test_a_row_that_is_masked_whole_attends_to_every_column():
    with small_blocks() as plans:
        check(derivative(attention(mask="padded"), 1), operands(0, (2,), 32, 32))
    assert plans[0].share < 1


def test_the_bits_do_not_depend_on_the_threads():
    arrays = operands(0, (), 70, 70, np.float32)
    threads = tf.config.threading
    before, results = threads.get_intra_op_parallelism_threads(), []
    with small_blocks() as plans:
        compiled = tf.function(derivative(attention(mask="none"), 1), autograph=False)
        try:
            for count in (1, 3):
                threads.set_intra_op_parallelism_threads(count)
                results.append([x.numpy().tobytes() for x in compiled(*arrays)])
        finally:
            threads.set_intra_op_parallelism_threads(before)
    assert plans[0].sweeps[0].lanes > 1 and results[0] == results[1]


def test_a_sum_across_blocks_is_not_rounded_to_16_bits():
    def total(x, y):
        products = x[:, None] * y
        return tf.reduce_sum(products / tf.reduce_max(products, 1)[:, None], 0)

    with small_blocks(cores=1) as plans:
        found = tf.function(total)(tf.ones([1024], tf.bfloat16), tf.ones([16], tf.bfloat16))
    assert plans and (found.numpy() == 1024).all()


def test_a_bad_label_is_reported_from_any_thread():
    def loss(x, w, labels):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ w)

    with small_blocks() as plans, pytest.raises(tf.errors.InvalidArgumentError, match="index"):
        tf.function(loss)(tf.ones([64, 3]), tf.ones([3, 20]), tf.constant([0] * 63 + [20]))
    assert plans


@pytest.mark.parametrize("bad", [(-1, 0), (0, -1), (64, 0), (0, 64)])
def test_a_bad_label_is_reported_along_rows_and_along_columns(bad):
    def loss(x, across, down):
        s, loss = scores(x, x + 1), tf.nn.sparse_softmax_cross_entropy_with_logits
        return loss(across, s) + loss(down, tf.transpose(s))

    labels = [tf.constant([0] * 63 + [last]) for last in bad]
    with small_blocks() as plans, pytest.raises(tf.errors.InvalidArgumentError, match="index"):
        tf.function(loss)(tf.ones([64, 3]), *labels)
    assert plans


@pytest.mark.parametrize("name", READERS)
def test_a_matrix_that_is_looped_over_turned_shifted_picked_or_sorted(name):
    """The fuzzer tries the other orders."""
    order = 2 + list(READERS).index(name) % 2
    with small_blocks() as plans:
        check(derivative(READERS[name], order), operands(0, (2,), 47, 47))
    assert plans or name == "bodies"  # Its matrix is in a body, which is planned apart.
    for order in (0, 2):
        graph = planned(derivative(READERS[name], order), *[(2, 1 << 17, 16)] * 3)
        stored = graph.nodes if name == "bodies" else all_nodes(graph)
        assert max(x.type.size for node in stored for x in node.outputs) < (1 << 17) ** 2 / 16


def test_heads_that_are_regrouped_beside_a_shift_stay_heads():
    def f(q, k, v):
        s = tf.reshape(tf.tanh(scores(q + v, k)), [2, 2, 47, 47])
        return tf.reduce_sum((s[..., 1:, 1:] - s[..., :-1, :-1]) ** 2, [2, 3])

    with small_blocks() as plans:
        check(derivative(f, 1), operands(0, (1, 4), 47, 47))
    assert plans


def test_a_loop_keeps_a_matrix_that_is_cheaper_to_read_than_to_make():
    assert largest(planned(READERS["scalings"], *[(2, 2048, 16)] * 3)) >= 2048**2


@pytest.mark.parametrize("reader", ["squared", "changed in the loop", "returned"])
def test_a_loop_whose_matrix_is_needed_whole_is_left_as_it_is(reader):
    def f(q, k, v):
        s = tf.nn.softmax(scores(q, k))
        with tf.GradientTape() as tape:
            tape.watch(s)
            if reader == "changed in the loop":
                y = tf.foldl(lambda m, t: tf.tanh(m + t), v[0, :3, 0], s)
            else:
                y = tf.foldl(lambda x, t: tf.tanh(s @ x + t), v[0, :3, 0], v)
        slope = tape.gradient(y, s)
        return slope if reader == "returned" else tf.reduce_sum(slope**2, -1)

    with small_blocks():
        check(derivative(f, 0), operands(0, (2,), 47, 47))


@pytest.mark.parametrize("bad", [(-1, 0), (0, 64), (64, 0)])
def test_a_bad_pair_is_reported(bad):
    def picked(x, pairs):
        return tf.gather_nd(tf.nn.softmax(scores(x, x + 1)), pairs)

    with small_blocks() as plans, pytest.raises(tf.errors.InvalidArgumentError, match="range"):
        tf.function(picked)(tf.ones([64, 3]), tf.constant([(1, 2), bad]))
    assert plans


def test_effects_keep_their_order(capsys):
    def f(x, y, z):
        weights = tf.exp(x[:, None] * y)
        first = tf.reduce_sum(weights)
        tf.print("first", first, output_stream=sys.stdout)
        tf.print("second", output_stream=sys.stdout)
        return tf.reduce_sum(weights * tf.cumsum(z))

    with small_blocks() as plans:
        assert tf.function(f)(tf.zeros([32]), tf.ones([32]), tf.ones([32])) == 32 * 528
    assert plans and capsys.readouterr().out.split() == ["first", "1024", "second"]


def scores(q, k):
    return tf.matmul(q, k, transpose_b=True)


def any_and_all(q, k, v):
    positive = scores(q, k) > 2
    return tf.cast(tf.reduce_any(positive, -2), q.dtype) + tf.cast(
        tf.reduce_all(~positive), q.dtype
    )


def norms(q, k, v):
    return tf.reduce_sum(tf.exp(-tf.norm(q[..., :, None, :] - k[..., None, :, :], axis=-1)) @ v)


def diagonal_loss(q, k, v):
    s = scores(q + v, k)
    return tf.reduce_sum(tf.reduce_logsumexp(s, -1) - tf.linalg.diag_part(s))


def picked_loss(q, k, v):
    labels = tf.broadcast_to(tf.range(q.shape[-2]) % 5, q.shape[:-1])
    return tf.reduce_sum(tf.gather(tf.nn.log_softmax(scores(q + v, k)), labels, batch_dims=2) ** 2)


def relative_bias(q, k, v):
    i, j = tf.range(q.shape[-2])[:, None], tf.range(k.shape[-2])
    s = scores(q, k) + tf.gather(v[0, :9, 0], tf.clip_by_value(i - j, -4, 4) + 4)
    return tf.reduce_sum(tf.tanh(tf.nn.softmax(tf.where(j <= i, s, -1e30)) @ v))


def symmetric_loss(q, k, v):
    s, labels = scores(q + v, k), tf.broadcast_to(tf.range(q.shape[-2]), q.shape[:-1])
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits
    return tf.reduce_mean(loss(labels, s) + loss(labels, tf.transpose(s, [0, 2, 1])))


def symmetric_dense_loss(q, k, v):
    s, labels = scores(q[0] + v[1], k[0]), tf.eye(q.shape[-2], dtype=q.dtype)
    loss = tf.nn.softmax_cross_entropy_with_logits
    return tf.reduce_mean(loss(labels, s) + loss(labels, tf.transpose(s)))


def every_other_column(q, k, v):
    return tf.reduce_sum(tf.reduce_logsumexp(scores(q + v, k)[..., ::2], -1))


def next_token_loss(q, k, v):
    s = scores(q + v, k)[:, :-1]
    labels = tf.broadcast_to(tf.range(s.shape[1])[:, None] % 5, [*s.shape[:2], 1])
    return tf.reduce_mean(tf.gather(tf.nn.log_softmax(s), labels, batch_dims=2))


@pytest.mark.parametrize(
    ("loss", "order"),
    [
        (every_other_column, 2),
        (next_token_loss, 2),
        (attention(weights="sink and dropout"), 1),
        (any_and_all, 0),
        (norms, 1),
        (diagonal_loss, 2),
        (picked_loss, 2),
        (relative_bias, 2),
        (symmetric_loss, 2),
        (symmetric_dense_loss, 2),
        (attention(weights="sink"), 2),
        (attention(weights="stick breaking"), 2),
        (attention(weights="neighbours"), 1),
        (attention(weights="running down"), 1),
    ],
)
def test_other_readers_of_a_matrix(loss, order):
    with small_blocks() as plans:
        check(derivative(loss, order), operands(0, (2,), 47, 47))
    assert plans
    assert largest(planned(derivative(loss, min(order, 1)), *[(2, 8192, 16)] * 3)) < 8192**2 / 4
