"""Every primitive that runs as a native instruction of its own."""

from collections.abc import Callable

from tapeflow._src.backends.cpu import control, linalg
from tapeflow._src.backends.cpu.cumulative import cumulative_instruction
from tapeflow._src.backends.cpu.effects import barrier_instruction, check_instruction
from tapeflow._src.backends.cpu.fourier import fourier_instruction
from tapeflow._src.backends.cpu.instructions import Instruction, Site
from tapeflow._src.backends.cpu.sorting import first_sorted, sort_instruction
from tapeflow._src.ir.graph import Rules
from tapeflow._src.primitives.cumulative import cumprod, cumsum, cumulative_logsumexp
from tapeflow._src.primitives.effects import barrier, check
from tapeflow._src.primitives.fourier import fft, ifft, irfft, rfft
from tapeflow._src.primitives.numerics import alarm, check_finite, check_product
from tapeflow._src.primitives.sorting import argsort

# A primitive that is in neither this table nor a kernel runs its NumPy reference.
INSTRUCTIONS: dict[Rules, Callable[[Site], Instruction]] = {
    cumsum: cumulative_instruction,
    cumprod: cumulative_instruction,
    argsort: sort_instruction,
    first_sorted: sort_instruction,
    **dict.fromkeys([fft, ifft, rfft, irfft], fourier_instruction),
    cumulative_logsumexp: cumulative_instruction,
    check: check_instruction,
    alarm: check_instruction,
    check_finite: check_instruction,
    check_product: check_instruction,
    barrier: barrier_instruction,
    **control.INSTRUCTIONS,
    **linalg.INSTRUCTIONS,
}
