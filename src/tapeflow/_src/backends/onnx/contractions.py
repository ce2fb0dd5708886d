"""Rules for contractions and windows, which together make products, convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src.backends.onnx import reductions
from tapeflow._src.backends.onnx.builder import Builder, Value, is_fixed
from tapeflow._src.backends.onnx.kernels import working_dtype
from tapeflow._src.backends.onnx.layout import padded, put
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Node, Params, Rules, Symbol
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.symbolic_sizes import same
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.contraction import ContractParams, Labels, contract
from tapeflow._src.primitives.indexing import ScatterParams
from tapeflow._src.primitives.reductions import ReduceParams, reduce_max
from tapeflow._src.primitives.windows import OverlapParams, Window, WindowsParams, windows


class _Factor(NamedTuple):
    symbol: Symbol
    labels: Labels

    def sizes(self, labels: Sequence[int]) -> list[int]:
        return [self.symbol.dims[self.labels.index(label)] for label in labels]

    def grouped(self, b: Builder, *groups: Sequence[int]) -> Value:
        """The value with one axis for each group of labels."""
        order = [label for group in groups for label in group]
        ordered = b.permute(b.values[self.symbol], list(map(self.labels.index, order)))
        dims = [math.prod(self.sizes(group)) for group in groups]
        return b.reshape(ordered, dims, self.sizes(order))


def _apart(labels: Sequence[int]) -> list[list[int]]:
    return [[label] for label in labels]


def _made_by(x: Symbol, primitive: Rules[Params]) -> Node[Params] | None:
    return x.node if x.node and x.node.primitive is primitive else None


def _roles(x: _Factor, y: _Factor, out: Labels, but: Labels = ()) -> tuple[list[int], ...]:
    """The labels that both factors keep, that are summed, and that only x or only y has."""
    left, right = ([label for label in f.labels if label not in but] for f in (x, y))
    return (
        [label for label in left if label in right and label in out],
        [label for label in left if label in right and label not in out],
        [label for label in left if label not in right],
        [label for label in right if label not in left],
    )


def _matmul(b: Builder, x: _Factor, y: _Factor, out: Labels) -> Value:
    batch, summed, rows, columns = _roles(x, y, out)
    stack, left = _apart(batch), [rows] if batch or not rows else _apart(rows)
    product = b.op(
        "MatMul", x.grouped(b, *stack, *left, summed), y.grouped(b, *stack, summed, columns)
    )
    dims = [math.prod(x.sizes(group)) for group in stack + left] + [math.prod(y.sizes(columns))]
    product = b.reshape(product, x.sizes(batch + rows) + y.sizes(columns), dims)
    return b.permute(product, list(map((batch + rows + columns).index, out)))


def _has_operators(x: Symbol, window: Window) -> bool:
    """Whether runtimes convolve and pool such a tensor. The window must be in attributes."""
    fixed = is_fixed(*window.sizes, *window.strides, *window.dilations)
    in_float32 = working_dtype("Conv", x.dtype) is dtypes.float32
    return fixed and in_float32 and 1 <= len(window.sizes) <= 3


def _unpadded(x: Symbol, window: Window, fill: float) -> tuple[Symbol, list[int]]:
    """The tensor under a padding that an operator can add itself, and that operator's `pads`."""
    if made := _made_by(x, layout.pad):
        (source,), params = made.inputs, made.params
        columns = zip(params.dims, params.starts, source.dims, strict=True)
        after = [whole - start - count for whole, start, count in columns]
        inside = [*params.starts[window.axis : window.stop], *after[window.axis : window.stop]]
        plain = params.fill == fill and all(same(step, 1) for step in params.steps)
        if plain and is_fixed(*params.starts, *after):
            within_reach = all(n < k for n, k in zip(inside, window.sizes * 2, strict=True))
            if within_reach and sum(inside) == sum(params.starts) + sum(after):
                return source, inside
    return x, [0] * (2 * len(window.sizes))


def _window_labels(labels: Labels, window: Window) -> tuple[Labels, Labels, Labels]:
    """Among the labels of windows: the positions, the taps, and those of the tensor under them."""
    end = window.stop + len(window.sizes)
    plain = labels[: window.stop] + labels[end:]
    return labels[window.axis : window.stop], labels[window.stop : end], plain


def _convolution(
    b: Builder,
    operator: str,
    image: _Factor,
    kernel: _Factor,
    places: Labels,
    taps: Labels,
    out: Labels,
    lengths: Sequence[int],
    **how: Sequence[int],
) -> Value | None:
    """Slides the `taps` axes of a kernel over the `places` axes of an image.

    Labels that both factors keep become groups.
    """
    if not is_fixed(*kernel.symbol.dims) or not kernel.symbol.type.size:
        return None
    groups, channels, batch, features = _roles(image, kernel, out, places + taps)
    first, second = (features, channels) if operator == "Conv" else (channels, features)
    x = image.grouped(b, batch, groups + channels, *_apart(places))
    w = kernel.grouped(b, groups + first, second, *_apart(taps))
    result = b.op(operator, x, w, group=math.prod(kernel.sizes(groups)), **how)
    # With the channels last again before any reshape, a runtime can cancel the transposes.
    result = b.permute(result, [0, *range(2, 2 + len(places)), 1])
    outer, inner = image.sizes(batch), kernel.sizes(groups + features)
    dims = [math.prod(outer), *lengths, math.prod(inner)]
    result = b.reshape(result, [*outer, *lengths, *inner], dims)
    return b.permute(result, list(map([*batch, *places, *groups, *features].index, out)))


