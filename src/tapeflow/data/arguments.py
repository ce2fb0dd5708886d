"""Reading the arguments of a dataset's methods. In a trace, any of them may be a symbol."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import convert_to_tensor, is_wrapper, to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.interpreter import partial_value, static_value
from tapeflow._src.ir.shapes import TensorShape, TensorSpec
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import zeros
from tapeflow._src.ops.math.arithmetic import cast
from tapeflow._src.ops.random.streams import next_key
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError
from tapeflow.data.layouts import Layout, is_spec

Paths: TypeAlias = os.PathLike[str] | TensorLike | Sequence[os.PathLike[str] | str]


def integer(value: IntLike, name: str) -> int | Tensor:
    """A Python int, unless it has no value yet."""
    if isinstance(value, Tensor | VariableBase) or is_wrapper(value):
        tensor = to_tensor(value)
        if not tensor.dtype.is_integer or tensor.dims:
            raise DTypeError(f"{name} must be an integer scalar, not {tensor.type}")
        known = static_value(tensor)
        return tensor if known is None else int(known)
    if isinstance(value, np.floating) and value.is_integer():  # As `np.ceil` gives.
        return int(value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def optional_integer(value: IntLike | None, name: str) -> int | Tensor | None:
    return None if value is None else integer(value, name)


def flag(value: bool | Tensor) -> bool | Tensor:
    if not isinstance(value, Tensor | VariableBase):
        return bool(value)
    known = static_value(tensor := to_tensor(value, dtypes.bool))
    return tensor if known is None else bool(known)


def key_for(seed: IntLike | None) -> int | Tensor:
    """A seed alone decides. Without one, the key is a draw that `tf.random.set_seed` governs."""
    return next_key() if seed is None else integer(seed, "seed")


def paths(value: Paths) -> Tensor:
    plain = nest.map_structure(lambda x: os.fsencode(x) if isinstance(x, os.PathLike) else x, value)
    return convert_to_tensor(plain, dtypes.string)


def scalar(value: TensorLike, dtype: DType, what: str) -> Tensor:
    """The result of a user's function, which has to be a scalar of some dtype."""
    if isinstance(value, tuple | dict) or value is None:
        raise ValueError(f"{what} must return a {dtype.name} scalar, not {value!r}")
    tensor = to_tensor(value, hint=dtype)
    if tensor.dtype.is_integer and dtype.is_integer:
        tensor = cast(tensor, dtype)
    if tensor.dtype is not dtype or tensor.dims:
        raise ValueError(f"{what} must return a {dtype.name} scalar, not {tensor.type}")
    return with_shape(tensor, ())


def batch_length(size: int | Tensor, drop_remainder: bool | Tensor) -> int | None:
    """The first size of every batch, if that is known."""
    is_known = drop_remainder is True and not isinstance(size, Tensor) and size > 0
    return int(size) if is_known else None


def padded_shapes(layout: Layout, given: object) -> list[ShapeLike]:
    """For each part of an element, the shape that `padded_batch` is asked for."""
    for spec in layout.specs:
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"only dense tensors can be padded, not {spec}")
        if given is None and spec.shape.rank is None:
            raise ValueError(f"padded_shapes is needed, since the rank of {spec} is unknown")
    if given is None:
        return [spec.shape for spec in layout.specs]
    return layout.matched(given, "padded_shapes")


def filled(layout: Layout, given: object, size: Tensor) -> object:
    """The padded shapes, with `size` for each size that they leave open."""
    pairs = zip(padded_shapes(layout, given), layout.specs, strict=True)
    shapes = [shape_vector(shape, spec)[1] for shape, spec in pairs]
    return layout.structure.unflatten([size if x is None else x for x in shape] for shape in shapes)


def shape_vector(shape: ShapeLike, spec: TensorSpec) -> tuple[Tensor, TensorShape]:
    """A padded shape as a tensor in which -1 stands for None, and what is known of it."""
    if isinstance(shape, Tensor) and shape.dims != ():
        vector = cast(shape, dtypes.int64)
    else:
        given = shape if isinstance(shape, Iterable) and not isinstance(shape, Tensor) else [shape]
        sizes = [-1 if x is None else integer(x, "a size") for x in given]
        wide = [cast(x, dtypes.int64) if isinstance(x, Tensor) else x for x in sizes]
        vector = convert_to_tensor(wide, dtypes.int64)
    known = partial_value(vector)
    values = [UNKNOWN] * len(vector) if known is None else known.tolist()
    static = TensorShape([None if x is UNKNOWN or x < 0 else x for x in values])
    if spec.shape.rank is not None:
        pairs = zip(static, spec.shape, strict=False)
        too_small = any(None not in (size, own) and size < own for size, own in pairs)
        if static.rank != spec.shape.rank or too_small:
            raise ShapeError(f"elements of shape {spec.shape} cannot be padded to {static}")
    return vector, static


def padding_values(layout: Layout, given: object) -> list[Tensor]:
    """For each part of an element, the scalar to pad with. One value may serve them all."""
    if nest.is_nested(given):
        values = layout.matched(given, "padding_values")
    else:
        values = [given] * len(layout.specs)
    fillers = [
        zeros([], spec.dtype) if value is None else convert_to_tensor(value, spec.dtype)
        for value, spec in zip(values, layout.specs, strict=True)
    ]
    if other := next((x.type for x in fillers if x.dims), None):
        raise ShapeError(f"a padding value must be a scalar, not {other}")
    return fillers


def generator_layout(types: object, shapes: object, signature: object) -> Layout:
    """The layout that `from_generator` is given, in either of its two ways."""
    if signature is not None:
        if types is not None or shapes is not None:
            raise TypeError("give output_signature, or output_types and output_shapes, not both")
        layout = Layout(tuple(signature) if isinstance(signature, list) else signature)
        for spec in layout.specs:
            if not is_spec(spec):
                raise TypeError(f"output_signature must hold specs, not {spec!r}")
        return layout
    if types is None:
        raise TypeError("from_generator needs output_signature, or else output_types")
    layout = Layout(tuple(types) if isinstance(types, list) else types)
    given = (
        [None] * len(layout.specs) if shapes is None else layout.matched(shapes, "output_shapes")
    )
    return layout.with_specs(map(TensorSpec, given, layout.specs))
