"""Cases whose time is the host's: calls on shapes that have no plan, and calls under autograd."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import scipy.special

import numba_phi as phi

from ..core.tensor import Array
from .cases import Case
from .machines import Machine, library, to_host

_SHAPES = 3000  # far more than an operator keeps plans for
_CHAIN = 20
trigamma = phi.ElementwiseKernel(lambda x: phi.polygamma(x, 1))


def _on_new_shapes(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make each call take one more row of its arrays, which are all the same one."""
    views: dict[int, Iterator[tuple[Array, ...]]] = {}

    def call(*arrays: Array) -> Array:
        if (key := id(arrays[0])) not in views:
            rows = (arrays[0][:n] for n in range(_SHAPES + 1, 1, -1))
            views[key] = itertools.cycle([(x,) * len(arrays) for x in rows])
        return function(*next(views[key]))

    return call


def new_shape(make: Callable[[Array], Case], m: Machine) -> Case:
    case = make(m.random((_SHAPES + 1, 48), np.float32, 1, 2))
    peers = {name: _on_new_shapes(peer) for name, peer in case.peers.items()}
    ours = _on_new_shapes(case.ours)
    return replace(case, ours=ours, peers=peers, traffic=0, per_call=True, exact=False)


def autograd_call(our_step: Callable[[Array], Array], m: Machine) -> Case:
    """Time a chain of trigammas and its backward pass, and report it for each link."""
    if "torch" not in m.peers:
        return Case([], list, 0, bool, calls=0)
    torch = library("torch")
    x = m.random((32, 32), np.float32, 1, 2).requires_grad_()
    ones = torch.ones_like(x)

    def chain(step: Callable[[Array], Array], links: int = _CHAIN) -> Array:
        x.grad = None
        functools.reduce(lambda y, _: step(y), range(links), x).backward(ones)
        return x.grad

    ours = functools.partial(chain, our_step)
    theirs = functools.partial(chain, lambda y: torch.polygamma(1, y))

    def check(got: np.ndarray) -> bool:
        """Check two links, since the whole chain's values swing out of float32's range."""
        y, of = to_host(x).astype(np.float64), scipy.special.polygamma
        return np.allclose(to_host(ours(links=2)), of(2, y) * of(2, of(1, y)), 1e-5)

    return Case([], ours, 0, check, {"torch": theirs}, per_call=True, calls=_CHAIN)
