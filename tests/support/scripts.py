"""Running a piece of a test in a process of its own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import multiprocessing, os, resource, signal, sys, threading, time
import numpy as np
import tapeflow as tf
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def run_script(folder, text, **environment):
    """Runs it from a file, since converting control flow needs the source."""
    path = folder / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(text))
    return subprocess.run(
        [sys.executable, "-W", "ignore", path],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )


def check_script(folder, text, **environment):
    job = run_script(folder, text, **environment)
    assert (job.returncode, job.stderr) == (0, ""), f"status {job.returncode}: {job.stderr}"
