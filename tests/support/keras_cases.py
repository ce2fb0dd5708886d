"""Calls of Keras's ops, each with a reference in NumPy or SciPy."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.special

_rng = np.random.default_rng(0)
A, B = _rng.normal(size=(2, 3, 4))
CUBE = _rng.normal(size=(2, 3, 4))
V, W = _rng.normal(size=4), _rng.normal(size=7)
SQUARE = _rng.normal(size=(3, 3))
UNIT = _rng.uniform(0.1, 0.9, size=(3, 4))
HOLES = np.where([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]], np.nan, A)
EDGES = np.array([-np.inf, -2.5, -0.0, 0.0, 0.5, 1e200, np.inf, np.nan])
INTS = np.array([[4, -6, 0, 9], [4, -6, 0, 9], [-3, 12, 7, 1]])
IDS = np.array([2, 0, 2], np.int32)
IMAGES = _rng.normal(size=(2, 5, 6, 2))
KERNEL = _rng.normal(size=(3, 2, 2, 2))
HEADS = _rng.normal(size=(1, 3, 4, 2))


class Case(NamedTuple):
    name: str  # Under `keras.ops`.
    operands: tuple[np.ndarray, ...]
    options: dict[str, object]
    reference: Callable  # Of the operands.
    smooth: bool  # Whether finite differences can check it at these operands.
    sized_by_data: bool


def case(name, *operands, reference=None, smooth=True, sized_by_data=False, **options):
    """Without a reference, NumPy's function of the same name gets the same arguments."""

    def in_numpy(*arrays):
        return getattr(np.linalg if name.startswith("linalg.") else np, name.split(".")[-1])(
            *arrays, **options
        )

    smooth &= all(np.isfinite(x).all() for x in operands)
    return Case(name, operands, options, reference or in_numpy, smooth, sized_by_data)


def _softmax(x, axis=-1):
    return scipy.special.softmax(x, axis)


def _conv(x, w, stride=1):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], (1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], w)


def _depthwise_conv(x, w):
    return np.concatenate([_conv(x[..., [c]], w[:, :, [c]]) for c in range(x.shape[3])], 3)


def _conv_transpose(x, w, stride):
    size = [(n - 1) * stride + max(k, stride) for n, k in zip(x.shape[1:3], w.shape, strict=False)]
    y = np.zeros((len(x), *size, w.shape[2]))
    for i, j, a, b in np.ndindex(*x.shape[1:3], *w.shape[:2]):
        y[:, i * stride + a, j * stride + b] += x[:, i, j] @ w[a, b].T
    return y


def _adaptive(reduce, x, counts):
    for axis, count in enumerate(counts, start=1):
        n = x.shape[axis]
        spans = [range(i * n // count, math.ceil((i + 1) * n / count)) for i in range(count)]
        x = np.stack([reduce(x.take(span, axis), axis) for span in spans], axis)
    return x


def _unfold(x):
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))
    return windows.transpose(0, 1, 4, 5, 2, 3).reshape(len(x), 4 * x.shape[1], -1)


def _fold(x):
    y = np.zeros((len(x), 1, 3, 3))
    for a, b, i, j in np.ndindex(2, 2, 2, 2):
        y[:, 0, i + a, j + b] += x[:, 2 * a + b, 2 * i + j]
    return y


def _attention(q, k, v):
    k, v = (np.repeat(x, 2, axis=2) for x in (k, v))
    logits = np.einsum("btnh,bsnh->bnts", q, k) / math.sqrt(q.shape[3])
    return np.einsum("bnts,bsnh->btnh", _softmax(np.where(np.tri(3), logits, -np.inf)), v)


def _sparsemax(x):
    low, high = x.min(-1, keepdims=True) - 1, x.max(-1, keepdims=True)
    for _ in range(60):
        level = (low + high) / 2
        too_low = np.maximum(x - level, 0).sum(-1, keepdims=True) > 1
        low, high = np.where(too_low, level, low), np.where(too_low, high, level)
    return np.maximum(x - level, 0)


def _labelings(logits):
    """The probability of each sequence of labels, by going through every alignment."""
    totals, p = {}, _softmax(logits)
    for path in itertools.product(range(p.shape[1]), repeat=len(p)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] = totals.get(labels, 0) + p[range(len(p)), path].prod()
    return totals


def _best_labelings(logits, lengths):
    labels, scores = np.full((3, *logits.shape[:2]), -1), np.zeros((len(logits), 3))
    for i, length in enumerate(lengths):
        ranked = sorted(_labelings(logits[i, :length]).items(), key=lambda item: -item[1])
        for rank, (labeling, probability) in enumerate(ranked[:3]):
            labels[rank, i, : len(labeling)], scores[i, rank] = labeling, np.log(probability)
    return labels, scores


def _stft(x):
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(x, 2, "reflect"), 5)[::2]
    spectrum = np.fft.rfft(frames * scipy.signal.get_window("hann", 5))
    return spectrum.real, spectrum.imag


def _shifted(x):
    return scipy.ndimage.shift(x, (0, 1.25, -0.5, 0), order=1, mode="grid-wrap")


