"""The source lines at which singular points are met, and their warnings."""

import warnings
from typing import NamedTuple

from tapeflow._src._native import backward_origin
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.trace import user_line
from tapeflow._src.primitives.markers import repeated_value, repeated_vector
from tapeflow._src.primitives.spectra import Spectral
from tapeflow._src.util.cache import remember

_SITE_LIMIT = 1024
# A program that masks a singular point meets it in every step, and must not be slow for ever.
_ALWAYS_EXAMINED, _THEN_ONE_IN = 32, 64

_SLOPE_ADVICE = (
    "the derivative of this line passes through a singular point, where a zero that is no mask "
    "hid an infinite slope, so the result may be wrong. Rewrite the formula without that point "
    "(sum(x * x) for norm(x)**2, real(z * conj(z)) for abs(z)**2), or use tf.where to choose a "
    "series near it. If zero is the derivative that you want there, say so with tf.where."
)
_SPECTRUM_ADVICE = (
    "the derivative of this line passes through repeated eigenvalues or singular values, where it "
    "lacks a term, so the result may be wrong. Rewrite the formula as a function of the whole "
    "matrix (tf.linalg.matrix_function for any scalar function of a Hermitian one; or sqrtm, expm, "
    "logm, pinv, or traces of powers), or move the values apart."
)


class Place(NamedTuple):
    """Where a node is in the user's code. An eager op serves every caller, and so has no line."""

    file: str
    line: int
    spectral: bool  # Whether the trouble is repeated values, rather than an infinite slope.

    @classmethod
    def of(cls, node: Node) -> "Place":
        primitive, origin = node.primitive, node.origin
        spectral = isinstance(primitive, Spectral) or primitive in (repeated_value, repeated_vector)
        return cls(origin.file, origin.line, spectral) if origin else cls("", 0, spectral)


class Site:
    """A line of the user's code that has met a singular point."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._meetings = 0  # Since the last warning that was shown.
        # The format is that of `__warningregistry__`, which Python clears when filters change.
        self._shown: dict[str | tuple[str, type[Warning], int], int] = {}

    def is_due(self) -> bool:
        """Counts a meeting with a singular point, and tells whether to examine this one."""
        self._meetings += 1
        return self._meetings <= _ALWAYS_EXAMINED or self._meetings % _THEN_ONE_IN == 0

    def warn(self) -> None:
        """Warns once, even under a filter that shows repeated warnings."""
        file, line, spectral = self.place
        message = _SPECTRUM_ADVICE if spectral else _SLOPE_ADVICE
        before, meetings, self._meetings = dict(self._shown), self._meetings, 0
        warnings.warn_explicit(message, RuntimeWarning, file, line, registry=self._shown)
        self._shown[message, RuntimeWarning, line] = True
        if self._shown == before:
            self._meetings = meetings


_sites: dict[Place, Site] = {}


def site_at(place: Place) -> Site:
    """A place that has no line takes that of the call being differentiated, or else being made."""
    if not place.line:
        entry = backward_origin()
        file, line = (entry.file, entry.line) if entry and entry.line else user_line()
        place = Place(file, line, place.spectral)
    return _sites.get(place) or remember(_sites, place, Site(place), _SITE_LIMIT)
