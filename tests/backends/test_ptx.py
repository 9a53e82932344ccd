"""Compile for real GPUs, with or without one. The compiler catches what the simulator lets by."""

import importlib.util
import json
import re

import pytest

from numba_phi.funcs.variants import Access
from support import SCRIPTS, run_python
from variant_table import VARIANTS

WIDE = r"\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)"
VECTOR_READS = {Access.FLAT, Access.FORWARD, Access.BACKWARD, Access.SPLAT}


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
@pytest.mark.parametrize("options", ["75 all", "90 all", "120 all", "90 quick"])
def test_every_kernel_compiles_to_lean_ptx(options):
    capability = int(options.split()[0])
    script = str(SCRIPTS / "compile_to_ptx.py")
    ptx = json.loads(run_python(None, script, *options.split(), NUMBA_ENABLE_CUDASIM=0))
    assert all(f".target sm_{capability}" in listing for listing in ptx.values())

    def having(pattern, names):
        return {name for name in names if re.search(pattern, ptx[name])}

    widths = {
        f"{name} {width}": variant for name, variant in VARIANTS.items() for width in (32, 64)
    }
    widths = {name: variant for name, variant in widths.items() if name in ptx or "all" in options}
    vectors = {name for name, variant in widths.items() if variant.traits & VECTOR_READS}
    vectors |= {f"{op} float32" for op in ("polygamma", "poisson", "tril", "box_coder")}
    vectors |= {"dropout 32"}
    folds = {"reduce rows 32", "reduce columns 32", "reduce ragged rows 32"}
    assert having("ld" + WIDE, folds) == folds
    assert not having(r"\batom\.|\bred\.|\.local", folds)
    doubles = {"reduce rows of float64"}  # an instruction counts, and an unread parameter does not
    assert having(r"\w\.f64", folds | doubles) == doubles
    assert not having(r"\.approx", ["noise 32"])
    assert having("ld" + WIDE, vectors) == vectors
    stores = vectors | {"carry 32", "tiles 32", "ragged tiles 32", "prior_box float32"}
    stores |= {"joined in shared memory 32"}
    stores |= {"table"} if "all" in options else set()
    assert having("st" + WIDE, stores) == stores

    movers = [name for name in widths if not name.startswith("fast path")]
    assert not having(r"\b(div|rem)\.[su](32|64)", movers)
    assert not having(r"mul\.hi\.u64", [name for name in movers if name.endswith("32")])
    assert not having(r"\.f64", ["box_coder float32", "prior_box float32"])
    assert not having(r"\batom\.|\bred\.", ["psroi_pool_grad float32"])
    assert bool(having(r"cp\.async", ["psroi_pool float32"])) == (capability >= 80)