def _blurred(x):
    return scipy.ndimage.gaussian_filter(x, (0, 0.8, 2, 0), mode="constant", radius=(0, 1, 2, 0))


_CORNERS = np.array([[0.0, 0.0], [4.0, 0.0], [4.0, 3.0], [0.0, 3.0]])

ELEMENTWISE = [
    *(case(name, A) for name in ["sinc", "cbrt", "exp2", "i0", "deg2rad", "arcsinh"]),
    *(case(name, UNIT) for name in ["log2", "log10", "arccos", "reciprocal"]),
    *(case(name, EDGES) for name in ["signbit", "trunc", "nan_to_num", "isposinf", "isfinite"]),
    *(case(name, A, B) for name in ["hypot", "logaddexp2", "fmod", "mod", "arctan2", "copysign"]),
    *(
        case(name, EDGES[:, None], EDGES)
        for name in ["hypot", "logaddexp", "fmax", "heaviside", "copysign", "isclose"]
    ),
    *(case(name, INTS, INTS[::-1, ::-1]) for name in ["gcd", "lcm", "bitwise_xor"]),
    case("logaddexp", V, V),
    case("sinc", np.array([0.0, 1e-9, 0.3, 2.5])),
    case("left_shift", INTS, np.array([0, 3, 63, 70])),
    case("right_shift", INTS, np.array([0, 3, 63, 70])),
    case("ldexp", np.array([1e-300, 1e300, 0.0]), np.array([1500, -1500, 9999]), smooth=False),
    case("round", 100 * A, decimals=-1, smooth=False),
    case("clip", A, x_min=-0.5, x_max=0.7, reference=lambda x: x.clip(-0.5, 0.7)),
]

SHAPES = [
    case("moveaxis", CUBE, source=(0, 2), destination=(1, 0)),
    case("expand_dims", A, axis=(0, -1)),
    case("rot90", CUBE, k=3, axes=(2, 0)),
    case("roll", A, shift=5),
    case("roll", A, shift=(1, -1), axis=(0, 1)),
    case("tile", A, repeats=(2, 1, 2), reference=lambda x: np.tile(x, (2, 1, 2))),
    case("repeat", A, repeats=2, axis=1),
    *(case("pad", A, pad_width=((0, 1), (6, 2)), mode=m) for m in ("reflect", "symmetric")),
    case("pad", A, pad_width=1, constant_values=3),
    case("append", A, V),
    case("split", A, indices_or_sections=[1, 3], axis=1),
    case("array_split", W, indices_or_sections=3),
    case("meshgrid", V, W),
    case("take", A, np.array([[-1, 0]]), axis=1),
    case("take_along_axis", CUBE, np.array([[[-1], [0]]]), axis=1),
    case("diagonal", CUBE, offset=-1, axis1=2, axis2=0),
    case("diag", V, k=-2),
    case("triu", CUBE, k=1),
    case("vander", V),
    case("linspace", V, A, num=3, endpoint=False, axis=1),
    case("geomspace", UNIT[0], UNIT[1], num=4),
    case("nonzero", INTS, sized_by_data=True),
]

REDUCTIONS = [
    *(case(name, CUBE, axis=(0, 2)) for name in ["prod", "std", "ptp", "median"]),
    *(
        case(name, HOLES, axis=1)
        for name in ["nanmax", "nanargmin", "nanstd", "nanmedian", "nancumsum"]
    ),
    case("argmax", A, keepdims=True),
    case("cumprod", A),
    case("diff", A, n=2),
    case("trapezoid", A, V),
    case("average", A, axis=1, weights=UNIT[0]),
    case("quantile", CUBE, q=[0.3, 1.0], axis=(0, 2), keepdims=True),
    case("percentile", HOLES, q=40, axis=1, method="nearest"),
    case("corrcoef", A),
    case("sort", A, axis=None),
    case("digitize", A, np.sort(V)),
    case("isin", INTS, np.array([9, -6, 5])),
    case("histogram", W, bins=3, smooth=False),
    case("bincount", IDS, V[:3], sized_by_data=True),
    case(
        "unique",
        INTS,
        axis=0,
        return_index=True,
        return_inverse=True,
        return_counts=True,
        sized_by_data=True,
    ),
    case("unique", INTS, size=3, reference=lambda x: np.unique(x)[:3]),
    case(
        "segment_max",
        A,
        IDS,
        num_segments=3,
        reference=lambda x, _: [x[1], x[1] - np.inf, x[::2].max(0)],
        smooth=False,
    ),
    case("in_top_k", IDS, A, k=2, reference=lambda i, x: x[range(3), i] >= np.sort(x)[:, -2]),
]

