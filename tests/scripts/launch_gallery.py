"""Launch the gallery and `nms` on a GPU, and then the planted faults that the arguments name."""

import contextlib
import sys
import time

import numpy as np
from numba import cuda

import gallery
import numba_phi as phi
from gallery_faults import FAULTS, planted


def launch(kernel, example):
    kernel[example.config](*(arrays := list(map(cuda.to_device, example.arrays()))))
    cuda.synchronize()
    return arrays


for name, example in gallery.EXAMPLES.items():
    launch(getattr(gallery, name), example)
corners = np.random.default_rng(0).uniform(0, 100, (1500, 2))
phi.nms(phi.to_device(np.hstack([corners, corners + 9])))
time.sleep(1)  # the sanitizer prints from another process
print("The faults follow.", flush=True)
for name in sys.argv[1:]:
    with contextlib.suppress(Exception):
        launch(planted(name), gallery.EXAMPLES[FAULTS[name].kernel])
