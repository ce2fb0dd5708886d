"""The sizes of a symbolic program as one table, which is most of what an instance of it costs.

Its commonest instructions read their numbers from the table, so all instances can share them.
"""

from collections.abc import Sequence

from tapeflow._src._native import prepare_instruction
from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.templates.patterns import Later, packed


def with_size_table(instructions: Sequence[Instruction]) -> tuple[list[Later], Later]:
    """The instructions, each parsed once unless it still has sizes, and the table."""
    table: list[int] = []
    shared = [Later(prepare_instruction, *_from_table(one, table)) for one in instructions]
    return shared, Later(packed, *table)


def _from_table(instruction: Instruction, table: list[int]) -> Instruction:
    start = len(table)
    match instruction:
        case "allocate", slot, size:
            table.append(size)
            return "sized allocate", slot, start
        case "kernel", address, owner, places, parameters, extent, grain, parallel, messages:
            table += [extent, grain, parallel, *(offset for _, offset in places), *parameters]
            return "sized kernel", address, owner, [slot for slot, _ in places], start, messages
        case name, addresses, owners, places, axes, machine if "gemm" in name:
            return name, addresses, owners, places, Later(packed, *axes), machine
    return instruction
