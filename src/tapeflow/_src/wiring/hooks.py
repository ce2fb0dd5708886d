"""The calls that go up the layers: from the native core, and from the lowest Python."""

import pkgutil
from collections.abc import Callable

import tapeflow._src._native as _native
from tapeflow._src.autodiff.sparse_cotangents import is_identity
from tapeflow._src.autodiff.vjp import derive_backward, prepare_recording
from tapeflow._src.deferred.splitting import run_dynamic
from tapeflow._src.ir.graph import Origin
from tapeflow._src.ir.trace import user_line
from tapeflow._src.primitives.elementwise import accumulate


def _on_first_use(name: str) -> Callable[..., object]:
    """Stands for a function whose module is slow to import."""
    return lambda *args: pkgutil.resolve_name(f"tapeflow._src.{name}")(*args)


def _origin_here(executable: object) -> Origin:
    """What an eager tape notes of a call. One that a sweep makes belongs to the forward op."""
    nodes = executable.graph.nodes if isinstance(executable, _native.Executable) else []
    name = next((node.origin.op for node in reversed(nodes) if node.origin), "custom_gradient")
    return _native.backward_origin() or Origin(name, *user_line())


_native.hooks.update(
    accumulate=accumulate,
    derive_backward=derive_backward,
    prepare_recording=prepare_recording,
    is_identity=is_identity,
    run_dynamic=run_dynamic,
    origin_here=_origin_here,
    convert=_on_first_use("transforms.autograph.conversion:convert"),
    why_not_converted=_on_first_use("transforms.autograph.conversion:why_not_converted"),
    stage_map=_on_first_use("control_flow.staging:stage_map"),
)
