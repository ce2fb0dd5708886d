"""Where the time of compiled code goes."""

from tapeflow.backends.cpu.profile import Profile

__all__ = ["Profile"]
