"""Ops on images. What gives float32 for any input has its derivatives tested in test_images.py."""

import colorsys
import dataclasses

import numpy as np
from scipy import ndimage

from support.op_table import Op, Sample, integers, real, refused

IMAGE, BATCH = real(4, 5, 3, low=0), real(2, 4, 5, 3, low=0)
SINGLE = real(4, 5, 3, low=0, dtype="float32")
BYTES = integers(4, 5, 3, high=256, dtype="uint8")
FLAT = real(4, 5)
VALUE = "ValueError"


def mitchell_netravali(b, c):
    def kernel(d):
        near = (12 - 9 * b - 6 * c) * d**3 + (-18 + 12 * b + 6 * c) * d**2 + 6 - 2 * b
        far = (-b - 6 * c) * d**3 + (6 * b + 30 * c) * d**2 - (12 * b + 48 * c) * d + 8 * b + 24 * c
        return np.where(d < 1, near, far * (d < 2))

    return kernel


KERNELS = {
    "bilinear": lambda d: np.maximum(1 - d, 0),
    "bicubic": mitchell_netravali(0, 1 / 2),
    "mitchellcubic": mitchell_netravali(1 / 3, 1 / 3),
    "gaussian": lambda d: np.exp(-2 * d**2) * (d < 1.5),
    "lanczos3": lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3),
    "lanczos5": lambda d: np.sinc(d) * np.sinc(d / 5) * (d < 5),
}


def resize_matrix(old, new, method, antialias):
    centers = (np.arange(new) + 0.5) * old / new
    if method == "nearest":
        return np.eye(old)[centers.astype(int)]
    if method == "area":
        return np.eye(old).repeat(new, 0).reshape(new, old, old).mean(1)
    if method == "bicubic" and not antialias:
        centers = np.round(centers * 1024) / 1024
    stretch = max(old / new, 1) if antialias else 1
    weights = KERNELS[method](np.abs(np.arange(old) + 0.5 - centers[:, None]) / stretch)
    return weights / weights.sum(1, keepdims=True)


def resize(x, size, method="bilinear", preserve_aspect_ratio=False, antialias=False):
    own = np.array(x.shape[-3:-1])
    if preserve_aspect_ratio:
        size = np.round(own * min(size / own)).astype(int)
    rows, columns = (resize_matrix(*n, method, antialias) for n in zip(own, size, strict=True))
    result = np.einsum("ih,jw,...hwc->...ijc", rows, columns, x)
    return result.astype(x.dtype if method == "nearest" else np.float32)


def placed(x, top, left, height, width):
    result = np.zeros((*x.shape[:-3], height, width, x.shape[-1]), x.dtype)
    result[..., top : top + x.shape[-3], left : left + x.shape[-2], :] = x
    return result


def patches(x, sizes, strides, rates, padding):
    """Of 2 by 2 patches, which are 2 apart along the rows and dilated along the columns."""
    x = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    return np.concatenate([x[:, i::2, j : j + 5] for i in (0, 1) for j in (0, 2)], -1)


def each_pixel(function):
    return lambda x, *args: np.apply_along_axis(lambda p: function(*p, *args), -1, x)


def turned(r, g, b, delta):
    h, s, v = colorsys.rgb_to_hsv(r, g, b)
    return colorsys.hsv_to_rgb((h + delta) % 1, s, v)


def saturated(r, g, b, factor):
    h, s, v = colorsys.rgb_to_hsv(r, g, b)
    return colorsys.hsv_to_rgb(h, min(s * factor, 1), v)


def converted(x, dtype):
    if x.dtype == np.uint8:
        return np.uint16(x) << 8 if dtype == "uint16" else np.float32(x / 255)
    return np.uint8(x * 255.5)


def standardized(x):
    axes = -3, -2, -1
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


def contrasted(x, factor):
    return factor * x + (1 - factor) * x.mean((-3, -2), keepdims=True)


def sobel(x):
    def edges(axis):
        slope = ndimage.correlate1d(x, [-1, 0, 1], axis, mode="mirror")
        return ndimage.correlate1d(slope, [1, 2, 1], 3 - axis, mode="mirror")

    return np.stack([edges(1), edges(2)], -1)


def psnr(a, b, peak):
    return 10 * np.log10(peak**2 / np.mean((np.float64(a) - b) ** 2, (-3, -2, -1)))


