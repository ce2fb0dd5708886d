"""Fine-tunes distilgpt2 on sentences of Python's reference manual, and then finds those that most
influence one of its predictions, by EK-FAC in the 28 million weights of its MLPs.

Needs the extras `examples` and `hub`. Under `mpiexec`, the ranks share the influence computation.
"""

import argparse
import re
import textwrap
from pydoc_data.topics import topics

import gpt2
import numpy as np
from matplotlib.figure import Figure

import tapeflow as tf

LENGTH, BATCH, SHOWN = 24, 8, 8
PROMPT, ANSWER = "If no handler matches, the interpreter raises an", " exception"


def sentences(tokenizer, count):
    """Short sentences of plain prose, from the text that `help()` shows."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = dict.fromkeys(re.findall(r'(?<=\. )[A-Z][A-Za-z ,"]{30,}\.(?= )', text))
    short = [x for x in found if len(tokenizer.encode(x).ids) <= LENGTH]
    return [short[i] for i in np.random.default_rng(0).permutation(len(short))[:count]]


def as_batch(tokenizer, texts):
    """Padded tokens, and for each token but the first whether it is to be predicted."""
    tokens, mask = np.zeros((len(texts), LENGTH), np.int32), np.zeros((len(texts), LENGTH), "f4")
    for row, text in enumerate(texts):
        ids = tokenizer.encode(text).ids
        tokens[row, : len(ids)], mask[row, : len(ids)] = ids, 1
    return tokens, mask[:, 1:]


def loss(logits, batch):
    """The mean over sentences of minus their log-probability."""
    tokens, mask = batch
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits)
    return tf.reduce_mean(tf.reduce_sum(losses * mask, 1))


def fine_tune(model, variables, batches):
    @tf.function
    def step(batch):
        gradients = tf.func.grad(lambda v: loss(model(v, batch), batch))(variables)
        for name, variable in variables.items():
            variable.assign_sub(1e-3 * gradients[name])

    for batch in batches:
        step(tf.nest.map_structure(tf.constant, batch))


def draw(texts, scores, path):
    axes = Figure(figsize=(10, 5), layout="tight").subplots()
    axes.barh([textwrap.fill(text, 60) for text in texts], scores)
    axes.invert_yaxis()
    axes.set_xlabel("influence score")
    axes.ticklabel_format(axis="x", scilimits=(-3, 3))
    axes.figure.suptitle(f"What makes “{ANSWER.strip()}” likely after “{PROMPT}”")
    axes.figure.savefig(path)


def main(path="influential_sentences.png", count=128):
    weights, tokenizer = gpt2.load_weights(), gpt2.load_tokenizer()
    names = [name for name in weights if ".mlp." in name and name.endswith(".weight")]
    variables = {name: tf.Variable(weights.pop(name)) for name in names}

    def model(variables, batch):
        return gpt2.logits(weights | variables, batch[0][:, :-1])

    texts = sentences(tokenizer, count)
    batches = [as_batch(tokenizer, texts[i : i + BATCH]) for i in range(0, len(texts), BATCH)]
    fine_tune(model, variables, batches)

    tokens, mask = as_batch(tokenizer, [PROMPT + ANSWER])
    mask[:, : len(tokenizer.encode(PROMPT).ids) - 1] = 0  # Only the answer counts.
    # The wide side of each weight gets a diagonal factor, which saves minutes.
    ekfac = tf.curvature.EKFAC(model, loss, variables, batches, fisher="sampled", max_factor=1024)
    damping = 0.1 * ekfac.trace() / ekfac.shape[0]  # A tenth of the mean eigenvalue.
    scores = tf.curvature.influence(ekfac, [(tokens, mask)], damping=damping).numpy()[0]

    best = np.argsort(-scores)[:SHOWN]
    if tf.distribute.rank() == 0:
        print(f"{PROMPT} ...{ANSWER}")
        for i in best:
            print(f"{scores[i]:12.1f}  {texts[i]}")
        draw([texts[i] for i in best], scores[best], path)
    return texts, scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="influential_sentences.png", help="the figure")
    parser.add_argument("--sentences", type=int, default=128, help="how many to train on")
    options = parser.parse_args()
    main(options.path, options.sentences)