PRODUCTS = [
    case("matmul", V[:3], CUBE),
    case("dot", SQUARE, CUBE),
    case("inner", CUBE, A),
    case("kron", V, A),
    case("cross", A, B, axis=0),
    *(case("correlate", V, W, mode=mode) for mode in ("same", "full")),
    case("correlate", W, V, mode="same"),
    case("linalg.solve", SQUARE, V[:3]),
    case("linalg.lstsq", A.T, V, reference=lambda a, b: np.linalg.lstsq(a, b)[0]),
    case("linalg.matrix_power", SQUARE, n=-5),
    case("linalg.lu_factor", A.T, reference=scipy.linalg.lu_factor),
    *(case("linalg.norm", CUBE, ord=order, axis=(2, 1)) for order in ("nuc", -1)),
    case("linalg.norm", A, ord=3, axis=0, keepdims=True),
    case("stft", W, sequence_length=5, sequence_stride=2, fft_length=5, reference=_stft),
]

NETWORKS = [
    case("celu", A, alpha=2.0, reference=lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2))),
    case("squareplus", A, reference=lambda x: (x + np.sqrt(x * x + 4)) / 2),
    case("glu", A, reference=lambda x: x[:, :2] * scipy.special.expit(x[:, 2:])),
    case("sparsemax", A, reference=_sparsemax),
    case("conv", IMAGES, KERNEL, strides=2, reference=lambda x, w: _conv(x, w, 2)),
    case("depthwise_conv", IMAGES, KERNEL, reference=_depthwise_conv),
    case(
        "conv_transpose", IMAGES, KERNEL, strides=3, reference=lambda x, w: _conv_transpose(x, w, 3)
    ),
    case(
        "max_pool",
        CUBE,
        pool_size=2,
        data_format="channels_first",
        reference=lambda x: x.reshape(2, 3, 2, 2).max(3),
    ),
    case(
        "adaptive_max_pool",
        IMAGES,
        output_size=(3, 4),
        reference=lambda x: _adaptive(np.max, x, (3, 4)),
    ),
    case(
        "adaptive_average_pool",
        IMAGES,
        output_size=(3, 7),
        reference=lambda x: _adaptive(np.mean, x, (3, 7)),
    ),
    case("unfold", IMAGES, kernel_size=2, reference=_unfold),
    case(
        "fold", IMAGES.ravel()[:32].reshape(2, 4, 4), output_size=3, kernel_size=2, reference=_fold
    ),
    case("multi_hot", IDS[None], num_classes=4, reference=lambda _: [[1, 0, 1, 0]]),
    case(
        "categorical_crossentropy",
        UNIT,
        A,
        from_logits=True,
        axis=0,
        reference=lambda y, x: -(y * np.log(_softmax(x, 0))).sum(0),
    ),
    case(
        "sparse_categorical_crossentropy",
        IDS,
        UNIT,
        reference=lambda i, p: -np.log(p[range(3), i] / p.sum(1)),
    ),
    case(
        "batch_normalization",
        A,
        V[:3],
        UNIT[:, 0],
        axis=0,
        reference=lambda x, m, v: (x - m[:, None]) / np.sqrt(v[:, None] + 1e-3),
    ),
    case(
        "dot_product_attention",
        HEADS,
        HEADS[:, :, :2],
        HEADS[:, :, 2:],
        is_causal=True,
        reference=_attention,
    ),
    case(
        "ctc_loss",
        np.array([[2, 1]]),
        A[None],
        np.array([2]),
        np.array([3]),
        reference=lambda y, x, *lengths: [-np.log(_labelings(x[0])[tuple(y[0])])],
    ),
    case(
        "ctc_decode",
        CUBE.transpose(0, 2, 1),
        np.array([4, 3]),
        strategy="beam_search",
        beam_width=16,
        top_paths=3,
        reference=_best_labelings,
    ),
]

IMAGE_OPS = [
    case("image.gaussian_blur", IMAGES, kernel_size=(3, 5), sigma=(0.8, 2), reference=_blurred),
    case(
        "image.affine_transform",
        IMAGES,
        np.array([1, 0, 0.5, 0, 1, -1.25, 0, 0]),
        fill_mode="wrap",
        reference=lambda x, _: _shifted(x),
    ),
    case(
        "image.perspective_transform",
        IMAGES,
        _CORNERS + [0.5, -1.25],
        _CORNERS,
        reference=lambda x, *_: scipy.ndimage.shift(
            x, (0, 1.25, -0.5, 0), order=1, mode="grid-constant"
        ),
    ),
    case(
        "image.map_coordinates",
        A,
        4 * CUBE,
        order=1,
        fill_mode="mirror",
        reference=lambda x, at: scipy.ndimage.map_coordinates(x, at, order=1, mode="mirror"),
    ),
    case(
        "image.resize",
        IMAGES,
        size=(5, 2),
        crop_to_aspect_ratio=True,
        interpolation="nearest",
        reference=lambda x: x[:, :, 2:4],
    ),
    case(
        "image.scale_and_translate",
        A,
        output_shape=(3, 2),
        scale=[0.5],
        translation=[0.0],
        spatial_dims=[1],
        method="linear",
        antialias=False,
        reference=lambda x: x.reshape(3, 2, 2).mean(2),
    ),
]

CASES = ELEMENTWISE + SHAPES + REDUCTIONS + PRODUCTS + NETWORKS + IMAGE_OPS