def ssim(a, b, peak, size, sigma=1.5):
    offsets = np.arange(size) - (size - 1) / 2
    weights = np.exp(-(offsets**2 + offsets[:, None] ** 2) / (2 * sigma**2))
    a, b = (np.lib.stride_tricks.sliding_window_view(x, (size, size), (-3, -2)) for x in (a, b))

    def mean(x):
        return np.sum(x * weights, (-2, -1), keepdims=True) / weights.sum()

    (p, q), c1, c2 = map(mean, (a, b)), (0.01 * peak) ** 2, (0.03 * peak) ** 2
    top = (2 * p * q + c1) * (2 * mean((a - p) * (b - q)) + c2)
    index = top / ((p * p + q * q + c1) * (mean((a - p) ** 2 + (b - q) ** 2) + c2))
    return index.mean((-5, -4, -3, -2, -1))


def in_float32(name, reference, samples, bad):
    def rounded(*args, **kwargs):
        return np.float32(reference(*args, **kwargs))

    return Op(f"image.{name}", rounded, samples, bad, derivatives=0)


def random_flip(name, axis):
    def either_way(tf, op, x):
        y = op(x)
        return y + tf.reverse(y, [axis])

    return Op(
        f"image.random_flip_{name}",
        lambda x: x + np.flip(x, axis),
        [Sample(BYTES)],
        [refused(FLAT, error=VALUE)],
        through=either_way,
    )


def nearly_fixed(name, reference, args, bad):
    """A random adjustment, from a range too narrow to show. test_images.py has the draws."""
    bad = [refused(SINGLE, *bad, error=VALUE)]
    return Op(f"image.random_{name}", reference, [Sample(SINGLE, *args)], bad, derivatives=0)


NOT_AN_IMAGE = [refused(FLAT, error=VALUE)]
ONES = [1, 1, 1, 1]

