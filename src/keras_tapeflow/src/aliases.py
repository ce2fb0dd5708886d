"""The kinds of argument that the back end takes, for its annotations."""

from tapeflow._src.dispatch.aliases import Axis, DTypeLike, IntLike, Nest, ShapeLike, TensorLike

__all__ = ["Axis", "DTypeLike", "IntLike", "Nest", "ShapeLike", "TensorLike"]
