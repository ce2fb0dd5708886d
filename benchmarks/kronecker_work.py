"""The problems that kronecker.py times, and each contender's way to solve them.

A contender takes a problem and returns the function to time, and a function from its result to the
array that is compared. The layers have no biases, for which each library has its own approximation.
"""

import tempfile
from types import SimpleNamespace

import numpy as np

CLASSES, HEADS, TOKENS, DAMPING = 10, 4, 32, 1e-2
SHAPES = {
    "mlp": [(784, 512), (512, 512), (512, CLASSES)],
    "convnet": [(3, 3, 3, 32), (3, 3, 32, 64), (3, 3, 64, 64), (4 * 4 * 64, CLASSES)],
    "transformer": [*2 * [(256, 768), (256, 256), (256, 1024), (1024, 256)], (256, CLASSES)],
}
INPUTS = {"mlp": (784,), "convnet": (32, 32, 3), "transformer": (TOKENS, 256)}


def problem(net, batch, batches, queries=0):
    rng = np.random.default_rng(0)

    def data(count):
        x = rng.standard_normal((count, *INPUTS[net]), np.float32)
        return x, rng.integers(CLASSES, size=count)

    def weights():
        shapes = SHAPES[net]
        return [np.float32(rng.normal(size=s) / np.prod(s[:-1]) ** 0.5) for s in shapes]

    train, test = [data(batch) for _ in range(batches)], data(queries)
    return SimpleNamespace(net=net, weights=weights(), vector=weights(), train=train, test=test)


def _forward(net, lib, layers, x):
    """The logits, for either library. `layers` are functions, and images have channels last."""
    *hidden, last = layers
    if net == "transformer":
        for qkv, projection, up, down in (hidden[:4], hidden[4:]):
            parts = lib.reshape(qkv(x), (-1, TOKENS, 3, HEADS, 256 // HEADS))
            scores = lib.einsum("bihd,bjhd->bhij", parts[:, :, 0], parts[:, :, 1]) / 8
            mixed = lib.einsum("bhij,bjhd->bihd", lib.softmax(scores, -1), parts[:, :, 2])
            x = x + projection(lib.reshape(mixed, (-1, TOKENS, 256)))
            x = x + down(lib.tanh(up(x)))
        return last(lib.mean(x, 1))
    for layer in hidden:
        x = lib.tanh(layer(x))
    return last(lib.reshape(x, (x.shape[0], -1)))


def _tapeflow_problem(problem):
    import tapeflow as tf

    lib = SimpleNamespace(
        reshape=tf.reshape,
        einsum=tf.einsum,
        softmax=tf.nn.softmax,
        tanh=tf.tanh,
        mean=tf.reduce_mean,
    )

    def layer(w):
        if len(w.shape) == 2:
            return lambda x: x @ w
        return lambda x: tf.nn.conv2d(x, w, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])

    def model(weights, batch):
        return _forward(problem.net, lib, [layer(w) for w in weights], batch[0])

    def loss(logits, batch):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits))

    train = tf.nest.map_structure(tf.constant, problem.train)
    return tf, (model, loss, [tf.Variable(w) for w in problem.weights], train, False)


def tapeflow_factors(problem):
    tf, arguments = _tapeflow_problem(problem)
    kfac = tf.curvature.KFAC(*arguments)
    return kfac.update, lambda _: tf.func.ravel(kfac @ problem.vector)[0]


def tapeflow_influence(problem):
    tf, arguments = _tapeflow_problem(problem)

    def run():
        ekfac = tf.curvature.EKFAC(*arguments, fisher="empirical")
        return tf.curvature.influence(ekfac, [problem.test], damping=DAMPING)

    return run, np.asarray


def tapeflow_diagonal(problem):
    tf, arguments = _tapeflow_problem(problem)
    return tf.curvature.GaussNewton(*arguments).diagonal, np.asarray


def tapeflow_gradient(problem):
    tf, (model, loss, weights, train, _) = _tapeflow_problem(problem)
    gradient = tf.function(tf.func.grad(lambda w, batch: loss(model(w, batch), batch)))
    return lambda: [gradient(weights, batch) for batch in train], lambda _: np.empty(0)


