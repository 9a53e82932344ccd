"""The operators again in plain NumPy and SciPy, written for clarity, to check results against."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.special

_MASK = np.uint64(0xFFFFFFFF)
_32 = np.uint64(32)


def philox(seed: int, offset: int, subsequences: np.ndarray) -> list[np.ndarray]:
    """Compute the four words for each subsequence."""
    block = np.full_like(subsequences, offset // 4)
    words = [block & _MASK, block >> _32, subsequences & _MASK, subsequences >> _32]
    for step in range(10):
        low_key = np.uint64((seed + step * 0x9E3779B9) % 2**32)
        high_key = np.uint64(((seed >> 32) + step * 0xBB67AE85) % 2**32)
        left, right = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        words = [
            (right >> _32) ^ words[1] ^ low_key,
            right & _MASK,
            (left >> _32) ^ words[3] ^ high_key,
            left & _MASK,
        ]
    return words


def words(seed: int, offset: int, positions: np.ndarray) -> np.ndarray:
    """Compute the word that each element of a random operand takes in a float32 kernel."""
    positions = np.asarray(positions, np.uint64)
    block = philox(seed, offset, positions // np.uint64(4))
    return np.choose((positions % np.uint64(4)).astype(np.intp), block)


def uniforms(seed: int, offset: int, positions: np.ndarray) -> np.ndarray:
    """Compute the u of each element of a `poisson` call."""
    positions = np.asarray(positions, np.uint64)
    words = philox(seed, offset, positions // np.uint64(2))
    bits = np.where(
        positions % np.uint64(2), words[2] << _32 | words[3], words[0] << _32 | words[1]
    )
    return ((bits >> np.uint64(12)) + 0.5) / 2**52


def is_poisson_quantile(k: np.ndarray, u: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Test `P(X < k) < u <= P(X <= k)`, within 1e-10 of the nearer tail, for rates to 1e5."""
    k, rate, slack = np.asarray(k, float), np.asarray(rate, float), 1e-10 * np.minimum(u, 1 - u)
    previous = np.maximum(k - 1, 0)
    cdf, sf = scipy.special.pdtr, scipy.special.pdtrc
    reached = np.where(u <= 0.5, cdf(k, rate) >= u - slack, sf(k, rate) <= 1 - u + slack)
    first = np.where(u <= 0.5, cdf(previous, rate) < u + slack, sf(previous, rate) > 1 - u - slack)
    return (k == np.floor(k)) & reached & (first | (k == 0))


def prior_box(
    cells: Sequence[int], image: Sequence[int], low: float, high: float, ratios: Sequence[float]
) -> np.ndarray:
    """Make the boxes for one min and one max size, with `flip` and otherwise the defaults."""
    roots = np.sqrt([1, *(each for ratio in ratios for each in (ratio, 1 / ratio))])
    sizes = np.vstack([np.stack([low * roots, low / roots], 1), [[math.sqrt(low * high)] * 2]])
    y, x = np.indices(cells)
    centres = np.stack([(x + 0.5) / cells[1], (y + 0.5) / cells[0]], -1)[:, :, None]
    half = sizes / 2 / [image[1], image[0]]
    return np.concatenate([centres - half, centres + half], -1)


def box_coder(
    prior: np.ndarray,
    variance: Any,
    target: np.ndarray,
    decode: bool,
    extra: float = 0,
    axis: int = 0,
) -> np.ndarray:
    prior, variance = (np.expand_dims(x, axis) for x in np.broadcast_arrays(prior, variance))
    size = prior[..., 2:] - prior[..., :2] + extra
    centre = prior[..., :2] + size / 2
    if decode:
        middle = variance[..., :2] * target[..., :2] * size + centre
        half = np.exp(variance[..., 2:] * target[..., 2:]) * size / 2
        return np.concatenate([middle - half, middle + half - extra], -1)
    low, high = target[:, None, :2], target[:, None, 2:]
    code = [((low + high) / 2 - centre) / size, np.log(abs((high - low + extra) / size))]
    return np.concatenate(code, -1) / variance


def _edges(low: Any, high: Any, scale: Any, bins: int, length: int) -> list[slice]:
    number = type(scale)

    def rounded(x: Any) -> Any:
        return number(math.copysign(math.floor(abs(x)) + (abs(x) % 1 >= 0.5), x))

    start, end = rounded(low) * scale, (rounded(high) + number(1)) * scale
    step = max(end - start, number(0.1)) / number(bins)
    cuts = [min(max(float(number(k) * step + start), 0), length) for k in range(bins + 1)]
    return [slice(math.floor(cuts[k]), math.ceil(cuts[k + 1])) for k in range(bins)]


