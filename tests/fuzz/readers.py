"""Losses on a square pairwise matrix that is not simply read row by row."""

import tapeflow as tf


def _flip(x):
    return tf.linalg.matrix_transpose(x)


def _scores(q, k):
    return tf.matmul(q, k, transpose_b=True) / 2


def _distances(q, k):
    return tf.reduce_sum((q[..., :, None, :] - k[..., None, :, :]) ** 2, -1)


def _attend(s, v):
    return tf.reduce_sum(tf.tanh(tf.nn.softmax(s) @ v))


def _repeat(step, state, count=3):
    return tf.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, step(x)), (0, state))[1]


def _sinkhorn_step(cost, g):
    f = -tf.reduce_logsumexp(g[..., None, :] - cost, -1)
    return -tf.reduce_logsumexp(f[..., :, None] - cost, -2)


def sinkhorn(q, k, v):
    cost = _distances(q, k) / 4
    g = _repeat(lambda g: _sinkhorn_step(cost, g), v[..., 0])
    return tf.reduce_sum(tf.nn.softmax(g[..., None, :] - cost) * cost)


def sinkhorn_until_it_settles(q, k, v):
    cost = 1 - _scores(q, k)

    def step(change, g):
        new = _sinkhorn_step(cost, g)
        return tf.reduce_max(tf.abs(new - g)), new

    start = tf.constant(1, q.dtype), v[..., 0]
    g = tf.while_loop(lambda change, g: change > 1e-2, step, start, maximum_iterations=6)[1]
    return tf.reduce_sum(tf.sin(g))


def scalings(q, k, v):
    kernel = tf.exp(-_distances(q, k) / 8)

    def step(u):
        return 1 / tf.linalg.matvec(kernel, 1 / tf.linalg.matvec(kernel, u, transpose_a=True))

    return tf.reduce_sum(tf.math.log(_repeat(step, tf.sigmoid(v[..., 0]))))


def diffusion(q, k, v):
    weights = tf.nn.softmax(_scores(q, k))
    states = tf.scan(lambda x, t: tf.tanh(weights @ x + t), tf.range(3, dtype=q.dtype), v)
    return tf.reduce_sum(states**2)


def nested_loops(q, k, v):
    weights = tf.nn.softmax(_scores(q, k))
    return tf.reduce_sum(_repeat(lambda x: _repeat(lambda y: tf.tanh(weights @ y + x), x, 2), v, 2))


def two_loops(q, k, v):
    s = _scores(q, k)
    g = _repeat(lambda g: _sinkhorn_step(s, g), v[..., 0], 2)
    return tf.reduce_sum(tf.sin(_repeat(lambda g: _sinkhorn_step(-s, g), tf.sin(g), 2)))


def made_in_the_loop(q, k, v):
    return tf.reduce_sum(_repeat(lambda x: tf.tanh(tf.nn.softmax(_scores(q, k)) @ x), v))


def through_a_branch(q, k, v):
    s = _scores(q, k)
    s = tf.cond(tf.reduce_sum(v) > 0, lambda: tf.nn.softmax(s), lambda: tf.sigmoid(s) / 9)
    return tf.reduce_sum(tf.tanh(s @ v))


def read_by_a_branch(q, k, v):
    s = _scores(q, k)
    return tf.cond(tf.reduce_max(s) > 3, lambda: _attend(s, v), lambda: tf.reduce_mean(s * s))


def _pairs(s):
    rows = tf.range(s.shape[-1])
    pairs = tf.stack([rows * 5 % s.shape[-1], rows * rows % 7], 1)
    return tf.broadcast_to(pairs, [*s.shape[:-2], *pairs.shape])


def some_pairs(q, k, v):
    s = tf.nn.log_softmax(_scores(q + v, k))
    return tf.reduce_sum(tf.gather_nd(s, _pairs(s), batch_dims=s.ndim - 2) ** 2)


def overwritten_pairs(q, k, v):
    s = _scores(q[0], k[0])
    s = tf.tensor_scatter_nd_update(s, _pairs(s), tf.range(len(s), dtype=s.dtype) % 3)
    return _attend(tf.tensor_scatter_nd_add(s, _pairs(s)[:, ::-1], v[1, :, 0]), v[0])


def plus_its_transpose(q, k, v):
    s = _scores(q, k)
    return _attend(s + _flip(s), v)


def neighbour_embedding(q, k, v):
    p, t = tf.nn.softmax(-_distances(q, k)), 1 / (1 + _distances(v, v))
    return -tf.reduce_sum((p + _flip(p)) * tf.math.log(t / tf.reduce_sum(t)))


def soft_targets(q, k, v):
    s, targets = _scores(q + v, k), tf.nn.softmax(_scores(q, q) + _scores(k, k))
    loss = tf.nn.softmax_cross_entropy_with_logits
    return tf.reduce_mean(loss(targets, s) + loss(targets, _flip(s)))


def relative_shift(q, k, v):
    by_distance, (*batch, n, _) = _scores(q, v), q.shape
    padded = tf.pad(by_distance, [[0, 0]] * len(batch) + [[0, 0], [1, 0]])
    return _attend(_scores(q, k) + tf.reshape(padded, [*batch, n + 1, n])[..., 1:, :], v)


def relative_shift_with_memory(q, k, v):
    q, length = q[:, 7:], k.shape[1]
    s = tf.einsum("bid,bjd->ijb", q, tf.concat([v, k[:, :1]], 1))
    s = tf.reshape(tf.reshape(s, [length + 1, length - 7, -1])[1:], [length - 7, length, -1])
    return _attend(_scores(q, k) + tf.transpose(s, [2, 0, 1]), v)


