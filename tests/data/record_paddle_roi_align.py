"""Record roi_align of real PaddlePaddle (CPU, eager mode).

    python record_paddle_roi_align.py paddle_roi_align.npz

Key ``index`` is a JSON list of the options. For case k, the keys "k x", "k boxes", "k boxes_num",
"k out", "k out_grad" and "k x_grad" hold its arrays. The cases stay clear of Paddle's faults, which
docs/operators.md lists.
"""

import itertools
import json
import sys

import numpy as np
import paddle

rng = np.random.default_rng(0)


def boxes_for(scale, aligned):
    """Boxes in a plane of 6 by 9: inside, across its edges, outside, tiny, and in whole pixels."""
    first = rng.uniform(-4, 9, (6, 2))
    found = [*np.hstack([first, first + rng.uniform(0.5, 8, (6, 2))])]
    found += [[-9.3, -7.3, 20, 15], [30, 30, 34, 35], [2.2, 3.1, 2.3, 3.15]]
    found += [[0, 0, 9, 6], [1, 2, 7, 6]]
    return np.array(found + [[3, 3, 3, 3], [5, 4, 2, 1]] * (not aligned)) / scale


def main():
    index, stored = [], {}
    settings = [(2, 1.0), ([2, 3], 0.25), ([3, 1], 0.3)]
    every = itertools.product(["float32", "float64"], settings, [-1, 0, 1, 2], [True, False])
    for k, (dtype, (size, scale), ratio, aligned) in enumerate(every):
        options = {"output_size": size, "spatial_scale": scale, "sampling_ratio": ratio}
        index.append({**options, "aligned": aligned})
        boxes = boxes_for(scale, aligned).astype(dtype)
        arrays = {"x": rng.integers(-99, 99, (3, 1, 6, 9)).astype(dtype) / 16, "boxes": boxes}
        arrays["boxes_num"] = np.int32([4, 0, len(boxes) - 4])
        tensors = {n: paddle.to_tensor(x, stop_gradient=n != "x") for n, x in arrays.items()}
        out = paddle.vision.ops.roi_align(**tensors, **index[-1])
        out_grad = rng.integers(-99, 99, out.shape).astype(dtype) / 16
        if aligned:  # Paddle's gradient then takes a box under a pixel for a whole pixel
            out_grad[(boxes[:, 2:] - boxes[:, :2]).min(1) * scale < 1] = 0
        out.backward(paddle.to_tensor(out_grad))
        arrays |= {"out": out.numpy(), "out_grad": out_grad, "x_grad": tensors["x"].grad.numpy()}
        stored |= {f"{k} {name}": x for name, x in arrays.items()}
    np.savez_compressed(sys.argv[1], index=json.dumps(index), **stored)


if __name__ == "__main__":
    main()
