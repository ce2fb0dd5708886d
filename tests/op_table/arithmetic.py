import numpy as np

from op_table import Op, Sample, integers, positive, real

PAIRS = [Sample(real(2, 3), real(3)), Sample(real(2, 1), 1.5), Sample(integers(3), integers(3))]
MISMATCHED = [(Sample(real(2), real(3)), "InvalidArgumentError")]

OPS = [
    Op("add", np.add, PAIRS, MISMATCHED),
    Op("subtract", np.subtract, PAIRS, MISMATCHED),
    Op("multiply", np.multiply, PAIRS, MISMATCHED),
    Op("divide", np.divide, [Sample(real(2, 3), positive(3))], MISMATCHED),
    Op("pow", np.power, [Sample(positive(2, 3), real(3))], MISMATCHED),
    Op("tanh", np.tanh, [Sample(real(2, 3))]),
    Op(
        "matmul",
        np.matmul,
        [Sample(real(2, 3), real(3, 4)), Sample(real(2, 1, 2, 3), real(3, 3, 2))],
    ),
    Op("reduce_prod", np.prod, [Sample(real(2, 3), axis=1), Sample(real(2, 3))]),
    Op("reduce_max", np.max, [Sample(real(2, 3), axis=0)]),
    Op("concat", np.concatenate, [Sample([real(2, 3), real(1, 3)], 0)]),
    Op("gather", np.take, [Sample(real(2, 5), integers(3), axis=1)]),
]
