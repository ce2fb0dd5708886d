"""Every primitive that can be exported, with the rule that writes it."""

from tapeflow._src.backends.onnx import (
    contractions,
    control,
    elementwise,
    eliminations,
    functions,
    layout,
    reductions,
)
from tapeflow._src.backends.onnx.builder import Builder, Rule
from tapeflow._src.backends.onnx.elementwise import formula, operator
from tapeflow._src.backends.onnx.lowering import is_empty
from tapeflow._src.backends.onnx.refusals import refusal
from tapeflow._src.control_flow.branch import branch
from tapeflow._src.control_flow.lists import get_item, list_length, put_item
from tapeflow._src.control_flow.loop import loop
from tapeflow._src.control_flow.stacks import convert_list
from tapeflow._src.ir.graph import Node, Rules
from tapeflow._src.ir.types import Contents, TensorType, holds, is_list
from tapeflow._src.primitives import arithmetic, lists, special, transcendental
from tapeflow._src.primitives.constants import constant, iota, size_constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.cumulative import cumprod, cumsum, cumulative_logsumexp
from tapeflow._src.primitives.effects import barrier, check
from tapeflow._src.primitives.elementwise import add, bitcast, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import broadcast, concat, pad, permute, reshape
from tapeflow._src.primitives.layout import slice as slice_
from tapeflow._src.primitives.numerics import alarm
from tapeflow._src.primitives.reductions import reduce_max, reduce_min, reduce_prod, reduce_sum
from tapeflow._src.primitives.solvers import determinant, log_determinant, solve, triangular_solve
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.primitives.windows import overlap_add, windows

RULES: dict[Rules, Rule] = {
    add: operator("Add"),
    select: formula(Builder.where),
    cast: elementwise.write_cast,
    bitcast: elementwise.write_bitcast,
    check: elementwise.write_check,
    alarm: elementwise.write_alarm,
    arithmetic.sub: formula(elementwise.subtract),
    arithmetic.mul: operator("Mul"),
    arithmetic.div: operator("Div"),
    arithmetic.neg: operator("Neg"),
    arithmetic.absolute: operator("Abs"),
    arithmetic.maximum: operator("Max"),
    arithmetic.minimum: operator("Min"),
    arithmetic.floor: operator("Floor"),
    arithmetic.ceil: operator("Ceil"),
    arithmetic.round_even: operator("Round"),
    arithmetic.equal: operator("Equal"),
    arithmetic.less: operator("Less"),
    arithmetic.less_equal: operator("LessOrEqual"),
    arithmetic.bitwise_and: operator("BitwiseAnd", for_bools="And"),
    arithmetic.bitwise_or: operator("BitwiseOr", for_bools="Or"),
    arithmetic.bitwise_xor: operator("BitwiseXor", for_bools="Xor"),
    arithmetic.invert: operator("BitwiseNot", for_bools="Not"),
    arithmetic.not_equal: formula(elementwise.not_equal),
    arithmetic.mul_no_nan: formula(elementwise.mul_no_nan),
    arithmetic.relu: formula(elementwise.relu),
    arithmetic.quotient: formula(elementwise.quotient),
    arithmetic.remainder: formula(elementwise.remainder),
    arithmetic.shift_left: formula(elementwise.shift_left),
    arithmetic.shift_right: formula(elementwise.shift_right),
    arithmetic.trunc: formula(functions.trunc),
    transcendental.sqrt: operator("Sqrt"),
    transcendental.exp: operator("Exp"),
    transcendental.log: operator("Log"),
    transcendental.tanh: operator("Tanh"),
    transcendental.sin: operator("Sin"),
    transcendental.cos: operator("Cos"),
    transcendental.power: formula(elementwise.power),
    transcendental.rsqrt: formula(functions.rsqrt),
    transcendental.expm1: formula(functions.expm1),
    transcendental.log1p: formula(functions.log1p),
    transcendental.sigmoid: formula(functions.sigmoid),
    transcendental.erf: formula(functions.erf),
    special.erfc: formula(functions.erfc),
    special.tan: formula(functions.tan),
    special.sinh: formula(functions.sinh),
    special.cosh: formula(functions.cosh),
    special.asin: formula(functions.asin),
    special.acos: formula(functions.acos),
    special.atan: formula(functions.atan),
    special.asinh: formula(functions.asinh),
    special.acosh: formula(functions.acosh),
    special.atanh: formula(functions.atanh),
    special.atan2: formula(functions.atan2),
    special.hypot: formula(functions.hypot),
    constant: layout.write_constant,
    size_constant: layout.write_size,
    iota: layout.write_iota,
    barrier: layout.write_first,
    reshape: layout.write_reshape,
    broadcast: layout.write_broadcast,
    permute: layout.write_permute,
    concat: layout.write_concat,
    slice_: layout.write_slice,
    pad: layout.write_pad,
    gather: layout.write_gather,
    scatter: layout.write_scatter,
    reduce_sum: contractions.write_sum,
    reduce_max: contractions.write_max,
    reduce_min: reductions.write_extremum,
    reduce_prod: reductions.write_product,
    cumsum: reductions.write_cumsum,
    cumprod: reductions.write_scan,
    cumulative_logsumexp: reductions.write_scan,
    argsort: reductions.write_argsort,
    solve: eliminations.write_solve,
    triangular_solve: eliminations.write_triangular_solve,
    determinant: eliminations.write_determinant,
    log_determinant: eliminations.write_log_determinant,
    contract: contractions.write_contract,
    windows: contractions.write_windows,
    overlap_add: contractions.write_overlap_add,
    branch: control.write_branch,
    loop: control.write_loop,
    lists.empty_list: control.write_empty_list,
    lists.add_lists: control.write_add_lists,
    lists.repeat_items: control.write_repeat_items,
    lists.sum_items: control.write_sum_items,
    list_length: control.write_length,
    convert_list: control.write_conversion,
    get_item: control.write_get_item,
    put_item: control.write_put_item,
}


def obstacle(value_type: TensorType) -> str | None:
    """Why a file cannot hold a value of this type, if it cannot."""
    if value_type.dtype.kind not in "biuf":
        return f"ONNX does not compute with {value_type.dtype.name}"
    if holds(value_type, Contents.MIXED) or (is_list(value_type) and is_list(value_type.item)):
        return "it keeps a list whose items differ in shape, or are lists"
    return None


def rule_for(node: Node) -> Rule:
    for x in (*node.inputs, *node.outputs):
        if reason := obstacle(x.type):
            raise refusal(node, reason)
    if is_empty(node):
        return layout.write_empty
    if node.primitive not in RULES:
        raise refusal(node, f"ONNX has no operator for `{node.primitive.name}`")
    return RULES[node.primitive]
