import re
import runpy
import sys
from pathlib import Path


def test_the_demo_learns_and_draws(tmp_path, monkeypatch, capsys):
    figure = tmp_path / "demo.png"
    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "200", "--figure", str(figure)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"), run_name="__main__")
    assert float(re.search(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 90
    assert figure.read_bytes().startswith(b"\x89PNG")
