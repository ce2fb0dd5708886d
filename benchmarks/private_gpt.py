#!/usr/bin/env python3
"""Times a private step on all of distilgpt2's weights, beside Opacus.

    benchmarks/curvature_peers.sh
    python benchmarks/private_gpt.py [--batch 16] [--tokens 128] [--tied] [--small]

A step clips, adds noise from the framework's own generator, and updates the weights. Opacus is at
its fastest with ghost clipping, which refuses tied weights. So by default both untie the output
layer. With `--tied` both keep it tied, and Opacus stores each example's gradient, in about 8 GB.
`--small` cuts the model down to one block and 2,048 words. Needs the extras `examples` and `hub`.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from safetensors.numpy import load_file, save_file

sys.path.append(str(Path(__file__).parents[1] / "examples"))
MAX_NORM, RATE, HEAD_WIDTH, TOLERANCE = 1.0, 1e-4, 64, 5e-3


def tapeflow_step(arrays, rows):
    """A function from the noise multiplier to the gradients, which takes a step."""
    import gpt2

    import tapeflow as tf

    weights = {name: tf.Variable(arrays.pop(name)) for name in list(arrays)}
    generator = tf.random.Generator.from_seed(0)

    def loss(weights, row):
        scores = gpt2.logits(weights, row[None, :-1])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(row[None, 1:], scores))

    @tf.function
    def step(rows, noise):
        gradient = tf.func.clipped_gradient(loss, weights, rows, MAX_NORM, noise, generator)
        for name, weight in weights.items():
            weight.assign_sub(RATE * gradient[name])
        return {name: tf.reshape(g, [-1])[:4096] for name, g in gradient.items()}

    return lambda noise: step(rows, tf.constant(noise))


def torch_model(arrays):
    """GPT-2 from the layers that Opacus knows, and those layers by name."""
    import torch
    from torch import nn

    layers = {}
    for name in [name.removesuffix(".weight") for name in arrays if name.endswith(".weight")]:
        weight, bias = torch.from_numpy(arrays.pop(f"{name}.weight")), arrays.get(f"{name}.bias")
        if name in ("wte", "wpe"):
            layer = nn.Embedding(*weight.shape, device="meta")
        elif weight.ndim == 1:
            layer = nn.LayerNorm(len(weight))
        else:
            weight = weight if name == "lm_head" else weight.T.contiguous()
            layer = nn.Linear(*weight.shape[::-1], bias=bias is not None, device="meta")
        layer.weight = nn.Parameter(weight)
        if bias is not None:
            layer.bias = nn.Parameter(torch.from_numpy(bias))
        layers[name] = layer
    named = dict(layers)
    if "lm_head" not in layers:
        layers["lm_head"] = nn.Linear(*layers["wte"].weight.shape[::-1], bias=False, device="meta")
        layers["lm_head"].weight = layers["wte"].weight

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(layers.values())

        def forward(self, tokens):
            places = torch.arange(tokens.shape[1]).expand_as(tokens)
            x = layers["wte"](tokens.contiguous()) + layers["wpe"](places.contiguous())
            for block in sorted(name[:-4] for name in layers if name.endswith("ln_1")):
                packed = layers[f"{block}attn.c_attn"](layers[f"{block}ln_1"](x))
                q, k, v = packed.unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
                mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + layers[f"{block}attn.c_proj"](mixed.transpose(1, 2).flatten(2))
                hidden = layers[f"{block}mlp.c_fc"](layers[f"{block}ln_2"](x))
                x = x + layers[f"{block}mlp.c_proj"](nn.functional.gelu(hidden, approximate="tanh"))
            return layers["lm_head"](layers["ln_f"](x))

    return Model(), named


def opacus_step(arrays, rows):
    import torch
    from opacus import GradSampleModule, optimizers
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    model, layers = torch_model(arrays)
    rows, entropy = torch.from_numpy(rows).long(), torch.nn.CrossEntropyLoss()
    plain = torch.optim.SGD(model.parameters(), RATE)
    settings = {"noise_multiplier": 0, "max_grad_norm": MAX_NORM, "expected_batch_size": len(rows)}
    if "lm_head" in layers:
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=MAX_NORM)
        optimizer = optimizers.DPOptimizerFastGradientClipping(plain, **settings)
        criterion = DPLossFastGradientClipping(model, optimizer, entropy)
    else:
        model, optimizer = GradSampleModule(model), optimizers.DPOptimizer(plain, **settings)

    def step(noise):
        optimizer.noise_multiplier = noise
        optimizer.zero_grad(set_to_none=True)
        scores = model(rows[:, :-1])
        pair = scores.flatten(0, 1), rows[:, 1:].flatten()
        (criterion(*pair, shape=scores.shape) if "lm_head" in layers else entropy(*pair)).backward()
        optimizer.step()
        found = {}
        for name, layer in layers.items():
            for kind, weight in layer.named_parameters():
                dense = (
                    isinstance(layer, torch.nn.Linear) and name != "lm_head" and kind == "weight"
                )
                corner = weight.grad[:, :8].T if dense else weight.grad
                found[f"{name}.{kind}"] = corner.flatten()[:4096].clone()
        return found

    return step


STEPS = {"tapeflow": tapeflow_step, "opacus": opacus_step}


def measure(contender, folder, repeats):
    """Runs in the contender's own environment. The first step has no noise, to compare values."""
    step = STEPS[contender](load_file(f"{folder}/model.safetensors"), np.load(f"{folder}/rows.npy"))
    values = np.concatenate([np.asarray(g) for _, g in sorted(step(0.0).items())])
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step(1.0)
        times.append(time.perf_counter() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    np.savez(f"{folder}/{contender}.npz", time=min(times), megabytes=megabytes, values=values)


def prepare(folder, options):
    import gpt2

    arrays = {name: np.asarray(x) for name, x in gpt2.load_weights().items()}
    if options.small:
        arrays = {k: x for k, x in arrays.items() if not k.startswith("h.") or k.startswith("h.0.")}
        arrays["wte.weight"] = arrays["wte.weight"][:2048]
    if not options.tied:
        arrays["lm_head.weight"] = arrays["wte.weight"].copy()
    save_file(arrays, f"{folder}/model.safetensors")
    text = " ".join(" ".join(topics.values()).split())
    tokens = np.int32(gpt2.load_tokenizer().encode(text).ids) % len(arrays["wte.weight"])
    np.save(f"{folder}/rows.npy", np.resize(tokens, (options.batch, options.tokens + 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers = Path(os.environ.get("PEERS", Path.home() / ".cache/tapeflow-peers"))
    parser.add_argument(
        "--opacus", default=peers / "opacus/bin/python", help="a Python that has it"
    )
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--tied", action="store_true")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        name, folder = options.part
        return measure(name, folder, options.repeats) if name in STEPS else prepare(folder, options)
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory starts from its parent's, so even the weights are read in a child.
        for name in "prepare", *STEPS:
            python = options.opacus if name == "opacus" else sys.executable
            subprocess.run([python, __file__, *sys.argv[1:], "--part", name, folder], check=True)
        ours, theirs = (dict(np.load(f"{folder}/{name}.npz")) for name in STEPS)
    for name, result in zip(STEPS, (ours, theirs), strict=True):
        print(f"{name:10}{result['time']:8.2f} s{result['megabytes']:8.0f} MB")
    gap = abs(ours["values"] - theirs["values"]).max() / abs(ours["values"]).max()
    print(f"lead {theirs['time'] / ours['time']:.2f}, and the gradients differ by {gap:.1e}")
    return None if gap < TOLERANCE else "the gradients disagree"


if __name__ == "__main__":
    sys.exit(main())
