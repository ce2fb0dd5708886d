"""Scaled dot-product attention, as its plain formula, so that every derivative of it exists."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import as_dtype, inexact, precise, promote
from keras_tapeflow.src.ops.shapes import size_of


def _share_heads(x: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
    """Gives each head of the query its key or value, where a group of heads shares one."""
    if x.shape[2] is not None and x.shape[2] == query.shape[2]:
        return x
    return tf.repeat(x, size_of(query, 2) // size_of(x, 2), axis=2)


def dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    bias: TensorLike | None = None,
    mask: TensorLike | None = None,
    scale: TensorLike | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> tf.Tensor:
    """`flash_attention` changes nothing: the compiler decides how to schedule the formula."""
    q, k, v = promote(query, key, value, rule=inexact)
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4:
        raise ValueError(
            "`dot_product_attention` only supports 4D inputs. "
            f"Received: query.shape={q.shape}, key.shape={k.shape}, value.shape={v.shape}"
        )
    dtype = precise(q.dtype)
    q, k = as_dtype(q, dtype), as_dtype(k, dtype)
    factor = tf.math.rsqrt(tf.cast(size_of(q, 3), dtype)) if scale is None else scale
    logits = tf.einsum("btnh,bsnh->bnts", q, _share_heads(k, q)) * as_dtype(factor, dtype)
    if bias is not None:
        logits = logits + as_dtype(bias, dtype)
    if attn_logits_soft_cap is not None:
        logits = attn_logits_soft_cap * tf.tanh(logits / attn_logits_soft_cap)
    # With a finite floor, a query that may see no key weighs them all alike, as elsewhere in Keras.
    floor = float(dtype.min) / 2
    if mask is not None:
        logits = tf.where(as_dtype(mask, tf.bool), logits, floor)
    if is_causal:
        logits = tf.where(
            tf.range(size_of(k, 1)) <= tf.range(size_of(q, 1))[:, None], logits, floor
        )
    weights = as_dtype(tf.nn.softmax(logits), v.dtype)
    return tf.einsum("bnts,bsnh->btnh", weights, _share_heads(v, q))
