"""The factorizations that jaxlib lends to XLA: LAPACK's on the CPU, and cuSOLVER's on a GPU.

Their names and attributes are those of JAX's exported programs, which later versions keep running.
Every operand here is a stack of matrices, with one leading axis. A status is zero for success.
"""

from collections.abc import Sequence

from tapeflow._src.backends.xla import text
from tapeflow._src.backends.xla.builder import Builder, Value
from tapeflow._src.backends.xla.elementwise import conjugated
from tapeflow._src.control_flow.loop import run_loop
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import equal, sub
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import cast, select

_LARGEST_FOR_JACOBI = 1024  # Rows or columns. Beyond it, cuSOLVER's QR iteration is quicker.
_LARGEST_IN_A_BATCH = 32  # Its Jacobi method takes such matrices together, if bases are square.


def _layouts(types: Sequence[TensorType]) -> str:
    """Matrices are column-major. A layout lists the axes from the innermost."""
    orders = ([1, 2, 0] if len(t.dims) == 3 else list(range(len(t.dims)))[::-1] for t in types)
    return f"[{', '.join(f'dense<{o}> : tensor<{len(o)}xindex>' for o in orders)}]"


def _call(
    b: Builder,
    name: str,
    operands: Sequence[Value],
    more: Sequence[TensorType] = (),
    overwritten: int | None = 0,
    **settings: str,
) -> list[Value]:
    """Calls a routine. Its first result takes the place of an operand, and `more` follow that."""
    types, alias = list(more), ""
    if overwritten is not None:
        types.insert(0, operands[overwritten].type)
        alias = (
            f"#stablehlo.output_operand_alias<output_tuple_indices = {[0] if more else []}, "
            f"operand_index = {overwritten}, operand_tuple_indices = []>"
        )
    return b.ops(
        "custom_call",
        operands,
        types,
        call_target_name=text.quoted(name),
        api_version="4 : i32",
        backend_config=f"{{{', '.join(f'{key} = {value}' for key, value in settings.items())}}}",
        operand_layouts=_layouts([x.type for x in operands]),
        result_layouts=_layouts(types),
        output_operand_aliases=f"[{alias}]",
    )


def _letter(letter: str) -> str:
    return f"{ord(letter)} : ui8"


def _truth(value: bool) -> str:
    return str(value).lower()


def _status(a: Value) -> TensorType:
    return TensorType(dtypes.int32, a.dims[:1])


def _spectrum(a: Value) -> TensorType:
    return TensorType(a.dtype.real_dtype, (a.dims[0], min(a.dims[1:])))


def _matrices(a: Value, rows: int, columns: int) -> TensorType:
    return TensorType(a.dtype, (a.dims[0], rows, columns))


def adjoint(b: Builder, x: Value) -> Value:
    x = b.permute(x, [0, 2, 1])
    return conjugated(b, x) if x.dtype.is_complex else x


def _row_order(swaps: Tensor) -> list[Tensor]:
    """Where each row came from: its place, followed back through all the swaps."""
    rows = iota(swaps.dims[1], dtypes.int32)

    def undo(state: list[Tensor], swap: list[Tensor]) -> list[Tensor]:
        (count, places), first, second = state, swap[0], matrices.as_column(swap[1])
        moved = select(equal(places, second), first, places)
        return [count, select(equal(places, first), second, moved)]

    start = [constant(rows.dims[0], dtypes.int64), layout.broadcast(rows, swaps.dims)]
    stacks = [rows, sub(matrices.transposed(swaps), 1)]
    return [cast(run_loop(undo, start, stacks, rows.dims[0], reverse=True)[1], dtypes.int64)]


class Routines:
    """One library's routines."""

    def name(self, routine: str, a: Value) -> str:
        """What XLA knows a routine by, given LAPACK's name for its real form."""
        raise NotImplementedError

    def cholesky(self, b: Builder, a: Value) -> list[Value]:
        """The factor, in the lower triangle, and a status."""
        raise NotImplementedError

    def triangular_solve(
        self, b: Builder, a: Value, rhs: Value, lower: bool, adjoint: bool, unit: bool = False
    ) -> Value:
        """With `unit`, the diagonal is taken to hold ones."""
        raise NotImplementedError

    def eigh(self, b: Builder, a: Value, vectors: bool) -> list[Value]:
        """The vectors, which are arbitrary unless asked for, the real values, and a status."""
        raise NotImplementedError

    def svd(self, b: Builder, a: Value, vectors: bool, full: bool) -> list[Value]:
        """Of tall matrices: the values, U, V and a status. U may have columns to spare."""
        raise NotImplementedError

    def lu(self, b: Builder, a: Value) -> list[Value]:
        """Both triangles, the row from 1 that each row was swapped with, and a status."""
        swaps = TensorType(dtypes.int32, a.dims[:2])
        return _call(b, self.name("getrf", a), [a], [swaps, _status(a)])

    def row_order(self, b: Builder, swaps: Value) -> Value:
        """The order of rows that the swaps of `lu` lead to, as int64."""
        return b.inline(_row_order, swaps)[0]

    def reflections(self, b: Builder, a: Value) -> list[Value]:
        """R, with Householder's vectors below it, and their scales."""
        return _call(b, self.name("geqrf", a), [a], [TensorType(a.dtype, _spectrum(a).dims)])

    def product_of_reflections(self, b: Builder, vectors: Value, scales: Value) -> Value:
        return _call(b, self.name("orgqr", vectors), [vectors, scales])[0]


