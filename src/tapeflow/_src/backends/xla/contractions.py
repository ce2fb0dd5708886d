"""Rules for contractions and windows, which together make convolutions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src.backends.xla import text
from tapeflow._src.backends.xla.builder import Attribute, Builder, Value
from tapeflow._src.backends.xla.layout import put, take
from tapeflow._src.ir import sizes
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.primitives.contraction import ContractParams, Labels, contract
from tapeflow._src.primitives.windows import (
    OverlapParams,
    Window,
    WindowsParams,
    windows,
)


def _precision(b: Builder, x: Value, rows: int, columns: int) -> str:
    """By default a GPU rounds float32 factors to TensorFloat-32.

    That only speeds up a product of two matrices. It also holds any 16-bit float exactly.
    """
    rounds = b.tensor_float_32 and x.dtype.real_dtype.size <= 4 and min(rows, columns) > 1
    level = "DEFAULT" if rounds or x.dtype.size == 2 else "HIGHEST"
    return f"[#stablehlo<precision {level}>, #stablehlo<precision {level}>]"


class _Factor(NamedTuple):
    value: Value
    labels: Labels

    def axes(self, labels: Sequence[int]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def sizes(self, labels: Sequence[int]) -> list[int]:
        return [self.value.dims[axis] for axis in self.axes(labels)]

    def grouped(self, b: Builder, *groups: Sequence[int]) -> Value:
        """The value with one axis for each group of labels."""
        ordered = b.permute(self.value, self.axes([label for group in groups for label in group]))
        return b.reshape(ordered, [math.prod(self.sizes(group)) for group in groups])


def _roles(x: _Factor, y: _Factor, out: Labels) -> tuple[list[int], ...]:
    """The labels that both factors keep, that are summed, and that only x or only y has."""
    shared = [label for label in x.labels if label in y.labels]
    return (
        [label for label in shared if label in out],
        [label for label in shared if label not in out],
        [label for label in x.labels if label not in shared],
        [label for label in y.labels if label not in shared],
    )


def _dot(b: Builder, x: _Factor, y: _Factor, out: Labels) -> Value:
    batch, summed, rows, columns = _roles(x, y, out)
    numbers = text.record(
        "dot",
        lhs_batching_dimensions=x.axes(batch),
        rhs_batching_dimensions=y.axes(batch),
        lhs_contracting_dimensions=x.axes(summed),
        rhs_contracting_dimensions=y.axes(summed),
    )
    product = b.op(
        "dot_general",
        [b.widened(x.value), b.widened(y.value)],
        x.sizes(batch + rows) + y.sizes(columns),
        dot_dimension_numbers=numbers,
        precision_config=_precision(
            b, x.value, math.prod(x.sizes(rows)), math.prod(y.sizes(columns))
        ),
    )
    return b.permute(product, [(batch + rows + columns).index(label) for label in out])


def _convolution(
    b: Builder,
    image: _Factor,
    kernel: _Factor,
    out: Labels,
    places: Labels,
    taps: Labels,
    lengths: Sequence[int],
    **how: Attribute,
) -> Value:
    """Slides the `taps` axes of a kernel over the `places` axes of an image.

    Labels that both factors keep become feature groups, so depthwise convolutions and a filter for
    each example need nothing more.
    """
    groups, channels, batch, features = (
        [label for label in role if label not in places + taps]
        for role in _roles(image, kernel, out)
    )
    x = image.grouped(b, batch, *([label] for label in places), groups + channels)
    w = kernel.grouped(b, *([label] for label in taps), channels, groups + features)
    operands, axes = [b.widened(x), b.widened(w)], ", ".join(map(str, range(len(places))))
    result = b.op(
        "convolution",
        operands,
        [x.dims[0], *lengths, w.dims[-1]],
        dtype=operands[0].dtype,
        dimension_numbers=f"#stablehlo.conv<[b, {axes}, f]x[{axes}, i, o]->[b, {axes}, f]>",
        feature_group_count=math.prod(image.sizes(groups)),
        batch_group_count=1,
        precision_config=_precision(b, x, x.dims[0] * math.prod(lengths), w.dims[-1]),
        **how,
    )
    result = b.reshape(result, [*image.sizes(batch), *lengths, *kernel.sizes(groups + features)])
    return b.permute(result, [[*batch, *places, *groups, *features].index(label) for label in out])


def _window_labels(labels: Labels, window: Window) -> tuple[Labels, Labels, Labels]:
    """Among the labels of windows: the positions, the taps, and those of the tensor under them."""
    end = window.stop + len(window.sizes)
    plain = labels[: window.stop] + labels[end:]
    return labels[window.axis : window.stop], labels[window.stop : end], plain


def _is_convolvable(x: Value, window: Window) -> bool:
    return x.dtype.is_floating and 1 <= len(window.sizes) <= 3


def _contracted_windows(b: Builder, x: _Factor, kernel: _Factor, out: Labels) -> Value | None:
    """A convolution if the taps are summed, or the gradient of its filter if the positions are."""
    made = x.value.made_by(windows)
    if not made or not _is_convolvable(x.value, window := made.window):
        return None
    positions, taps, _ = _window_labels(x.labels, window)
    source, strides, dilations = x.value.operands[0], window.strides, window.dilations
    if set(taps) <= set(out):
        positions, taps, strides, dilations = taps, positions, dilations, strides
    if set(taps) & set(out) or set(positions) & set(kernel.labels):
        return None
    labels = (*x.labels[: window.axis], *positions, *x.labels[window.stop + len(taps) :])
    image, lengths = _Factor(source, labels), x.sizes(positions)
    # Elements past the last window would add positions, once strides and dilations are swapped.
    columns = zip(lengths, strides, x.sizes(taps), dilations, image.sizes(positions), strict=True)
    trim = [(0, (n - 1) * s + (k - 1) * d + 1 - size) for n, s, k, d, size in columns]
    how: dict[str, Attribute] = {
        "window_strides": strides,
        "rhs_dilation": dilations,
        "padding": text.margins(trim),
    }
    return _convolution(b, image, kernel, out, positions, taps, lengths, **how)


def write_contract(b: Builder, params: ContractParams, x: Value, y: Value) -> Value:
    out = params.out
    first, second = _Factor(x, params.left), _Factor(y, params.right)
    result = _contracted_windows(b, first, second, out) or _contracted_windows(
        b, second, first, out
    )
    return b.convert(result or _dot(b, first, second, out), x.dtype)


def _transposed_convolution(b: Builder, x: Value, window: Window, dims: Dims) -> Value | None:
    """The overlap-add of a product of which one factor has the positions and one the taps."""
    made = x.made_by(contract)
    if not made or not _is_convolvable(x, window):
        return None
    positions, taps, out = _window_labels(made.out, window)
    image, kernel = _Factor(x.operands[0], made.left), _Factor(x.operands[1], made.right)
    if positions[0] not in image.labels:
        image, kernel = kernel, image
    if set(taps) & set(image.labels) or set(positions) & set(kernel.labels):
        return None
    kernel = kernel._replace(value=b.reverse(kernel.value, kernel.axes(taps)))
    lengths = dims[window.axis : window.stop]
    columns = zip(window.spans, lengths, image.sizes(positions), window.strides, strict=True)
    margins = text.margins([(span - 1, size - (n - 1) * s - 1) for span, size, n, s in columns])
    how: dict[str, Attribute] = {
        "lhs_dilation": window.strides,
        "rhs_dilation": window.dilations,
        "padding": margins,
    }
    return _convolution(b, image, kernel, out, positions, taps, lengths, **how)


def _covered(b: Builder, window: Window, i: int, count: int) -> Value:
    """The element under each position and tap, along the window's axis `i`."""
    dims = count, window.sizes[i]
    starts = b.map("multiply", b.iota(dims, 0), window.strides[i])
    return b.map("add", starts, b.map("multiply", b.iota(dims, 1), window.dilations[i]))


