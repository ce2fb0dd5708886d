"""What a process must know from its start if `mpiexec` launched it. Needs no MPI library."""

import contextlib
import os
import signal
import sys
from types import TracebackType

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_OWNER = "TAPEFLOW_RANK_PROCESS"


def launched_ranks() -> int:
    """How many ranks the launcher started, or 1 if this process is not one of them."""
    sizes = [os.environ.get(name, "") for name in _SIZE_VARIABLES]
    size = next((int(size) for size in sizes if size.isdigit()), 1)
    # A rank's own children inherit the launcher's variables, but are not ranks.
    me = str(os.getpid())
    return size if size > 1 and os.environ.setdefault(_OWNER, me) == me else 1


def _end_job() -> None:
    """Ends every rank, since the others would wait for this one for ever."""
    if launched_ranks() == 1:
        return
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
        _end_job()

    if launched_ranks() > 1:
        sys.excepthook = report_and_end
