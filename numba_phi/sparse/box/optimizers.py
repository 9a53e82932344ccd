"""The optimizers: their settings, and the step that one row takes.

The rules are those of Paddle's open GPU tables. A row holds two blocks of weights, embed_w and
embedx, and each has its own settings and its own state.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import numpy as np

from ...compiler.aliases import Float, Int, Ptr
from ...compiler.jit import jitable
from ...compiler.launch import Constant
from ...compiler.primitives.floats import float32_bits, rint, sqrt
from ...core import checks
from ...device import philox
from ...device._series import power_of_two
from ..storage.store import Coefficients, score

SHOW, CLICK, EMBED_W, EMBEDX = range(4)
# After the `size` values come: some flags, and a number for each block (Adagrad's sum of squares,
# or Adam's steps). Then, for Adam, the two moments of each weight side by side. The flags are a
# whole number, whose bit 0 says that embedx exists. The carries of show and of click follow it.
FLAGS, BLOCK_STATE, MOMENTS = 0, 1, 3
_CARRY_BITS = 11
_CARRY_MASK, _CARRY_SIGN = (1 << _CARRY_BITS) - 1, 1 << (_CARRY_BITS - 1)
STEPPED, NO_SHOW, NOT_FINITE = range(3)
_LARGEST = np.finfo(np.float32).max


class BlockRule(NamedTuple):
    learning_rate: float
    initial_g2sum: float
    low: Float
    high: Float


class AdamRule(NamedTuple):
    beta1: float
    beta2: float
    eps: float


class TableRule(NamedTuple):
    """All that a step needs to know, as a kernel takes it."""

    is_adam: Constant
    size: int
    embed_w: BlockRule
    embedx: BlockRule
    adam: AdamRule
    coefficients: Coefficients
    embedx_threshold: float
    initial_range: Float
    seed: Int


class Batch(NamedTuple):
    samples: float
    is_new: bool = True  # or else an earlier push has added its counts
    rate: float = 1.0  # which multiplies the learning rates


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer:
    moments: ClassVar[int] = 0

    learning_rate: float = 0.05
    min_bound: float = -10.0
    max_bound: float = 10.0
    initial_range: float = 0.0
    mf_learning_rate: float = 0.05
    mf_min_bound: float = -10.0
    mf_max_bound: float = 10.0
    mf_initial_range: float = 1e-4

    def __post_init__(self) -> None:
        op = type(self).__name__
        for name, value in vars(self).items():
            object.__setattr__(self, name, checks.real(op, name, value))
        for name, value in vars(self).items():
            rule, holds = "finite and not negative", 0 <= value <= _LARGEST.item()
            if name.endswith("min_bound"):
                other = name.replace("min", "max")
                rule, holds = f"below {other}", value < getattr(self, other)
            elif name.endswith("max_bound"):
                continue
            elif name == "initial_range":
                rule, holds = "0, which is what an unknown key reads", value == 0
            elif name.startswith("beta"):
                rule, holds = "in [0, 1)", 0 <= value < 1
            elif name.endswith(("g2sum", "eps")):
                rule, holds = "finite and at least 1e-37", holds and value >= 1e-37
            if not holds:
                raise ValueError(f"{op}: {name} must be {rule}, got {value}")

    def _block_rule(self, prefix: str) -> BlockRule:
        settings = vars(self)
        bounds = np.clip(
            [settings[f"{prefix}{end}_bound"] for end in ("min", "max")], -_LARGEST, _LARGEST
        )
        g2sum = settings.get(f"{prefix}initial_g2sum", 0.0)
        return BlockRule(settings[f"{prefix}learning_rate"], g2sum, *bounds.astype(np.float32))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseAdagrad(Optimizer):
    """Adagrad with one sum of squares for embed_w, and one for all of embedx.

    The settings that start with `mf_` are embedx's, and the others are embed_w's.

    >>> phi.SparseAdagrad(mf_learning_rate=0.1).initial_g2sum
    3.0
    """

    initial_g2sum: float = 3.0
    mf_initial_g2sum: float = 3.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseAdam(Optimizer):
    """Adam, in which embed_w and embedx of each row count their own steps.

    The settings that start with `mf_` are embedx's. `beta1`, `beta2` and `eps` serve both.

    >>> phi.SparseAdam(beta1=0.8).learning_rate
    0.05
    """

    moments: ClassVar[int] = 2

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8


@jitable
def _adagrad(data: Ptr, weights: int, v: int, count: int, state: int, block: BlockRule) -> None:
    g2sum, squares = data[state], np.float32(0)
    rate = np.float32(block.learning_rate / sqrt(1.0 + np.float64(g2sum) / block.initial_g2sum))
    for j in range(count):
        descent = data[v + j]
        data[weights + j] = min(max(data[weights + j] + rate * descent, block.low), block.high)
        squares += descent * descent
    data[state] = min(g2sum + squares / np.float32(count), _LARGEST)


@jitable
def _adam(
    data: Ptr,
    weights: int,
    v: int,
    count: int,
    state: int,
    moments: int,
    block: BlockRule,
    adam: AdamRule,
) -> None:
    (beta1, beta2, eps), steps = adam, np.float64(data[state]) + 1.0
    correction = sqrt(np.float64(1.0 - math.pow(beta2, steps))) / (1.0 - math.pow(beta1, steps))
    data[state], rate = steps, np.float32(block.learning_rate * correction)
    for j in range(count):
        descent, at = data[v + j], moments + 2 * j
        mean = np.float32(beta1) * data[at] + np.float32(1.0 - beta1) * descent
        square = np.float32(beta2) * data[at + 1] + np.float32(1.0 - beta2) * descent * descent
        data[at], data[at + 1] = mean, min(square, _LARGEST)
        moved = data[weights + j] + rate * mean / (sqrt(data[at + 1]) + np.float32(eps))
        data[weights + j] = min(max(moved, block.low), block.high)


@jitable
def _create_embedx(data: Ptr, embedx: int, key: Int, rule: TableRule) -> None:
    """Draw embedx from (0, range], value j from word j of Philox's subsequence `key`."""
    count = rule.size - EMBEDX
    for first in range(0, count, 4):
        words = philox(rule.seed, key, first)
        for j in range(4):
            if first + j < count:
                fraction = np.float32((np.int64(words[j]) >> 8) + 1) * np.float32(2.0**-24)
                data[embedx + first + j] = fraction * rule.initial_range


