"""The ranges of the numbers that a guarantee rests on. Each error names its argument."""

import math
import numbers


def checked_count(value: int, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _number(value: float, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r}") from None


def checked_positive(value: float, name: str) -> float:
    if not 0 < _number(value, name) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def checked_multiplier(value: float) -> float:
    if not 0 <= _number(value, "noise_multiplier") < math.inf:
        raise ValueError(f"noise_multiplier must be finite and not negative, but is {value}")
    return float(value)


def checked_rate(value: float) -> float:
    if not 0 < _number(value, "sampling_rate") <= 1:
        raise ValueError(f"sampling_rate must be above 0 and at most 1, not {value}")
    return float(value)


def checked_delta(value: float) -> float:
    if not 0 < _number(value, "delta") < 1:
        raise ValueError(f"delta must be between 0 and 1, not {value}")
    return float(value)
