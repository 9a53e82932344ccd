"""The cases recorded from PaddlePaddle. `data/record_paddle.py` describes their format."""

import json

import numpy as np
import pytest

import numba_phi as phi
from support import BFLOAT16, DATA, fetch

with np.load(DATA / "paddle_cases.npz") as archive:
    ARRAYS = dict(archive)
CASES = json.loads(str(ARRAYS["index"]))

GRADIENTS = {
    "flip": lambda grad, x, **attrs: [phi.flip_grad(grad, **attrs)],
    "tril": lambda grad, x, **attrs: [phi.tril_grad(grad, **attrs)],
    "triu": lambda grad, x, **attrs: [phi.triu_grad(grad, **attrs)],
    "flatten": lambda grad, x, **attrs: [phi.flatten_grad(x, grad)],
    "partial_sum": lambda grad, **args: phi.partial_sum_grad(out_grad=grad, **args),
    "partial_concat": lambda grad, **args: phi.partial_concat_grad(out_grad=grad, **args),
    "polygamma": lambda grad, **args: [phi.polygamma_grad(out_grad=grad, **args)],
    "psroi_pool": lambda grad, **args: [phi.psroi_pool_grad(out_grad=grad, **args)],
}


def test_every_case_is_here():
    assert len(CASES) == 361


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(device, case):
    references = [value for value in case["args"].values() if isinstance(value, dict)]
    is_bfloat16 = any(reference.get("bfloat16") for reference in references)

    def array(key):
        return ARRAYS[key].view(BFLOAT16) if is_bfloat16 else ARRAYS[key]

    def argument(name, value):
        if not isinstance(value, dict):
            return value
        loaded = array(value["array"]) if "array" in value else list(map(array, value["arrays"]))
        return loaded if name == "boxes_num" else device.put(loaded)

    def check(results, keys):
        for got, want in zip(fetch(results), map(array, keys), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if case["rtol"] or case["atol"]:
                np.testing.assert_allclose(got, want, case["rtol"], case["atol"])
            else:
                np.testing.assert_array_equal(got, want)

    operator = getattr(phi, case["op"])
    args = {name: argument(name, value) for name, value in case["args"].items()}
    if case.get("raises"):
        with pytest.raises((ValueError, TypeError), match=f"^{case['op']}: "):
            operator(**args)
        return
    result = operator(**args)
    check(result if isinstance(result, tuple) else [result], case["out"])
    if "grads" in case:
        check(GRADIENTS[case["op"]](device.put(array(case["out_grad"])), **args), case["grads"])