def _contracted_windows(b: Builder, x: _Factor, kernel: _Factor, out: Labels) -> Value | None:
    made = _made_by(x.symbol, windows)
    if not made or not _has_operators(x.symbol, window := made.params.window):
        return None
    places, taps, plain = _window_labels(x.labels, window)
    if set(taps) & set(out) or set(places) & set(kernel.labels):
        return None
    source, pads = _unpadded(made.inputs[0], window, 0)
    how = {"strides": window.strides, "dilations": window.dilations, "pads": pads}
    image = _Factor(source, plain)
    return _convolution(b, "Conv", image, kernel, places, taps, out, x.sizes(places), **how)


def write_contract(b: Builder, node: Node[ContractParams], *_: Value) -> Value:
    left, right, out = node.params
    x, y = _Factor(node.inputs[0], left), _Factor(node.inputs[1], right)
    return (
        _contracted_windows(b, x, y, out)
        or _contracted_windows(b, y, x, out)
        or _matmul(b, x, y, out)
    )


def _pooled(b: Builder, node: Node[ReduceParams]) -> Value | None:
    made = _made_by(node.inputs[0], windows)
    if not made or not _has_operators(node.output, window := made.params.window):
        return None
    places, taps, plain = _window_labels(tuple(range(len(made.output.dims))), window)
    largest, dims = node.primitive is reduce_max, node.output.dims
    channels = dims[window.stop :]
    if node.params.axes != taps or not is_fixed(*channels) or max(window.dilations) > 1:
        return None
    source, pads = _unpadded(made.inputs[0], window, -math.inf if largest else 0)
    batch = plain[: window.axis]
    x = _Factor(source, plain).grouped(b, batch, plain[window.stop :], *_apart(places))
    how = {"kernel_shape": window.sizes, "strides": window.strides, "pads": pads}
    if largest:
        result = b.op("MaxPool", x, **how)
    else:
        result = b.op("AveragePool", x, count_include_pad=1, **how) * math.prod(window.sizes)
    result = b.permute(result, [0, *range(2, 2 + len(places)), 1])
    merged = math.prod(dims[: window.axis]), *dims[window.axis : window.stop], math.prod(channels)
    return b.reshape(result, dims, merged)


def write_sum(b: Builder, node: Node[ReduceParams], x: Value) -> Value:
    return _pooled(b, node) or reductions.write_sum(b, node, x)


def write_max(b: Builder, node: Node[ReduceParams], x: Value) -> Value:
    return _pooled(b, node) or reductions.write_extremum(b, node, x)


def _covered(b: Builder, window: Window, i: int, count: int) -> Value:
    """The element under each position and tap, along the window's axis `i`."""
    starts = b.reshape(b.iota(count) * b.size(window.strides[i]), (count, 1))
    return starts + b.iota(window.sizes[i]) * b.size(window.dilations[i])


def _paired_order(window: Window, rank: int) -> list[int]:
    """The axes of windows, with each axis of taps next to its axis of positions."""
    count = len(window.sizes)
    pairs = [axis + offset for axis in range(window.axis, window.stop) for offset in (0, count)]
    return [*range(window.axis), *pairs, *range(window.stop + count, rank)]


def write_windows(b: Builder, node: Node[WindowsParams], x: Value) -> Value:
    window, dims = node.params.window, node.output.dims
    for i, count in enumerate(dims[window.axis : window.stop]):
        x = b.apply("Gather", x, _covered(b, window, i, count), axis=window.axis + 2 * i)
    order = _paired_order(window, len(dims))
    return b.permute(x, list(map(order.index, range(len(dims)))))


def _transposed_convolution(b: Builder, x: Symbol, window: Window, dims: Dims) -> Value | None:
    """The overlap-add of a product of which one factor has the positions and one the taps."""
    made = _made_by(x, contract)
    if not made or not _has_operators(x, window):
        return None
    places, taps, out = _window_labels(made.params.out, window)
    image, kernel = map(_Factor, made.inputs, made.params[:2])
    if places[0] not in image.labels:
        image, kernel = kernel, image
    if set(taps) & set(image.labels) or set(places) & set(kernel.labels):
        return None
    columns = zip(image.sizes(places), window.strides, window.spans, strict=True)
    lengths = [(count - 1) * stride + span for count, stride, span in columns]
    how = {"strides": window.strides, "dilations": window.dilations}
    result = _convolution(b, "ConvTranspose", image, kernel, places, taps, out, lengths, **how)
    reached = *dims[: window.axis], *lengths, *dims[window.stop :]
    after = [whole - part for whole, part in zip(dims, reached, strict=True)]
    return result and padded(b, result, [0] * len(dims) + after)


def write_overlap_add(b: Builder, node: Node[OverlapParams], x: Value) -> Value:
    (window, dims), before = node.params, node.inputs[0].dims
    if any(same(size, 0) for size in before):
        return b.full(dims, 0, x.dtype)
    if result := _transposed_convolution(b, node.inputs[0], window, dims):
        return result
    order = _paired_order(window, len(before))
    total, shape = b.permute(x, order), tuple(before[axis] for axis in order)
    for i, axis in enumerate(range(window.axis, window.stop)):
        places, count = _covered(b, window, i, shape[axis]), shape[axis] * shape[axis + 1]
        shape = sizes.replace(sizes.replace(shape, axis), axis, dims[axis])
        zeros = b.full(shape, 0, x.dtype)
        total = put(b, zeros, shape, places, count, total, ScatterParams("add", axis, 0))
    return total
