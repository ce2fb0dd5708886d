"""Where the time of compiled code goes."""

from tapeflow._src.backends.cpu.profile import Profile

__all__ = ["Profile"]