def _paired_order(window: Window, rank: int) -> list[int]:
    """The axes of windows, with each axis of taps next to its axis of positions."""
    count = len(window.sizes)
    pairs = [axis + offset for axis in range(window.axis, window.stop) for offset in (0, count)]
    return [*range(window.axis), *pairs, *range(window.stop + count, rank)]


def write_windows(b: Builder, params: WindowsParams, x: Value) -> Value:
    window = params.window
    for i, count in enumerate(window.counts(x.dims)):
        x = take(b, x, _covered(b, window, i, count), window.axis + 2 * i)
    order = _paired_order(window, len(x.dims))
    return b.permute(x, [order.index(axis) for axis in range(len(order))])


def write_overlap_add(b: Builder, params: OverlapParams, x: Value) -> Value:
    window, dims = params.window, params.dims
    if result := _transposed_convolution(b, x, window, dims):
        return b.convert(result, x.dtype)
    total = b.permute(b.widened(x), _paired_order(window, len(x.dims)))
    for i, count in enumerate(window.counts(dims)):
        axis = window.axis + i
        merged = sizes.replace(sizes.replace(total.dims, axis), axis, dims[axis])
        zeros = b.full(merged, 0, total.dtype)
        total = put(b, zeros, _covered(b, window, i, count), total, "add", axis)
    return b.convert(total, x.dtype)