def relative_gather(q, k, v):
    i = tf.range(q.shape[-2])
    places = tf.broadcast_to(tf.abs(i[:, None] - i), [*q.shape[:-1], len(i)])
    return _attend(_scores(q, k) + tf.gather(_scores(q, v), places, batch_dims=q.ndim - 1), v)


def off_the_diagonal(q, k, v):
    n = q.shape[-2]
    others = tf.reshape(tf.reshape(_scores(q[0] + v[1], k[0]), [-1])[:-1], [n - 1, n + 1])[:, 1:]
    return tf.reduce_sum(tf.reduce_logsumexp(tf.reshape(others, [n, n - 1]), 1))


def differences(q, k, v):
    s = tf.tanh(_scores(q + v, k))
    return tf.reduce_sum((s[..., 1:, 1:] - s[..., :-1, :-1]) ** 2)


def bordered(q, k, v):
    s = tf.pad(_scores(q + v, k), [[0, 0]] * (q.ndim - 2) + [[0, 1], [0, 1]], constant_values=1)
    return tf.reduce_sum(tf.reduce_logsumexp(s, -1) * tf.reduce_logsumexp(s, -2))


def four_quarters(q, k, v):
    s = tf.concat([tf.concat([_scores(a, q), _scores(a, k)], -1) for a in (k, v)], -2)
    return tf.reduce_sum(tf.reduce_logsumexp(s, -1) * tf.reduce_logsumexp(s, -2))


def flipped_and_strided(q, k, v):
    return _attend(tf.sin(_scores(q, k))[..., ::2, ::-1], v)


def subset(q, k, v):
    chosen = tf.range(q.shape[-2] - 3) ** 2 % q.shape[-2]
    s = tf.gather(tf.gather(tf.tanh(_scores(q + v, k)), chosen, axis=-2), chosen[::-1], axis=-1)
    return tf.reduce_sum(tf.reduce_logsumexp(s, -1) * tf.reduce_logsumexp(s, -2))


def capped_logits(q, k, v):
    logits = 3 * tf.tanh(q @ _flip(k[0]) + v[0, :, 0])[:, :-1]
    labels = tf.broadcast_to(tf.range(logits.shape[1]) % 5, logits.shape[:2])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def talking_heads(q, k, v):
    return _attend(tf.einsum("hij,hg->gij", _scores(q, k), v[:, :2, 0]), v)


def quadrants(q, k, v):
    kernel, n = tf.exp(_scores(q + v, k) / 4), q.shape[-2] // 2
    within = tf.reduce_mean(kernel[:, :n, :n]) + tf.reduce_mean(kernel[:, n:, n:])
    return (within - 2 * tf.reduce_mean(kernel[:, :n, n:])) ** 2


def positives_off_the_diagonal(q, k, v):
    s, n = _scores(q + v, k), q.shape[-2] // 2
    positives = tf.linalg.diag_part(s[:, :n, -n:]) + tf.linalg.diag_part(s[:, -n:, :n])
    return tf.reduce_sum(tf.reduce_logsumexp(s, -1)) - tf.reduce_sum(positives)


def a_row_and_a_column(q, k, v):
    s = tf.tanh(_scores(q, k))
    return _attend(s, v) + tf.reduce_sum(s[:, 0] * s[:, :, -1]) + s[1, 3, 4]


def positions_both_ways(q, k, v):
    i = tf.range(q.shape[-2])
    places = tf.broadcast_to(tf.clip_by_value(i[:, None] - i, -1, 0) + 1, [2, len(i), len(i)])
    across, down = (tf.gather(_scores(x, v[:, :2]), places, batch_dims=2) for x in (q, k))
    return _attend(_scores(q, k) + across + _flip(down), v)


def branch_in_a_loop(q, k, v):
    weights = tf.nn.softmax(_scores(q, k))

    def step(x, t):
        return tf.cond(t > 0, lambda: tf.tanh(weights @ x), lambda: tf.sin(x))

    return tf.reduce_sum(tf.foldl(step, tf.range(3), v) ** 2)


def bodies(q, k, v):
    def step(x):
        return x + tf.nn.softmax(-_distances(x, k)) @ v

    return tf.reduce_sum(tf.sin(_repeat(step, q, 2)))


def best_scores(q, k, v):
    return tf.reduce_sum(tf.math.top_k(_scores(q + v, k), 2).values ** 2)


def best_scores_both_ways(q, k, v):
    s = _scores(q + v, k)
    return tf.reduce_sum(tf.math.top_k(s, 2).values * tf.math.top_k(_flip(s), 2).values)


def nearest_neighbours(q, k, v):
    return tf.reduce_sum(tf.math.top_k(-_distances(q + v, k), 2).values ** 2)


def nearest_both_ways(q, k, v):
    d = _distances(q + v, k)
    return tf.reduce_sum(tf.math.top_k(-d, 2).values) + tf.reduce_sum(tf.reduce_min(d, -2) ** 2)


def nearest_centre(q, k, v):
    centres = tf.gather(v, tf.argmin(_distances(q, k), -1), batch_dims=q.ndim - 2)
    return tf.reduce_sum((q - centres + k) ** 2)


def sorted_rows(q, k, v):
    return tf.reduce_sum(tf.tanh(tf.sort(_scores(q, k)) @ v / 50))


READERS = {name: f for name, f in list(globals().items()) if callable(f) and name[0] != "_"}
