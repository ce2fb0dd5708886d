"""GPT-2 as a plain function of its published weights, for the examples that need a language model.

Needs the extras `examples` and `hub`. distilgpt2 is a download of 350 MB on the first run.
"""

import functools
import itertools

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tapeflow as tf

REPOSITORY = "distilbert/distilgpt2"
HEAD_WIDTH = 64


def load_weights(repository=REPOSITORY):
    """A dict of tensors, with names such as "wte.weight" and "h.0.mlp.c_fc.bias"."""
    arrays = load_file(hf_hub_download(repository, "model.safetensors"))
    # The file also holds each block's causal mask, which is no weight.
    names = [name for name in arrays if not name.endswith(".attn.bias")]
    return {name.removeprefix("transformer."): tf.constant(arrays.pop(name)) for name in names}


def load_tokenizer(repository=REPOSITORY):
    """A tokenizer with `encode(text).ids` and `decode(ids)`."""
    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()


def affine(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def normalized(weights, name, x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    x = (x - mean) * tf.math.rsqrt(variance + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attend(packed):
    """Causal self-attention, on queries, keys and values that lie side by side."""
    batch, length, _ = packed.shape
    q, k, v = (tf.reshape(x, [batch, length, -1, HEAD_WIDTH]) for x in tf.split(packed, 3, -1))
    scores = tf.einsum("bihd,bjhd->bhij", q, k) * HEAD_WIDTH**-0.5
    is_earlier = tf.range(length)[:, None] >= tf.range(length)
    attention = tf.nn.softmax(tf.where(is_earlier, scores, -1e30))
    return tf.reshape(tf.einsum("bhij,bjhd->bihd", attention, v), [batch, length, -1])


def logits(weights, tokens, dense=None):
    """The scores of the next token, of shape [batch, length, vocabulary].

    `dense(name, x)` replaces the dense layers, such as "h.0.attn.c_attn", as an adapter does.
    """
    dense = dense or functools.partial(affine, weights)
    x = tf.gather(weights["wte.weight"], tokens)
    x += tf.gather(weights["wpe.weight"], tf.range(tokens.shape[1]))
    blocks = (f"h.{i}" for i in itertools.count())
    for block in list(itertools.takewhile(lambda b: f"{b}.ln_1.bias" in weights, blocks)):
        packed = dense(f"{block}.attn.c_attn", normalized(weights, f"{block}.ln_1", x))
        x += dense(f"{block}.attn.c_proj", attend(packed))
        hidden = dense(f"{block}.mlp.c_fc", normalized(weights, f"{block}.ln_2", x))
        x += dense(f"{block}.mlp.c_proj", tf.nn.gelu(hidden, approximate=True))
    head = weights.get("lm_head.weight", weights["wte.weight"])  # The published models tie the two.
    return tf.einsum("btd,vd->btv", normalized(weights, "ln_f", x), head)
