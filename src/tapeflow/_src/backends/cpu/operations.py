"""The instructions for each elementwise primitive.

In registers, a bool is one bit, and a 16-bit float is a float32 that was rounded to it. A complex
number is an integer of its size, which complex_math.py takes apart.
"""

from collections.abc import Callable

from tapeflow._src.backends.cpu import complex_math, float16, special_math, vector_math
from tapeflow._src.backends.cpu.complex_math import Parts
from tapeflow._src.backends.cpu.ir import Function, Value, literal, suffix
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.primitives import arithmetic, elementwise, transcendental
from tapeflow._src.primitives.complex import imag, make_complex
from tapeflow._src.primitives.elementwise import Elementwise

# Takes the function being written, the dtype of the last operand, and the operands.
Emit = Callable[..., Value]
_LIBM_COST = 100  # A call of the C library for each lane.


def supports(dtype: DType) -> bool:
    return dtype.kind in "biufc"


def register_type(dtype: DType) -> str:
    if dtype.is_floating:
        return "double" if dtype.size == 8 else "float"
    return "i1" if dtype.is_bool else f"i{8 * dtype.size}"


def memory_type(dtype: DType) -> str:
    return register_type(dtype) if dtype.size > 2 else f"i{8 * dtype.size}"


def from_memory(f: Function, x: Value, dtype: DType) -> Value:
    if dtype.is_complex:
        return complex_math.loaded(f, x)
    if dtype is dtypes.float16:
        return float16.widen(f, x)
    if dtype is dtypes.bfloat16:
        return f.convert("bitcast", f.binary("shl", f.convert("zext", x, "i32"), 16), "float")
    return f.compare("ne", x, 0) if dtype.is_bool else x


def to_memory(f: Function, x: Value, dtype: DType) -> Value:
    if isinstance(x, complex_math.Packed):
        return complex_math.pack(f, x.parts)  # Anew, beside the store.
    if dtype is dtypes.float16:
        return float16.narrow(f, x)
    if dtype is dtypes.bfloat16:
        bits = f.convert("bitcast", x, "i32")
        odd = f.binary("and", f.binary("lshr", bits, 16), 1)
        rounded = f.binary("lshr", f.add(f.add(bits, odd), 0x7FFF), 16)
        return f.convert("trunc", f.select(f.compare("uno", x, x), 0x7FC0, rounded), "i16")
    return f.convert("zext", x, "i8") if dtype.is_bool else x


def splat(f: Function, x: Value, dtype: DType, lanes: int) -> Value:
    return complex_math.splat(f, x, lanes) if dtype.is_complex else f.splat(x, lanes)


def _rounded(f: Function, x: Value, dtype: DType) -> Value:
    narrow = dtype.is_floating and dtype.size == 2
    return from_memory(f, to_memory(f, x, dtype), dtype) if narrow else x


def _by_kind(dtype: DType, floating: str, signed: str, unsigned: str) -> str:
    return floating if dtype.is_floating else signed if dtype.kind == "i" else unsigned


def _cast_complex(f: Function, x: Value, source: DType, target: DType) -> Value:
    """A cast from a complex dtype, to one, or both."""
    z = complex_math.unpack(f, x) if source.is_complex else Parts(x, f.like(x, 0))
    if target.is_bool:
        return complex_math.is_nonzero(f, z)
    re = cast(f, z.re, source.real_dtype, target.real_dtype)
    if not target.is_complex:
        return re
    return complex_math.pack(f, Parts(re, cast(f, z.im, source.real_dtype, target.real_dtype)))


def cast(f: Function, x: Value, source: DType, target: DType) -> Value:
    if source.is_complex or target.is_complex:
        return _cast_complex(f, x, source, target)
    element = register_type(target)
    if target.is_bool:
        return f.compare(_by_kind(source, "une", "ne", "ne"), x, 0)
    if target.is_floating:
        opcode = _by_kind(source, "fpext" if target.size == 8 else "fptrunc", "sitofp", "uitofp")
        return _rounded(f, f.convert(opcode, x, element), target)
    if source.is_floating:
        name = f"llvm.{_by_kind(target, '', 'fptosi', 'fptoui')}.sat"
        return f.call(f"{name}.{suffix(element, x.lanes)}.{suffix(*x[1:])}", element, x.lanes, x)
    return f.convert(
        "trunc" if target.size < source.size else _by_kind(source, "", "sext", "zext"), x, element
    )


