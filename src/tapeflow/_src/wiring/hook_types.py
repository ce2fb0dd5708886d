"""The calls that go up the layers: from the native core, and from the lowest Python.

Imports only run downwards, so these are the whole of what lower code knows of higher code.
"""

from __future__ import annotations  # Evaluating them would slow `import tapeflow`.

from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NoReturn, Protocol, TypeVar, dataclass_transform

import numpy as np

from tapeflow._src._native import Executable, Tensor, TensorType, VariableBase
from tapeflow._src.dispatch.dispatcher import Description
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Graph, Origin
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.protocols import Session
from tapeflow._src.ir.sizes import Unknown
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.runtime.backend import Compiler, Program
from tapeflow._src.runtime.devices import Device, DeviceKind

_Interpreter = Callable[
    [Executable, Sequence[Tensor | VariableBase], Origin | None], Sequence[Tensor]
]
_Result = TypeVar("_Result")


class _Decorator(Protocol):
    def __call__(self, function: Callable[..., _Result], /) -> Callable[..., _Result]: ...


_Rows = Sequence[tuple[Tensor, Tensor]]  # Pairs of values and indices.


@dataclass_transform(kw_only_default=True)
class _Record:
    """A dataclass to type checkers. A real one with so many fields would slow `import tapeflow`."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)


class Hooks(_Record):
    """What `_native.set_hooks` takes, and `current_hooks` returns.

    Native code copies the fields that it uses into the struct in native/hooks.h.
    """

    # Native code calls these to run an executable.
    compile: Callable[[Executable, int], Program]  # On its first run on the host in a generation.
    run_on_device: Callable[[Executable, Sequence[Tensor]], Sequence[Tensor]]  # Off the host.
    # The same for a whole call, given the variable that each of its last outputs is for.
    transact_on_device: Callable[
        [Executable, Sequence[Tensor | VariableBase], Sequence[VariableBase | None]],
        Sequence[Tensor],
    ]
    call_in_trace: _Interpreter  # Stages its nodes in the current trace.
    run_dynamic: _Interpreter  # Runs a graph that has unknown sizes.
    # Runs a graph that has callbacks on these inputs, and assigns these variables.
    run_with_barriers: Callable[
        [Executable, Sequence[Tensor | VariableBase], Sequence[VariableBase]], Sequence[Tensor]
    ]
    describe: Callable[[Any, int], Description]  # An argument, by role, that it cannot read.
    reject: Callable[[object], NoReturn]  # Says why a value has no data.
    graph_of_instance: Callable[[Executable], Graph]  # Gives a generic graph its sizes.
    name_call_site: Callable[[BaseException, str, int], None]  # Adds a line to a queued error.

    # The native tape calls these.
    # What to run under a recorder, and which values to keep.
    prepare_recording: Callable[[Executable, str], tuple[Executable | None, bytes, int]]
    # The backward executable for the given states of the inputs and outputs.
    derive_backward: Callable[[Executable, bytes], tuple[Any, ...]]
    # Tables of the inputs that each output has derivatives in, and of those it is tied to.
    links_of: Callable[[Executable], tuple[bytes, bytes]]
    is_identity: Callable[[Executable], bool]  # Whether sparse cotangents can pass through.
    accumulate: Callable[[Tensor, Tensor], Tensor]  # Adds two cotangents.
    slices_of: Callable[[TensorType, _Rows], IndexedSlices]  # A sparse cotangent, for the user.
    sum_rows: Callable[[TensorType, _Rows, Tensor | None], Tensor]  # The same, made dense.
    origin_here: Callable[[object], Origin]  # The user's line, when lines are being noted.

    # Native code compares with these, or builds from them.
    cpu: Device  # The device of tensors in host memory.
    unknown: Unknown  # The size that is not known.
    float32: DType  # The default for Python's floats.
    float64: DType  # Which they may be asked to have instead.
    int32: DType  # The default for Python's ints.
    int64: DType  # Which they may be asked to have instead.
    float_type: TensorType  # That of a Python float as an operand.
    int_type: TensorType  # That of a Python int as an operand.
    array_class: type[np.ndarray]  # Native code does not link with NumPy.
    scalar_class: type  # The base of NumPy's scalars.
    array_dtypes: dict[np.dtype, DType]  # The arrays that it can copy without Python.
    composite_types: set[type]  # Arguments of these classes do not count by identity.
    symbolic_size: type[SymbolicSize]
    package_folder: str  # Frames in it are not the user's.

    # Only Python uses the rest.
    # Compiles a graph with its tests for singular points. The flag is set for a native program.
    compile_watched: Callable[[Graph, Compiler, bool], Program]
    backends: Mapping[str, Compiler]  # The ways to run a graph on the host, by name.
    stages: Mapping[str, Callable[[Graph], str]]  # A graph's text at each stage of compilation.
    device_kinds: Mapping[str, DeviceKind]  # By the name that `tf.device` takes.
    stack: Callable[[Sequence[Tensor]], Tensor]  # Converts a list that holds tensors.
    densify: Callable[[IndexedSlices], Tensor]  # Converts an IndexedSlices.
    convert: Callable[[Callable[..., Any]], Callable[..., Any]]  # AutoGraph.
    # Converts a branch or the body of a loop, and makes it warn of objects that it changes.
    watch_block: _Decorator
    why_not_converted: Callable[[CodeType], str]  # A remark on code that AutoGraph left alone.
    # Stages a loop over the examples, for what cannot be vectorized.
    map_examples: Callable[
        [Callable[..., Sequence[Tensor]], Sequence[Tensor], int], Sequence[Tensor]
    ]
    # Runs a tensor or variable of a tf.Graph with these feeds, in this session or the default one.
    evaluate: Callable[[Tensor | VariableBase, dict[Any, Any] | None, Session | None], Any]