def _torch_layout(w):
    return np.ascontiguousarray(w.T if w.ndim == 2 else w.transpose(3, 2, 0, 1))


def _torch_model(problem):
    import torch

    def layer(w):
        if w.ndim == 2:
            module = torch.nn.Linear(*w.shape, bias=False)
        else:
            module = torch.nn.Conv2d(*w.shape[2:], 3, stride=2, padding=1, bias=False)
        module.weight.data = torch.tensor(_torch_layout(w))
        return module

    def channels_last(module):
        if isinstance(module, torch.nn.Conv2d):  # Both permutations are views.
            return lambda x: module(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return module

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(map(layer, problem.weights))

        def forward(self, x):
            return _forward(problem.net, torch, list(map(channels_last, self.layers)), x)

    return torch, Model().eval()


def curvlinops_factors(problem):
    from curvlinops import KFACLinearOperator

    torch, model = _torch_model(problem)
    data = [tuple(map(torch.tensor, batch)) for batch in problem.train]

    def run():
        kfac = KFACLinearOperator(
            model,
            torch.nn.CrossEntropyLoss(),
            list(model.parameters()),
            data,
            check_deterministic=False,
            fisher_type="type-2",
        )
        kfac.compute_kronecker_factors()
        return kfac

    def product(kfac):
        parts = (x.numpy() for x in kfac @ [torch.tensor(_torch_layout(v)) for v in problem.vector])
        return np.concatenate(
            [(x.T if x.ndim == 2 else x.transpose(2, 3, 1, 0)).ravel() for x in parts]
        )

    return run, product


def kronfluence_influence(problem):
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    torch, model = _torch_model(problem)

    class Classification(Task):
        def compute_train_loss(self, batch, model, sample=False):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    def dataset(*batches):
        columns = (torch.tensor(np.concatenate(x)) for x in zip(*batches, strict=True))
        return torch.utils.data.TensorDataset(*columns)

    task, train, test = Classification(), dataset(*problem.train), dataset(problem.test)
    model, batch = prepare_model(model, task), len(problem.train[0][0])
    # tapeflow decomposes its factors in their own dtype, so this saves Kronfluence the same time.
    factors = FactorArguments(use_empirical_fisher=True, eigendecomposition_dtype=torch.float32)

    def run():
        with tempfile.TemporaryDirectory() as folder:
            analyzer = Analyzer("run", model, task, cpu=True, disable_tqdm=True, output_dir=folder)
            analyzer.fit_all_factors("ekfac", train, batch, factor_args=factors)
            analyzer.compute_pairwise_scores(
                "scores",
                "ekfac",
                test,
                train,
                per_device_query_batch_size=len(test),
                per_device_train_batch_size=batch,
                score_args=ScoreArguments(damping_factor=DAMPING),
            )
            return analyzer.load_pairwise_scores("scores")["all_modules"]

    return run, np.asarray


# By name: the environment, or None for this one, and the function.
CONTENDERS = {
    "tapeflow factors": (None, tapeflow_factors),
    "tapeflow influence": (None, tapeflow_influence),
    "tapeflow diagonal": (None, tapeflow_diagonal),
    "tapeflow gradient": (None, tapeflow_gradient),
    "curvlinops": ("curvlinops", curvlinops_factors),
    "kronfluence": ("kronfluence", kronfluence_influence),
}
_FACTORS, _INFLUENCE = ["tapeflow factors", "curvlinops"], ["tapeflow influence", "kronfluence"]
_DIAGONAL = ["tapeflow diagonal", "tapeflow gradient"]
# By name: the arguments of `problem`, and the contenders.
CASES = {
    "factors_mlp": (("mlp", 256, 8), _FACTORS),
    "factors_convnet": (("convnet", 64, 4), _FACTORS),
    "factors_transformer": (("transformer", 16, 2), _FACTORS),
    "influence_mlp": (("mlp", 256, 16, 8), _INFLUENCE),
    "influence_transformer": (("transformer", 16, 8, 8), _INFLUENCE),
    "diagonal_mlp": (("mlp", 256, 8), _DIAGONAL),
    "diagonal_convnet": (("convnet", 64, 4), _DIAGONAL),
}
