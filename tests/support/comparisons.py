"""Comparing results with a reference: structure, dtypes, shapes and values."""

import numpy as np

# The least tolerance that rounding needs, by the bytes in a real number.
ROUNDING = {2: 2e-2, 4: 2e-5, 8: 0}


def kind(value):
    """The kind of container, or None for a leaf. A named tuple counts as a tuple."""
    return next((cls for cls in (list, tuple, dict) if isinstance(value, cls)), None)


def paired_leaves(actual, expected, path="result"):
    """Yields (path, actual leaf, expected leaf), and fails where the structures differ."""
    assert kind(actual) is kind(expected), f"{path}: {type(actual)}, not {type(expected)}"
    if kind(expected) is None:
        yield path, actual, expected
        return
    found, keys = (set(x) if kind(x) is dict else range(len(x)) for x in (actual, expected))
    assert found == keys, f"{path}: the items are {list(found)}, not {list(keys)}"
    for key in keys:
        yield from paired_leaves(actual[key], expected[key], f"{path}[{key!r}]")


def assert_close(actual, expected, tolerance=1e-9):
    """Compares two nests of tensors or arrays. Only the values of floats may differ at all."""
    leaves = list(paired_leaves(actual, expected))
    assert leaves, "there is nothing to compare"
    for path, got, want in leaves:
        got, want = np.asarray(got), np.asarray(want)
        assert got.dtype == want.dtype, f"{path}: dtype {got.dtype}, not {want.dtype}"
        assert got.shape == want.shape, f"{path}: shape {got.shape}, not {want.shape}"
        if got.dtype.kind in "biuO":
            np.testing.assert_array_equal(got, want, path)
            continue
        limit = max(tolerance, ROUNDING[got.real.itemsize])
        got, want = got.astype(complex), want.astype(complex)
        np.testing.assert_allclose(got, want, limit, limit, err_msg=path)
