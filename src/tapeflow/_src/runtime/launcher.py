"""What a process must know from its start if a launcher started it. Needs no MPI library."""

import contextlib
import os
import sys
import zlib
from types import TracebackType
from typing import NamedTuple

_OWNER = "TAPEFLOW_RANK_PROCESS"
_SLURM_SIZE = "SLURM_STEP_NUM_TASKS"
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# Set by mpiexec and not by srun. An mpiexec in an allocation inherits Slurm's variables too.
_MPIEXEC = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_SIZE")
_PORT = "PMI_PORT"  # With it, Hydra does not tell the number of ranks.
# Signs that srun lets its tasks join an MPI job. Without one, starting MPI may abort the task.
_SLURM_CHANNELS = (*_SIZES, _PORT, "PMIX_RANK", "PMI_FD", "PMI_CONTROL_PORT", "I_MPI_PMI_LIBRARY")


class Launch(NamedTuple):
    """How this process was started, as one of several."""

    size: int | None  # None if only MPI can tell.
    # Slurm's tasks may be independent runs, as in a sweep. Those of mpiexec are always one job.
    is_job: bool


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _has_any(names: tuple[str, ...]) -> bool:
    return any(name in os.environ for name in names)


def _is_launched_itself() -> bool:
    """A rank's own children inherit the launcher's variables, but are not ranks."""
    names = (*_SIZES, *_MPIEXEC, _SLURM_SIZE, "SLURM_STEP_ID")
    launch = zlib.crc32(repr([os.environ.get(name) for name in names]).encode(errors="replace"))
    owner, _, owners_launch = os.environ.get(_OWNER, "").partition(":")
    if owners_launch == str(launch):
        return owner == str(os.getpid())
    os.environ[_OWNER] = f"{os.getpid()}:{launch}"  # A rank may launch a job of its own.
    return True


def _launch() -> Launch | None:
    by_srun = _SLURM_SIZE in os.environ and not _has_any(_MPIEXEC)
    size = _number(*_SIZES, _SLURM_SIZE) if by_srun else _number(*_SIZES)
    is_several = _PORT in os.environ if size is None else size > 1
    return Launch(size, not by_srun) if is_several and _is_launched_itself() else None


_at_start, _process = _launch(), os.getpid()
_in_job = _at_start is not None and _at_start.is_job


def launch() -> Launch | None:
    """How this process was started, or None if it is alone."""
    return _at_start if os.getpid() == _process else None


def srun_offers_mpi() -> bool:
    """Whether Slurm's tasks have a way to find each other, or the program has started MPI."""
    return _has_any(_SLURM_CHANNELS) or "mpi4py.MPI" in sys.modules


def set_in_job(in_job: bool) -> None:
    """Records whether other ranks may wait for this one, once MPI has told."""
    global _in_job
    _in_job = in_job


def _end_job() -> None:
    """Ends every rank, since the others would wait for this one for ever."""
    import signal  # Its enumerations would slow every `import tapeflow`.

    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # Launchers end the job when a rank dies of a signal, but not all do when one exits.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def end_job_on_uncaught_errors() -> None:
    """On a rank of a job, makes an exception that nothing catches end the other ranks too."""
    report = sys.excepthook

    def report_and_end(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        report(kind, error, traceback)
        if _in_job and launch():
            _end_job()

    if launch():
        sys.excepthook = report_and_end
