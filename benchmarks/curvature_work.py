"""The problems that curvature.py times, and each contender's way to solve them.

A contender takes a problem and returns the function to time, which gives a list of arrays. If that
function is random, it returns a pair: the result without noise, and the function.
"""

import functools
import itertools
from types import SimpleNamespace

import numpy as np

MAX_NORM, HEADS, EIGENVALUES, EIGEN_TOLERANCE = 1.0, 4, 5, 1e-3


def _weights(rng, *shapes):
    """A kernel and a bias for each shape, in turn."""
    pairs = [
        (rng.normal(size=s) / np.prod(s[:-1]) ** 0.5, 0.1 * rng.normal(size=s[-1])) for s in shapes
    ]
    return [x.astype(np.float32) for pair in pairs for x in pair]


def convnet(small, batch=128):
    rng, batch = np.random.default_rng(0), 4 if small else batch
    params = _weights(rng, (5, 5, 1, 32), (5, 5, 32, 64), (7 * 7 * 64, 1024), (1024, 10))
    images = rng.normal(size=(batch, 28, 28, 1)).astype(np.float32)
    return SimpleNamespace(net="convnet", params=params, x=images, y=rng.integers(10, size=batch))


def transformer(small):
    """Two pre-norm blocks of width 128 over 32 tokens, and a classifier of their mean."""
    rng, batch, width = np.random.default_rng(0), 4 if small else 64, 128
    params = [rng.normal(size=(1000, width)).astype(np.float32)]
    for _ in range(2):
        for sizes in (
            [(width, 3 * width), (width, width)],
            [(width, 4 * width), (4 * width, width)],
        ):
            params += [
                np.ones(width, np.float32),
                np.zeros(width, np.float32),
                *_weights(rng, *sizes),
            ]
    params += _weights(rng, (width, 10))
    tokens, labels = rng.integers(1000, size=(batch, 32)), rng.integers(10, size=batch)
    return SimpleNamespace(net="transformer", params=params, x=tokens, y=labels)


def mlp(small, sizes=(784, 256, 256, 10), batch=1024):
    rng, batch = np.random.default_rng(0), 8 if small else batch
    params, x = _weights(rng, *itertools.pairwise(sizes)), rng.normal(size=(batch, sizes[0]))
    return SimpleNamespace(
        net="mlp", params=params, x=x.astype(np.float32), y=rng.integers(10, size=batch)
    )


def _tanh_layers(tanh, params, x):
    for w, b in zip(params[:-2:2], params[1:-2:2], strict=True):
        x = tanh(x @ w + b)
    return x @ params[-2] + params[-1]


def _attend(lib, qkv):
    """Self-attention, for tapeflow or PyTorch."""
    batch, length, width = qkv.shape[0], qkv.shape[1], qkv.shape[2] // 3
    parts = lib.reshape(qkv, (batch, length, 3, HEADS, width // HEADS))
    scores = (
        lib.einsum("bihd,bjhd->bhij", parts[:, :, 0], parts[:, :, 1]) * (width // HEADS) ** -0.5
    )
    weights = lib.nn.softmax(scores) if hasattr(lib.nn, "softmax") else scores.softmax(-1)
    return lib.reshape(
        lib.einsum("bhij,bjhd->bihd", weights, parts[:, :, 2]), (batch, length, width)
    )


def _tapeflow_loss(problem):
    import tapeflow as tf

    def convolutional(p, x):
        for w, b in (p[0:2], p[2:4]):
            x = tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, w, 1, "SAME") + b), 2, 2, "VALID")
        return tf.nn.relu(tf.reshape(x, [x.shape[0], -1]) @ p[4] + p[5]) @ p[6] + p[7]

    def attentive(p, tokens):
        x = tf.gather(p[0], tokens)
        for i, middle in enumerate(2 * [functools.partial(_attend, tf), tf.nn.relu]):
            scale, offset, w1, b1, w2, b2 = p[1 + 6 * i : 7 + 6 * i]
            mean, variance = tf.nn.moments(x, [-1], keepdims=True)
            h = (x - mean) * tf.math.rsqrt(variance + 1e-5) * scale + offset
            x += middle(h @ w1 + b1) @ w2 + b2
        return tf.reduce_mean(x, 1) @ p[-2] + p[-1]

    nets = {"convnet": convolutional, "transformer": attentive}
    net = nets.get(problem.net, functools.partial(_tanh_layers, tf.tanh))

    def loss(params, batch):
        logits = net(params, batch[0])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits))

    batch = tf.constant(problem.x), tf.constant(problem.y)
    return tf, loss, [tf.Variable(p) for p in problem.params], batch


def tapeflow_clipped(problem):
    tf, loss, params, batch = _tapeflow_loss(problem)
    generator = tf.random.Generator.from_seed(0)

    @tf.function
    def step(batch, noise):
        def one(params, example):
            return loss(params, [x[None] for x in example])

        return tf.func.clipped_gradient(one, params, batch, MAX_NORM, noise, generator)

    return step(batch, 0.0), functools.partial(step, batch, 1.0)


def tapeflow_plain(problem):
    tf, loss, params, batch = _tapeflow_loss(problem)
    return functools.partial(tf.function(lambda batch: tf.func.grad(loss)(params, batch)), batch)


def tapeflow_eigenvalues(problem):
    tf, loss, params, batch = _tapeflow_loss(problem)
    hessian = tf.curvature.Hessian(loss, params, [batch], progress=False)
    return lambda: [hessian.eigh(EIGENVALUES, tol=EIGEN_TOLERANCE)[0]]


