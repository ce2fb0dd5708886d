"""Assertions and barriers as native instructions."""

from tapeflow._src.backends.cpu.instructions import HostCall, Instruction, Site


def check_instruction(site: Site) -> Instruction:
    types = [x.type for x in site.node.inputs]
    return "check", site.inputs, types, types[0].size, site.results[0], HostCall.of(site.node)


def barrier_instruction(site: Site) -> Instruction:
    return "share", site.results[0], *site.inputs[0]
