"""Connects the native core to the Python above it. Importing tapeflow does this once."""

import tapeflow._src._native as _native
from tapeflow._src.runtime import asynchronous, cgroups, launcher, threads
from tapeflow._src.wiring import einops_hook
from tapeflow._src.wiring.hooks import HOOKS
from tapeflow._src.wiring.methods import complete_native_types

_native.set_hooks(HOOKS)
complete_native_types()
threads.set_intra_op_parallelism_threads(0)
cgroups.apply_memory_limit()
asynchronous.guard_exit_and_fork()
launcher.end_job_on_uncaught_errors()
einops_hook.install()
