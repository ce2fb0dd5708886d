"""Each framework behind one small interface, in the idiom that its own users write.

Images are NHWC and filters HWIO. `grad`, `jacobian` and `jvp` take functions of a list of arrays.
`move_to` takes "GPU" or "XLA_CPU", and whether float32 products may use TensorFloat-32.
"""

import functools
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
        self.exp, self.log, self.sin, self.gelu, self.softmax = (
            tf.exp,
            tf.math.log,
            tf.sin,
            tf.nn.gelu,
            tf.nn.softmax,
        )
        self.transpose, self.take, self.einsum = tf.transpose, tf.gather, tf.einsum
        self.cholesky, self.solve, self.solve_lower = (
            tf.linalg.cholesky,
            tf.linalg.solve,
            tf.linalg.triangular_solve,
        )
        self.diagonal, self.complex, self.sort = tf.linalg.diag_part, tf.complex, tf.sort
        self.rfft, self.irfft, self.segment_sum = (
            tf.signal.rfft,
            tf.signal.irfft,
            tf.math.unsorted_segment_sum,
        )
        self.compile = lambda f: tf.function(f, autograph=False, jit_compile=jit_compile)
        self.random_vmap = self.vmap
        # TensorFlow's CPU results are complete on return; its own sync would only add time.
        self.sync = tf.test.experimental.sync_devices if module == "tapeflow" else lambda: None

    def move_to(self, device, tf32):
        self.tf.config.experimental.enable_tensor_float_32_execution(tf32)
        self.scope = self.tf.device(f"{device}:0")
        self.scope.__enter__()  # For the rest of the process.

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

    def depthwise(self, x, w):
        return self.tf.nn.depthwise_conv2d(x, w[..., None], [1, 1, 1, 1], "SAME")

    def layer_norm(self, x, scale, offset):
        mean, variance = self.tf.nn.moments(x, [-1], keepdims=True)
        return self.tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-5)

    def attention(self, q, k, v):
        """Causal, over [..., heads, tokens, width], written out as TensorFlow's users write it."""
        tf, steps = self.tf, self.tf.range(self.tf.shape(q)[-2])
        scores = tf.matmul(q, k, transpose_b=True) * q.shape[-1] ** -0.5
        return tf.nn.softmax(tf.where(steps[:, None] >= steps, scores, -1e30)) @ v

    def cross_entropy(self, logits, labels):
        return self.sum(self.tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def top_k(self, x, k):
        return self.tf.math.top_k(x, k).values

    def scan(self, f, state, xs):
        return self.tf.foldl(f, xs, state)

    def compile_for_any_size(self, f):
        return self.tf.function(f, autograph=False, reduce_retracing=True)

    def grad(self, f):
        def gradient(params):
            with self.tf.GradientTape() as tape:
                tape.watch(params)
                out = f(params)
            return [self.dense(g) for g in tape.gradient(out, params)]

        return gradient

    def dense(self, gradient):
        return (
            self.tf.convert_to_tensor(gradient)
            if isinstance(gradient, self.tf.IndexedSlices)
            else gradient
        )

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
        tangents = accumulator.jvp(out)
        return [self.dense(t) for t in tangents] if isinstance(tangents, list) else tangents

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
        self.exp, self.log, self.sin, self.softmax = jnp.exp, jnp.log, jnp.sin, jax.nn.softmax
        self.transpose, self.einsum, self.cholesky, self.solve = (
            jnp.transpose,
            jnp.einsum,
            jnp.linalg.cholesky,
            jnp.linalg.solve,
        )
        self.diagonal, self.complex, self.sort = jnp.diagonal, jax.lax.complex, jnp.sort
        self.rfft, self.irfft, self.segment_sum = jnp.fft.rfft, jnp.fft.irfft, jax.ops.segment_sum
        self.compile, self.grad, self.jacobian, self.wait = (
            jax.jit,
            jax.grad,
            jax.jacrev,
            jax.block_until_ready,
        )
        self.compile_for_any_size, self.random_vmap = jax.jit, self.vmap

    def move_to(self, device, tf32):
        # With the platform named, JAX raises where it would have fallen back to the CPU.
        self.jax.config.update("jax_platforms", "cuda" if device == "GPU" else "cpu")
        self.jax.config.update("jax_default_matmul_precision", "default" if tf32 else "highest")

    def dropout(self, x, rate, seed):
        key = self.jax.random.key(seed.astype("uint32"))
        return self.jnp.where(self.jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def gelu(self, x):
        return self.jax.nn.gelu(x, approximate=False)

    def take(self, x, rows):
        return x[rows]

    def solve_lower(self, lower, b):
        return self.jax.scipy.linalg.solve_triangular(lower, b, lower=True)

    def depthwise(self, x, w):
        layout = ("NHWC", "HWIO", "NHWC")
        return self.jax.lax.conv_general_dilated(
            x, w[:, :, None], [1, 1], "SAME", None, None, layout, w.shape[-1]
        )

    def layer_norm(self, x, scale, offset):
        return self.jax.nn.standardize(x) * scale + offset

    def attention(self, q, k, v):
        steps = self.jnp.arange(q.shape[-2])
        scores = q @ k.mT * q.shape[-1] ** -0.5
        return self.softmax(self.jnp.where(steps[:, None] >= steps, scores, -1e30)) @ v

    def cross_entropy(self, logits, labels):
        return (
            self.logsumexp(logits, -1)
            - self.jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
        ).sum()

    def top_k(self, x, k):
        return self.jax.lax.top_k(x, k)[0]

    def scan(self, f, state, xs):
        return self.jax.lax.scan(lambda state, x: (f(state, x), None), state, xs)[0]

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

        self.torch, self.F, self.device = torch, F, "cpu"
        self.zeros_like, self.reshape, self.concat = torch.zeros_like, torch.reshape, torch.cat
        self.relu, self.sigmoid, self.tanh, self.rsqrt = (
            torch.relu,
            torch.sigmoid,
            torch.tanh,
            torch.rsqrt,
        )
        self.sum, self.jacobian = torch.sum, torch.func.jacrev
        self.grad = self._autograd if autograd else torch.func.grad
        self.exp, self.log, self.sin, self.gelu = torch.exp, torch.log, torch.sin, F.gelu
        self.transpose, self.einsum, self.cholesky, self.solve = (
            torch.permute,
            torch.einsum,
            torch.linalg.cholesky,
            torch.linalg.solve,
        )
        self.diagonal, self.complex, self.rfft, self.irfft = (
            torch.diagonal,
            torch.complex,
            torch.fft.rfft,
            torch.fft.irfft,
        )
        self.compile = torch.compile if compiled else lambda f: f
        self.compile_for_any_size = (
            functools.partial(torch.compile, dynamic=True) if compiled else lambda f: f
        )
        # Its fused attention has no second derivative or forward mode. Some workloads clear this.
        self.first_order = True

    def move_to(self, device, tf32):
        self.device, backends = "cuda" if device == "GPU" else "cpu", self.torch.backends
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = tf32
        backends.cudnn.benchmark = True  # XLA also tries each algorithm of a convolution.

    def softmax(self, x):
        return self.torch.softmax(x, -1)

    def dropout(self, x, rate, seed):
        return self.F.dropout(x, float(rate))

    def random_vmap(self, f, *batch):
        return self.torch.func.vmap(f, randomness="different")(*batch)

    def take(self, x, rows):
        return self.F.embedding(rows, x)

    def sort(self, x):
        return self.torch.sort(x).values

    def segment_sum(self, x, ids, count):
        return x.new_zeros(count, *x.shape[1:]).index_add(0, ids, x)

    def solve_lower(self, lower, b):
        return self.torch.linalg.solve_triangular(lower, b, upper=False)

    def depthwise(self, x, w):
        filters = w.permute(2, 0, 1)[:, None]
        return self.F.conv2d(
            x.permute(0, 3, 1, 2), filters, padding=w.shape[0] // 2, groups=w.shape[-1]
        ).permute(0, 2, 3, 1)

    def layer_norm(self, x, scale, offset):
        return self.F.layer_norm(x, x.shape[-1:], scale, offset)

    def attention(self, q, k, v):
        if self.first_order:
            return self.F.scaled_dot_product_attention(q, k, v, is_causal=True)
        steps = self.torch.arange(q.shape[-2], device=self.device)
        return (
            self.softmax(
                self.torch.where(steps[:, None] >= steps, q @ k.mT * q.shape[-1] ** -0.5, -1e30)
            )
            @ v
        )

    def cross_entropy(self, logits, labels):
        return self.F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), reduction="sum")

    def top_k(self, x, k):
        return self.torch.topk(x, k).values

    def scan(self, f, state, xs):
        return functools.reduce(f, xs, state)

    def array(self, values):
        x = self.torch.from_numpy(values).to(self.device)
        if (
            x.ndim == 4 and x.shape[0] == x.shape[1] and x.shape[0] % 2
        ):  # A filter, stored as channels-last OIHW.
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
        if self.device == "cuda":
            self.torch.cuda.synchronize()
        return result

    def logsumexp(self, x):
        return self.torch.logsumexp(x, (0, 1))

    def log_softmax(self, x):
        return self.torch.log_softmax(x, -1)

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


# Contender -> (the package that it needs, how to make it for a group of workloads).
CONTENDERS = {
    "tapeflow": ("tapeflow", lambda group: TensorFlowApi("tapeflow")),
    "tf": ("tensorflow", lambda group: TensorFlowApi("tensorflow")),
    "tf-xla": ("tensorflow", lambda group: TensorFlowApi("tensorflow", jit_compile=True)),
    "jax": ("jax", lambda group: Jax()),
    "torch": ("torch", lambda group: Torch(autograd=group in ("eager", "overheads"))),
    "torch-compile": ("torch", lambda group: Torch(compiled=True)),
}
