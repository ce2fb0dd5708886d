"""tf.function: trace once for each signature, and run compiled."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.cache_entries import forgetter
from tapeflow._src.dispatch.dispatcher import Role
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.runtime import backend as backends
from tapeflow._src.transforms.function import signatures
from tapeflow._src.transforms.function.concrete import Compiled, ConcreteFunction
from tapeflow._src.transforms.function.tracer import Settings, Tracer

_functions: "weakref.WeakSet[Function]" = weakref.WeakSet()


def run_functions_eagerly(run_eagerly: bool) -> None:
    """Makes every `tf.function` call its Python code directly, which helps when debugging."""
    Tracer.run_eagerly = bool(run_eagerly)
    for one in list(_functions):
        one.bypass = Tracer.run_eagerly


def functions_run_eagerly() -> bool:
    """Returns the setting of `run_functions_eagerly`."""
    return Tracer.run_eagerly


class Function(Compiled):
    """What `tf.function` returns. As a method, it is traced for each instance on its own."""

    staged: Tracer

    def __new__(cls, func: Any, settings: Settings, instance: Any = None) -> Any:
        tracer = Tracer(func, settings, instance)
        roles = list(map(signatures.role_for, settings.input_signature or ()))
        named = dict(zip(tracer.parameters.parameters, roles, strict=False))
        self = super().__new__(cls, tracer, [Role.INSTANCE] * (instance is not None) + roles, named)
        functools.update_wrapper(self, func, updated=())
        self.bypass, self._methods = Tracer.run_eagerly, {}
        reference = weakref.ref(self)
        tracer.calls = lambda: getattr(reference(), "calls", 0)
        _functions.add(self)
        return self

    def _method_of(self, instance: Any) -> "Function":
        """Native code asks for this when it binds the function to a new instance."""
        if not type(instance).__weakrefoffset__:
            return self
        method: Any = Function(self.python_function, self.staged.settings, instance)
        method._watcher = weakref.ref(instance, forgetter(self._methods, id(instance)))
        return self._methods.setdefault(id(instance), method)  # type: ignore[no-any-return]

    @property
    def python_function(self) -> Callable[..., Any]:
        """The function that was decorated."""
        return self.staged.function

    @property
    def name(self) -> str:
        """The name of the Python function."""
        return self.staged.name

    @property
    def input_signature(self) -> tuple[Any, ...] | None:
        """The specs that `tf.function` was given."""
        return self.staged.settings.input_signature

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """Returns the trace for these arguments, among which a TensorSpec stands for a tensor."""
        specialization = self.staged.find_exact(args, kwargs)
        if specialization.concrete is None:
            specialization.concrete = ConcreteFunction(
                specialization, self.staged.parameters, self.staged
            )
        return specialization.concrete

    def experimental_get_tracing_count(self) -> int:
        """Returns how many times the Python function has been traced."""
        return self.staged.count

    def pretty_printed_concrete_signatures(self, verbose: bool = True) -> str:
        """Returns one line for each trace."""
        tracer = self.staged
        traces = [x for family in list(tracer.families.values()) for x in family.traces.values()]
        concrete = [
            ConcreteFunction(specialization, tracer.parameters, tracer) for specialization in traces
        ]
        return "\n".join(one.pretty_printed_signature(verbose) for one in concrete)

    def experimental_get_compiler_ir(self, *args: Any, **kwargs: Any) -> Callable[..., str]:
        """Returns a function from a `stage` to the text that XLA has for these arguments there.

        The stages are "stablehlo", "hlo" and "optimized_hlo".
        """
        arguments, _ = self.staged.bind(args, kwargs, specs=True)
        traced = self.staged.find_exact(args, kwargs).traced
        types = [*arguments.types, *(x.type for x in traced.captures)]
        if not all(t.concrete for t in types):
            raise ValueError(f"the compiler needs known shapes, but the inputs are {types}")
        with eagerly():
            graph = build(lambda *inputs: replay(traced.graph, inputs), types, self.staged.options)
        return lambda stage="hlo", device_name=None: backends.compiler_ir(graph, stage)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Function, (self.python_function, self.staged.settings)

    def __repr__(self) -> str:
        return f"<tf.function {self.name}>"


def function(
    func: Callable[..., Any] | None = None,
    input_signature: Any = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
    reduce_retracing: bool = False,
    *,
    experimental_relax_shapes: bool | None = None,
    experimental_compile: bool | None = None,
    backend: str | None = None,
) -> Any:
    """Returns a compiled version of `func`, or without it a decorator that makes one.

    The Python code is traced once for each signature: the types of the tensors and arrays among
    the arguments, the values of numbers and strings, and the identity of other objects.

    `input_signature` holds a TensorSpec, or a nest of them, for each argument, and makes one trace
    serve all that fit. `reduce_retracing` finds such a signature by itself when shapes change.
    `autograph` lets `if`, `while` and `for` depend on tensors. With `jit_compile=False` the graph
    runs op by op. `backend` names the compiler. The two `experimental_` parameters are older
    names for `reduce_retracing` and `jit_compile`.
    """
    if input_signature is not None:
        input_signature = signatures.check_input_signature(input_signature)
    if backend is not None:
        backends.check_backend(backend)
    compiles = experimental_compile if jit_compile is None else jit_compile
    options = Options(optimize=compiles is None or bool(compiles), backend=backend)
    relax = bool(reduce_retracing or experimental_relax_shapes)
    settings = Settings(input_signature, autograph, relax, options)

    def decorate(func: Callable[..., Any]) -> Function:
        if not callable(func):
            raise TypeError(f"tf.function needs something callable, not {func!r}")
        return Function(func, settings)

    return decorate if func is None else decorate(func)
