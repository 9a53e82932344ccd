"""Print the PTX of every variant and operator as JSON. The simulator must be off."""

import json
import sys

from numba_phi.backends.gpu_compiler import PtxTarget
from numba_phi.core.backend import using
from numba_phi.funcs.variants import force
from operator_table import TABLE
from variant_table import VARIANTS


def main(capability):
    target, listings = PtxTarget(divmod(capability, 10)), {}

    def add(name, call, arrays, **forced):
        target.listings.clear()
        with using(target), force(**forced):
            call(*arrays)
        listings[name] = "\n".join(target.listings)

    for name, variant in VARIANTS.items():
        for width in 32, 64:
            add(
                f"{name} {width}", variant.call, variant.arrays, index_width=width, **variant.forced
            )
    for op in TABLE:
        for dtype in "bfloat16", "float32", "float64":
            add(
                f"{op.name} {dtype}", op.call, op.arrays(op.shape, dtype), staged=dtype != "float64"
            )
    json.dump(listings, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
