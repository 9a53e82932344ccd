"""Imports point down the list of layers in docs/architecture.md, and never round a circle."""

import ast
import graphlib
import importlib.util
from collections import Counter, defaultdict
from pathlib import Path

import numba_phi as phi

PACKAGE = Path(phi.__file__).parent
LAYERS = [
    {"compiler"},
    {"compiler.rules"},
    {"compiler.body"},
    {"backends"},
    {"core"},
    {"device"},
    {"funcs"},
    {"funcs.fold"},
    {"funcs.rows", "funcs.scatter"},
    {"ops"},
    {"user"},
    {"fused"},
    {"custom"},
    {"kernels", "lazy"},
    {"sparse", "sparse.files", "sparse.keys"},
    {"sparse.storage"},
    {"sparse.box", "sparse.embedding"},
    {""},  # which gathers the layers below, and names those above only in lazy loaders
    {"interop"},
    {"nn"},
    {"optim", "distributed"},
    {"bench", "__main__", "testing", "pytest_plugin"},
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
COMPILERS = {"numba", "numba_cuda", "llvmlite", "cuda"}
OPTIONAL = {"torch", "cupy", "jax", "dask", "paddle", "pandas", "xarray"}
PATHS = {
    ".".join(["numba_phi", *path.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): path
    for path in PACKAGE.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text("utf-8")) for module, path in PATHS.items()}


def imported_by(module):
    package = module if PATHS[module].stem == "__init__" else module.rpartition(".")[0]
    for node in TREES[module].body if module == "numba_phi" else ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (x if (x := f"{base}.{y.name}") in PATHS else base for y in node.names)


def height(module):
    parts = module.split(".")[1:]
    return HEIGHTS.get(".".join(parts[:2]), HEIGHTS["".join(parts[:1])])


def is_allowed(module, name):
    top = name.partition(".")[0]
    if top == "numba_phi":
        return height(name) <= height(module)
    if top in OPTIONAL:
        return height(module) >= HEIGHTS["interop"]
    return top not in COMPILERS or height(module) <= HEIGHTS["backends"]


def test_imports_point_down_and_only_the_lowest_layers_import_a_compiler():
    assert not {(x, name) for x in PATHS for name in imported_by(x) if not is_allowed(x, name)}


def test_no_files_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({x: set(imported_by(x)) - {x} for x in PATHS}).static_order()
    assert set(order) >= PATHS.keys()


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert not {name: modules for name, modules in homes.items() if modules[1:]}


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in PATHS.values() if path.stem != "__init__")
    assert {folder.name for folder, n in counts.items() if n > 22} <= {"kernels", "bench"}
