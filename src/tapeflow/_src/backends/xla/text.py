"""How MLIR spells types, numbers and strings."""

from collections.abc import Iterable, Sequence

import numpy as np

from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Origin
from tapeflow._src.ir.types import TensorType


def element(dtype: DType) -> str:
    if dtype.is_complex:
        return f"complex<{element(dtype.real_dtype)}>"
    if dtype.is_bool:
        return "i1"
    prefix = "bf" if dtype.name == "bfloat16" else {"i": "i", "u": "ui", "f": "f"}[dtype.kind]
    return f"{prefix}{8 * dtype.size}"


def tensor(of: TensorType) -> str:
    return f"tensor<{''.join(f'{size}x' for size in of.dims)}{element(of.dtype)}>"


def tensors(types: Iterable[TensorType]) -> str:
    return ", ".join(map(tensor, types))


def integers(values: Iterable[int]) -> str:
    listed = ", ".join(str(int(value)) for value in values)
    return f"array<i64: {listed}>" if listed else "array<i64>"


def margins(pairs: Sequence[tuple[int, int]]) -> str:
    return f"dense<{[list(pair) for pair in pairs]}> : tensor<{len(pairs)}x2xi64>"


def record(name: str, **fields: int | Sequence[int]) -> str:
    """An attribute with named fields, each a number or a sequence of them."""
    shown = {key: value if isinstance(value, int) else list(value) for key, value in fields.items()}
    return f"#stablehlo.{name}<{', '.join(f'{k} = {v}' for k, v in shown.items() if v != [])}>"


def _number(value: np.ndarray) -> str:
    if value.dtype.kind == "c":
        return f"({_number(value.real)}, {_number(value.imag)})"
    if value.dtype.kind in "biu":
        return str(value.item()).lower()
    if np.isfinite(value):
        return np.format_float_scientific(float(value), trim="0")
    return f"0x{value.view(f'u{value.itemsize}').item():X}"


def dense(array: np.ndarray) -> str:
    if not array.size:
        return "dense<>"
    if not array.ndim:
        return f"dense<{_number(array)}>"
    if array.dtype == bool:  # Versions of MLIR differ in how they pack these into bytes.
        return f"dense<{str(array.tolist()).lower()}>"
    return f'dense<"0x{array.tobytes().hex()}">'


def quoted(text: str) -> str:
    """A string literal. Whatever could end it, or look like a value's name, is escaped."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(c) if _is_plain(c) else f"\\{c:02X}" for c in data) + '"'


def _is_plain(byte: int) -> bool:
    return 32 <= byte < 127 and chr(byte) not in '"\\%'


def location(origin: Origin | None) -> str:
    if origin is None:
        return ""
    return f" loc({quoted(str(origin.name or origin.op))}({quoted(origin.file)}:{origin.line}:0))"
