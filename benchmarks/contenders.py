"""Each framework behind one small interface, in the idiom that its own users write.

Images are NHWC and filters HWIO. `grad`, `jacobian` and `jvp` take functions of a list of arrays.
"""

import importlib


class Absent(Exception):
    """The contender has no way to express a workload."""


def idiom(c, **ways):
    """Calls the way that is named after one of the contender's modules, with that module."""
    for module, way in ways.items():
        if hasattr(c, module):
            return way(getattr(c, module))
    raise Absent


class TensorFlowApi:
    """tapeflow and TensorFlow: the same calls, through public names only."""

    def __init__(self, module, jit_compile=None):
        tf = self.tf = importlib.import_module(module)
        self.array, self.zeros_like, self.reshape, self.concat = (
            tf.constant,
            tf.zeros_like,
            tf.reshape,
            tf.concat,
        )
        self.relu, self.sigmoid, self.tanh, self.rsqrt = (
            tf.nn.relu,
            tf.sigmoid,
            tf.tanh,
            tf.math.rsqrt,
        )
        self.sum, self.logsumexp, self.log_softmax = (
            tf.reduce_sum,
            tf.reduce_logsumexp,
            tf.nn.log_softmax,
        )
        self.transpose, self.softmax, self.random_vmap = tf.transpose, tf.nn.softmax, self.vmap
        self.compile = lambda f: tf.function(f, autograph=False, jit_compile=jit_compile)
        # TensorFlow's CPU results are complete on return; its own sync would only add time.
        self.sync = tf.test.experimental.sync_devices if module == "tapeflow" else lambda: None

    def wait(self, result):
        self.sync()
        return result

    def split(self, x, parts):
        return self.tf.split(x, parts, axis=-1)

    def conv2d(self, x, w, stride, pad):
        padding = (
            "VALID"
            if not pad
            else "SAME"
            if stride == 1
            else [[0, 0], [pad, pad], [pad, pad], [0, 0]]
        )
        return self.tf.nn.conv2d(x, w, stride, padding)

    def max_pool(self, x, size, stride, pad):
        if pad:  # Pooling follows a ReLU here, so zeros pad as well as -inf does.
            x = self.tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
        return self.tf.nn.max_pool2d(x, size, stride, "VALID")

    def batch_norm(self, x, scale, offset):
        return self.tf.compat.v1.nn.fused_batch_norm(x, scale, offset, epsilon=1e-3)[0]

    def dropout(self, x, rate, seed):
        return self.tf.nn.dropout(x, rate)

    def grad(self, f):
        def gradient(params):
            with self.tf.GradientTape() as tape:
                tape.watch(params)
                out = f(params)
            return tape.gradient(out, params)

        return gradient

    def jacobian(self, f):
        def derivative(params):
            with self.tf.GradientTape(persistent=True) as tape:
                tape.watch(params)
                out = f(params)
            return self.tf.nest.map_structure(lambda y: tape.jacobian(y, params), out)

        return derivative

    def batch_jacobian(self, f, x, *rest):
        with self.tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x, *rest)
        return tape.batch_jacobian(y, x)

    def jvp(self, f, primals, tangents):
        with self.tf.autodiff.ForwardAccumulator(primals, tangents) as accumulator:
            out = f(primals)
        return accumulator.jvp(out)

    def vmap(self, f, *batch):
        return self.tf.vectorized_map(lambda one: f(*one), batch)