def _bins(
    shape: Sequence[int], boxes: np.ndarray, counts: Any, size: Sequence[int], scale: float
) -> Iterator[tuple[Any, Any]]:
    """Yield each bin's index in the output and in the input."""
    sigma = boxes.dtype.type(np.float32(scale))
    for r, image in enumerate(np.repeat(range(len(counts)), counts)):
        x1, y1, x2, y2 = boxes[r]
        columns = _edges(x1, x2, sigma, size[1], shape[3])
        for p, rows in enumerate(_edges(y1, y2, sigma, size[0], shape[2])):
            for q in range(size[1]):
                channels = slice(p * size[1] + q, None, size[0] * size[1])
                yield (r, slice(None), p, q), (image, channels, rows, columns[q])


def _sampling(
    low: float, high: float, bins: int, length: int, ratio: int, aligned: bool
) -> np.ndarray:
    """Return the weight of each line of pixels in each bin, as the mean of its samples' hats."""
    extent = max(high - low, type(low)(not aligned))
    count = ratio if ratio > 0 else max(int(np.ceil(extent / type(low)(bins))), 1)
    at = low + (np.arange(bins * count) + 0.5) * float(extent) / (bins * count)
    hats = np.maximum(1 - abs(at.clip(0, length - 1)[:, None] - np.arange(length)), 0)
    return (hats * ((at >= -1) & (at <= length))[:, None]).reshape(bins, count, length).mean(1)


def roi_align(
    x: np.ndarray,
    boxes: np.ndarray,
    counts: Sequence[int],
    size: Sequence[int],
    scale: float,
    ratio: int = -1,
    aligned: bool = True,
    grad: np.ndarray | None = None,
) -> np.ndarray:
    """With `grad`, return the gradient for `x`."""
    corners = boxes * np.float32(scale) - np.float32(0.5 * aligned)
    out = np.zeros((len(boxes), x.shape[1], *size) if grad is None else x.shape)
    for r, n in enumerate(np.repeat(np.arange(len(x)), counts)):
        x1, y1, x2, y2 = corners[r]
        rows = _sampling(y1, y2, size[0], x.shape[2], ratio, aligned)
        columns = _sampling(x1, x2, size[1], x.shape[3], ratio, aligned)
        if grad is None:
            out[r] = rows @ x[n] @ columns.T
        else:
            out[n] += rows.T @ grad[r] @ columns
    return out


def psroi_pool(
    x: np.ndarray, boxes: np.ndarray, counts: Any, size: Sequence[int], scale: float
) -> np.ndarray:
    """Edges are found in the dtype of `boxes`, and means in float64."""
    out = np.zeros((len(boxes), x.shape[1] // math.prod(size), *size))
    for there, here in _bins(x.shape, boxes, counts, size, scale):
        if x[here].size:
            out[there] = x[here].mean((1, 2), np.float64)
    return out


def psroi_pool_grad(
    shape: Sequence[int], boxes: np.ndarray, counts: Any, out_grad: np.ndarray, scale: float
) -> np.ndarray:
    grad = np.zeros(shape)
    for there, here in _bins(shape, boxes, counts, out_grad.shape[2:], scale):
        if area := grad[here][0].size:
            grad[here] += out_grad[there].astype(np.float64)[:, None, None] / area
    return grad


def nms(boxes: np.ndarray, scores: np.ndarray, threshold: float) -> list[int]:
    """Keep the best box that is left and drop all that overlap it, itself too, and repeat."""
    kept, rest = [], np.argsort(-scores, kind="stable")
    corners = boxes[rest].T
    while rest.size:
        kept.append(rest[0])
        x1, y1, x2, y2 = corners
        width, height = (
            np.maximum(np.minimum(high, high[0]) - np.maximum(low, low[0]), 0)
            for low, high in ((x1, x2), (y1, y2))
        )
        areas, both = (x2 - x1) * (y2 - y1), width * height
        stays = np.flatnonzero(both / (areas[0] + areas - both) <= threshold)
        rest, corners = rest[stays], corners.take(stays, 1)
    return kept
