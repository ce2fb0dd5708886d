"""Making the converted version of anything callable, once for each code object."""

import __future__

import ast
import functools
import types
import weakref
from types import CellType, CodeType, FunctionType, MethodType

from tapeflow._src._native import Dispatcher, current_trace
from tapeflow._src.ir.trace import PACKAGE
from tapeflow._src.transforms.autograph import calls, conditions, lists, loops, places, state
from tapeflow._src.transforms.autograph.directives import LoopOptions
from tapeflow._src.transforms.autograph.jumps import RUNTIME
from tapeflow._src.transforms.autograph.libraries import is_library
from tapeflow._src.transforms.autograph.list_calls import REPLACEMENTS, dropped
from tapeflow._src.transforms.autograph.overloads import Function
from tapeflow._src.transforms.autograph.reports import report
from tapeflow._src.transforms.autograph.rewrite import rewrite
from tapeflow._src.transforms.autograph.source import (
    Unconvertible,
    class_name_of,
    definition_of,
    nested_code,
)

# For each code object, by id: its converted code or the reason why it has none, and a watcher.
_converted: dict[int, tuple[CodeType | str, weakref.ref[CodeType]]] = {}


def convert(function: Function) -> Function:
    """A callable that does the same, and whose control flow may depend on traced tensors."""
    return calls.as_outermost(_callable(function))


def _callable(function: Function) -> Function:
    if type(function) is FunctionType:
        return _function(function)
    if type(function) is MethodType:
        return MethodType(_callable(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(_callable(function.func), *function.args, **function.keywords)
    classes = type(function).__mro__
    call = next((vars(c)["__call__"] for c in classes if "__call__" in vars(c)), None)
    return MethodType(_function(call), function) if type(call) is FunctionType else function


def _callee(function: Function) -> Function:
    """What converted code calls in place of `function`."""
    if current_trace() is None:
        return function
    calls.spread_changes()
    if replacement := REPLACEMENTS.get(id(function)):
        return replacement
    if type(function) is types.BuiltinMethodType and function.__name__ in ("append", "extend"):
        calls.note_appended(function.__self__)
        extends = function.__name__ == "extend" and type(function.__self__) is list
        return functools.partial(lists.extend, function) if extends else function
    return function if type(function) is Dispatcher else _callable(function)


def _function(function: FunctionType) -> FunctionType:
    code = function.__code__
    if RUNTIME in code.co_freevars or code.co_filename.startswith(PACKAGE):
        return function
    if id(code) not in _converted:
        try:
            _remember(code, _compiled(code, function.__globals__))
        except Unconvertible as reason:
            _remember(code, str(reason))
    new = _converted[id(code)][0]
    if isinstance(new, str):
        return function
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(_RUNTIME if name == RUNTIME else cells[name] for name in new.co_freevars)
    result = FunctionType(new, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _remember(code: CodeType, result: CodeType | str) -> None:
    report(code, result)
    key, forget = id(code), _converted.pop
    _converted[key] = result, weakref.ref(code, lambda _: forget(key, None))


def _compiled(code: CodeType, namespace: dict[str, object]) -> CodeType:
    if is_library(code.co_filename, namespace):
        raise Unconvertible("it belongs to a library that does not import tapeflow")
    definition, class_name = definition_of(code, namespace), class_name_of(code)
    rewrite(definition, class_name)
    # The function is compiled, but never run, inside one that provides its free variables.
    free = ", ".join([RUNTIME, *code.co_freevars])
    module = ast.parse(f"class {class_name}:\n def _tf_outer({free}): pass")
    definition.args.defaults = []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    if isinstance(definition, ast.FunctionDef):
        definition.name, definition.decorator_list = "_tf_converted", []
    statement = definition if isinstance(definition, ast.FunctionDef) else ast.Expr(definition)
    provider = next(x for x in ast.walk(module) if isinstance(x, ast.FunctionDef))
    provider.body = [ast.copy_location(statement, definition)]
    flags = code.co_flags & __future__.annotations.compiler_flag
    outer = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    inner = next(x for x in nested_code(outer) if x.co_name in ("_tf_converted", "<lambda>"))
    return _renamed(inner, code.co_name, code.co_qualname)


def _renamed(code: CodeType, name: str, qualified: str) -> CodeType:
    """Gives the functions that `rewrite` made the name of the user's function around them."""

    def inner(x: object) -> object:
        if not isinstance(x, CodeType):
            return x
        if x.co_name.startswith("_tf_"):
            return _renamed(x, name, qualified)
        return _renamed(x, x.co_name, f"{qualified}.<locals>.{x.co_name}")

    constants = tuple(map(inner, code.co_consts))
    return code.replace(co_name=name, co_qualname=qualified, co_consts=constants)


def why_not_converted(code: CodeType) -> str:
    """A remark for the error that a tensor has no value, when `code` asked for one."""
    trace = current_trace()
    if trace and not trace.autograph:
        return " (AutoGraph is off: autograph=False)"
    reason = _converted.get(id(code), [None])[0]
    if not isinstance(reason, str):
        return ""
    return f" (AutoGraph could not convert {code.co_name}, because {reason})"


_CALLS: list[Function] = [
    *(conditions.if_, conditions.choose, conditions.compare, conditions.holds),
    *(conditions.and_, conditions.or_, conditions.not_, loops.for_, loops.while_),
    *(
        state.Statement,
        LoopOptions,
        places.Attribute,
        places.Item,
        calls.subscripted,
        lists.held,
        lists.copy_of,
        dropped,
    ),
    *(conditions.result_of_loops, calls.note_assigned, calls.assigning),
]
_RUNTIME = CellType(types.SimpleNamespace(callee=_callee, **{x.__name__: x for x in _CALLS}))
