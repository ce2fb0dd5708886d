"""Modules: objects that find the variables in their attributes."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from tapeflow._src.ir.names import name_scope
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.state.foreign import ForeignModule, ForeignVariable, own
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.state.variables import Variable
from tapeflow._src.util import nest

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")
Result = TypeVar("Result")


class Module(Trackable):
    """A base for layers and models, which collects the variables and modules that they hold.

    Attributes are searched in order of name, into lists, tuples and dicts. A module's own variables
    come before those of its submodules. The variables of Keras's layers, metrics and optimizers
    count as its own, and stay Keras variables.

    Args:
        name: A Python identifier. By default it is the class's name in snake case.

    Examples:
        >>> class Scale(tf.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.factor = tf.Variable(2.0)
        ...         self.calls = tf.Variable(0, trainable=False)
        >>> scale = Scale()
        >>> scale.name, len(scale.variables), len(scale.trainable_variables)
        ('scale', 2, 1)
    """

    def __init__(self, name: str | None = None) -> None:
        if name is None:
            name = _WORD_START.sub("_", type(self).__name__).lower()
        elif not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"the name of a module must be a Python identifier, not {name!r}")
        self._name = name
        with name_scope(name) as prefix:
            self._scope_prefix = prefix

    @property
    def name(self) -> str:
        """The name that was given, or else the class's name in snake case."""
        return self._name

    @property
    def name_scope(self) -> name_scope:
        """A scope that puts this module's name before the names of new variables."""
        return name_scope(self._scope_prefix)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables of this module and of its submodules, each once."""
        return _variables(self)

    @property
    def trainable_variables(self) -> tuple[Variable, ...]:
        """Those of `variables` that are trainable."""
        return tuple(x for x in _variables(self) if x.trainable)

    @property
    def non_trainable_variables(self) -> tuple[Variable, ...]:
        """Those of `variables` that are not trainable."""
        return tuple(x for x in _variables(self) if not x.trainable)

    @property
    def submodules(self) -> tuple["Module", ...]:
        """The modules that this one holds, directly or through others."""
        return tuple(x for x in _members(self, {id(self)}) if isinstance(x, Module))

    @classmethod
    def with_name_scope(cls, method: Callable[..., Result]) -> Callable[..., Result]:
        """Makes a method run inside its module's `name_scope`. Use it as a decorator.

        Args:
            method: A method of a module.

        Returns:
            The method, whose new variables now have the module's name before their own.
        """

        @functools.wraps(method)
        def scoped(self: Module, *args: object, **kwargs: object) -> Result:
            with self.name_scope:
                return with_autograph(method)(self, *args, **kwargs)

        return scoped


def trainable_in(module: Module | ForeignModule) -> list[Variable]:
    """A module's `trainable_variables`, with our own in the place of foreign ones."""
    if isinstance(module, Module):
        return [own(x) for x in module.trainable_variables]
    held = (own(x) for x in module.variables if x.trainable)
    return [x for x in held if isinstance(x, Variable)]


def _variables(module: Module) -> tuple[Variable, ...]:
    # A foreign variable does most of what ours do, so callers need not tell them apart.
    found = (x for x in _members(module, {id(module)}) if not isinstance(x, Module))
    return cast(tuple[Variable, ...], tuple(found))


def _leaves(attribute: object) -> Iterator[object]:
    for leaf in nest.leaves_by_key(attribute):
        yield from leaf.variables if isinstance(leaf, ForeignModule) else [leaf]


def _members(module: Module, seen: set[int]) -> Iterator[Variable | ForeignVariable | Module]:
    """The variables and modules in `module` that are not in `seen`, and then theirs."""
    children = []
    for _, attribute in sorted(vars(module).items()):
        for leaf in _leaves(attribute):
            if isinstance(leaf, Variable | ForeignVariable | Module) and id(leaf) not in seen:
                seen.add(id(leaf))
                yield leaf
                if isinstance(leaf, Module):
                    children.append(leaf)
    for child in children:
        yield from _members(child, seen)