@jitable
def _carry_unit(count: Float) -> Float:
    return power_of_two(int(float32_bits(abs(count)) >> 23) - 150 - _CARRY_BITS)


@jitable
def _add_count(data: Ptr, at: int, more: Float, carry: Int) -> Int:
    """Add to a count, and return its new carry.

    From 2**24 on, a float32 cannot take one more. The carry then keeps what rounding has left out,
    as a signed fraction of the count's last place.
    """
    old = data[at]
    data[at] = old + more
    if carry == 0 and not 2.0**24 <= data[at] <= _LARGEST:
        return np.int64(0)
    left_out = np.float64((carry ^ _CARRY_SIGN) - _CARRY_SIGN) * _carry_unit(old)
    exact = np.float64(old) + np.float64(more) + left_out
    data[at] = exact
    units = np.int64(rint((exact - np.float64(data[at])) / _carry_unit(data[at])))
    if units == _CARRY_SIGN:  # a tie, which only the next count up can carry
        data[at], units = exact + units * _carry_unit(data[at]), -units
    return units & _CARRY_MASK


@jitable
def step(data: Ptr, row: int, grad: int, key: Int, batch: Batch, rule: TableRule) -> int:
    """Update the row at `data[row:]` from the merged gradient at `data[grad:]`, which is used up.

    Returns `STEPPED`, or the reason for leaving the row as it was.
    """
    size, show, click = rule.size, data[grad + SHOW], data[grad + CLICK]
    scale = np.float32(-batch.samples) / show if show > 0 else np.float32(1)
    is_finite = (abs(show) <= _LARGEST) & (abs(click) <= _LARGEST)
    for at in range(grad + EMBED_W, grad + size):
        data[at] *= scale
        is_finite &= abs(data[at]) <= _LARGEST
    if not (is_finite and show > 0):
        return NO_SHOW if is_finite else NOT_FINITE
    state = row + size
    flags = np.int64(data[state + FLAGS])
    has_embedx, shows, clicks = flags & 1 != 0, flags >> 1 & _CARRY_MASK, flags >> 1 + _CARRY_BITS
    if batch.is_new:
        shows = _add_count(data, row + SHOW, show, shows)
        clicks = _add_count(data, row + CLICK, click, clicks)
    for k in range(2 if has_embedx else 1):
        block, count = (rule.embedx, size - EMBEDX) if k else (rule.embed_w, 1)
        block = BlockRule(block.learning_rate * batch.rate, block[1], block[2], block[3])
        weights, v, own_state = row + EMBED_W + k, grad + EMBED_W + k, state + BLOCK_STATE + k
        if rule.is_adam:
            _adam(data, weights, v, count, own_state, state + MOMENTS + 2 * k, block, rule.adam)
        else:
            _adagrad(data, weights, v, count, own_state, block)
    is_due = score(data[row + SHOW], data[row + CLICK], rule.coefficients) >= rule.embedx_threshold
    if is_due and not has_embedx and size > EMBEDX:
        _create_embedx(data, row + EMBEDX, key, rule)
        has_embedx = True
    data[state + FLAGS] = (clicks << _CARRY_BITS | shows) << 1 | np.int64(has_embedx)
    return STEPPED
