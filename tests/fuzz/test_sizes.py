"""Every op of the table, and random programs, on new sizes between guard pages."""

import pytest
from support import op_table

from fuzz.run import fuzz

ENTRIES = len(op_table.load())
_PARTS = 4


@pytest.mark.parametrize("part", range(_PARTS))
def test_every_op_serves_new_sizes(part, capsys):
    first, stop = (ENTRIES * i // _PARTS for i in (part, part + 1))
    assert fuzz("op_sizes", first, stop - first, seconds=900) == 0
    assert f"in {stop - first} trials" in capsys.readouterr().out, "the time ran out first"


def test_random_programs_serve_new_sizes(capsys):
    assert fuzz("program_sizes", 0, 25, seconds=900) == 0
    assert "in 25 trials" in capsys.readouterr().out, "the time ran out first"
