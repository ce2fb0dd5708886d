"""Elementwise arithmetic, comparisons, logic and casts."""

import numpy as np
from scipy import special

from support.op_table import INVALID, Op, Sample, booleans, integers, positive, real, refused

COMPLEX = real(3, dtype="complex128")
ONE = [Sample(real(2, 3))]
ANALYTIC = [*ONE, Sample(COMPLEX)]
POSITIVE = [Sample(positive(2, 3)), Sample(real(3, low=0.5, high=2, dtype="complex128"))]
WHOLE = integers(6, low=-9, high=9)
PAIR = [Sample(real(2, 3), real(3))]
PAIRS = [*PAIR, Sample(real(2, 1), 1.5), Sample(integers(3), integers(3))]
DIVISIONS = [Sample(real(2, 3, low=-9, high=9), positive(3)), Sample(WHOLE, np.int32([[-2], [3]]))]
WITH_ZEROS = np.array([0.0, 0.5, 0.0])
SPECIAL_VALUES = [Sample(np.array([0, 1, np.inf, -np.inf, np.nan]))]
HALVES = [Sample(np.float32([-1.5, -0.5, 0.3, 0.5, 1.5, 2.5, 2.7]))]
ROUNDED = [*HALVES, Sample(real(4, low=-9, high=9))]
BOOLS = [Sample(booleans(2, 3), booleans(3))]
BITS = [Sample(WHOLE, WHOLE), Sample(*[integers(3, high=256, dtype="uint8")] * 2)]
SHIFTS = [Sample(WHOLE, integers(6)), Sample(integers(3, dtype="uint64"), 61)]

MISMATCHED = [(Sample(real(2), real(3)), INVALID), (Sample(real(2), integers(2)), INVALID)]
NO_INTEGERS = [(Sample(integers(2)), INVALID)]
NO_FLOATS = [(Sample(real(2), real(2)), INVALID)]
NO_BOOLS = [(Sample(booleans(2)), INVALID)]
RAGGED = [refused([[1.0], []], error="ValueError")]
BY_ZERO = [(Sample(integers(2), np.int32([1, 0])), INVALID)]


def both(name, *args, **kwargs):
    """An op that is in tf.math and at the top level."""
    return Op(name, *args, aliases=[f"math.{name}"], **kwargs)


def guarded(function):
    """A product or quotient that is 0 wherever its first operand is."""
    return lambda x, y: np.where(x == 0, 0, function(x, np.where(x == 0, 1, y)))


def saturate(x, dtype):
    info = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)
    return np.clip(x.astype(float), float(info.min), float(info.max)).astype(dtype)


def bitcast(x, dtype):
    narrower = np.dtype(dtype).itemsize < x.itemsize
    pieces = np.ascontiguousarray(x[..., None] if narrower else x).view(dtype)
    return pieces[..., 0] if np.dtype(dtype).itemsize > x.itemsize else pieces


def ordered(compare):
    return lambda x: compare(x.ravel()[:-1], x.ravel()[1:]).all()


ORDERS = [Sample(np.int32([[1, 2], [2, 3]])), Sample(np.int32([1, 2])), Sample(integers(0))]

