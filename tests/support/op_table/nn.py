"""tf.nn. The references for windows are plain loops over positions and taps."""

import numpy as np
from scipy import special

from support.op_table import Op, Sample, booleans, integers, positive, real, refused


def windows(x, sizes, strides, padding, dilations):
    """The spatial shape of the result, and each (position, tap, input place) inside the image."""
    spatial = np.array(x.shape[1:-1])
    strides, dilations = (np.broadcast_to(v or 1, len(spatial)) for v in (strides, dilations))
    spans = (np.array(sizes) - 1) * dilations + 1
    if padding == "SAME":
        total = np.maximum((-(-spatial // strides) - 1) * strides + spans - spatial, 0)
        before = total // 2
    else:
        margins = (
            np.zeros((len(spatial), 2), int) if padding == "VALID" else np.array(padding[1:-1])
        )
        total, before = margins.sum(1), margins[:, 0]
    counts = tuple((spatial + total - spans) // strides + 1)
    places = [
        (at, tap, at * strides + tap * dilations - before)
        for at in np.ndindex(counts)
        for tap in np.ndindex(*sizes)
    ]
    return counts, [(at, tap, tuple(i)) for at, tap, i in places if all((i >= 0) & (i < spatial))]


def any_format(reference):
    def convert(x, *args, data_format="N...C", **kwargs):
        if not data_format.startswith("NC"):
            return reference(x, *args, **kwargs)
        return np.moveaxis(reference(np.moveaxis(x, 1, -1), *args, **kwargs), -1, 1)

    return convert


def ungrouped(filters, channels):
    """The block-diagonal filter that a grouped one stands for."""
    depth, width = filters.shape[-2:]
    groups = channels // depth
    own = np.kron(np.eye(groups), np.ones((depth, width // groups)))
    return np.concatenate([filters] * groups, -2) * own


@any_format
def convolution(x, filters, strides=1, padding="VALID", dilations=1):
    counts, places = windows(x, filters.shape[:-2], strides, padding, dilations)
    y = np.zeros((len(x), *counts, filters.shape[-1]), x.dtype)
    filters = ungrouped(filters, x.shape[-1])
    for at, tap, i in places:
        y[:, *at] += x[:, *i] @ filters[tap]
    return y


def conv_transpose(y, filters, shape, strides, padding="SAME", dilations=1):
    x, filters = np.zeros(shape, y.dtype), ungrouped(filters, shape[-1])
    for at, tap, i in windows(x, filters.shape[:-2], strides, padding, dilations)[1]:
        x[:, *i] += y[:, *at] @ filters[tap].T
    return x


@any_format
def depthwise(x, filters, strides, padding, dilations=1):
    pairs = [(x[..., [c]], filters[:, :, [c]]) for c in range(x.shape[-1])]
    steps = strides[1:-1]
    return np.concatenate([convolution(*p, steps, padding, dilations) for p in pairs], -1)


def pooling(reduce):
    @any_format
    def reference(x, ksize, strides, padding, dilations=1):
        counts, places = windows(x, np.broadcast_to(ksize, x.ndim - 2), strides, padding, dilations)
        y = np.zeros((len(x), *counts, x.shape[-1]), x.dtype)
        for position in np.ndindex(counts):
            y[:, *position] = reduce([x[:, *i] for at, _, i in places if at == position], 0)
        return y

    return reference


max_pool, avg_pool = pooling(np.max), pooling(np.mean)


def pool(x, window_shape, pooling_type, padding="VALID", dilations=1):
    return (max_pool if pooling_type == "MAX" else avg_pool)(x, window_shape, 1, padding, dilations)


def space_to_depth(x, size):
    return np.concatenate([x[:, i::size, j::size] for i, j in np.ndindex(size, size)], -1)


def depth_to_space(x, size):
    y = np.zeros((len(x), size * x.shape[1], size * x.shape[2], x.shape[3] // size**2))
    for part, (i, j) in zip(np.split(x, size**2, -1), np.ndindex(size, size), strict=True):
        y[:, i::size, j::size] = part
    return y


def gelu(x, approximate=False):
    tanh = np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return x * ((1 + tanh) / 2 if approximate else special.ndtr(x))


def batch_normalization(x, mean, variance, offset, scale, epsilon):
    return (x - mean) / np.sqrt(variance + epsilon) * scale + offset


def fused_batch_norm(x, scale, offset, mean=0, variance=0, **options):
    if not options.get("is_training", True):
        return batch_normalization(x, mean, variance, offset, scale, 1e-3), mean, variance
    axes, share = (0, 1, 2), options.get("exponential_avg_factor", 1)
    y = batch_normalization(x, x.mean(axes), x.var(axes), offset, scale, 1e-3)
    pairs = (mean, x.mean(axes)), (variance, x.var(axes, ddof=1))
    return y, *(old + share * (new - old) for old, new in pairs)


def local_response_normalization(x, radius, bias, alpha, beta):
    near = abs(np.subtract.outer(*[np.arange(x.shape[-1])] * 2)) <= radius
    return x / (bias + alpha * (x * x) @ near) ** beta


def binary_cross_entropy(labels, logits, pos_weight=1):
    p = special.expit(logits)
    return -pos_weight * labels * np.log(p) - (1 - labels) * np.log(1 - p)


def sparse_cross_entropy(labels, logits):
    return -np.take_along_axis(special.log_softmax(logits, -1), labels[..., None], -1)[..., 0]


def log_poisson_loss(z, x, compute_full_loss):
    return np.exp(x) - z * x + np.where(z > 1, z * np.log(z) - z + np.log(2 * np.pi * z) / 2, 0)


def embedding_lookup(params, ids, max_norm=np.inf):
    rows = (np.concatenate(params) if isinstance(params, list) else params)[ids]
    return rows * np.minimum(1, max_norm / np.linalg.norm(rows, axis=-1, keepdims=True))


def single(*shape, **bounds):
    return real(*shape, dtype="float32", **bounds)


def bad_pools(rank):
    """A window too large, an unknown padding, a stride of 0, and sizes for too many axes."""
    x = single(1, *[4] * rank, 1)
    return [
        refused(x, 6, 1, "VALID"),
        refused(x, 2, 1, "FULL"),
        refused(x, 2, 0, "VALID"),
        refused(x, [2] * (rank + 3), 1, "VALID", error="ValueError"),
    ]


def bad_convolutions(rank, strides):
    """Channels that do not match, a filter too large, and an unknown padding."""
    x, taps = single(1, *[3] * rank, 2), [1] * rank
    return [
        refused(x, single(*taps, 3, 1), strides, "VALID"),
        refused(x, single(*[5] * rank, 2, 1), strides, "VALID"),
        refused(x, single(*taps, 2, 1), strides, "FULL"),
    ]


def bad_transposes(rank):
    """A result whose size does not lead to the input's, and channels that do not match."""
    y, taps = single(1, *[2] * rank, 2), [1] * rank
    return [
        refused(y, single(*taps, 1, 2), [1, *[9] * rank, 1], 2),
        refused(y, single(*taps, 1, 3), [1, *[4] * rank, 1], 2),
    ]


X, WIDE = Sample(real(2, 3)), Sample(real(8, low=-3, high=9))
SEQUENCES, IMAGES, VOLUMES = real(2, 5, 2), real(1, 4, 5, 2), real(1, 3, 2, 3, 1)
EXPLICIT = [[0, 0], [1, 0], [0, 1], [0, 0]]
CHANNELS = single(2), single(2), single(2), single(2, low=0.5)
UNEQUAL = [refused(real(3), real(2, 3), error="ValueError")]
NOT_REAL = [refused(booleans(2)), refused(real(2, dtype="complex128"))]

OPS = [
    Op("nn.relu", lambda x: np.maximum(x, 0), [X, Sample(integers(4, low=-3))], NOT_REAL),
    Op("nn.relu6", lambda x: np.clip(x, 0, 6), [WIDE], NOT_REAL),
    Op(
        "nn.crelu",
        lambda x: np.maximum(np.concatenate([x, -x], -1), 0),
        [X],
        [*NOT_REAL, refused(real(2), 1)],
    ),
    Op(
        "nn.leaky_relu",
        lambda x, alpha: np.where(x > 0, x, alpha * x),
        [Sample(real(5), 0.25)],
        NOT_REAL,
    ),
    Op("nn.elu", lambda x: np.where(x > 0, x, np.expm1(x)), [X], [refused(integers(2))]),
    Op(
        "nn.selu",
        lambda x: 1.0507009874 * np.where(x > 0, x, 1.6732632424 * np.expm1(x)),
        [X],
        [*NOT_REAL, refused(integers(2))],
    ),
    Op(
        "nn.silu",
        lambda x, beta=1: x * special.expit(beta * x),
        [X, Sample(single(3), 2.0)],
        [refused(integers(2)), refused(single(2), single(3))],
        aliases=["nn.swish"],
    ),
    Op(
        "nn.gelu",
        gelu,
        [X, Sample(real(3), approximate=True)],
        [refused(integers(2), error="ValueError")],
    ),
    Op(
        "nn.softmax",
        lambda x, axis=-1: special.softmax(x, axis),
        [Sample(real(3, 2), axis=0), Sample(real(2, 3, dtype="float16"))],
        [refused(real()), refused(integers(2))],
        aliases=["math.softmax"],
    ),
    Op(
        "nn.log_softmax",
        lambda x: special.log_softmax(x, -1),
        [X],
        [refused(real()), refused(integers(2)), refused(real(2, 3), 2)],
        aliases=["math.log_softmax"],
    ),
    Op(
        "nn.bias_add",
        any_format(np.add),
        [Sample(real(2, 3), real(3)), Sample(single(2, 3, 4), single(3), data_format="NCHW")],
        [refused(real(2, 3), real(1)), refused(real(2, 3), real(1, 3))],
    ),
    Op(
        "nn.dropout",
        lambda x, rate: x,
        [Sample(real(2, 3), 0.0)],
        [refused(real(2), 1.0, error="ValueError"), refused(integers(2), 0.5, error="ValueError")],
    ),
    Op(
        "nn.convolution",
        convolution,
        [Sample(SEQUENCES, real(2, 2, 3), dilations=2)],
        bad_convolutions(1, 1),
    ),
    Op(
        "nn.conv1d",
        convolution,
        [Sample(single(2, 5, 2), single(3, 2, 1), 2, "SAME")],
        bad_convolutions(1, 1),
    ),
    Op(
        "nn.conv2d",
        convolution,
        [
            Sample(IMAGES, real(2, 3, 2, 3), [2, 1], "SAME"),
            Sample(single(2, 3, 3, 4), single(2, 2, 2, 6), 1, EXPLICIT),
        ],
        [
            refused(IMAGES, real(6, 1, 2, 1), 1, "VALID"),
            refused(IMAGES, real(1, 1, 3, 1), 1, "VALID"),
            refused(IMAGES, real(1, 1, 2, 1), 1, "same"),
            refused(IMAGES, real(1, 1, 2, 1), 1, [[1, 1]] * 4),
            refused(IMAGES, real(1, 1, 2, 1), [1, 1, 1], "SAME", error="ValueError"),
        ],
    ),
    Op(
        "nn.conv3d",
        lambda x, filters, strides, padding: convolution(x, filters, strides[1:-1], padding),
        [Sample(single(1, 3, 2, 3, 1), single(2, 1, 2, 1, 2), [1] * 5, "SAME")],
        bad_convolutions(3, [1] * 5),
    ),
    Op(
        "nn.atrous_conv2d",
        lambda x, filters, rate, padding: convolution(x, filters, 1, padding, rate),
        [Sample(single(1, 4, 5, 2), single(2, 2, 2, 1), 2, "SAME")],
        [*bad_convolutions(2, 1), refused(IMAGES, real(1, 1, 2, 1), 0, "SAME", error="ValueError")],
    ),
    Op(
        "nn.depthwise_conv2d",
        depthwise,
        [Sample(IMAGES, real(2, 2, 2, 3), [1, 2, 2, 1], "SAME")],
        [refused(IMAGES, real(2, 2, 1, 2), [1] * 4, "SAME")],
    ),
    Op(
        "nn.separable_conv2d",
        lambda x, first, second, *rest: depthwise(x, first, *rest) @ second[0, 0],
        [Sample(single(1, 3, 3, 2), single(2, 2, 2, 2), single(1, 1, 4, 3), [1] * 4, "VALID")],
        [
            refused(IMAGES, real(2, 2, 1, 2), real(1, 1, 2, 3), [1] * 4, "SAME"),
            refused(IMAGES, real(2, 2, 2, 2), real(1, 1, 3, 3), [1] * 4, "SAME"),
            refused(
                IMAGES, real(2, 2, 2, 2), real(2, 2, 4, 3), [1] * 4, "SAME", error="ValueError"
            ),
        ],
    ),
    Op(
        "nn.conv_transpose",
        conv_transpose,
        [Sample(single(1, 3, 2), single(3, 1, 2), [1, 6, 1], 2)],
        bad_transposes(1),
    ),
    Op(
        "nn.conv1d_transpose",
        conv_transpose,
        [Sample(single(2, 2, 2), single(2, 3, 2), [2, 5, 3], 2, "VALID")],
        bad_transposes(1),
    ),
    Op(
        "nn.conv2d_transpose",
        conv_transpose,
        [Sample(real(1, 2, 3, 2), real(3, 2, 1, 2), [1, 4, 5, 1], 2)],
        [refused(real(1, 2, 3, 2), real(3, 2, 1, 2), [1, 9, 5, 1], 2)],
    ),
    Op(
        "nn.conv3d_transpose",
        conv_transpose,
        [Sample(single(1, 1, 2, 2, 2), single(2, 1, 3, 1, 2), [1, 2, 3, 4, 1], 2)],
        bad_transposes(3),
    ),
    Op("nn.max_pool", max_pool, [Sample(single(1, 4, 5, 2), 2, 2, EXPLICIT)], bad_pools(2)),
    Op("nn.max_pool1d", max_pool, [Sample(single(2, 5, 2), 2, 1, "VALID")], bad_pools(1)),
    Op("nn.max_pool2d", max_pool, [Sample(IMAGES, 3, 2, "SAME")], bad_pools(2)),
    Op("nn.max_pool3d", max_pool, [Sample(single(1, 3, 2, 3, 1), 2, 2, "SAME")], bad_pools(3)),
    Op("nn.avg_pool", avg_pool, [Sample(single(1, 4, 5, 2), [2, 3], 1, "VALID")], bad_pools(2)),
    Op("nn.avg_pool1d", avg_pool, [Sample(single(2, 5, 2), 3, 2, "SAME")], bad_pools(1)),
    Op("nn.avg_pool2d", avg_pool, [Sample(IMAGES, 3, 2, "SAME")], bad_pools(2)),
    Op("nn.avg_pool3d", avg_pool, [Sample(single(1, 3, 2, 3, 1), 2, 2, "SAME")], bad_pools(3)),
    Op(
        "nn.pool",
        pool,
        [Sample(single(2, 5, 2), [2], "MAX", dilations=[2])],
        [refused(SEQUENCES, [2], "SUM", error="ValueError")],
    ),
    Op("nn.space_to_depth", space_to_depth, [Sample(real(1, 2, 4, 2), 2)], [refused(IMAGES, 2)]),
    Op("nn.depth_to_space", depth_to_space, [Sample(real(1, 1, 2, 8), 2)], [refused(IMAGES, 2)]),
    Op(
        "nn.moments",
        lambda x, axes, **keep: (x.mean(axes, **keep), x.var(axes, **keep)),
        [Sample(real(2, 3, 2), (0, 2), keepdims=True)],
        [refused(real(2, 3), [2]), refused(real(2, 3), [0, 0]), refused(booleans(2), [0])],
    ),
    Op(
        "nn.batch_normalization",
        batch_normalization,
        [Sample(real(2, 3), real(3), positive(3), real(3), real(2, 1), 0.25)],
        [
            refused(real(2, 3), real(2), positive(2), None, None, 0.25),
            refused(real(2, 3), real(3), positive(3), real(2), None, 0.25),
        ],
    ),
    Op(
        "compat.v1.nn.fused_batch_norm",
        fused_batch_norm,
        [
            Sample(single(2, 2, 3, 2), *CHANNELS[:2]),
            Sample(single(2, 2, 3, 2), *CHANNELS, exponential_avg_factor=0.25),
            Sample(single(2, 2, 3, 2), *CHANNELS, is_training=False),
        ],
        [
            refused(single(2, 2, 3, 3), *CHANNELS[:2]),
            refused(single(2, 2, 3, 2), *CHANNELS[:2], is_training=False, error="ValueError"),
        ],
    ),
    Op(
        "nn.local_response_normalization",
        local_response_normalization,
        [Sample(single(1, 1, 2, 5), 1, 2.0, 0.5, 0.75)],
        [refused(single(2, 3))],
        aliases=["nn.lrn"],
    ),
    Op("nn.l2_loss", lambda x: (x * x).sum() / 2, [X], [refused(integers(2))]),
    Op(
        "nn.softmax_cross_entropy_with_logits",
        lambda labels, logits, axis: -(labels * special.log_softmax(logits, axis)).sum(axis),
        [Sample(np.array([[0.25, 0], [0.5, 1], [0.25, 0]]), real(3, 2), axis=0)],
        [refused(real(2, 2), real(2, 3))],
    ),
    Op(
        "nn.sparse_softmax_cross_entropy_with_logits",
        sparse_cross_entropy,
        [Sample(integers(2, 2, high=3), real(2, 2, 3))],
        [refused([3], real(1, 3)), refused([1], real(2, 3), error="ValueError")],
    ),
    Op(
        "nn.sigmoid_cross_entropy_with_logits",
        binary_cross_entropy,
        [Sample(real(3, low=0), real(3))],
        UNEQUAL,
    ),
    Op(
        "nn.weighted_cross_entropy_with_logits",
        binary_cross_entropy,
        [Sample(real(2, 3, low=0), real(2, 3), positive(3))],
        [
            refused(real(3), real(2, 3), 2.0, error="ValueError"),
            refused(real(3), real(3), positive(2)),
        ],
    ),
    Op("nn.log_poisson_loss", log_poisson_loss, [Sample(positive(5), real(5), True)], UNEQUAL),
    Op(
        "nn.embedding_lookup",
        embedding_lookup,
        [
            Sample(real(5, 2), integers(2, 2), 0.75),
            Sample([real(3, 2), real(2, 2)], integers(2, 3)),
        ],
        [refused(real(2, 2), [2])],
        fixed_shapes=False,
    ),
]
