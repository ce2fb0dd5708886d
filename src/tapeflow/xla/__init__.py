"""Control over what is compiled together."""

from tapeflow.xla import experimental

__all__ = ["experimental"]
