"""Einstein summation, as a sequence of two-operand contractions."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import sizes
from tapeflow._src.ir.sizes import UNKNOWN, is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import identity
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.templates.buckets import typical
from tapeflow._src.util.errors import ShapeError

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


# A letter, or -1, -2... for the axes of an ellipsis, counted from its end.
_Label = str | int


class _Term(NamedTuple):
    """A tensor and the label of each of its axes."""

    tensor: Tensor
    labels: list[_Label]

    def ordered(self, labels: list[_Label]) -> Tensor:
        return layout.permute(self.tensor, [self.labels.index(label) for label in labels])


def _split(text: str) -> tuple[str, str | None, str]:
    if not (match := _TERM.fullmatch(text)):
        raise ShapeError(f"{text!r} is not a list of letters with at most one ellipsis")
    return match[1], match[2], match[3]


def _input_term(text: str, x: Tensor) -> _Term:
    before, dots, after = _split(text)
    extra = len(x.dims) - len(before + after)
    if extra < 0 or (extra and not dots):
        raise ShapeError(f"{text!r} does not fit an operand of rank {len(x.dims)}")
    return _Term(x, [*before, *range(-extra, 0), *after])


def _output_labels(text: str | None, terms: list[_Term]) -> list[_Label]:
    counts = collections.Counter(label for term in terms for label in term.labels)
    spread = sorted(label for label in counts if isinstance(label, int))
    if text is None:
        return [*spread, *sorted(a for a, n in counts.items() if n == 1 and a not in spread)]
    before, dots, after = _split(text)
    if spread and not dots:
        raise ShapeError("the result needs an ellipsis, for the axes that the operands' stand for")
    labels: list[_Label] = [*before, *spread, *after]
    if len(set(labels)) < len(labels) or not set(labels) <= set(counts):
        raise ShapeError(f"each letter of {text!r} must stand there once, and in an operand")
    return labels


def _label_sizes(terms: list[_Term]) -> dict[_Label, int]:
    found: dict[_Label, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.dims, strict=True):
            other = found.get(label, size)
            if isinstance(label, int):
                (found[label],) = sizes.broadcast_dims((other,), (size,))
            else:
                found[label] = sizes.merge(other, size, f"the sizes of {label!r}")
    return found


def _simplified(term: _Term, size: dict[_Label, int]) -> _Term:
    """The term without the axes that it is broadcast along, and with each label once."""
    pairs = zip(term.labels, term.tensor.dims, strict=True)
    labels = [
        label for label, n in pairs if is_unknown(n, size[label]) or n != 1 or size[label] == 1
    ]
    x = layout.reshape(term.tensor, [size[label] for label in labels])
    while twice := [axis for axis, label in enumerate(labels) if labels.count(label) > 1]:
        pair = [axis for axis in twice if labels[axis] == labels[twice[0]]][:2]
        order = [axis for axis in range(len(labels)) if axis not in pair] + pair
        x, labels = matrices.diagonal(layout.permute(x, order)), [labels[i] for i in order[:-1]]
    return _Term(x, labels)


def _summed(term: _Term, needed: set[_Label]) -> _Term:
    lone = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(reduce_sum(term.tensor, lone), [a for a in term.labels if a in needed])


def _path(
    terms: list[_Term], out: list[_Label], size: dict[_Label, int], how: str
) -> list[tuple[int, ...]]:
    """The positions of the pairs to multiply, in a list to whose end each product goes."""
    if len(terms) <= 2:
        return [(0, 1)] if len(terms) == 2 else []
    import opt_einsum

    letter = {label: opt_einsum.get_symbol(i) for i, label in enumerate(size)}
    *inputs, output = (
        "".join(map(letter.__getitem__, x)) for x in [*(t.labels for t in terms), out]
    )
    shapes = [
        [1 if is_unknown(size[a]) else typical(size[a]) for a in term.labels] for term in terms
    ]
    equation = f"{','.join(inputs)}->{output}"
    try:
        return list(opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=how)[0])  # type: ignore[call-overload]
    except KeyError:
        raise ShapeError(f"there is no strategy {how!r} to optimize by") from None


def _product(x: _Term, y: _Term, needed: set[_Label], last: list[_Label] | None) -> _Term:
    x, y = _summed(x, needed | {*y.labels}), _summed(y, needed | {*x.labels})
    labels = last or [a for a in dict.fromkeys(x.labels + y.labels) if a in needed]
    return _Term(contract(x.tensor, y.tensor, x.labels, y.labels, labels), labels)


@op("*inputs")
def _einsum(
    equation: str, inputs: Sequence[TensorLike], optimize: str = "greedy", name: str | None = None
) -> Tensor:
    sides, arrow, result = "".join(equation.split()).partition("->")
    if len(texts := sides.split(",")) != len(inputs):
        raise ShapeError(f"{equation!r} is for {len(texts)} operands, not {len(inputs)}")
    terms = list(map(_input_term, texts, to_tensors(*inputs)))
    out, size = _output_labels(result if arrow else None, terms), _label_sizes(terms)
    terms = [_simplified(term, size) for term in terms]
    for step in _path(terms, out, size, optimize):
        group = [terms.pop(i) for i in sorted(step, reverse=True)]
        product = group.pop()
        while group:
            other, rest = group.pop(), group + terms
            needed = {*out, *(label for term in rest for label in term.labels)}
            product = _product(product, other, needed, None if rest else out)
        terms.append(product)
    y = _summed(terms[0], set(out)).ordered(out)
    return identity(y) if len(inputs) == 1 else y


def _with_rank(x: TensorLike, text: str) -> TensorLike:
    """An operand whose rank is not known has the one that its letters give, if they give one."""
    if isinstance(x, Tensor | VariableBase) and x.type.dims is None and "." not in text:
        return with_shape(to_tensor(x), (UNKNOWN,) * len(text))
    return x


class _Options(TypedDict, total=False):
    name: str | None
    optimize: str


def einsum(equation: str, *inputs: TensorLike, **kwargs: Unpack[_Options]) -> Tensor:
    """Multiplies tensors whose axes `equation` labels, and sums over the labels the result lacks.

    An ellipsis stands for axes that broadcast, and a letter repeated in an operand takes a
    diagonal. Axes with the same letter must have the same size.

    Args:
        equation: A letter for each axis of each operand, with commas between operands, then `->`
            and the letters of the result. Without `->`, the result has the axes of the ellipsis and
            then the letters that stand once, in alphabetical order.
        *inputs: The operands, of one dtype.
        **kwargs: `name`, a name for the operation, and `optimize`, the opt_einsum strategy that
            orders the products of three or more operands, such as "greedy" (the default) or
            "optimal".

    Returns:
        A tensor of the operands' dtype, with an axis for each label of the result.

    Examples:
        >>> tf.einsum("ii", [[1, 2], [3, 4]]).numpy().tolist()
        5
        >>> tf.einsum("...ij,jk->...ki", tf.ones([5, 2, 3]), tf.ones([3, 4])).shape
        TensorShape([5, 4, 2])
    """
    if not isinstance(equation, str) or not kwargs.keys() <= {"name", "optimize"}:
        raise TypeError("einsum takes a string, tensors, and the keywords name and optimize")
    texts = "".join(equation.split()).partition("->")[0].split(",")
    if current_trace() and len(texts) == len(inputs):
        inputs = tuple(map(_with_rank, inputs, texts))
    return _einsum(equation, inputs, **kwargs)
