"""Assertions and barriers as native instructions."""

from tapeflow._src.backends.cpu.instructions import INSTRUCTIONS, HostCall, Instruction, Site
from tapeflow._src.primitives.effects import barrier, check
from tapeflow._src.primitives.numerics import check_finite, check_product


def _check(site: Site) -> Instruction:
    types = [x.type for x in site.node.inputs]
    return "check", site.inputs, types, types[0].size, site.results[0], HostCall(site.node)


INSTRUCTIONS.update(dict.fromkeys([check, check_finite, check_product], _check))
INSTRUCTIONS[barrier] = lambda site: ("share", site.results[0], *site.inputs[0])
