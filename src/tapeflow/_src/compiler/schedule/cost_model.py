"""What planning assumes about a processor."""

from typing import NamedTuple


class CostModel(NamedTuple):
    """Sizes are in bytes. Work is counted in simple vector instructions, such as a multiply-add.

    Linux reports `core_cache` and `shared_cache`. The rest are estimates, the same on every
    processor. They only choose between plans that are all correct, but a plan fixes the order of
    a sum, so changing one may change the last bits of results.
    """

    # Memory.
    line_bytes: int = 64  # The cache line of x86 and of most ARM cores.
    first_cache: int = 32 << 10  # The smallest first-level data cache among common cores.
    core_cache: int = 512 << 10  # The largest cache that a core has to itself.
    shared_cache: int = 16 << 20  # The last level, which all cores share.
    long_stride: int = 256  # Loads this far apart use few cache sets, and defeat prefetching.
    spilled_bytes: int = 8  # Bytes that come back from beyond `core_cache` in one unit of work.

    # Calls and threads.
    launch_work: int = 200  # Of calling a kernel.
    wait_work: int = 3000  # Lost when threads meet at the end of a step.
    parallel_work: int = 24_000  # Less than this does not repay waking another thread.
    task_work: int = 12_000  # The least in one task, so that `parallel_work` makes two.
    tiling_work: int = 40_000  # A chain with less does not repay running it in tiles.
    long_work: int = 20_000  # A few microseconds. Shorter programs keep the GIL.

    # Loop nests.
    scalar_access: float = 1.5  # For each lane of a load or store that is not contiguous.
    loop_entry: float = 4.0  # Of starting the innermost loop once.

    # One step of a matmul's tile along the summed axis.
    gemm_load: float = 1.2  # Of a load, where loads limit the step and multiply-adds do not.
    gemm_latency: int = 8  # The least for a step: two multiply-add units, four cycles deep.
    gemm_fetch: float = 0.25  # Extra for each vector of B, which comes from `core_cache`.
    gemm_row: float = 0.25  # Extra for each broadcast of A, or instruction of the loop itself.
    gemm_task: int = 500  # Of setting up one task.
    gemm_part: int = 6  # A part of a long sum reads at least so many elements for each it writes.

    # Bringing one element of a matmul's operand to its tile, or of its result from it.
    a_in_place: float = 0.25  # Read where it lies, along a short stride.
    a_strided: float = 1.0  # Packed, or read along a long stride.
    b_in_place: float = 0.1  # Read where it lies, a vector at a time.
    b_packed: float = 0.75  # Copied into panels, a vector at a time.
    b_transposed: float = 1.25  # Copied into panels from another order.
    b_widened: float = 0.25  # Extra, if packing also converts it from 16 bits.
    c_copied: float = 0.5  # Written from a scratch block, a vector at a time.
    c_scattered: float = 4.0  # Written from a scratch block, one at a time.
