"""Private fine-tuning of distilgpt2 on Python's language reference, by LoRA and DP-SGD.

    python examples/private_lora.py [FIGURE.png]

Needs the extras `examples`, `hub` and `privacy`. What the epsilon protects is each passage.
"""

import sys
from pydoc_data.topics import topics

import gpt2
import numpy as np
from matplotlib.figure import Figure

import tapeflow as tf

EPSILON, DELTA, MAX_NORM = 4.0, 1e-5, 1.0
BATCH, STEPS, LENGTH, RANK, RATE = 32, 20, 32, 4, 0.5
HELD_OUT, EVERY = 16, 4  # Passages that stand for public data, and steps between scores on them.


def passages():
    """Rows of tokens. Topics repeat each other, and a repeated row would be less protected."""
    paragraphs = sorted(
        {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    )
    tokens = np.int32(gpt2.load_tokenizer().encode("\n".join(paragraphs)).ids)
    rows = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    return np.random.default_rng(0).permutation(rows)


def new_adapters(weights):
    """Two thin matrices for the output of each block's MLP. Their product starts at zero."""
    generator, adapters = tf.random.Generator.from_seed(0), {}
    for name in weights:
        if name.endswith("mlp.c_proj.weight"):
            inputs, outputs = weights[name].shape
            down = generator.normal([inputs, RANK], stddev=0.5)  # Large, so noise hardly moves it.
            pair = [tf.Variable(down), tf.Variable(tf.zeros([RANK, outputs]))]
            adapters[name.removesuffix(".weight")] = pair
    return adapters


def text_loss(weights, adapters, rows):
    def dense(name, x):
        y = gpt2.affine(weights, name, x)
        return y + x @ adapters[name][0] @ adapters[name][1] if name in adapters else y

    scores = gpt2.logits(weights, rows[:, :-1], dense)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(rows[:, 1:], scores))


def train(weights, rows, held_out):
    """Returns pairs of the epsilon so far and the held-out perplexity."""
    adapters, accountant = new_adapters(weights), tf.privacy.Accountant()
    sampler = tf.privacy.PoissonSampler(len(rows), BATCH / len(rows), STEPS, pad_to=8)
    multiplier = tf.privacy.noise_multiplier(EPSILON, sampler.sampling_rate, STEPS, DELTA)
    noise, score = tf.privacy.SecureNoise(), tf.function(text_loss)

    def loss(adapters, row):
        return text_loss(weights, adapters, row[None])

    @tf.function
    def step(batch, mask):
        accountant.step(multiplier, sampler.sampling_rate)
        gradient = tf.func.clipped_gradient(
            loss, adapters, batch, MAX_NORM, multiplier, noise, BATCH, mask=mask, chunk_size=8
        )
        tf.nest.map_structure(lambda v, g: v.assign_sub(RATE * g), adapters, gradient)

    def report():
        spent, perplexity = accountant.epsilon(DELTA), np.exp(score(weights, adapters, held_out))
        print(f"step {accountant.steps}: epsilon {spent:.2f}, perplexity {perplexity:.1f}")
        return spent, perplexity

    print(f"{len(rows)} passages, noise multiplier {multiplier:.3f}, delta {DELTA}")
    curve = [report()]
    for chosen, mask in sampler:
        step(rows[chosen], mask)
        if accountant.steps % EVERY == 0:
            curve.append(report())
    return curve


def main(path="private_lora.png"):
    rows = passages()
    curve = train(gpt2.load_weights(), rows[HELD_OUT:], rows[:HELD_OUT])
    epsilons, perplexities = zip(*curve, strict=True)
    steps = range(0, STEPS + 1, EVERY)
    top, bottom = Figure(layout="tight").subplots(2, sharex=True)
    top.plot(steps, perplexities, marker="o")
    top.set(ylabel="held-out perplexity", title="Private LoRA fine-tuning of distilgpt2")
    bottom.plot(steps, epsilons, marker="o")
    bottom.set(xlabel="step", xticks=steps, ylabel=f"epsilon, at a delta of {DELTA}")
    top.figure.savefig(path)
    return curve


if __name__ == "__main__":
    main(*sys.argv[1:])
