"""The simplification rules of each primitive, in the order in which they are tried."""

from collections.abc import Callable
from typing import Concatenate

from tapeflow._src.compiler.passes import factors, lookups, rules
from tapeflow._src.ir.graph import Params, Rules
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, mul, mul_no_nan, neg, sub
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.cumulative import cumsum
from tapeflow._src.primitives.elementwise import Cast, Elementwise, add, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import Extremum, reduce_prod, reduce_sum
from tapeflow._src.primitives.statistics import norm
from tapeflow._src.primitives.transcendental import power
from tapeflow._src.primitives.windows import overlap_add, windows

# Takes the primitive, parameters and operands of a call. Returns an equal value, which ends the
# search, or None.
Rule = Callable[Concatenate[Primitive[Params], Params, ...], Tensor | None]


def _row(primitive: Primitive[Params], *tried: Rule[Params]) -> tuple[Rules, tuple[Rule, ...]]:
    """Lets the type checker hold each rule to the parameters of its primitive."""
    return primitive, tried


_ELEMENTWISE: tuple[Rule, ...] = (rules.fold_scalars, rules.compute_before_broadcasting)
# A rule for an elementwise primitive only fires if one of these made an operand, or if the
# primitive is itself among them. Most calls are spared the rules by this, so keep it complete.
ELEMENTWISE_TRIGGERS = frozenset([constant, layout.broadcast, layout.pad, scatter, neg, mul_no_nan])

RULES: dict[Rules, tuple[Rule, ...]] = dict(
    [
        _row(
            add,
            rules.drop_neutral_operands,
            rules.sum_of_adjacent_pads,
            rules.add_scattered_rows_in_place,
            rules.add_padded_rows_in_place,
            *_ELEMENTWISE,
        ),
        _row(sub, *_ELEMENTWISE, rules.drop_neutral_operands),
        _row(mul, rules.drop_neutral_operands, *_ELEMENTWISE),
        _row(mul_no_nan, rules.drop_neutral_operands, rules.mul_by_a_known_factor, *_ELEMENTWISE),
        _row(div, rules.drop_neutral_operands, *_ELEMENTWISE),
        _row(neg, rules.double_negation, *_ELEMENTWISE),
        _row(power, rules.small_power, *_ELEMENTWISE),
        _row(select, *_ELEMENTWISE, rules.known_condition),
        _row(layout.reshape, rules.layout_of_a_uniform_value, rules.repeated_reshape_or_broadcast),
        _row(
            layout.broadcast,
            rules.repeated_reshape_or_broadcast,
            rules.broadcast_that_repeats_nothing,
        ),
        _row(layout.permute, rules.layout_of_a_uniform_value, rules.repeated_or_trivial_permute),
        _row(
            layout.slice,
            rules.layout_of_a_uniform_value,
            rules.slice_of_one_part,
            rules.element_of_a_shape,
            rules.slice_that_undoes_a_pad,
        ),
        _row(layout.concat, rules.concat_of_concats),
        _row(cumsum, rules.running_count),
        _row(gather, rules.gather_at_known_places),
        _row(windows, rules.layout_of_a_uniform_value, rules.windows_of_one_element),
        _row(overlap_add, rules.overlap_of_one_element),
        _row(
            reduce_sum,
            rules.reduction_of_one_element,
            rules.sum_of_zeros,
            rules.sum_of_one_hot_rows,
            lookups.sum_of_sparse_tables,
        ),
        _row(norm, lookups.norms_of_sparse_tables),
        _row(reduce_prod, rules.reduction_of_one_element),
        _row(
            contract, factors.contraction_of_plain_operands, lookups.weighted_sum_of_sparse_tables
        ),
    ]
)

# For a primitive that has no row above, by its exact class: a subclass may mean something else.
CLASS_RULES: dict[type[Rules], tuple[Rule, ...]] = {
    Elementwise: _ELEMENTWISE,
    Cast: _ELEMENTWISE,
    Extremum: (rules.reduction_of_one_element,),
}
