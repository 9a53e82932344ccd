"""Both passes of roi_align on the finest level of a feature pyramid, for boxes of several kinds."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numba_phi as phi

from ..core.tensor import Array
from . import references
from .cases import Case, nbytes
from .machines import Machine, library, to_host

_SIZE, _SCALE = 7, 0.25


def _case(corners: float, sizes: tuple[float, float], ratio: int, m: Machine) -> Case:
    """The boxes' first corners lie up to `corners`, in pixels of an image of 800 by 1216."""
    images, channels, each = (4, 256, 512) if m.on_gpu else (2, 32, 128)
    rng, x = np.random.default_rng(0), m.random((images, channels, 200, 304), np.float32, -1, 1)
    first = rng.uniform(0, corners, (images * each, 2))
    on_host = np.hstack([first, first + rng.uniform(*sizes, first.shape)]).astype(np.float32)
    boxes, counts = m.put(on_host), m.put(np.full(images, each, np.int32))
    grad = m.random((images * each, channels, _SIZE, _SIZE), np.float32, -1, 1)
    ours = functools.partial(phi.roi_align, x, boxes, counts, _SIZE, _SCALE, ratio)

    def agrees(got: Array, out_grad: Array = None) -> bool:
        """Check the first and the last channel."""
        x_ends, got, out_grad = (
            None if y is None else to_host(y[:, :: channels - 1]) for y in (x, got, out_grad)
        )
        args: Any = x_ends, on_host, [each] * images, (_SIZE, _SIZE), _SCALE, ratio, True, out_grad
        want = references.roi_align(*args)
        return bool(abs(got - want).max() <= 1e-5 * abs(want).max())

    if "torch" not in m.peers:
        return Case([], ours, nbytes(x) + nbytes(grad), agrees)
    torch, trained = library("torch"), x.detach().requires_grad_()
    numbered = torch.cat([torch.arange(len(boxes), device="cuda")[:, None] // each, boxes], 1)

    def step(function: Callable[..., Array], *args: object) -> Array:
        return torch.autograd.grad(function(trained, *args), trained, grad)[0]

    def theirs() -> Array:
        return step(library("torchvision").ops.roi_align, numbered, _SIZE, _SCALE, ratio, True)

    both = functools.partial(step, phi.roi_align, *ours.args[1:])
    return Case(
        [],
        both,
        2 * (nbytes(x) + nbytes(grad)),
        lambda got: agrees(got, grad) and agrees(ours()),
        {"torchvision": theirs},
        wall_too=True,
    )


WORKLOADS = {
    f"gather_roi_align{name}": functools.partial(_case, *kind)
    for name, kind in {
        "": (600, (16, 196), -1),
        "_2_samples": (600, (16, 196), 2),
        "_small": (780, (2, 16), -1),
        "_huge": (100, (500, 700), -1),
        "_huge_2_samples": (100, (500, 700), 2),
        "_overlapping": (8, (90, 110), -1),
        "_small_overlapping": (8, (2, 16), -1),
        "_padding": (0, (0, 0), 2),
    }.items()
}
