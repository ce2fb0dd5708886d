"""Refusing bad values, which only show when a program runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapeflow.core.errors import InvalidArgumentError
from tapeflow.core.graph import Call
from tapeflow.core.primitive import Invariant
from tapeflow.core.tensor import Tensor, TensorType
from tapeflow.primitives.elementwise import INTEGERS, Elementwise


class Checked(Elementwise):
    """Returns integers unchanged, but raises InvalidArgumentError unless all of `valid` holds."""

    def __call__(self, x: Tensor, valid: Tensor, message: str) -> Tensor:
        return self.bind(x, valid, message=message)

    def infer(self, x: TensorType, valid: TensorType, *, message: str) -> TensorType:
        return super().infer(x)

    def reference(self, x: Any, valid: Any, *, message: str) -> Any:
        if not valid.all():
            raise InvalidArgumentError(message)
        return x

    def batch(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        result = self.bind(*call.inputs, **call.params)
        return result if batched[0] else Invariant(result)


checked = Checked("checked", np.asarray, INTEGERS)
