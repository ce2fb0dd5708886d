"""Every primitive that XLA runs, with the rule that writes it. The others run on the host."""

from collections.abc import Callable, Iterable, Mapping

from tapeflow._src.backends.xla import contractions, control, elementwise, layout, reductions
from tapeflow._src.backends.xla.builder import Rule, Write
from tapeflow._src.backends.xla.linalg import Factorizations
from tapeflow._src.backends.xla.routines import Cusolver, Lapack, Routines
from tapeflow._src.control_flow.branch import branch
from tapeflow._src.control_flow.loop import loop
from tapeflow._src.ir.graph import Node, Params, Rules
from tapeflow._src.primitives import arithmetic, factors, gamma, solvers, spectra
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.cumulative import cumprod, cumsum, cumulative_logsumexp
from tapeflow._src.primitives.effects import barrier, check
from tapeflow._src.primitives.elementwise import bitcast, cast
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import broadcast, concat, pad, permute, reshape
from tapeflow._src.primitives.layout import slice as slice_
from tapeflow._src.primitives.numerics import alarm
from tapeflow._src.primitives.reductions import reduce_max, reduce_min, reduce_prod, reduce_sum
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.primitives.special import hypot
from tapeflow._src.primitives.transcendental import power
from tapeflow._src.primitives.windows import overlap_add, windows


def _rows(
    primitives: Iterable[Rules[Params]],
    write: Write[Params],
    when: Callable[[Node], bool] = lambda node: True,
) -> dict[Rules, Rule]:
    """Lets the type checker hold a rule to the parameters of its primitives."""
    return dict.fromkeys(primitives, Rule(write, when))


RULES: dict[Rules, Rule] = {
    **_rows(elementwise.PLAIN_OPS, elementwise.write_plain),
    **_rows(elementwise.DIRECTIONS, elementwise.write_comparison),
    **_rows([arithmetic.mul_no_nan], elementwise.write_mul_no_nan),
    **_rows([arithmetic.relu], elementwise.write_relu),
    **_rows([gamma.digamma], elementwise.write_digamma),
    **_rows([arithmetic.absolute], elementwise.write_absolute),
    **_rows([arithmetic.trunc], elementwise.write_trunc),
    **_rows([arithmetic.conjugate], elementwise.write_conjugate),
    **_rows([arithmetic.quotient, arithmetic.remainder], elementwise.write_division),
    **_rows([arithmetic.shift_left, arithmetic.shift_right], elementwise.write_shift),
    **_rows([hypot], elementwise.write_hypot),
    **_rows([power], elementwise.write_power),
    **_rows([cast], elementwise.write_cast),
    **_rows([bitcast], elementwise.write_bitcast, when=elementwise.has_plain_bits),
    **_rows([check], elementwise.write_check),
    **_rows([alarm], elementwise.write_check),
    **_rows([constant], layout.write_constant),
    **_rows([iota], layout.write_iota),
    **_rows([barrier], layout.write_barrier),
    **_rows([reshape], layout.write_reshape),
    **_rows([broadcast], layout.write_broadcast),
    **_rows([permute], layout.write_permute),
    **_rows([concat], layout.write_concat),
    **_rows([slice_], layout.write_slice),
    **_rows([pad], layout.write_pad),
    **_rows([gather], layout.write_gather),
    **_rows([scatter], layout.write_scatter),
    **_rows([reduce_sum, reduce_prod, reduce_max, reduce_min], reductions.write_reduction),
    **_rows([cumsum, cumprod, cumulative_logsumexp], reductions.write_cumulative),
    **_rows([argsort], reductions.write_argsort),
    **_rows(reductions.FFT_TYPES, reductions.write_fourier),
    **_rows([contract], contractions.write_contract),
    **_rows([windows], contractions.write_windows),
    **_rows([overlap_add], contractions.write_overlap_add),
    **_rows([branch], control.write_branch),
    **_rows([loop], control.write_loop),
}


def _factorizations(routines: Routines) -> dict[Rules, Rule]:
    rules = Factorizations(routines)
    return {
        **_rows([factors.cholesky], rules.write_cholesky),
        **_rows([factors.cholesky_tangent], rules.write_cholesky_tangent),
        **_rows([factors.cholesky_cotangent], rules.write_cholesky_cotangent),
        **_rows([factors.lu], rules.write_lu),
        **_rows([factors.qr], rules.write_qr),
        **_rows([solvers.solve], rules.write_solve),
        **_rows([solvers.triangular_solve], rules.write_triangular_solve),
        **_rows([solvers.determinant], rules.write_determinant),
        **_rows([solvers.log_determinant], rules.write_log_determinant),
        **_rows([spectra.eigh], rules.write_eigh),
        **_rows([spectra.svd], rules.write_svd),
    }


_BY_LIBRARY: dict[str | None, Mapping[Rules, Rule]] = {
    None: RULES,
    "lapack": RULES | _factorizations(Lapack()),
    "cusolver": RULES | _factorizations(Cusolver()),
}


def rules_for(library: str | None) -> Mapping[Rules, Rule]:
    """The rules of a device that has this library of factorizations, or none."""
    return _BY_LIBRARY[library]
