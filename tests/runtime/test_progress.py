"""What a long compilation says, and how it leaves the garbage collector."""

import gc
import io
import sys
import threading

import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import program
from tapeflow._src.runtime import progress


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal = is_terminal

    def isatty(self):
        return self.is_terminal


def timers():
    return [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]


def chain(x):
    for _ in range(40):
        x = -x
    return x


@pytest.mark.parametrize(("is_terminal", "slow"), [(True, True), (True, False), (False, True)])
def test_only_a_slow_compilation_at_a_terminal_speaks(monkeypatch, is_terminal, slow):
    x, screen, optimize = tf.ones([3]), Screen(is_terminal), program.optimize

    def outlasting_the_timer(graph):
        for timer in timers() if slow else []:
            timer.join()
        return optimize(graph)

    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "SECONDS", 0 if slow else 3600)
    monkeypatch.setattr(program, "optimize", outlasting_the_timer)
    tf.function(chain)(x)
    for timer in timers():
        timer.join()
    lines = screen.getvalue().splitlines()
    assert len(lines) == (1 if is_terminal and slow else 0)
    assert all("compiling 40 nodes" in x and __file__ in x for x in lines)


def test_the_collector_gets_its_threshold_back():
    before, inside = gc.get_threshold(), []

    def failing(x):
        tf.function(chain)(x)
        inside.append(gc.get_threshold())
        raise ValueError("no")

    with pytest.raises(ValueError, match="no"):
        tf.function(failing)(tf.ones([3]))
    assert inside[0] > before == gc.get_threshold()
    try:
        tf.function(lambda: gc.set_threshold(1234))()
        assert gc.get_threshold()[0] == 1234
    finally:
        gc.set_threshold(*before)
