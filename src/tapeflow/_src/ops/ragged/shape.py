"""What `tf.shape` gives for a ragged tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.shapes import stack


class RaggedShape:
    """The sizes of the uniform axes of a ragged tensor. Index it as you would a dense shape."""

    def __init__(self, sizes: Sequence[Tensor | None]) -> None:
        self._sizes = tuple(sizes)  # None for a ragged axis.

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self._sizes)

    def __getitem__(self, key: int | slice) -> Tensor:
        chosen = self._sizes[key] if isinstance(key, slice) else (self._sizes[key],)
        sizes = [size for size in chosen if size is not None]
        if len(sizes) < len(chosen):
            raise ValueError("a ragged axis has no one size; use row_lengths or bounding_shape")
        return stack(sizes) if isinstance(key, slice) else sizes[0]

    def __repr__(self) -> str:
        sizes = ("ragged" if size is None else format(size) for size in self._sizes)
        return f"<shape [{', '.join(sizes)}]>"

    def __tf_flatten__(self) -> tuple[None, tuple[Tensor | None, ...]]:
        return None, self._sizes

    @classmethod
    def __tf_unflatten__(cls, _: None, sizes: Sequence[Tensor | None]) -> RaggedShape:
        return cls(sizes)
