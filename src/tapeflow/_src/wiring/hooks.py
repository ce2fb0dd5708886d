"""Which function or object serves each hook. hook_types.py says what they are for."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src._native import Tensor, TensorType, VariableBase
from tapeflow._src.autodiff.sparse_cotangents import is_identity
from tapeflow._src.dispatch.dispatcher import Role, describe_argument
from tapeflow._src.dispatch.tracing import call_in_trace
from tapeflow._src.dispatch.transactions import run_with_barriers
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Origin, all_nodes
from tapeflow._src.ir.protocols import Session
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.trace import PACKAGE, reject, user_line
from tapeflow._src.ops.array.indexed_slices import densify, slices_of, sum_rows
from tapeflow._src.primitives.elementwise import accumulate
from tapeflow._src.primitives.markers import Marker
from tapeflow._src.runtime.asynchronous import name_call_site
from tapeflow._src.runtime.backend import (
    Compiler,
    Program,
    compile_executable,
    run_on_device,
    transact_on_device,
)
from tapeflow._src.runtime.devices import CPU
from tapeflow._src.templates.instances import derive, graph_of_instance
from tapeflow._src.util import nest
from tapeflow._src.wiring.backends import BACKENDS, DEVICE_KINDS, STAGES
from tapeflow._src.wiring.hook_types import Hooks

_Result = TypeVar("_Result")


def _origin_here(executable: object) -> Origin:
    """What an eager tape notes of a call. One that a sweep makes belongs to the forward op."""
    nodes = executable.graph.nodes if isinstance(executable, _native.Executable) else []
    name = next((node.origin.op for node in reversed(nodes) if node.origin), "custom_gradient")
    return _native.backward_origin() or Origin(name, *user_line())


# The rest import their modules on first use: those are slow to import, and a first op needs none.
@functools.cache  # An import statement at each call would slow an eager `x[mask]` by a tenth.
def _dynamic_runner() -> Callable[..., Sequence[Tensor]]:
    from tapeflow._src.deferred.splitting import run_dynamic

    return run_dynamic


def _run_dynamic(
    executable: _native.Executable, inputs: Sequence[Tensor | VariableBase], origin: Origin | None
) -> Sequence[Tensor]:
    return _dynamic_runner()(executable, inputs, origin)


def _derive_backward(executable: _native.Executable, key: bytes) -> tuple[Any, ...]:
    from tapeflow._src.autodiff.vjp import derive_backward

    return derive_backward(executable, key)


def _links_of(executable: _native.Executable) -> tuple[bytes, bytes]:
    from tapeflow._src.autodiff.dependence import links_of

    return links_of(executable)


def _stack(values: Sequence[Tensor]) -> Tensor:
    from tapeflow._src.ops.array.shapes import stack

    return stack(values)


def _convert(function: Callable[..., Any]) -> Callable[..., Any]:
    from tapeflow._src.transforms.autograph.conversion import convert

    return convert(function)


def _watch_block(function: Callable[..., _Result]) -> Callable[..., _Result]:
    from tapeflow._src.transforms.autograph.blocks import watched

    return watched(function)


def _why_not_converted(code: CodeType) -> str:
    from tapeflow._src.transforms.autograph.conversion import why_not_converted

    return why_not_converted(code)


def _map_examples(
    function: Callable[..., Sequence[Tensor]], batches: Sequence[Tensor], size: int
) -> Sequence[Tensor]:
    from tapeflow._src.control_flow.examples import map_examples

    return map_examples(function, batches, size)


def _evaluate(
    value: Tensor | VariableBase, feed_dict: dict[Any, Any] | None, session: Session | None
) -> Any:
    from tapeflow._src.graph_mode.operation import session_or_default

    return session_or_default(session).run(value, feed_dict)


def _compile_watched(graph: Graph, compiler: Compiler, native: bool) -> Program:
    has_markers = any(isinstance(node.primitive, Marker) for node in all_nodes(graph))
    if not has_markers and not graph.options.piecewise:  # It is no derivative, nor part of one.
        return compiler(graph)
    from tapeflow._src.transforms.singular.alarms import compile_watched

    return compile_watched(graph, compiler, native)


def _prepare_recording(
    executable: _native.Executable, key: str
) -> tuple[_native.Executable | None, bytes, int]:
    from tapeflow._src.transforms.singular.alarms import prepare_recording

    return derive(executable, key, prepare_recording, "saved values")


HOOKS = Hooks(
    compile=compile_executable,
    run_on_device=run_on_device,
    transact_on_device=transact_on_device,
    call_in_trace=call_in_trace,
    run_dynamic=_run_dynamic,
    run_with_barriers=run_with_barriers,
    describe=describe_argument,
    reject=reject,
    graph_of_instance=graph_of_instance,
    name_call_site=name_call_site,
    prepare_recording=_prepare_recording,
    derive_backward=_derive_backward,
    links_of=_links_of,
    is_identity=is_identity,
    accumulate=_native.Dispatcher(accumulate, bytes([Role.OPERAND]), {}),
    slices_of=slices_of,
    sum_rows=sum_rows,
    origin_here=_origin_here,
    cpu=CPU,
    unknown=UNKNOWN,
    float32=dtypes.float32,
    float64=dtypes.float64,
    int32=dtypes.int32,
    int64=dtypes.int64,
    float_type=TensorType(dtypes.float64, ()),
    int_type=TensorType(dtypes.int64, ()),
    array_class=np.ndarray,
    scalar_class=np.generic,
    array_dtypes={np.dtype(code): dtypes.as_dtype(np.dtype(code)) for code in "?bhilBHILefdFD"},
    composite_types=nest.composite_types,
    symbolic_size=SymbolicSize,
    package_folder=PACKAGE,
    compile_watched=_compile_watched,
    backends=BACKENDS,
    stages=STAGES,
    device_kinds=DEVICE_KINDS,
    stack=_stack,
    densify=densify,
    convert=_convert,
    watch_block=_watch_block,
    why_not_converted=_why_not_converted,
    map_examples=_map_examples,
    evaluate=_evaluate,
)