def tapeflow_laplacian(problem):
    tf, _, params, (x, _) = _tapeflow_loss(problem)
    laplacian = tf.func.laplacian(lambda x: _tanh_layers(tf.tanh, params, x[None])[0, 0])
    compiled = tf.function(tf.func.vmap(laplacian))
    return lambda: [compiled(x)]


def _torch_model(problem):
    """The network, its batch, and for each parameter where its elements are in ours."""
    import torch
    from torch import nn

    class Residual(nn.Module):
        def __init__(self, middle, inner, outer):
            super().__init__()
            self.norm, self.first = nn.LayerNorm(128), nn.Linear(128, inner)
            self.middle, self.second = middle, nn.Linear(outer, 128)

        def forward(self, x):
            return x + self.second(self.middle(self.first(self.norm(x))))

    class Apply(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.forward = function

    x = torch.tensor(problem.x)
    if problem.net == "convnet":
        x = x.reshape(-1, 1, 28, 28)
        layers = [nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Flatten(), nn.Linear(7 * 7 * 64, 1024), nn.ReLU(), nn.Linear(1024, 10)]
    elif problem.net == "transformer":
        blocks = 2 * [(functools.partial(_attend, torch), 384, 128), (torch.relu, 512, 512)]
        layers = [nn.Embedding(1000, 128), *(Residual(*block) for block in blocks)]
        layers += [Apply(lambda x: x.mean(1)), nn.Linear(128, 10)]
    else:
        layers = [m for w in problem.params[::2] for m in (nn.Linear(*w.shape), nn.Tanh())][:-1]
    model, places = nn.Sequential(*layers), []
    for i, (p, value) in enumerate(zip(model.parameters(), problem.params, strict=True)):
        place = np.arange(value.size).reshape(value.shape)
        if (problem.net, i) == ("convnet", 4):  # PyTorch flattens with the channels first.
            place = place.reshape(7, 7, 64, -1)
        if (problem.net, i) != ("transformer", 0):
            place = place.transpose(3, 2, 0, 1) if place.ndim == 4 else place.T
        places.append(place.ravel())
        p.data = torch.tensor(value.ravel()[places[-1]].reshape(p.shape))
    return torch, model, (x, torch.tensor(problem.y)), places


def opacus_clipped(mode, problem):
    import opacus

    torch, model, (x, y), places = _torch_model(problem)
    criterion = torch.nn.CrossEntropyLoss()
    private = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), len(x)),
        noise_multiplier=0,
        max_grad_norm=MAX_NORM,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    model, optimizer, criterion = *private[:2], private[2] if mode == "ghost" else criterion

    def step():
        optimizer.zero_grad(set_to_none=True)
        criterion(model(x), y).backward()
        optimizer.pre_step()

    step()
    pairs = zip(model.parameters(), places, strict=True)
    exact = [p.grad.numpy().ravel()[np.argsort(place)] for p, place in pairs]
    optimizer.noise_multiplier = 1.0
    return exact, step


def curvlinops_eigenvalues(problem):
    import curvlinops
    import scipy.sparse.linalg

    torch, model, batch, _ = _torch_model(problem)
    loss, params = torch.nn.CrossEntropyLoss(), list(model.parameters())
    hessian = curvlinops.HessianLinearOperator(model, loss, params, [batch]).to_scipy()
    start = np.random.default_rng(0).standard_normal(hessian.shape[0], np.float32)
    solve = functools.partial(scipy.sparse.linalg.eigsh, which="LA", v0=start, tol=EIGEN_TOLERANCE)
    return lambda: [np.sort(solve(hessian, EIGENVALUES)[0])[::-1]]


def folx_laplacian(sparsity, problem):
    import folx
    import jax

    def laplacian(params, x):
        f = folx.forward_laplacian(lambda x: _tanh_layers(jax.numpy.tanh, params, x)[0], sparsity)
        return f(x).laplacian

    compiled = jax.jit(jax.vmap(laplacian, (None, 0)))
    arguments = jax.device_put((problem.params, problem.x))
    return lambda: [compiled(*arguments).block_until_ready()]


_MODES = ["ghost", "hooks", "ew", "functorch"]
# For each name, its environment (None for this one) and its function.
CONTENDERS = {
    "tapeflow clipped": (None, tapeflow_clipped),
    "tapeflow plain": (None, tapeflow_plain),
    **{f"opacus {mode}": ("opacus", functools.partial(opacus_clipped, mode)) for mode in _MODES},
    "tapeflow eigh": (None, tapeflow_eigenvalues),
    "curvlinops": ("curvlinops", curvlinops_eigenvalues),
    "tapeflow laplacian": (None, tapeflow_laplacian),
    "folx dense": ("folx", functools.partial(folx_laplacian, 0)),
    "folx sparse": ("folx", functools.partial(folx_laplacian, 6)),
}
_CLIPPERS, _SOLVERS, _LAPLACIANS = (list(CONTENDERS)[a:b] for a, b in [(0, 6), (6, 8), (8, 11)])
# For each name, its problem and its contenders, of which tapeflow is the first.
CASES = {
    "clip_convnet": (convnet, _CLIPPERS),
    "clip_transformer": (transformer, _CLIPPERS),
    "eigh_mlp": (mlp, _SOLVERS),
    "eigh_convnet": (functools.partial(convnet, batch=32), _SOLVERS),
    "laplacian_3": (functools.partial(mlp, sizes=(3, 64, 64, 64, 1), batch=4096), _LAPLACIANS),
    "laplacian_48": (functools.partial(mlp, sizes=(48, 256, 256, 256, 1), batch=256), _LAPLACIANS),
}
