"""tf.function: trace once for each signature, and run compiled."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, overload

from tapeflow._src.dispatch.cache_entries import forgetter
from tapeflow._src.dispatch.dispatcher import Role
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.runtime import backend as backends
from tapeflow._src.transforms.function import signatures
from tapeflow._src.transforms.function.concrete import Compiled, ConcreteFunction
from tapeflow._src.transforms.function.tracer import Settings, Tracer

_Result = TypeVar("_Result")
_Decorated = TypeVar("_Decorated")  # The result of a function that is given later, to a decorator.

_functions: weakref.WeakSet[Function[Any]] = weakref.WeakSet()


def run_functions_eagerly(run_eagerly: bool) -> None:
    """Makes every `tf.function` call its Python code directly, which helps when debugging.

    Args:
        run_eagerly: True to stop tracing and compiling, in all threads, and False to go back.

    Examples:
        >>> tf.config.run_functions_eagerly(True)
        >>> tf.function(lambda: tf.executing_eagerly())()
        True
        >>> tf.config.run_functions_eagerly(False)
    """
    Tracer.run_eagerly = bool(run_eagerly)
    for one in list(_functions):
        one.bypass = Tracer.run_eagerly


def functions_run_eagerly() -> bool:
    """Tells whether every `tf.function` calls its Python code directly.

    Returns:
        The setting of `run_functions_eagerly`, which starts as False.
    """
    return Tracer.run_eagerly


class Function(Compiled, Generic[_Result]):
    """What `tf.function` returns: a callable that traces a Python function and runs it compiled.

    As a method, it is traced for each instance on its own.
    """

    staged: Tracer
    _watcher: weakref.ref[object]  # Of a method: forgets it when its instance dies.

    if TYPE_CHECKING:  # The call is native. It takes more than `func` does, such as arrays.

        def __call__(self, *args: object, **kwargs: object) -> _Result: ...

    def __new__(
        cls, func: Callable[..., _Result], settings: Settings, instance: object = None
    ) -> Self:
        tracer = Tracer(func, settings, instance)
        roles = list(map(signatures.role_for, settings.input_signature or ()))
        named = dict(zip(tracer.parameters.parameters, roles, strict=False))
        if instance is not None:
            roles.insert(0, Role.INSTANCE)
        self = super().__new__(cls, tracer, roles, named)
        functools.update_wrapper(self, func, updated=())
        self.bypass, self._methods = Tracer.run_eagerly, {}
        reference = weakref.ref(self)
        tracer.calls = lambda: getattr(reference(), "calls", 0)
        _functions.add(self)
        return self

    def _method_of(self, instance: object) -> Function[_Result]:
        """Native code asks for this when it binds the function to a new instance."""
        if not type(instance).__weakrefoffset__:
            return self
        method = Function(self.python_function, self.staged.settings, instance)
        method._watcher = weakref.ref(instance, forgetter(self._methods, id(instance)))
        return self._methods.setdefault(id(instance), method)

    @property
    def python_function(self) -> Callable[..., Any]:
        """The function that was decorated."""
        return self.staged.function

    @property
    def name(self) -> str:
        """The name of the Python function."""
        return self.staged.name

    @property
    def input_signature(self) -> signatures.InputSignature | None:
        """The specs that `tf.function` was given, or None."""
        return self.staged.settings.input_signature

    def get_concrete_function(self, *args: object, **kwargs: object) -> ConcreteFunction:
        """Traces the function for one signature, or finds that trace, without running it.

        Args:
            *args: Arguments for the function, among which a TensorSpec stands for a tensor. With
                an `input_signature`, they may be left out.
            **kwargs: Keyword arguments, likewise.

        Returns:
            The ConcreteFunction for exactly these types.
        """
        specialization, arguments = self.staged.find_exact(args, kwargs)
        names = arguments.spec_names
        if specialization.concrete is None or specialization.concrete.staged.names != names:
            specialization.concrete = ConcreteFunction(
                specialization, self.staged.parameters, self.staged, names
            )
        return specialization.concrete

    def experimental_get_tracing_count(self) -> int:
        """Counts the traces so far.

        Returns:
            How often the Python function has been traced. A first call that creates variables
            counts twice.
        """
        return self.staged.count

    def pretty_printed_concrete_signatures(self, verbose: bool = True) -> str:
        """Describes the signatures that have been traced.

        Args:
            verbose: Whether to add the types of the results.

        Returns:
            A text with one line for each trace.
        """
        tracer = self.staged
        traces = [x for family in list(tracer.families.values()) for x in family.traces.values()]
        concrete = [
            ConcreteFunction(specialization, tracer.parameters, tracer) for specialization in traces
        ]
        return "\n".join(one.pretty_printed_signature(verbose) for one in concrete)

    def experimental_get_compiler_ir(self, *args: object, **kwargs: object) -> Callable[..., str]:
        """Shows what XLA makes of the function.

        Args:
            *args: Arguments for the function, among which a TensorSpec stands for a tensor. All
                shapes must be known.
            **kwargs: Keyword arguments, likewise.

        Returns:
            A function from a `stage` to the program's text at that stage: "stablehlo", "hlo" (the
            default) or "optimized_hlo".
        """
        specialization, arguments = self.staged.find_exact(args, kwargs)
        traced = specialization.traced
        types = [*arguments.types, *(x.type for x in traced.captures)]
        if not all(t.concrete for t in types):
            raise ValueError(f"the compiler needs known shapes, but the inputs are {types}")
        with eagerly():
            graph = build(lambda *inputs: replay(traced.graph, inputs), types, self.staged.options)
        return lambda stage="hlo", device_name=None: backends.compiler_ir(graph, stage)

    def __reduce__(self) -> str | tuple[type, tuple[Callable[..., object], Settings]]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Function, (self.python_function, self.staged.settings)

    def __repr__(self) -> str:
        return f"<tf.function {self.name}>"


class _Decorator(Protocol):
    def __call__(self, func: Callable[..., _Result], /) -> Function[_Result]: ...


@overload
def function(
    func: Callable[..., _Result],
    input_signature: Sequence[signatures.Specs] | None = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
    reduce_retracing: bool = False,
    *,
    experimental_relax_shapes: bool | None = None,
    experimental_compile: bool | None = None,
    backend: str | None = None,
) -> Function[_Result]: ...
@overload
def function(
    func: None = None,
    input_signature: Sequence[signatures.Specs] | None = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
    reduce_retracing: bool = False,
    *,
    experimental_relax_shapes: bool | None = None,
    experimental_compile: bool | None = None,
    backend: str | None = None,
) -> _Decorator: ...
def function(
    func: Callable[..., _Result] | None = None,
    input_signature: Sequence[signatures.Specs] | None = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
    reduce_retracing: bool = False,
    *,
    experimental_relax_shapes: bool | None = None,
    experimental_compile: bool | None = None,
    backend: str | None = None,
) -> Function[_Result] | _Decorator:
    """Compiles a Python function of tensors.

    The Python code is traced once for each signature: the types of the tensors and arrays among
    the arguments, the values of numbers and strings, and the identity of other objects. So its
    Python side effects, such as `print`, happen only while tracing, whereas assignments to
    variables and `tf.print` happen in every call. It may create variables only in its first call.

    What it does to a list or a dict among its arguments is repeated on the caller's own after each
    call. An array-like argument, such as a pandas table, is traced again when its contents change.

    Args:
        func: The function, which returns tensors, None, or what converts to a tensor, in any nest.
        input_signature: A TensorSpec, or a nest of them, for each argument. One trace then serves
            all arguments that fit, and others raise TypeError.
        autograph: Whether `if`, `while` and `for` may depend on tensors.
        jit_compile: False runs the graph op by op. Unlike TensorFlow's, the default compiles.
        reduce_retracing: Whether to trace with unknown sizes once shapes have changed.
        experimental_relax_shapes: An older name for `reduce_retracing`.
        experimental_compile: An older name for `jit_compile`.
        backend: The compiler, "cpu" or "xla". By default the device decides.

    Returns:
        A callable with the parameters of `func`. Without `func`, a decorator that makes one.

    Examples:
        >>> @tf.function
        ... def halve_until_small(x):
        ...     while x > 1:
        ...         x = x / 2
        ...     return x
        >>> [float(halve_until_small(tf.constant(x))) for x in (6.0, 20.0)]
        [0.75, 0.625]
        >>> halve_until_small.experimental_get_tracing_count()
        1
    """
    if input_signature is not None:
        input_signature = signatures.check_input_signature(input_signature)
    if backend is not None:
        backends.check_backend(backend)
    compiles = experimental_compile if jit_compile is None else jit_compile
    relax = bool(reduce_retracing or experimental_relax_shapes)
    options = Options(optimize=compiles is None or bool(compiles), backend=backend, relaxed=relax)
    settings = Settings(input_signature, autograph, relax, options)

    def decorate(func: Callable[..., _Decorated]) -> Function[_Decorated]:
        if not callable(func):
            raise TypeError(f"tf.function needs something callable, not {func!r}")
        return Function(func, settings)

    return decorate if func is None else decorate(func)
