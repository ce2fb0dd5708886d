"""SciPy's special functions as C functions, which kernels call on each lane.

`scipy.special.cython_special` exports their addresses. Those differ between processes, so code
names a symbol, and gets the address when it is linked.
"""

import ctypes
import functools
import importlib
import re

from tapeflow._src.backends.cpu.ir import Function, Value, literal

_PREFIX = "tapeflow_scipy_"
_SYMBOL = re.compile(rf"{_PREFIX}[a-z0-9]+".encode())


def call(name: str, f: Function, *operands: Value) -> Value:
    """Computes in double precision."""
    wide = [f.convert("fpext", x, "double") for x in operands]
    with f.loop(literal(0, "i32"), literal(wide[0].lanes, "i32"), 1, wide[:1]) as loop:
        # The last argument is a flag of Cython's, which plain functions ignore.
        arguments = *(f.lane(x, loop.index) for x in wide), literal(0, "i32")
        result = f.call(_PREFIX + name, "double", 1, *arguments)
        loop.carried = [f.with_lane(loop.carried[0], loop.index, result)]
    return f.convert("fptrunc", loop.carried[0], operands[0].element)


@functools.cache
def _address(name: str) -> int:
    """A function that takes several types is exported once for each, under a numbered name."""
    api, capsule_type = ctypes.pythonapi, ctypes.py_object
    signature_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, capsule_type)(("PyCapsule_GetName", api))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, capsule_type, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    exported = importlib.import_module("scipy.special.cython_special").__pyx_capi__
    for key, capsule in exported.items():
        signature = signature_of(capsule)
        on_doubles = re.fullmatch(rb"double \((double, )+int \w+\)", signature)
        if on_doubles and re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", key):
            return address_of(capsule, signature)
    raise ImportError(f"scipy.special.cython_special has no {name} for doubles")


def symbols_in(code: bytes) -> dict[str, int]:
    """The address of each function that object code calls."""
    symbols = {symbol.decode() for symbol in _SYMBOL.findall(code)}
    return {symbol: _address(symbol.removeprefix(_PREFIX)) for symbol in symbols}