OPS = [
    both("add", np.add, PAIRS, MISMATCHED),
    both("subtract", np.subtract, PAIRS, MISMATCHED),
    both("multiply", np.multiply, [*PAIRS, Sample(COMPLEX, COMPLEX)], MISMATCHED),
    both("divide", np.divide, [*DIVISIONS, Sample(COMPLEX, COMPLEX)], MISMATCHED[:1]),
    both("truediv", np.divide, DIVISIONS, [(Sample(real(2), integers(2)), "TypeError")]),
    Op("realdiv", np.divide, DIVISIONS[:1], MISMATCHED),
    Op("math.floordiv", np.floor_divide, DIVISIONS, BY_ZERO),
    Op("math.floormod", np.mod, DIVISIONS, BY_ZERO, aliases=["math.mod"]),
    Op("truncatediv", lambda x, y: np.trunc(x / y).astype(x.dtype), DIVISIONS, BY_ZERO),
    Op("truncatemod", np.fmod, DIVISIONS, BY_ZERO),
    both(
        "pow",
        np.power,
        [
            Sample(positive(2, 3), real(3)),
            Sample(WHOLE, integers(6)),
            Sample(real(3), 5),
            Sample(positive(3), -2.0),
            Sample(positive(3), 0.5),
        ],
        [*MISMATCHED, (Sample(integers(2), -1), INVALID), (Sample(integers(2), 2.0), "TypeError")],
    ),
    both("maximum", np.maximum, PAIRS, MISMATCHED),
    both("minimum", np.minimum, PAIRS, MISMATCHED),
    Op("math.squared_difference", lambda x, y: (x - y) ** 2, PAIR, MISMATCHED),
    both("negative", np.negative, [*ONE, Sample(WHOLE)], NO_BOOLS),
    both("abs", np.abs, [*ANALYTIC, Sample(WHOLE)], NO_BOOLS),
    both("sign", np.sign, [*ONE, Sample(WHOLE)], NO_BOOLS),
    both("square", np.square, ANALYTIC, NO_BOOLS),
    Op("math.reciprocal", np.reciprocal, POSITIVE, NO_BOOLS),
    both("floor", np.floor, ROUNDED, NO_INTEGERS),
    Op("math.ceil", np.ceil, ROUNDED, NO_INTEGERS),
    Op("math.rint", np.rint, ROUNDED, NO_INTEGERS),
    both("round", np.round, [*ROUNDED, Sample(WHOLE)], NO_BOOLS),
    both("sqrt", np.sqrt, POSITIVE, NO_INTEGERS),
    Op("math.rsqrt", lambda x: x**-0.5, POSITIVE, NO_INTEGERS),
    both("exp", np.exp, ANALYTIC, NO_INTEGERS),
    Op("math.expm1", np.expm1, ONE, NO_INTEGERS),
    Op("math.log", np.log, POSITIVE, NO_INTEGERS),
    Op("math.log1p", np.log1p, POSITIVE[:1], NO_INTEGERS),
    both("sin", np.sin, ANALYTIC, NO_INTEGERS),
    both("cos", np.cos, ONE, NO_INTEGERS),
    Op("tanh", np.tanh, ANALYTIC, NO_INTEGERS, ["math.tanh", "nn.tanh"]),
    Op(
        "sigmoid",
        lambda x: 1 / (1 + np.exp(-x)),
        ANALYTIC,
        NO_INTEGERS,
        ["math.sigmoid", "nn.sigmoid"],
    ),
    Op(
        "math.divide_no_nan",
        lambda x, y: guarded(lambda y, x: x / np.where(y == 0, 1, y))(np.asarray(y), x),
        [DIVISIONS[0], Sample(real(3), WITH_ZEROS.tolist()), Sample(integers(2), np.int32([0, 2]))],
        MISMATCHED[:1],
    ),
    Op(
        "math.reciprocal_no_nan",
        lambda x: guarded(lambda _, y: 1 / y)(x, x),
        [POSITIVE[0], Sample(np.float32(WITH_ZEROS))],
        [refused(booleans(2), error="TypeError")],
    ),
    Op(
        "math.multiply_no_nan",
        lambda x, y: guarded(np.multiply)(y, x),
        [*PAIR, Sample(np.float32([np.inf, 2, np.nan]), np.float32(WITH_ZEROS))],
        MISMATCHED[:1],
    ),
    *[
        Op(
            f"math.{name}",
            guarded(function),
            [Sample(WITH_ZEROS, positive(2, 3)), Sample(*np.float32([WITH_ZEROS, [0, 2, -1]]))],
            MISMATCHED[:1],
        )
        for name, function in [
            ("xdivy", np.divide),
            ("xlogy", special.xlogy),
            ("xlog1py", special.xlog1py),
        ]
    ],
    both(
        "scalar_mul",
        np.multiply,
        [Sample(real(), real(3))],
        [(Sample(real(1), real(3)), "ValueError")],
    ),
    both(
        "add_n",
        sum,
        [Sample([real(2, 3), real(2, 3), real(2, 3)]), Sample([WHOLE])],
        [(Sample([]), "ValueError"), (Sample([real(1), real(2)]), INVALID)],
    ),
    Op(
        "math.accumulate_n",
        lambda inputs, shape: sum(inputs),
        [Sample([real(3), real(3)], [3])],
        [(Sample([real(3)], [2]), "ValueError"), (Sample([real(3)], None, "int32"), "TypeError")],
    ),
    Op(
        "math.polyval",
        lambda coeffs, x: sum(c * x**n for n, c in enumerate(coeffs[::-1])),
        [Sample([real(), 2.0, real(3)], real(2, 3)), Sample([real()], real(3))],
        [(Sample(real(2), real()), "ValueError")],
    ),
    *[
        both(name, getattr(np, name), [*PAIR, Sample(integers(8), integers(8))], MISMATCHED)
        for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
    ],
    both("logical_and", np.logical_and, BOOLS, NO_FLOATS),
    both("logical_or", np.logical_or, BOOLS, NO_FLOATS),
    Op("math.logical_xor", np.logical_xor, BOOLS, NO_FLOATS),
    both("logical_not", np.logical_not, [Sample(booleans(4))], NO_INTEGERS),
    Op("bitwise.bitwise_and", np.bitwise_and, BITS, NO_FLOATS),
    Op("bitwise.bitwise_or", np.bitwise_or, BITS, NO_FLOATS),
    Op("bitwise.bitwise_xor", np.bitwise_xor, BITS, NO_FLOATS),
    Op("bitwise.invert", np.invert, [Sample(WHOLE)], NO_BOOLS),
    Op("bitwise.left_shift", np.left_shift, SHIFTS, NO_FLOATS),
    Op("bitwise.right_shift", np.right_shift, SHIFTS, NO_FLOATS),
    Op("math.is_nan", np.isnan, SPECIAL_VALUES, NO_INTEGERS, derivatives=0),
    Op("math.is_inf", np.isinf, SPECIAL_VALUES, NO_INTEGERS, derivatives=0),
    Op("math.is_finite", np.isfinite, SPECIAL_VALUES, NO_INTEGERS, derivatives=0),
    Op(
        "math.is_non_decreasing",
        ordered(np.less_equal),
        ORDERS,
        [refused(booleans(2), error="TypeError")],
    ),
    Op(
        "math.is_strictly_increasing",
        ordered(np.less),
        ORDERS,
        [refused(booleans(2), error="TypeError")],
    ),
    Op(
        "cast",
        lambda x, dtype: (x.real if dtype == "float64" else x).astype(dtype),
        [
            Sample(real(4, low=-9, high=9, dtype="float32"), "int16"),
            Sample(WHOLE, "float16"),
            Sample(WHOLE, "bool"),
            Sample(real(3), "complex128"),
            Sample(COMPLEX, "float64"),
        ],
        [(Sample(real(2), "no such dtype"), "TypeError")],
        ["dtypes.cast"],
    ),
    Op(
        "saturate_cast",
        saturate,
        [
            Sample(np.float32([-1e9, 3.7, 1e9]), "int16"),
            Sample(np.float32([-1e9, 3.5, np.inf]), "float16"),
            Sample(np.int32([-5, 7, 300]), "uint8"),
            Sample(np.uint64([2**63, 7]), "int32"),
        ],
        [refused(real(2), dtype, error="TypeError") for dtype in ("bool", "no such dtype")],
        aliases=["dtypes.saturate_cast"],
    ),
    Op(
        "bitcast",
        bitcast,
        [
            Sample(real(3, dtype="float32"), "int32"),
            Sample(real(2, dtype="complex64"), "uint16"),
            Sample(integers(3, 4, high=60, dtype="int8"), "float32"),
            Sample(real(3, 4, dtype="float32"), "complex128"),
        ],
        [
            (Sample(integers(3, dtype="uint8"), "int32"), INVALID),
            (Sample(booleans(1), "int8"), INVALID),
        ],
    ),
    Op(
        "complex",
        lambda x, y: x + 1j * y,
        PAIR,
        [(Sample(integers(2), integers(2)), "TypeError")],
        ["dtypes.complex"],
    ),
    Op("math.real", np.real, ANALYTIC, RAGGED),
    Op("math.imag", np.imag, ANALYTIC, RAGGED),
    Op("math.angle", np.angle, ANALYTIC, [(Sample(integers(2)), "TypeError")]),
    Op("math.conj", np.conj, ANALYTIC, [(Sample(booleans(2)), "TypeError")]),
]
