"""Rules for the source that the linters cannot check."""

import ast
from pathlib import Path

import tapeflow as tf

PACKAGE = Path(tf.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in sorted([*PACKAGE.rglob("*.py"), PACKAGE / "_src/_native.pyi"])
}

# The files whose functions may import a module of ours, because it is slow to load. The import
# contracts see these imports too, so none can hide a cycle.
DELAYED = {
    # onnx, which may not be installed.
    "_src/backends/onnx/export.py": ["backends.onnx.files", "backends.onnx.model"],
    "_src/backends/xla/devices.py": ["backends.xla.pjrt"],  # jaxlib, which may not be installed.
    "_src/transforms/singular/alarms.py": [  # Most programs never meet a singular point.
        "transforms.singular.inquiry",
        "transforms.singular.shadows",
    ],
    # LLVM, XLA, and the compiler, which a program from the disk does not need.
    "_src/wiring/backends.py": ["backends.cpu.program_cache", "backends.xla.devices"],
    "_src/backends/cpu/program_cache.py": ["backends.cpu.program"],
    "_src/backends/cpu/program.py": ["compiler.blocking.replacing"],  # Only for large matrices.
    "_src/wiring/einops_hook.py": ["wiring.einops_backend"],  # einops, which may not be installed.
    "_src/wiring/hooks.py": [  # Large parts that `import tapeflow` does without.
        "autodiff.dependence",
        "autodiff.vjp",
        "control_flow.examples",
        "deferred.splitting",
        "graph_mode.operation",
        "ops.array.shapes",
        "transforms.autograph.blocks",
        "transforms.autograph.conversion",
        "transforms.singular.alarms",
    ],
    # Only unknown sizes need these, and they bring derivatives and batching with them.
    "_src/dispatch/op.py": ["deferred.pending", "dispatch.inference"],
    "_src/dispatch/refine.py": ["deferred.pending"],
    "_src/ops/array/slicing.py": ["ops.array.masks"],  # Few subscripts are masks.
    "_src/transforms/tape.py": ["transforms.jacobians"],  # Loops, which a gradient does not need.
}
# The table of public names imports by name, and so do old pickles, stored programs and Keras.
IMPORT_BY_NAME = {
    "_src/backends/cpu/recipes.py",
    "_src/exports/keras_namespaces.py",
    "_src/exports/namespaces.py",
    "_src/exports/old_pickles.py",
}
IMPORTING_CALLS = ("import_module", "resolve_name", "__import__")


def hidden_imports(tree):
    """What is imported by statements in functions, or by calls anywhere."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            for inner in ast.walk(node):
                if isinstance(inner, ast.Import):
                    yield from (alias.name for alias in inner.names)
                elif isinstance(inner, ast.ImportFrom):
                    package = "tapeflow" if inner.level else inner.module
                    yield from (f"{package}.{alias.name}" for alias in inner.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTING_CALLS):
            name = node.args[0]
            yield name.value if isinstance(name, ast.Constant) else "tapeflow, by a computed name"


def is_listed(file, name):
    listed = tuple(f"tapeflow._src.{module}." for module in DELAYED.get(file, ()))
    return f"{name}.".startswith(listed) or file in IMPORT_BY_NAME


def test_no_import_of_our_own_hides_in_a_function():
    hidden = [
        (file, module)
        for file, tree in TREES.items()
        for module in hidden_imports(tree)
        if module.startswith("tapeflow") and not is_listed(file, module)
    ]
    assert hidden == []


def annotations(tree):
    return [
        node.annotation for node in ast.walk(tree) if isinstance(node, ast.arg) and node.annotation
    ]


def is_any(annotation):
    return ast.unparse(annotation).strip("'") in ("Any", "typing.Any")


def test_fewer_than_one_annotated_parameter_in_ten_is_any():
    found = {file: list(map(is_any, annotations(tree))) for file, tree in TREES.items()}
    worst = sorted(found, key=lambda file: -sum(found[file]))[:10]
    bare, total = sum(map(sum, found.values())), sum(map(len, found.values()))
    assert bare < total / 10, {file: sum(found[file]) for file in worst}
