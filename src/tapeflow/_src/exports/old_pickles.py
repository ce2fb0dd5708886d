"""Opens the pickles of the first release, which name the internal modules of that time.

An import of such a module gives a stand-in, which looks names up in a public namespace. So this
table stays as it is when files move again.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each namespace, the old modules whose names it has. Other names of theirs are at the top.
_OLD_MODULES = {
    "tapeflow": """
        core.arrays core.dtypes core.graph core.names core.slices core.tensor dispatch.scopes
        graph_mode.operation ops.branches ops.callbacks ops.creation ops.devices ops.effects
        ops.einsum ops.indexing ops.initializers ops.loops ops.masks ops.module ops.ragged_stores
        ops.rearrange ops.scans ops.scatter ops.shapes ops.slicing ops.static ops.tensor_array
        ops.variables transforms.custom transforms.gradients transforms.recompute transforms.tape
        transforms.tracer transforms.vectorized
    """,
    "tapeflow.autodiff": "transforms.accumulator transforms.numerics",
    "tapeflow.bitwise": "ops.logical",
    "tapeflow.compat.v1": """
        core.shapes graph_mode.definitions graph_mode.defun graph_mode.graph graph_mode.ops
        graph_mode.session
    """,
    "tapeflow.compat.v1.nn": "ops.normalization",
    "tapeflow.config": "core.devices transforms.function",
    "tapeflow.config.threading": "core.threads",
    "tapeflow.debugging": "ops.assertions transforms.numerics",
    "tapeflow.errors": """
        core.errors core.frame derive.batch dispatch.convert ops.carries ops.stores
    """,
    "tapeflow.experimental": "core.asynchronous",
    "tapeflow.experimental.dlpack": "core.dlpack",
    "tapeflow.func": "func.per_example",
    "tapeflow.linalg": """
        ops.clipping ops.decompositions ops.diagonals ops.norms ops.products ops.solvers
    """,
    "tapeflow.math": """
        ops.arithmetic ops.casts ops.counting ops.logical ops.reductions ops.segments ops.sorting
        ops.special
    """,
    "tapeflow.nest": "core.nest",
    "tapeflow.nn": """
        ops.activations ops.blocks ops.convolution ops.embedding ops.losses ops.normalization
        ops.pooling
    """,
    "tapeflow.parallel_for": "transforms.parallel_for",
    "tapeflow.profiler": "backends.cpu.profile",
    "tapeflow.random": "ops.generator ops.random ops.stateless ops.streams",
    "tapeflow.signal": "ops.fourier",
    "tapeflow.test.experimental": "core.asynchronous",
    "tapeflow.train": "ops.checkpoints ops.object_graph",
    "tapeflow.xla.experimental": "graph_mode.scopes",
}
_OLD_PACKAGES = "backends backends.cpu core derive dispatch graph_mode ops transforms"
_RENAMED = {
    "Dense": "TensorArrayTable",
    "Listed": "TensorArrayItems",
    "Options": "CompileOptions",
    "RaggedDense": "TensorArrayRagged",
    "Settings": "FunctionSettings",
    "_CustomGradient": "CustomGradient",
    "_NoDataError": "NoDataError",
    "_State": "GeneratorState",
    "_blank": "blank_variable",
    "from_numpy": "tensor_from_numpy",
    "leaves_by_key": "flatten",
}


def _namespaces_of(module: str) -> list[str]:
    old = module.removeprefix("tapeflow.")
    return [namespace for namespace, modules in _OLD_MODULES.items() if old in modules.split()]


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> object:
        if not name.startswith("__"):
            for namespace in [*_namespaces_of(self.__name__), "tapeflow"]:
                found = getattr(importlib.import_module(namespace), _RENAMED.get(name, name), None)
                if found is not None:
                    return found
        raise AttributeError(f"{self.__name__}.{name} was internal to an earlier tapeflow")


class _Importer:
    """Finds and loads the stand-ins. Python asks it only for modules that have no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        is_package = old in _OLD_PACKAGES.split()
        if package != "tapeflow" or not (is_package or _namespaces_of(name)):
            return None
        # `importlib.abc.Loader`, which the annotation asks for, is slow to import.
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return ModuleType(spec.name) if spec.parent == spec.name else _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        # On its way here Python made the old package an attribute of `tapeflow`.
        if (package := module.__name__.split(".")[1]) in _OLD_PACKAGES.split():
            vars(sys.modules["tapeflow"]).pop(package, None)


def install() -> None:
    """Lets `pickle` import the old modules."""
    sys.meta_path.append(_Importer())