class Jax:
    def __init__(self):
        import jax
        import jax.numpy as jnp

        self.jax, self.jnp = jax, jnp
        self.array, self.zeros_like, self.reshape, self.concat = (
            jnp.asarray,
            jnp.zeros_like,
            jnp.reshape,
            jnp.concatenate,
        )
        self.relu, self.sigmoid, self.tanh, self.rsqrt = (
            jax.nn.relu,
            jax.nn.sigmoid,
            jnp.tanh,
            jax.lax.rsqrt,
        )
        self.sum, self.logsumexp, self.log_softmax = jnp.sum, jax.nn.logsumexp, jax.nn.log_softmax
        self.transpose, self.softmax, self.random_vmap = jnp.transpose, jax.nn.softmax, self.vmap
        self.compile, self.grad, self.jacobian, self.wait = (
            jax.jit,
            jax.grad,
            jax.jacrev,
            jax.block_until_ready,
        )

    def split(self, x, parts):
        return self.jnp.split(x, parts, axis=-1)

    def conv2d(self, x, w, stride, pad):
        layout = ("NHWC", "HWIO", "NHWC")
        return self.jax.lax.conv_general_dilated(
            x, w, [stride] * 2, [(pad, pad)] * 2, dimension_numbers=layout
        )

    def max_pool(self, x, size, stride, pad):
        window, strides = (1, size, size, 1), (1, stride, stride, 1)
        padding = [(0, 0), (pad, pad), (pad, pad), (0, 0)]
        return self.jax.lax.reduce_window(
            x, -self.jnp.inf, self.jax.lax.max, window, strides, padding
        )

    def batch_norm(self, x, scale, offset):
        return (x - x.mean((0, 1, 2))) * (self.rsqrt(x.var((0, 1, 2)) + 1e-3) * scale) + offset

    def dropout(self, x, rate, seed):
        key = self.jax.random.key(seed.astype("uint32"))
        return self.jnp.where(self.jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def batch_jacobian(self, f, x, *rest):
        return self.vmap(self.jacobian(lambda *one: f(*(a[None] for a in one))[0]), x, *rest)

    def jvp(self, f, primals, tangents):
        return self.jax.jvp(f, (primals,), (tangents,))[1]

    def vmap(self, f, *batch):
        return self.jax.vmap(f)(*batch)


class Torch:
    def __init__(self, compiled=False, autograd=False):
        import torch
        import torch.nn.functional as F

        self.torch, self.F = torch, F
        self.zeros_like, self.reshape, self.concat = torch.zeros_like, torch.reshape, torch.cat
        self.relu, self.sigmoid, self.tanh, self.rsqrt = (
            torch.relu,
            torch.sigmoid,
            torch.tanh,
            torch.rsqrt,
        )
        self.sum, self.transpose, self.jacobian = torch.sum, torch.permute, torch.func.jacrev
        self.grad = self._autograd if autograd else torch.func.grad
        self.compile = torch.compile if compiled else lambda f: f

    def array(self, values):
        x = self.torch.from_numpy(values)
        if x.ndim == 4 and x.shape[0] == x.shape[1]:  # A filter: store it as channels-last OIHW.
            return x.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
        return x

    def _autograd(self, f):
        """Plain autograd, which costs less per call than torch.func."""

        def gradient(params):
            for p in params:
                p.requires_grad = True
            return self.torch.autograd.grad(f(params), params)

        return gradient

    def wait(self, result):
        return result

    def logsumexp(self, x):
        return self.torch.logsumexp(x, (0, 1))

    def log_softmax(self, x):
        return self.torch.log_softmax(x, -1)

    def softmax(self, x):
        return self.torch.softmax(x, -1)

    def dropout(self, x, rate, seed):
        return self.F.dropout(x, float(rate))

    def split(self, x, parts):
        return x.chunk(parts, -1)

    def conv2d(self, x, w, stride, pad):
        return self.F.conv2d(
            x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, stride, pad
        ).permute(0, 2, 3, 1)

    def max_pool(self, x, size, stride, pad):
        return self.F.max_pool2d(x.permute(0, 3, 1, 2), size, stride, pad).permute(0, 2, 3, 1)

    def batch_norm(self, x, scale, offset):
        y = self.F.batch_norm(
            x.permute(0, 3, 1, 2), None, None, scale, offset, training=True, eps=1e-3
        )
        return y.permute(0, 2, 3, 1)

    def batch_jacobian(self, f, x, *rest):
        return self.vmap(self.jacobian(lambda *one: f(*(a[None] for a in one))[0]), x, *rest)

    def jvp(self, f, primals, tangents):
        return self.torch.func.jvp(f, (primals,), (tangents,))[1]

    def vmap(self, f, *batch):
        return self.torch.func.vmap(f)(*batch)

    def random_vmap(self, f, *batch):
        return self.torch.func.vmap(f, randomness="different")(*batch)


# Contender -> (the package that it needs, how to make it for a group of workloads).
CONTENDERS = {
    "tapeflow": ("tapeflow", lambda group: TensorFlowApi("tapeflow")),
    "tf": ("tensorflow", lambda group: TensorFlowApi("tensorflow")),
    "tf-xla": ("tensorflow", lambda group: TensorFlowApi("tensorflow", jit_compile=True)),
    "jax": ("jax", lambda group: Jax()),
    "torch": ("torch", lambda group: Torch(autograd=group in ("eager", "overheads"))),
    "torch-compile": ("torch", lambda group: Torch(compiled=True)),
}
