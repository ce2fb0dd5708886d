"""Graph mode and name scopes."""

from tapeflow.core.names import name_scope

__all__ = ["name_scope"]