def _comparison(*predicates: str) -> Emit:
    return lambda f, dtype, x, y: f.compare(_by_kind(dtype, *predicates), x, y)


def _extremum(*predicates: str) -> Emit:
    def choose(f: Function, dtype: DType, x: Value, y: Value) -> Value:
        chosen = f.select(f.compare(_by_kind(dtype, *predicates), x, y), x, y)
        return f.select(f.compare("uno", x, x), x, chosen) if dtype.is_floating else chosen

    return choose


def _mul_no_nan(f: Function, dtype: DType, x: Value, y: Value) -> Value:
    if not dtype.is_floating:
        return f.mul(x, y)
    return f.select(f.binary("and", f.compare("une", x, 0), f.compare("une", y, 0)), f.mul(x, y), 0)


def _absolute(f: Function, dtype: DType, x: Value) -> Value:
    if dtype.is_floating:
        return f.intrinsic("fabs", x)
    return x if dtype.is_unsigned else f.select(f.compare("slt", x, 0), f.negate(x), x)


def _relu(f: Function, dtype: DType, x: Value) -> Value:
    return f.select(f.compare(_by_kind(dtype, "ogt", "sgt", "ugt"), f.like(x, 0), x), 0, x)


def _shift(*opcodes: str) -> Emit:
    def shift(f: Function, dtype: DType, x: Value, count: Value) -> Value:
        count = f.intrinsic("umin", _relu(f, dtype, count), 8 * dtype.size - 1)
        return f.binary(_by_kind(dtype, "", *opcodes), x, count)

    return shift


def _division(kind: str) -> Emit:
    """The kernel has checked for zero. The processor would also trap on the lowest value by -1."""

    def divide(f: Function, dtype: DType, x: Value, y: Value) -> Value:
        if dtype.is_unsigned:
            return f.binary(f"u{kind}", x, y)
        flips = f.compare("eq", y, -1)
        return f.binary(f"s{kind}", f.select(flips, f.negate(x), x), f.select(flips, 1, y))

    return divide


def _integer_power(f: Function, x: Value, y: Value) -> Value:
    """Squares once for each bit of the largest exponent. The kernel has checked its sign."""
    name = f"llvm.vector.reduce.or.{suffix(*y[1:])}"
    bits = y if y.lanes == 1 else f.call(name, y.element, 1, y)
    unused = f.call(f"llvm.ctlz.{y.element}", y.element, 1, bits, literal(0, "i1"))
    with f.loop(unused, f.like(bits, int(y.element[1:])), 1, [f.like(x, 1), x, y]) as loop:
        product, square, rest = loop.carried
        product = f.select(f.convert("trunc", rest, "i1"), f.mul(product, square), product)
        loop.carried = [product, f.mul(square, square), f.binary("lshr", rest, 1)]
    return loop.carried[0]


def _instruction(opcode: str) -> Emit:
    return lambda f, _, x, y: f.binary(opcode, x, y)


def _intrinsic(name: str) -> Emit:
    return lambda f, _, x: f.intrinsic(name, x)


def _vector_math(function: Callable[..., Value]) -> Emit:
    return lambda f, _, *operands: function(f, *operands)


