"""The innermost loops of a matmul: a tile of the result, summed in registers.

native/kernels/gemm.cpp calls it. Rows of A and C are found through tables of offsets, and the
summed axis is a list of runs, so convolution windows and any other strides need no copy.
"""

from typing import NamedTuple

from tapeflow._src.backends.cpu import operations
from tapeflow._src.backends.cpu.ir import Function, Value, lane_numbers, literal, suffix
from tapeflow._src.backends.cpu.target import Target
from tapeflow._src.ir.dtypes import DType

# The fields of `Tiles` in native/kernels/gemm.cpp.
_POINTERS = ("a", "b", "c", "a_rows", "c_rows", "runs")
_STRIDES = ("a_step", "b_step", "b_panel", "b_ahead")
_NUMBERS = ("rows", "panels", "run_count", *_STRIDES, "accumulate", "lanes")


class TileKernel(NamedTuple):
    """Sums products of broadcast elements of A and vectors of B, or lane by lane of two vectors."""

    element: str
    rows: int
    vectors: int
    lanes: int
    lanewise: bool = False
    # A step takes two bfloat16 of each operand in the place of a float. A's offsets count halves.
    paired: bool = False

    @property
    def _a_element(self) -> str:
        return "i16" if self.paired else self.element

    def emit(self, name: str, target: Target) -> Function:
        f = Function(name, "void", ["ptr"], target)
        kinds = dict.fromkeys(_POINTERS, "ptr") | dict.fromkeys(_NUMBERS, "i64")
        given = {
            key: f.item(f.arguments[0], kind, i) for i, (key, kind) in enumerate(kinds.items())
        }
        zero = literal(0, "i64")
        with f.loop(zero, given["rows"], self.rows) as tile, f.loop(zero, given["panels"]) as panel:
            column = f.mul(panel.index, self.vectors * self.lanes)
            a = f.offset(given["a"], self._a_element, column if self.lanewise else 0)
            b = f.offset(given["b"], self.element, f.mul(panel.index, given["b_panel"]))
            c = f.offset(given["c"], self.element, column)
            for row in self._rows(f, c, self.element, given["c_rows"], tile.index):
                self._prefetch(f, row)
            rows = self._rows(f, a, self._a_element, given["a_rows"], tile.index)
            sums = self._sum(f, given, rows, b, self._upcoming(f, given, tile.index, panel.index))
            self._write(f, self._rows(f, c, self.element, given["c_rows"], tile.index), sums, given)
        f.write("ret void")
        return f

    def _rows(self, f: Function, base: Value, unit: str, table: Value, first: Value) -> list[Value]:
        offsets = [f.item(table, "i64", f.add(first, row)) for row in range(self.rows)]
        return [f.offset(base, unit, offset) for offset in offsets]

    def _upcoming(self, f: Function, given: dict[str, Value], first: Value, panel: Value) -> Value:
        """A row of the next tile of A. Each panel fetches another while it works."""
        row = f.add(f.add(first, self.rows), f.binary("and", panel, 7))
        row = f.intrinsic("smin", row, f.sub(given["rows"], 1))
        return f.offset(given["a"], self._a_element, f.item(given["a_rows"], "i64", row))

    def _vectors(self, f: Function, row: Value) -> list[Value]:
        return [f.offset(row, self.element, i * self.lanes) for i in range(self.vectors)]

    def _prefetch(self, f: Function, row: Value) -> None:
        for place in self._vectors(f, row)[:: -max(1, 64 // f.target.vector_bytes)]:
            f.prefetch(place)

    def _sum(
        self, f: Function, given: dict[str, Value], rows: list[Value], b: Value, upcoming: Value
    ) -> list[Value]:
        zero, mask = literal(0, "i64"), self._mask(f, given["lanes"])
        sums = [literal(0, self.element, self.lanes)] * (self.rows * self.vectors)
        with f.loop(zero, f.mul(given["run_count"], 2), 2, [b, *sums]) as run:
            start, length = (f.item(given["runs"], "i64", f.add(run.index, i)) for i in (0, 1))
            with f.loop(zero, length, 1, [start, *run.carried]) as step:
                offset, b, *sums = step.carried
                right = [f.load(p, self.element, self.lanes) for p in self._vectors(f, b)]
                if self.vectors > 2:  # A narrower tile has no instructions to spare.
                    self._prefetch(f, f.offset(b, self.element, given["b_ahead"]))
                f.prefetch(f.offset(upcoming, self._a_element, offset))
                updated: list[Value] = []
                for row in rows:
                    left = self._left(f, f.offset(row, self._a_element, offset), mask)
                    for x, y in zip(left, right, strict=True):
                        updated.append(self._multiply_add(f, x, y, sums[len(updated)]))
                following = (
                    f.add(offset, given["a_step"]),
                    f.offset(b, self.element, given["b_step"]),
                )
                step.carried = [*following, *updated]
            run.carried = step.carried[1:]
        return run.carried[1:]

    def _multiply_add(self, f: Function, x: Value, y: Value, total: Value) -> Value:
        if not self.paired:
            return f.fma(x, y, total)
        pairs = [f.reinterpret(v, "bfloat", 2 * self.lanes) for v in (y, x)]
        return f.call("llvm.x86.avx512bf16.dpbf16ps.512", "float", self.lanes, total, *pairs)

    def _left(self, f: Function, place: Value, mask: Value) -> list[Value]:
        """What one row of A multiplies each vector of B by."""
        if not self.lanewise:
            return [f.splat(f.load(place, self.element), self.lanes)] * self.vectors
        places = enumerate(self._vectors(f, place))
        return [self._load(f, p, mask if self._is_last(i) else None) for i, p in places]

    def _write(
        self, f: Function, rows: list[Value], sums: list[Value], given: dict[str, Value]
    ) -> None:
        """Only the first `given["lanes"]` lanes of the last vector of each row are in C."""
        places = [place for row in rows for place in self._vectors(f, row)]
        whole, partial, done = (f.name("b") for _ in range(3))
        is_whole = f.compare("eq", given["lanes"], self.lanes)
        f.write(f"br {is_whole}, label %{whole}, label %{partial}")
        for kind in (whole, partial):  # Masks are slow on some processors.
            f.start(kind)
            mask = self._mask(f, given["lanes"]) if kind == partial else None
            adding, setting = f.name("b"), f.name("b")
            adds = f.compare("ne", given["accumulate"], 0)
            f.write(f"br {adds}, label %{adding}, label %{setting}")
            for block in (adding, setting):
                f.start(block)
                values = self._added(f, places, sums, mask) if block == adding else sums
                self._store(f, places, values, mask)
                f.write(f"br label %{done}")
        f.start(done)

    def _mask(self, f: Function, count: Value) -> Value:
        counts = f.splat(f.convert("trunc", count, "i32"), self.lanes)
        return f.compare("slt", lane_numbers("i32", self.lanes), counts)

    def _is_last(self, i: int) -> bool:
        return i % self.vectors == self.vectors - 1

    def _added(
        self, f: Function, places: list[Value], sums: list[Value], mask: Value | None = None
    ) -> list[Value]:
        """The last tile may name a row more than once, so every load comes before any store."""
        return [
            f.add(value, self._load(f, place, mask if self._is_last(i) else None))
            for i, (place, value) in enumerate(zip(places, sums, strict=True))
        ]

    def _load(self, f: Function, place: Value, mask: Value | None) -> Value:
        if mask is None:
            return f.load(place, self.element, self.lanes)
        name = f"llvm.masked.load.{suffix(self.element, self.lanes)}.p0"
        arguments = place, literal(1, "i32"), mask, literal(0, self.element, self.lanes)
        return f.call(name, self.element, self.lanes, *arguments)

    def _store(
        self, f: Function, places: list[Value], values: list[Value], mask: Value | None = None
    ) -> None:
        name = f"llvm.masked.store.{suffix(self.element, self.lanes)}.p0"
        for i, (place, value) in enumerate(zip(places, values, strict=True)):
            if mask is None or not self._is_last(i):
                f.store(value, place)
            else:
                f.declarations[f"declare void @{name}({value.type}, ptr, i32, {mask.type})"] = None
                f.write(f"call void @{name}({value}, {place}, i32 1, {mask})")


class WideningKernel(NamedTuple):
    """Converts a packed block of B, which is a whole number of vectors."""

    source: DType
    dtype: DType

    def emit(self, name: str, target: Target) -> Function:
        f, lanes = Function(name, "void", ["ptr", "ptr", "i64"], target), target.lanes(self.dtype)
        to, start, count = f.arguments
        stored = operations.memory_type(self.source)
        with f.loop(literal(0, "i64"), count, lanes) as loop:
            bits = f.load(f.offset(start, stored, loop.index), stored, lanes)
            narrow = operations.from_memory(f, bits, self.source)
            wide = operations.cast(f, narrow, self.source, self.dtype)
            f.store(wide, f.offset(to, wide.element, loop.index))
        f.write("ret void")
        return f
