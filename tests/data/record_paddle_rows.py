"""Record the fused operators of real PaddlePaddle (CPU, eager mode), in float64.

    python record_paddle_rows.py paddle_rows.npz

Key ``index`` is a JSON list of {"op", "options", "arrays"}. For case k, key "k name" holds an
array, "k out" the result, "k out_grad" its gradient, and "k grad name" that of an array. The
cases stay clear of Paddle's faults, which docs/operators.md lists.
"""

import itertools
import json
import sys

import numpy as np
import paddle

rng = np.random.default_rng(0)


def cases():
    for op, axis in itertools.product(["softmax", "log_softmax"], [-1, 0, 1]):
        yield op, {"x": rng.normal(0, 3, (3, 5, 4))}, {"axis": axis}
    for shape, given in itertools.product([[4], [5, 4]], ["", "weight", "bias", "weight bias"]):
        own = {name: rng.normal(size=np.prod(shape)) for name in given.split()}
        yield "layer_norm", {"x": rng.normal(2, 3, (3, 5, 4)), **own}, {"normalized_shape": shape}
    kinds = ["hard", "hard with an axis", "ignored", "soft", "smoothed", "soft smoothed"]
    kinds += ["probabilities", "soft probabilities", "middle"]
    for kind, reduction, has_weight in itertools.product(kinds, ["mean", "sum", "none"], [0, 1]):
        x, options = rng.normal(0, 3, (6, 5)), {"reduction": reduction}
        label = rng.integers(5, size=(6, 1) if "axis" in kind else 6)
        if "soft" in kind:
            label, options["soft_label"] = rng.dirichlet(np.ones(5), 6), True
        if "probabilities" in kind:
            x, options["use_softmax"] = rng.dirichlet(np.ones(5), 6), False
        if kind == "middle":
            x, label, options["axis"] = rng.normal(0, 3, (2, 5, 3)), label.reshape(2, 3), 1
        if kind == "ignored":
            options["ignore_index"] = int(label[0])
        if "smoothed" in kind:
            options["label_smoothing"] = 0.625  # whose fifth is exact in Paddle's float32
        weight = {"weight": rng.uniform(0.5, 2, 5)} if has_weight else {}
        yield "cross_entropy", {"input": x, "label": label, **weight}, options
    paddings = ["zeros", "border", "reflection"]
    for mode, padding, aligned in itertools.product(
        ["bilinear", "nearest"], paddings, [True, False]
    ):
        arrays = {"x": rng.normal(size=(2, 4, 5, 7)), "grid": rng.normal(0, 1.5, (2, 6, 3, 2))}
        yield (
            "grid_sample",
            arrays,
            {"mode": mode, "padding_mode": padding, "align_corners": aligned},
        )


def main():
    index, stored = [], {}
    for k, (op, arrays, options) in enumerate(cases()):
        moving = [name for name in arrays if name in ("x", "input", "grid") or op == "layer_norm"]
        tensors = {n: paddle.to_tensor(x, stop_gradient=n not in moving) for n, x in arrays.items()}
        out = getattr(paddle.nn.functional, op)(**tensors, **options)
        out_grad = np.asarray(rng.normal(size=out.shape))
        out.backward(paddle.to_tensor(out_grad))
        found = {f"grad {name}": tensors[name].grad.numpy() for name in moving}
        found |= {**arrays, "out": out.numpy(), "out_grad": out_grad}
        stored |= {f"{k} {name}": x for name, x in found.items()}
        index.append({"op": op, "options": options, "arrays": list(arrays)})
    np.savez_compressed(sys.argv[1], index=json.dumps(index), **stored)


if __name__ == "__main__":
    main()