INTEGER_DIVISIONS = {arithmetic.quotient: _division("div"), arithmetic.remainder: _division("rem")}
# How to emit each primitive, and its cost in simple instructions.
_OPERATIONS: dict[Elementwise, tuple[Emit, int]] = {
    elementwise.add: (lambda f, _, x, y: f.add(x, y), 1),
    arithmetic.sub: (lambda f, _, x, y: f.sub(x, y), 1),
    arithmetic.mul: (lambda f, _, x, y: f.mul(x, y), 1),
    arithmetic.mul_no_nan: (_mul_no_nan, 2),
    arithmetic.div: (_instruction("fdiv"), 5),
    arithmetic.neg: (lambda f, _, x: f.negate(x), 1),
    arithmetic.absolute: (_absolute, 1),
    arithmetic.relu: (_relu, 1),
    arithmetic.maximum: (_extremum("ogt", "sgt", "ugt"), 2),
    arithmetic.minimum: (_extremum("olt", "slt", "ult"), 2),
    arithmetic.equal: (_comparison("oeq", "eq", "eq"), 1),
    arithmetic.not_equal: (_comparison("une", "ne", "ne"), 1),
    arithmetic.less: (_comparison("olt", "slt", "ult"), 1),
    arithmetic.less_equal: (_comparison("ole", "sle", "ule"), 1),
    elementwise.select: (lambda f, _, condition, x, y: f.select(condition, x, y), 1),
    arithmetic.bitwise_and: (_instruction("and"), 1),
    arithmetic.bitwise_or: (_instruction("or"), 1),
    arithmetic.bitwise_xor: (_instruction("xor"), 1),
    arithmetic.invert: (lambda f, _, x: f.binary("xor", x, -1), 1),
    arithmetic.shift_left: (_shift("shl", "shl"), 1),
    arithmetic.shift_right: (_shift("ashr", "lshr"), 1),
    transcendental.sqrt: (_intrinsic("sqrt"), 7),
    arithmetic.floor: (_intrinsic("floor"), 1),
    arithmetic.ceil: (_intrinsic("ceil"), 1),
    arithmetic.trunc: (_intrinsic("trunc"), 1),
    arithmetic.round_even: (_intrinsic("rint"), 1),
    make_complex: (lambda f, _, x, y: complex_math.pack(f, Parts(x, y)), 1),
    **{p: (_vector_math(f), cost) for p, (f, cost) in vector_math.FUNCTIONS.items()},
    **{p: (_vector_math(f), cost) for p, (f, cost) in special_math.FUNCTIONS.items()},
}


def cost(primitive: Elementwise, dtype: DType) -> int | None:
    """The cost of a primitive on operands of `dtype`, or None if kernels do not have it."""
    if primitive in (elementwise.cast, elementwise.bitcast, imag):
        return 1
    if dtype.is_complex:
        return complex_math.FUNCTIONS[primitive][1] if primitive in complex_math.FUNCTIONS else None
    if primitive in _OPERATIONS:
        return _OPERATIONS[primitive][1]
    available = primitive.libm if dtype.is_floating else primitive in INTEGER_DIVISIONS
    return _LIBM_COST if available else None


def _apply_complex(f: Function, primitive: Elementwise, operands: list[Value]) -> Value:
    if primitive is imag:
        return complex_math.unpack(f, operands[0]).im
    arguments = [x if x.element == "i1" else complex_math.unpack(f, x) for x in operands]
    result = complex_math.FUNCTIONS[primitive][0](f, *arguments)
    return complex_math.pack(f, result) if isinstance(result, Parts) else result


def apply(
    f: Function, primitive: Elementwise, operands: list[Value], source: DType, result: DType
) -> Value:
    """Computes a primitive whose last operand has dtype `source`."""
    if primitive is elementwise.cast:
        return cast(f, operands[0], source, result)
    if primitive is elementwise.bitcast:
        bits = f.convert("bitcast", to_memory(f, operands[0], source), memory_type(result))
        return from_memory(f, bits, result)
    if source.is_complex:
        return _apply_complex(f, primitive, operands)
    if primitive is transcendental.power and source.is_integer:
        return _integer_power(f, *operands)
    if primitive in _OPERATIONS:
        return _rounded(f, _OPERATIONS[primitive][0](f, source, *operands), result)
    if source.is_floating and primitive.libm:
        return _rounded(f, f.libm(primitive.libm, *operands), result)
    return INTEGER_DIVISIONS[primitive](f, source, *operands)
