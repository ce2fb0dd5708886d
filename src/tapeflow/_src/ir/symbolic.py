"""How a tensor that has no data answers users."""

from typing import Any, NoReturn, Protocol

from tapeflow._src._native import Tensor, current_hooks
from tapeflow._src.ir.protocols import Operation, RootTrace, Session, TfGraph
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError


class _NoDataError(OperatorNotAllowedInGraphError, AttributeError):
    """Lets `hasattr(x, "numpy")` tell eager tensors from traced ones, as in TensorFlow."""


class _Owner(Protocol):
    base: RootTrace | None


class SymbolicTensor(Tensor):
    """The public side of Symbol: it has no `numpy`, and in a tf.Graph it has an op and a name."""

    __slots__ = ()
    trace: _Owner

    @property
    def numpy(self) -> NoReturn:  # type: ignore[override]
        """Raises an error that says why the tensor has no value."""
        try:
            current_hooks().reject(self)
        except TypeError as error:
            raise _NoDataError(f"numpy: {error}") from None

    def _root_trace(self) -> RootTrace:
        if (root := self.trace.base) is None or root is not self.trace:
            raise AttributeError("only a tensor of a tf.Graph has a graph, an op and a name")
        return root

    @property
    def graph(self) -> TfGraph:
        """The `tf.Graph` that holds the tensor."""
        return self._root_trace().owner

    @property
    def op(self) -> Operation:
        """The operation of a `tf.Graph` that produces the tensor."""
        return self._root_trace().producers[self]

    @property
    def name(self) -> str:
        """The name of `op`, a colon, and the tensor's position among its outputs."""
        return f"{self.op.name}:{self.op._index(self)}"

    def eval(self, feed_dict: dict[Any, Any] | None = None, session: Session | None = None) -> Any:
        """Computes a tensor of a `tf.Graph`.

        Args:
            feed_dict: Values for placeholders, as `Session.run` takes them.
            session: The session to run in, or None for the default one.

        Returns:
            A NumPy array, or a NumPy scalar at rank 0.
        """
        return current_hooks().evaluate(self, feed_dict, session)
