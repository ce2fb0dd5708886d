"""ResNet-50 on ONNX Runtime, exported with an unknown batch from tapeflow and from PyTorch.

    python benchmarks/export.py --torch-python PYTHON

PYTHON has torch and onnx. Both files hold the same weights, so their logits are compared too.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # Width, blocks, first stride.


def from_tapeflow(folder, size):
    """Writes the model, and its weights under their published names."""
    import tapeflow as tf

    model, rng, weights = tf.models.ResNet50("channels_first"), np.random.default_rng(0), {}
    model.build([None, 3, size, size])
    for name, variable in model._published():
        shape = variable.shape.as_list()
        if len(shape) > 1:
            value = rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[:-1]))
        else:
            value = rng.uniform(0.5, 1.5, shape) - name.endswith(("bias", "mean"))
        weights[name] = value.astype(np.float32)
        variable.assign(weights[name])
    np.savez(folder / "weights.npz", *weights.values())
    start = time.perf_counter()
    signature = [tf.TensorSpec([None, 3, size, size], name="images")]
    tf.export.to_onnx(model, folder / "tapeflow.onnx", signature)
    print(f"tapeflow exported in {time.perf_counter() - start:.1f} s")


def from_torch(folder, size):
    import torch
    from torch import nn

    weights = map(torch.from_numpy, np.load(folder / "weights.npz").values())

    def unit(channels, filters, width, stride=1):
        convolution = nn.Conv2d(channels, filters, width, stride, width // 2, bias=False)
        convolution.weight.data, norm = next(weights).permute(3, 2, 0, 1), nn.BatchNorm2d(filters)
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.data = next(weights)
        return nn.Sequential(convolution, norm)

    class Bottleneck(nn.Module):
        def __init__(self, channels, width, stride, projects):
            super().__init__()
            narrow = unit(channels, width, 1), nn.ReLU(), unit(width, width, 3, stride), nn.ReLU()
            self.units = nn.Sequential(*narrow, unit(width, 4 * width, 1))
            self.shortcut = unit(channels, 4 * width, 1, stride) if projects else nn.Identity()

        def forward(self, x):
            return torch.relu(self.units(x) + self.shortcut(x))

    layers, channels = [unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in STAGES:
        for i in range(blocks):
            layers.append(Bottleneck(channels, width, 1 if i else stride, i == 0))
            channels = 4 * width
    classifier = nn.Linear(channels, 1000)
    classifier.weight.data, classifier.bias.data = next(weights).T, next(weights)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier).eval()
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, size, size),),
        folder / "torch.onnx",
        input_names=["images"],
        dynamic_axes={"images": {0: "batch"}},
        dynamo=False,
    )


def race(folder, options):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    # Or the idle threads of one session would take the cores from the other.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [
        onnxruntime.InferenceSession(folder / f"{name}.onnx", settings)
        for name in ("tapeflow", "torch")
    ]
    for batch in options.batches:
        shape = batch, 3, options.size, options.size
        feed = {"images": np.random.default_rng(1).standard_normal(shape, np.float32)}
        ours, theirs = (session.run(None, feed)[0] for session in sessions)
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        if not error < 1e-4:
            sys.exit(f"the logits differ by {error:.1e} of the largest")
        best = [np.inf, np.inf]
        for _ in range(options.repeats):
            for i, session in enumerate(sessions):
                start = time.perf_counter()
                session.run(None, feed)
                best[i] = min(best[i], time.perf_counter() - start)
        print(
            f"batch {batch}: tapeflow {best[0] * 1e3:.1f} ms, PyTorch {best[1] * 1e3:.1f} ms, "
            f"ratio {best[0] / best[1]:.2f}, difference in logits {error:.1e}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--size", type=int, default=224, help="the height and width of images")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--torch-into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.torch_into:
        from_torch(options.torch_into, options.size)
        return
    with tempfile.TemporaryDirectory() as folder:
        from_tapeflow(Path(folder), options.size)
        command = [options.torch_python, __file__, f"--size={options.size}", "--torch-into", folder]
        subprocess.run(command, check=True)
        race(Path(folder), options)


if __name__ == "__main__":
    main()
