"""Pooling, as reductions of sliding windows."""

import math
from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import Dims, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.arithmetic import named, of_kind, widen
from tapeflow._src.ops.nn.channels import Images
from tapeflow._src.primitives.arithmetic import div
from tapeflow._src.primitives.elementwise import FLOATS, REALS, cast
from tapeflow._src.primitives.layout import full, insert_axes, reshape
from tapeflow._src.primitives.reductions import reduce_first_max, reduce_sum
from tapeflow._src.primitives.windows import Window
from tapeflow._src.util.errors import ShapeError

Reduce = Callable[[Images, Tensor, Window, Any], Tensor]


def _taps(window: Window) -> range:
    return range(window.stop, window.stop + len(window.sizes))


def _largest(images: Images, x: Tensor, window: Window, padding: Any) -> Tensor:
    lowest = reduce_first_max.neutral(of_kind(x, REALS).dtype)
    return reduce_first_max(images.windows(x, window, padding, lowest), _taps(window))


def _average(images: Images, x: Tensor, window: Window, padding: Any) -> Tensor:
    def sums(values: Tensor) -> Tensor:
        return reduce_sum(images.windows(values, window, padding), _taps(window))

    wide = widen(of_kind(x, FLOATS))
    if isinstance(padding, str) and padding == "VALID":
        return cast(div(sums(wide), math.prod(window.sizes)), x.dtype)
    # The padding does not count, so windows at the edge have fewer elements.
    one_image = (*[1] * window.axis, *x.dims[window.axis : window.stop], 1)
    return cast(div(sums(wide), sums(full(one_image, 1, wide.dtype))), x.dtype)


def _pool(
    reduce: Reduce,
    images: Images,
    x: Tensor,
    ksize: Any,
    strides: Any,
    padding: Any,
    dilations: Any,
) -> Tensor:
    x = images.channels_last(x)
    window = images.window(x, images.per_axis(ksize, "the window"), strides, dilations)
    return images.restore(reduce(images, x, window, padding))


def _across_channels(reduce: Reduce, x: Tensor, sizes: Dims, steps: Dims, padding: Any) -> Tensor:
    """Pools with the channels as one more spatial axis."""
    rank = len(x.dims)
    images, spaced = Images(rank - 1, None), insert_axes(x, [rank])
    y = _pool(reduce, images, spaced, (*sizes, 1), (*steps, 1), padding, None)
    return reshape(y, y.dims[:-1])


def _pooling(op_name: str, reduce: Reduce, count: int | None, form: str | None, doc: str) -> Any:
    def function(
        input: Any,
        ksize: Any,
        strides: Any,
        padding: Any,
        data_format: Any = form,
        name: Any = None,
    ) -> Tensor:
        x = to_tensor(input)
        images = Images(count or len(x.dims) - 2, data_format)
        sizes, steps = to_dims(ksize), to_dims(1 if strides is None else strides)
        if len(sizes) == len(steps) == len(x.dims) and sizes[1 if images.first else -1] != 1:
            return _across_channels(reduce, x, sizes, steps, padding)
        return _pool(reduce, images, x, ksize, strides, padding, None)

    return op("input")(named(function, op_name, doc))


max_pool = _pooling(
    "max_pool",
    _largest,
    None,
    None,
    """Returns the maximum of each window of size `ksize`, in any number of dimensions.

    The other arguments are as for `convolution`. Of tied elements, the first takes the gradient.

    >>> tf.nn.max_pool([[[1.0], [5.0], [2.0]]], 2, 2, "SAME").numpy().tolist()
    [[[5.0], [2.0]]]
    """,
)
max_pool1d = _pooling("max_pool1d", _largest, 1, "NWC", "A `max_pool` of sequences.")
max_pool2d = _pooling("max_pool2d", _largest, 2, "NHWC", "A `max_pool` of images.")
max_pool3d = _pooling("max_pool3d", _largest, 3, "NDHWC", "A `max_pool` of volumes.")
avg_pool = _pooling(
    "avg_pool",
    _average,
    None,
    None,
    """Returns the mean of each window of size `ksize`, in any number of dimensions.

    The other arguments are as for `convolution`. Padding does not count toward a mean.

    >>> tf.nn.avg_pool([[[1.0], [5.0], [2.0]]], 2, 2, "SAME").numpy().tolist()
    [[[3.0], [2.0]]]
    """,
)
avg_pool1d = _pooling("avg_pool1d", _average, 1, "NWC", "An `avg_pool` of sequences.")
avg_pool2d = _pooling("avg_pool2d", _average, 2, "NHWC", "An `avg_pool` of images.")
avg_pool3d = _pooling("avg_pool3d", _average, 3, "NDHWC", "An `avg_pool` of volumes.")


@op("input")
def pool(
    input: Any,
    window_shape: Any,
    pooling_type: str,
    strides: Any = None,
    padding: Any = "VALID",
    data_format: Any = None,
    dilations: Any = None,
    name: Any = None,
) -> Tensor:
    """A `max_pool` or `avg_pool`, as `pooling_type` says "MAX" or "AVG", that may be dilated."""
    if pooling_type not in ("MAX", "AVG"):
        raise ShapeError(f'pooling_type must be "MAX" or "AVG", not {pooling_type!r}')
    reduce = _largest if pooling_type == "MAX" else _average
    images = Images(len(to_dims(window_shape)), data_format)
    return _pool(reduce, images, to_tensor(input), window_shape, strides, padding, dilations)
