"""Real jobs under mpiexec."""

import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

import tapeflow as tf

CHECKS = pathlib.Path(__file__).parent / "on_ranks.py"
MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs the mpi extra"
)


def launch(ranks, *arguments):
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, sys.executable, *map(str, arguments)]
    # The launcher's own limit ends the ranks too, if a job hangs.
    environment = os.environ | {"MPIEXEC_TIMEOUT": "280"}
    job = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert "TIMED OUT" not in job.stdout + job.stderr
    return job


@pytest.mark.parametrize("ranks", [1, *(pytest.param(n, marks=needs_mpi) for n in (2, 3))])
def test_ranks_match_one_process(ranks):
    job = launch(ranks, CHECKS)
    assert job.returncode == 0, job.stderr
    assert sorted(job.stdout.splitlines()) == [f"rank {i} of {ranks} passed" for i in range(ranks)]


@needs_mpi
@pytest.mark.parametrize(
    ("joined", "mishap", "message"),
    [
        (True, "raise KeyError('lost the data')", "lost the data"),
        (False, "raise KeyError('lost the data')", "lost the data"),
        (True, "os.kill(os.getpid(), signal.SIGKILL)", "signal 9"),
        (True, "sys.exit(0)", "rank 1 is at the end of its program"),
    ],
)
def test_a_rank_that_stops_ends_the_job(joined, mishap, message):
    code = f"""
import os, signal, sys
import tapeflow as tf
{"tf.distribute.rank()" * joined}
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
    {mishap}
tf.distribute.all_reduce(1.0)
print("went " + "on")
"""
    job = launch(2, "-c", code)
    assert job.returncode != 0
    assert message in job.stdout + job.stderr and "went on" not in job.stdout


needs_hydra = pytest.mark.skipif(
    not (MPIEXEC and os.path.exists(f"{MPIEXEC}.hydra")), reason="needs MPICH's launcher"
)
COUNT = "import tapeflow as tf; print(int(tf.distribute.all_reduce(1)))"
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}


def run(code, *launcher, **variables):
    command = [*launcher, sys.executable, "-c", code]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "280"} | variables
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)


@needs_mpi
@needs_hydra
def test_ranks_are_found_through_a_port_and_inside_an_allocation():
    job = run(COUNT, MPIEXEC, "-pmi-port", "-n", "2", **SLURM)
    assert "".join(job.stdout.split()) == "22", job.stderr


@needs_mpi
@needs_hydra
def test_slurm_tasks_that_are_offered_mpi_join_at_first_use():
    code = """
import os, sys
del os.environ["MPI_LOCALNRANKS"]  # What is left is what srun --mpi=pmi2 sets.
import tapeflow.distribute
assert "mpi4py" not in sys.modules
"""
    job = run(code + COUNT, MPIEXEC, "-n", "2", SLURM_STEP_NUM_TASKS="2")
    assert "".join(job.stdout.split()) == "22", job.stderr


@needs_mpi
def test_a_slurm_task_may_launch_a_job_of_its_own():
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", COUNT]
    job = run(f"import subprocess, tapeflow; subprocess.run({command})", **SLURM)
    assert "".join(job.stdout.split()) == "22", job.stderr


@pytest.mark.parametrize("offer", [{}, {"PMI_SIZE": "4"}, {"PMIX_RANK": "0"}], ids=str)
def test_independent_slurm_tasks_run_and_fail_alone(offer):
    code = f"import sys; sys.modules['mpi4py'] = None; import tapeflow.curvature; {COUNT}; 1 / 0"
    task = run(code, **SLURM, **offer)
    assert task.stdout == "1\n" and "ZeroDivisionError" in task.stderr
    assert task.returncode == 1  # Not a signal, on which the launcher would end the others.
    assert ("runs alone" in task.stderr) == bool(offer)


def test_a_job_without_the_extra_says_what_to_install():
    code = "import sys; sys.modules['mpi4py'] = None; import tapeflow.distribute"
    environment = os.environ | {"PMI_SIZE": "2"}
    job = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert job.returncode != 0 and b"tapeflow[mpi]" in job.stderr


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.all_reduce(1.0, "median"), ValueError, "op must be"),
        (lambda d: d.all_reduce(1, "mean"), TypeError, "mean of int32"),
        (lambda d: d.all_reduce(True), TypeError, "cannot sum bool"),
        (lambda d: d.broadcast("text"), TypeError, "strings"),
        (lambda d: d.broadcast(1.0, root=1), ValueError, "root"),
        (lambda d: d.all_gather(1.0), ValueError, "scalar"),
        (lambda d: d.all_gather([1.0], sizes=[2]), ValueError, "do not fit"),
        (lambda d: d.shard((tf.ones(3), tf.ones(4))), ValueError, "first axes"),
        (lambda d: d.value_and_gradient(sum, [], tf.ones(3), "max"), ValueError, "reduction"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(tf.distribute)
