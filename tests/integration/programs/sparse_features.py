"""Sparse and ragged bags of words, and a graph convolution by a sparse matrix, to second order."""

import numpy as np


def run(tf):
    rng = np.random.default_rng(1)
    table = tf.Variable(rng.normal(size=(50, 4)).astype(np.float32))
    words = tf.ragged.constant([[3, 7, 3], [49], [0, 1, 2, 7]], tf.int64)
    weights = words.with_values(tf.constant(rng.uniform(0.5, 2, size=8), tf.float32))
    edges = tf.sparse.reorder(
        tf.SparseTensor([[2, 0], [0, 1], [1, 1], [0, 2]], [0.5, 1.0, -2.0, 0.25], [3, 3])
    )

    @tf.function
    def loss(ids, weights, edges):
        bags = tf.nn.embedding_lookup_sparse(table, ids, weights, combiner="mean")
        return tf.reduce_sum(tf.tanh(tf.sparse.sparse_dense_matmul(edges, bags)) ** 2)

    with tf.GradientTape() as outer:
        outer.watch(edges.values)
        with tf.GradientTape() as inner:
            value = loss(words.to_sparse(), weights.to_sparse(), edges)
        gradient = tf.convert_to_tensor(inner.gradient(value, table))
        size = tf.reduce_sum(gradient**2)
    return {
        "from_ragged": loss(words, weights, edges).numpy(),
        "gradient": gradient.numpy(),
        "mixed": outer.gradient(size, edges.values).numpy(),
        "padded": words.to_tensor(-1).numpy(),
        "pooled": tf.reduce_mean(tf.gather(table, words), axis=1).numpy(),
        "dense": tf.sparse.to_dense(tf.sparse.transpose(edges)).numpy(),
    }
