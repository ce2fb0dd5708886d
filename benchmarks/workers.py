"""Running one contender of a benchmark in a process of its own, in its own environment."""

import os
import subprocess
import sys
import tempfile

import numpy as np


class WorkerError(Exception):
    """The contender is not installed, or its process failed."""


def launch(case, contender, peers, environment):
    """Runs this script again with `--measure CASE CONTENDER PATH`, and returns what it saved.

    `environment` names a folder in `peers`, or is empty for this Python.
    """
    python = os.path.join(peers, environment, "bin/python") if environment else sys.executable
    if not os.path.exists(python):
        raise WorkerError(f"{contender} is not installed: run curvature_peers.sh")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "result.npz")
        command = [python, *sys.argv, "--measure", case, contender, path]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            reason = (done.stderr.strip().splitlines() or ["killed"])[-1]
            raise WorkerError(f"{contender} failed: {reason}")
        with np.load(path) as result:
            return dict(result)
