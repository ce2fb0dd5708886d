"""How sparse and ragged tensors pass through loops and branches: as their components."""

import dataclasses
from collections.abc import Sequence

from tapeflow._src.ir.composites import CompositeSpec, CompositeTensor
from tapeflow._src.ir.types import Tensor, TensorType, common_type
from tapeflow._src.ops.control_flow.forms import Composite, Form, Leaf


class CarriedTensor(CompositeTensor, Composite):  # type: ignore[override]  # Its dtype is read-only.
    """A composite tensor that loops and branches can carry."""

    def _tensors(self) -> Sequence[Tensor]:
        return self._take_apart()[0]

    def _carried_form(self) -> Form:
        return ComponentsForm(self._type_spec, tuple(x.type for x in self._tensors()))


@dataclasses.dataclass(frozen=True)
class ComponentsForm:
    """It widens by itself where sizes change, so a loop needs no invariant for it."""

    spec: CompositeSpec
    components: tuple[TensorType, ...]  # Unlike the spec, they may know the number of entries.

    def types(self) -> list[TensorType]:
        return list(self.components)

    def parts(self, leaf: Leaf) -> list[Tensor]:
        assert isinstance(leaf, CarriedTensor)
        return list(leaf._tensors())

    def whole(self, parts: Sequence[Tensor]) -> Leaf:
        return self.spec._from_components(parts)

    def joined(self, other: Form) -> Form | None:
        if not isinstance(other, ComponentsForm):
            return None
        if (spec := self.spec.most_specific_common_supertype([other.spec])) is None:
            return None
        return ComponentsForm(spec, tuple(map(common_type, self.components, other.components)))

    def holds(self, other: Form) -> bool:
        return self.joined(other) == self
