"""Claiming more of a traced tensor's shape than is known. The claim is checked when it runs."""

from tapeflow._src.dispatch.aliases import ShapeLike
from tapeflow._src.ir import sizes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.shapes import dims_of
from tapeflow._src.ir.trace import Trace, within
from tapeflow._src.ir.types import Tensor


def _refine_in_place(x: Symbol, dims: sizes.Dims | None) -> None:
    """Moves `x` behind a check of its shape. A stand-in takes its place as a result or input."""
    from tapeflow._src.deferred.pending import with_shape  # It would slow `import tapeflow`.

    trace, stand_in = x.trace, Symbol(x.type, x.trace, x.node)
    assert isinstance(trace, Trace)
    with within(trace):
        checked = with_shape(stand_in, dims)
    check = trace.nodes.pop()
    if x.node is None:
        trace.inputs[:] = [stand_in if y is x else y for y in trace.inputs]
        trace.captures.update(
            {key: (outside, stand_in) for key, (outside, y) in trace.captures.items() if y is x}
        )
        if x in trace.arguments:
            trace.arguments[stand_in] = trace.arguments.pop(x)
    else:
        x.node.outputs = tuple(stand_in if y is x else y for y in x.node.outputs)
    trace.nodes.insert(0 if x.node is None else trace.nodes.index(x.node) + 1, check)
    x.node, x.type, check.outputs = check, checked.type, (x,)


class Refining(Tensor):
    """The method of Tensor that makes such a claim."""

    __slots__ = ()

    def set_shape(self, shape: ShapeLike | None) -> None:
        """Adds to what is known of the static shape. A traced claim is checked when it runs.

        Args:
            shape: The sizes, with None for each one about which nothing is claimed.

        Raises:
            ValueError: If `shape` contradicts what is known already.
        """
        dims = sizes.merge_dims(self.dims, dims_of(shape))
        if isinstance(self, Symbol) and dims != self.dims:
            _refine_in_place(self, dims)
