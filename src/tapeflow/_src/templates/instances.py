"""Finding or making the template that serves some sizes."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from tapeflow._src._native import Executable, Template, first_fit
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.substitution import Substitution
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.templates.guards import GuardedScope
from tapeflow._src.templates.log import logged, ops_in, why_none_fits
from tapeflow._src.templates.patterns import SCOPE, make_template
from tapeflow._src.util.cache import remember
from tapeflow._src.util.errors import ResourceExhaustedError
from tapeflow._src.util.switches import VERIFY

TEMPLATE_LIMIT = 256  # For each family of calls, and each thing that is derived from a graph.
_ATTEMPTS = 8
_SHOWN = 4  # Input types in the reason for a compilation.
_Result = TypeVar("_Result")
# Does some work for these sizes, one for each variable. None leaves them to the slow path.
Work = Callable[[Sequence[int]], object]


@dataclasses.dataclass(eq=False, repr=False)
class Notes:
    """What is kept of how a template came to be."""

    scope: GuardedScope
    failure: str | None = None  # Why it has no result, but sends its sizes to the slow path.


def _attempts(scope: GuardedScope, work: Work) -> object:
    """Does the work again for as long as it finds sizes to be equal that it took to differ.

    Types with such sizes were not one object, so its result or its error does not count.
    """
    for _ in range(_ATTEMPTS):
        sizes, before = list(scope.solved), scope.eliminated
        if not any(isinstance(size, SymbolicSize) for size in sizes):
            raise NotImplementedError("the work needs the value of every size")
        try:
            result = work(sizes)
        except Exception:
            if scope.eliminated == before:
                raise
        else:
            if scope.eliminated == before:
                return result
    raise NotImplementedError("its sizes do not settle")


def _generalize(scope: GuardedScope, work: Work) -> Template:
    try:
        return make_template(scope, _attempts(scope, work), Notes(scope))
    except (MemoryError, RecursionError, ResourceExhaustedError, Warning):
        raise  # These do not follow from the guards.
    except Exception as error:
        if VERIFY and isinstance(error, AttributeError | NameError):
            raise  # A mistake in our own code would otherwise only show as slowness.
        # On plain ints the work may succeed. If not, its error tells of the user's own sizes.
        return make_template(scope, None, Notes(scope, str(error) or type(error).__name__))
    finally:
        scope.close()


def family_in(
    families: dict[Hashable, list[Template]], signature: Hashable, limit: int
) -> list[Template]:
    """The templates of the calls that differ only in their sizes."""
    known = families.get(signature)
    return remember(families, signature, [], limit) if known is None else known


def instantiate(
    templates: list[Template], scope: GuardedScope, work: Work, name: Callable[[], str]
) -> Any:
    """The result of `work` for a new scope's examples, from a template that is added if none fits.

    None means that the caller has to do the work on the sizes themselves.
    """
    sizes, earlier = tuple(scope.examples), list(templates)
    found = first_fit(templates, sizes)
    if found is not NotImplemented:
        return found

    def reason() -> str:
        why = why_none_fits([other.notes.scope for other in earlier], sizes)
        failure = template.notes.failure
        return f"{why}; no template can serve it, since {failure}" if failure else why

    with logged(name, reason):
        template = _generalize(scope, work)
    if len(templates) >= TEMPLATE_LIMIT:
        del templates[: TEMPLATE_LIMIT // 4]
    templates.append(template)
    found = first_fit([template], sizes)
    return None if found is NotImplemented else found  # If so, some arithmetic overflowed.


def derive(
    executable: Executable,
    key: Hashable,
    function: Callable[[Executable], _Result],
    what: str,
    prepare: Callable[[GuardedScope], None] = lambda _: None,
) -> _Result:
    """`function(executable)`. For an instance, it is done once for all that pass its guards."""
    generic = executable.generic

    def name() -> str:
        return f"{what} of {ops_in((generic or executable).graph)}"

    if generic is not None:
        prepare(scope := GuardedScope(executable.sizes, generic.derived[SCOPE].names))
        found: _Result | None = instantiate(
            generic.derived.setdefault(key, []),
            scope,
            lambda sizes: function(Executable(Substitution(sizes)(generic.graph))),
            name,
        )
        if found is not None:
            return found
    with logged(name, lambda: f"first call with exactly {executable.graph.input_types[:_SHOWN]}"):
        return function(executable)


def graph_of_instance(executable: Executable) -> Graph:
    """The graph of an instance, which is only made if Python asks for it."""
    assert executable.generic
    return Substitution(executable.sizes)(executable.generic.graph)