OPS = [
    Op(
        "image.resize",
        resize,
        [Sample(SINGLE, [3, 7]), Sample(BYTES, [3, 9], "nearest", True)],
        [
            refused(SINGLE, [0, 2]),
            refused(SINGLE, [2.0, 2.0], error=VALUE),
            refused(SINGLE, [2, 2], "cubic", error=VALUE),
            refused(FLAT, [2, 2], error=VALUE),
            refused(real(0, 2, 1), [2, 2]),
        ],
        derivatives=0,
    ),
    Op(
        "image.resize_with_pad",
        lambda x, *_: placed(resize(x, [8, 10], "nearest"), 1, 0, 11, 10),
        [Sample(BYTES, 11, 10, "nearest")],
        [refused(SINGLE, 0, 2, error=VALUE)],
    ),
    Op(
        "image.resize_with_crop_or_pad",
        lambda x, *_: placed(x[:, 1:3], 1, 0, 7, 2),
        [Sample(IMAGE, 7, 2)],
        [refused(IMAGE, 0, 2, error=VALUE)],
    ),
    Op(
        "image.central_crop",
        lambda x, _: x[:, 1:3, 1:4],
        [Sample(BATCH, 0.5)],
        [refused(IMAGE, 1.5, error=VALUE)],
    ),
    Op(
        "image.crop_to_bounding_box",
        lambda x, top, left, h, w: x[top : top + h, left : left + w],
        [Sample(IMAGE, integers(high=3), 1, 2, 3)],
        [refused(IMAGE, 3, 0, 2, 2, error=VALUE), refused(IMAGE, np.array(-1, np.int32), 0, 2, 2)],
    ),
    Op(
        "image.pad_to_bounding_box",
        placed,
        [Sample(IMAGE, integers(high=3), 1, 6, 7)],
        [refused(IMAGE, 3, 0, 6, 7, error=VALUE), refused(IMAGE, np.array(3, np.int32), 0, 6, 7)],
    ),
    Op(
        "image.extract_patches",
        patches,
        [Sample(BATCH, [1, 2, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME")],
        [refused(IMAGE, ONES, ONES, ONES, "SAME"), refused(BATCH, ONES, ONES, ONES, "FULL")],
    ),
    Op("image.flip_left_right", lambda x: x[:, ::-1], [Sample(BYTES)], NOT_AN_IMAGE),
    Op("image.flip_up_down", lambda x: x[::-1], [Sample(BYTES)], NOT_AN_IMAGE),
    Op("image.transpose", lambda x: x.swapaxes(0, 1), [Sample(BYTES)], NOT_AN_IMAGE),
    Op("image.rot90", np.rot90, [Sample(IMAGE, -1), Sample(BYTES, 2)], NOT_AN_IMAGE),
    Op(
        "image.convert_image_dtype",
        converted,
        [Sample(BYTES, "float32"), Sample(BYTES, "uint16"), Sample(SINGLE, "uint8")],
        [refused(BYTES, "bool", error="TypeError")],
        derivatives=0,
    ),
    Op(
        "image.rgb_to_grayscale",
        lambda x: x @ [[0.2989], [0.587], [0.114]],
        [Sample(IMAGE)],
        [refused(real(2, 2, 4))],
    ),
    Op(
        "image.grayscale_to_rgb",
        lambda x: x.repeat(3, -1),
        [Sample(integers(2, 2, 1))],
        [refused(IMAGE, error=VALUE)],
    ),
    Op("image.rgb_to_hsv", each_pixel(colorsys.rgb_to_hsv), [Sample(IMAGE)], [refused(FLAT)]),
    Op("image.hsv_to_rgb", each_pixel(colorsys.hsv_to_rgb), [Sample(IMAGE)], [refused(FLAT)]),
    Op("image.adjust_brightness", np.add, [Sample(IMAGE, 0.25)], [refused(IMAGE, [0.1, 0.2])]),
    Op("image.adjust_contrast", contrasted, [Sample(BATCH, 1.5)], [refused(FLAT, 2.0)]),
    Op(
        "image.adjust_hue",
        each_pixel(turned),
        [Sample(IMAGE, -0.3)],
        [refused(real(2, 2, 4), 0.1)],
        derivatives=1,
    ),
    Op(
        "image.adjust_saturation",
        each_pixel(saturated),
        [Sample(IMAGE, 1.25)],
        [refused(real(2, 2, 4), 0.1)],
        derivatives=1,
    ),
    in_float32("per_image_standardization", standardized, [Sample(BYTES)], NOT_AN_IMAGE),
    Op(
        "image.image_gradients",
        lambda x: tuple(np.diff(x, axis=a, append=x.take([-1], a)) for a in (1, 2)),
        [Sample(BATCH)],
        [refused(IMAGE, error=VALUE)],
    ),
    Op("image.sobel_edges", sobel, [Sample(BATCH)], [refused(real(1, 1, 3, 1))], derivatives=1),
    Op(
        "image.total_variation",
        lambda x: sum(np.abs(np.diff(x, axis=a)).sum((1, 2, 3)) for a in (1, 2)),
        [Sample(BATCH)],
        NOT_AN_IMAGE,
    ),
    in_float32(
        "psnr", psnr, [Sample(BYTES, BYTES, 255)], [refused(IMAGE, real(4, 5, 1), 1.0, error=VALUE)]
    ),
    in_float32("ssim", ssim, [Sample(SINGLE, SINGLE, 1.0, 3)], [refused(SINGLE, SINGLE, 1.0)]),
    Op(
        "image.random_crop",
        lambda x, _: np.ones([2, 3], np.int32),
        [Sample(np.arange(15, dtype=np.int32).reshape(3, 5), [2, 4])],
        [refused(FLAT, [5, 5]), refused(IMAGE, [2, 2])],
        through=lambda tf, op, x, size: (y := op(x, size))[:, 1:] - y[:, :-1],
    ),
    random_flip("left_right", 1),
    random_flip("up_down", 0),
    nearly_fixed("brightness", lambda x, _: x, [1e-6], [-1.0]),
    nearly_fixed("hue", lambda x, _: x, [1e-7], [0.6]),
    nearly_fixed("contrast", lambda x, a, _: contrasted(x, a), [2.0, 2.000001], [2.0, 1.0]),
    nearly_fixed(
        "saturation",
        lambda x, a, _: np.float32(each_pixel(saturated)(x, a)),
        [0.5, 0.500001],
        [-1.0, 1.0],
    ),
]


def stateless(name):
    """The entry of a random op's stateless form, from the op's own."""
    entry = next(entry for entry in OPS if entry.name == f"image.random_{name}")
    return dataclasses.replace(
        entry,
        name=f"image.stateless_random_{name}",
        samples=[Sample(*sample.args, seed=[1, 2]) for sample in entry.samples],
        bad=[refused(*sample.args, seed=[1, 2], error=error) for sample, error in entry.bad],
        reference=lambda *args, seed: entry.reference(*args),
        through=entry.through
        and (lambda tf, op, *args, seed: entry.through(tf, lambda *xs: op(*xs, seed), *args)),
    )


OPS += map(stateless, ["crop", "flip_left_right", "flip_up_down", "brightness", "contrast"])
