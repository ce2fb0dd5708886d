"""Writing LLVM IR as text, which is several times quicker than building it as objects.

Nothing that a user wrote goes into the text: only numbers, and names made here.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tapeflow._src.backends.cpu.target import Target

_SUFFIXES = {"float": "f32", "double": "f64", "half": "f16"}


class Value(NamedTuple):
    text: str
    element: str  # The LLVM type of one lane.
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _SUFFIXES

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Operand = Value | float  # A number stands for a literal of the other operands' type.


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: float, element: str, lanes: int = 1) -> Value:
    if element not in _SUFFIXES:
        bits = int(element[1:])
        text = str((int(number) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))
    else:
        # LLVM reads every float as the bits of a double, which has to be exact in its own type.
        exact = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
        text = "0x" + struct.pack(">d", exact).hex()
    return Value(text if lanes == 1 else f"splat ({element} {text})", element, lanes)


def lane_numbers(element: str, lanes: int) -> Value:
    return Value(f"<{', '.join(f'{element} {i}' for i in range(lanes))}>", element, lanes)


class Counted:
    """A loop being written. Its body sets `carried` to the values for the next round."""

    def __init__(self, index: Value, carried: list[Value]) -> None:
        self.index, self.carried = index, carried


class Function:
    """One function. Where a method takes an operand after the first, a Python number will do."""

    def __init__(self, name: str, result: str, parameters: Sequence[str], target: Target) -> None:
        self.target = target
        self.arguments = [Value(f"%a{i}", element) for i, element in enumerate(parameters)]
        self.lines = [
            f"define {result} @{name}({', '.join(map(str, self.arguments))}) #0 {{",
            "b0:",
        ]
        self.declarations: dict[str, None] = {}
        self.block, self.count = "b0", 0

    def name(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def write(self, line: str) -> None:
        self.lines.append(line)

    def assign(self, text: str, element: str, lanes: int = 1) -> Value:
        name = self.name()
        self.lines.append(f"{name} = {text}")
        return Value(name, element, lanes)

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    @staticmethod
    def like(model: Value, operand: Operand) -> Value:
        return (
            operand if isinstance(operand, Value) else literal(operand, model.element, model.lanes)
        )

    def binary(self, opcode: str, x: Value, y: Operand) -> Value:
        return self.assign(f"{opcode} {x}, {self.like(x, y).text}", x.element, x.lanes)

    def add(self, x: Value, y: Operand) -> Value:
        return self.binary("fadd" if x.is_float else "add", x, y)

    def sub(self, x: Value, y: Operand) -> Value:
        return self.binary("fsub" if x.is_float else "sub", x, y)

    def mul(self, x: Value, y: Operand) -> Value:
        return self.binary("fmul" if x.is_float else "mul", x, y)

    def negate(self, x: Value) -> Value:
        return self.assign(f"fneg {x}", *x[1:]) if x.is_float else self.sub(self.like(x, 0), x)

    def fma(self, x: Value, y: Operand, z: Operand) -> Value:
        return self.intrinsic("fmuladd", x, y, z) if x.is_float else self.add(self.mul(x, y), z)

    def compare(self, predicate: str, x: Value, y: Operand) -> Value:
        opcode = "fcmp" if x.is_float else "icmp"
        return self.assign(f"{opcode} {predicate} {x}, {self.like(x, y).text}", "i1", x.lanes)

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        model = x if isinstance(x, Value) else y
        assert isinstance(model, Value), "one choice has to give the type"
        text = f"select {condition}, {self.like(model, x)}, {self.like(model, y)}"
        return self.assign(text, model.element, model.lanes)

    def convert(self, opcode: str, x: Value, element: str) -> Value:
        if element == x.element:
            return x
        return self.assign(f"{opcode} {x} to {vector_type(element, x.lanes)}", element, x.lanes)

    def reinterpret(self, x: Value, element: str, lanes: int) -> Value:
        """The same bits as another number of lanes."""
        return self.assign(f"bitcast {x} to {vector_type(element, lanes)}", element, lanes)

    def call(self, name: str, element: str, lanes: int, *arguments: Value) -> Value:
        result = vector_type(element, lanes)
        self.declarations[f"declare {result} @{name}({', '.join(a.type for a in arguments)})"] = (
            None
        )
        return self.assign(
            f"call {result} @{name}({', '.join(map(str, arguments))})", element, lanes
        )

    def intrinsic(self, name: str, x: Value, *others: Operand) -> Value:
        arguments = [x, *(self.like(x, other) for other in others)]
        return self.call(
            f"llvm.{name}.{suffix(x.element, x.lanes)}", x.element, x.lanes, *arguments
        )

    def lane(self, x: Value, index: Value | int) -> Value:
        position = index if isinstance(index, Value) else literal(index, "i32")
        return x if x.lanes == 1 else self.assign(f"extractelement {x}, {position}", x.element)

    def with_lane(self, x: Value, index: Value, item: Value) -> Value:
        return item if x.lanes == 1 else self.assign(f"insertelement {x}, {item}, {index}", *x[1:])

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        result = Value("poison", scalars[0].element, len(scalars))
        for i, scalar in enumerate(scalars):
            result = self.assign(f"insertelement {result}, {scalar}, i32 {i}", *result[1:])
        return result

    def shuffle(self, x: Value, order: Sequence[int], then: Value | None = None) -> Value:
        """The lanes of `x` in an order. Those of `then` are numbered after them."""
        if len(order) == 1:
            return self.lane(x, order[0])
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"
        second = then or Value("poison", x.element, x.lanes)
        return self.assign(f"shufflevector {x}, {second}, {mask}", x.element, len(order))

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if not x.text.startswith("%"):
            return Value(f"splat ({x})", x.element, lanes)
        empty = Value("poison", x.element, lanes)
        first = self.assign(f"insertelement {empty}, {x}, i32 0", x.element, lanes)
        return self.shuffle(first, [0] * lanes)

    def offset(self, pointer: Value, element: str, count: Value | int) -> Value:
        count = count if isinstance(count, Value) else literal(count, "i64")
        if count.text == "0":
            return pointer
        return self.assign(f"getelementptr {element}, {pointer}, {count}", "ptr")

    def load(self, pointer: Value, element: str, lanes: int = 1) -> Value:
        return self.assign(
            f"load {vector_type(element, lanes)}, {pointer}, align 1", element, lanes
        )

    def item(self, array: Value, element: str, index: Value | int) -> Value:
        return self.load(self.offset(array, element, index), element)

    def store(self, value: Value, pointer: Value, streaming_alignment: int = 0) -> None:
        """A streaming store goes around the caches, and needs an aligned address."""
        how = f"{min(streaming_alignment, 64)}, !nontemporal !0" if streaming_alignment else "1"
        self.write(f"store {value}, {pointer}, align {how}")

    def prefetch(self, pointer: Value) -> None:
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.write(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 3, i32 1)")

    def in_any_lane(self, condition: Value) -> Value:
        name = f"llvm.vector.reduce.or.{suffix('i1', condition.lanes)}"
        return condition if condition.lanes == 1 else self.call(name, "i1", 1, condition)

    def return_if(self, condition: Value, status: int) -> None:
        """Leaves the function if the condition holds in any lane."""
        condition = self.in_any_lane(condition)
        failed, passed = self.name("b"), self.name("b")
        self.write(f"br {condition}, label %{failed}, label %{passed}")
        self.start(failed)
        self.write(f"ret i32 {status}")
        self.start(passed)

    def unless(self, condition: Value, usual: Value, rare: Callable[[], Value]) -> Value:
        """`usual`, or the result of `rare` in the lanes where the condition holds."""
        return self.unless_all(condition, [usual], lambda: [rare()])[0]

    def unless_all(
        self, condition: Value, usual: Sequence[Value], rare: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Like `unless`, for several values that are computed together."""
        taken, joined, before = self.name("b"), self.name("b"), self.block
        self.write(f"br {self.in_any_lane(condition)}, label %{taken}, label %{joined}")
        self.start(taken)
        mixed = [self.select(condition, x, y) for x, y in zip(rare(), usual, strict=True)]
        after = self.block
        self.write(f"br label %{joined}")
        self.start(joined)
        return [
            self.assign(f"phi {x.type} [{x.text}, %{before}], [{y.text}, %{after}]", *x[1:])
            for x, y in zip(usual, mixed, strict=True)
        ]

    def libm(self, name: str, *operands: Value) -> Value:
        """Calls a C function on each lane."""
        element, lanes = operands[0][1:]
        name += "f" * (element == "float")
        columns = ([self.lane(x, i) for x in operands] for i in range(lanes))
        return self.vector([self.call(name, element, 1, *column) for column in columns])

    @contextlib.contextmanager
    def loop(
        self, begin: Value, end: Value, step: Value | int = 1, carried: Sequence[Value] = ()
    ) -> Iterator[Counted]:
        """A loop that runs at least once. Afterwards, `carried` holds the last round's values."""
        before, head, initial = self.block, self.name("b"), [begin, *carried]
        self.write(f"br label %{head}")
        self.start(head)
        position = len(self.lines)
        current = [self.assign("", value.element, value.lanes) for value in initial]
        counted = Counted(current[0], current[1:])
        yield counted
        following = [self.binary("add nsw", current[0], step), *counted.carried]
        for i, (phi, first, then) in enumerate(zip(current, initial, following, strict=True)):
            self.lines[position + i] += (
                f"phi {phi.type} [{first.text}, %{before}], [{then.text}, %{self.block}]"
            )
        after = self.name("b")
        self.write(f"br {self.compare('slt', following[0], end)}, label %{head}, label %{after}")
        self.start(after)


def suffix(element: str, lanes: int) -> str:
    return f"{f'v{lanes}' if lanes > 1 else ''}{_SUFFIXES.get(element, element)}"


def module_text(functions: Sequence[Function], target: Target) -> str:
    bits = 8 * target.vector_bytes
    declarations = {line: None for function in functions for line in function.declarations}
    width = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    bodies = ["\n".join([*function.lines, "}"]) for function in functions]
    return "\n".join(
        [*bodies, *declarations, f"attributes #0 = {{ nounwind {width} }}", "!0 = !{i32 1}"]
    )
