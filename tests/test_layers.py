"""Imports point down the list of layers in docs/architecture.md."""

import ast
import importlib.util
from pathlib import Path

import numba_phi as phi

PACKAGE = Path(phi.__file__).parent
LAYERS = [
    {"backends"},
    {"core"},
    {"device"},
    {"funcs"},
    {"kernels", "lazy"},
    {"sparse"},
    {"__init__"},  # which gathers the layers below, and names those above only in lazy loaders
    {"interop", "nn", "optim", "distributed"},
    {"bench", "__main__", "testing"},
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
ONLY_IN_BACKENDS = {"numba", "numba_cuda", "llvmlite", "cuda"}
OPTIONAL = {"torch", "cupy", "jax", "dask", "paddle", "pandas", "xarray"}


def imports():
    """Each module's layer, beside each name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        tree, package = ast.parse(path.read_text("utf-8")), ".".join(["numba_phi", *parts[:-1]])
        for node in tree.body if parts == ("__init__",) else ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((parts[0], alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((parts[0], f"{base}.{alias.name}") for alias in node.names)


def is_allowed(layer, name):
    top, inner, *_ = *name.split("."), "__init__"
    if top == "numba_phi":
        return HEIGHTS[inner] <= HEIGHTS[layer]
    if top in OPTIONAL:
        return HEIGHTS[layer] >= HEIGHTS["interop"]
    return top not in ONLY_IN_BACKENDS or layer == "backends"


def test_imports_point_down_and_only_backends_import_a_compiler():
    found = set(imports())
    assert {layer for layer, _ in found} == HEIGHTS.keys()
    assert not {each for each in found if not is_allowed(*each)}
