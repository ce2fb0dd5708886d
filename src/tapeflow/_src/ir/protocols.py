"""What the lower layers know of objects that the higher ones define."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from tapeflow._src._native import Executable, Tensor, VariableBase


class Recorder(Protocol):
    """A tape or an accumulator: it is shown each call that has an input which it watches."""

    def watches(self, inputs: Sequence[Tensor | VariableBase], /) -> bool: ...

    def record(
        self,
        executable: Executable,
        inputs: Sequence[Tensor | VariableBase],
        outputs: Sequence[Tensor],
        origin: Any,
        /,
    ) -> None:
        """Notes a call, whose derivatives follow from the executable's graph."""

    def record_rule(
        self,
        backward: Callable[..., Sequence[Tensor | None]],
        inputs: Sequence[Tensor | VariableBase],
        outputs: Sequence[Tensor],
        /,
    ) -> None:
        """Notes a call whose backward pass is a Python function."""


@runtime_checkable
class RandomStream(Protocol):
    """A variable that holds the state of a stream of random numbers."""

    def split_stream(self, state: Tensor, size: int) -> Tensor:
        """A state for each of `size` examples, whose draws are independent."""

    def advance_stream(self) -> None:
        """Moves past the draws that a split hands out."""


class Operation(Protocol):
    """One step of a tf.Graph."""

    name: str

    def _index(self, tensor: Tensor, /) -> int:
        """The position of a tensor among the outputs."""


class TfGraph(Protocol):
    """A tf.Graph, as opposed to a graph of the IR."""

    def add_to_collection(self, name: str, value: object) -> None: ...


@runtime_checkable
class GraphVariable(Protocol):
    """A variable that a tf.Graph declared. Its values are held by sessions."""

    graph: TfGraph
    initializer: Operation


class RootTrace(Protocol):
    """The trace behind a tf.Graph, which is its own `base`."""

    base: "RootTrace | None"

    @property
    def owner(self) -> TfGraph: ...

    @property
    def producers(self) -> Mapping[Tensor, Operation]: ...

    def unique_name(self, name: str, /) -> str:
        """The name, with a number after it if it has been handed out before."""


class CompileScope(Hashable, Protocol):
    """A `jit_scope`. Nothing is rewritten or fused across two of them."""

    @property
    def name(self) -> str | None: ...

    @property
    def compile(self) -> object:
        """True if the nodes may be fused. Until `of` has decided that, it may be a predicate."""

    def of(self, function: str, name: str | None) -> "CompileScope":
        """The scope for one call of an op."""

    def for_gradient(self, prefix: str) -> "CompileScope":
        """The scope for the gradients of the nodes in this one."""


class Session(Protocol):
    """What runs the operations of a tf.Graph."""

    def run(self, fetches: Any, feed_dict: Any = None) -> Any: ...