class Lapack(Routines):
    _PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
    _COMPLEX_FORMS = {"orgqr": "ungqr", "syevd": "heevd"}

    def name(self, routine: str, a: Value) -> str:
        if a.dtype.is_complex:
            routine = self._COMPLEX_FORMS.get(routine, routine)
        return f"lapack_{self._PREFIXES[a.dtype.name]}{routine}_ffi"

    def cholesky(self, b: Builder, a: Value) -> list[Value]:
        return _call(b, self.name("potrf", a), [a], [_status(a)], uplo=_letter("L"))

    def triangular_solve(
        self, b: Builder, a: Value, rhs: Value, lower: bool, adjoint: bool, unit: bool = False
    ) -> Value:
        return _call(
            b,
            self.name("trsm", a),
            [a, rhs],
            overwritten=1,
            side=_letter("L"),
            uplo=_letter("L" if lower else "U"),
            trans_x=_letter("C" if adjoint else "N"),
            diag=_letter("U" if unit else "N"),
        )[0]

    def eigh(self, b: Builder, a: Value, vectors: bool) -> list[Value]:
        mode, more = _letter("V" if vectors else "N"), [_spectrum(a), _status(a)]
        return _call(b, self.name("syevd", a), [a], more, mode=mode, uplo=_letter("L"))

    def svd(self, b: Builder, a: Value, vectors: bool, full: bool) -> list[Value]:
        _, m, n = a.dims
        more = [_spectrum(a), _matrices(a, m, m if full else n), _matrices(a, n, n), _status(a)]
        mode = _letter(("A" if full else "S") if vectors else "N")
        _, values, u, vh, status = _call(b, self.name("gesdd", a), [a], more, mode=mode)
        return [values, u, adjoint(b, vh), status]


class Cusolver(Routines):
    def name(self, routine: str, a: Value) -> str:
        return f"cusolver_{routine}_ffi"

    def cholesky(self, b: Builder, a: Value) -> list[Value]:
        return _call(b, self.name("potrf", a), [a], [_status(a)], lower="true")

    def triangular_solve(
        self, b: Builder, a: Value, rhs: Value, lower: bool, adjoint: bool, unit: bool = False
    ) -> Value:
        """XLA itself hands this op to cuBLAS."""
        return b.op(
            "triangular_solve",
            [a, rhs],
            rhs.dims,
            left_side="true",
            lower=_truth(lower),
            unit_diagonal=_truth(unit),
            transpose_a=f"#stablehlo<transpose {'ADJOINT' if adjoint else 'NO_TRANSPOSE'}>",
        )

    def row_order(self, b: Builder, swaps: Value) -> Value:
        """One kernel, where a loop would launch one for each row."""
        from_zero = b.map("subtract", swaps, 1)
        (order,) = _call(b, "cu_lu_pivots_to_permutation", [from_zero], [swaps.type], None)
        return b.convert(order, dtypes.int64)

    def eigh(self, b: Builder, a: Value, vectors: bool) -> list[Value]:
        more = [_spectrum(a), _status(a)]
        return _call(b, self.name("syevd", a), [a], more, lower="true", algorithm="0 : ui8")

    def svd(self, b: Builder, a: Value, vectors: bool, full: bool) -> list[Value]:
        _, m, n = a.dims
        full = full or (m <= _LARGEST_FOR_JACOBI and n <= _LARGEST_IN_A_BATCH)
        more = [_spectrum(a), _matrices(a, m, m if full else n), _matrices(a, n, n), _status(a)]
        how = {"full_matrices": _truth(full), "compute_uv": _truth(vectors)}
        if m <= _LARGEST_FOR_JACOBI:
            return _call(b, self.name("gesvdj", a), [a], more, 0, **how)[1:]
        name = self.name("gesvd", a)
        _, values, u, vh, status = _call(b, name, [a], more, 0, **how, transposed="false")
        return [values, u, adjoint(b, vh), status]
