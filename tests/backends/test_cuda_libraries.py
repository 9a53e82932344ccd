"""`cuda.libdevice`, `cuda.fp16` and vector types in the simulator, against mpmath and a GPU."""

import mpmath
import numpy as np
import pytest
from mpmath import libmp
from numba import cuda
from numba.cuda import libdevicefuncs

import numba_phi as phi
from numba_phi.backends.simulator.functions.halves import half_function
from numba_phi.backends.simulator.functions.libdevice import libdevice_function
from support import BFLOAT16, fetch

NAMES = [name.removeprefix("__nv_") for name in libdevicefuncs.functions]
DIRECTIONS = {"rn": "n", "rz": "d", "ru": "c", "rd": "f"}  # as mpmath names them
IN_MPMATH = {
    **{x: getattr(mpmath, x) for x in ("acos", "asinh", "atanh", "cbrt", "erf", "erfc", "erfinv")},
    **{x: getattr(mpmath, x) for x in ("sinpi", "cospi", "expm1", "log1p", "log10", "tanh")},
    **{"tgamma": mpmath.gamma, "lgamma": mpmath.loggamma, "normcdf": mpmath.ncdf},
    "normcdfinv": lambda x: mpmath.sqrt(2) * mpmath.erfinv(2 * x - 1),
    "erfcinv": lambda x: mpmath.erfinv(1 - x),
    "erfcx": lambda x: mpmath.exp(x * x) * mpmath.erfc(x),
    "j1": lambda x: mpmath.besselj(1, x),
    "y0": lambda x: mpmath.bessely(0, x),
    "rsqrt": lambda x: x**-0.5,
    "exp10": lambda x: 10**x,
}


def call(name, *args):
    with np.errstate(all="ignore"):
        return libdevice_function(name).run(*args)


def test_all_of_libdevice_runs_on_any_number():
    for name in NAMES:
        count = sum(not x.is_ptr for x in libdevicefuncs.functions[f"__nv_{name}"][1])
        huge = () if name[1] == "n" else (1e300, np.inf, np.nan)  # an order of jn or yn takes long
        for x in 0.0, -2.5, 3.0, *huge:
            assert call(name, *[np.float64(x)] * count) is not None


@pytest.mark.parametrize("name", IN_MPMATH)
def test_functions_of_floats(name):
    for x in 0.125, 0.75:
        expected = float(IN_MPMATH[name](mpmath.mpf(x)))
        assert call(name, x) == pytest.approx(expected, rel=1e-14)
        assert call(f"{name}f", x) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("mode", DIRECTIONS)
@pytest.mark.parametrize(("prefix", "dtype"), [("f", np.float32), ("d", np.float64)])
def test_each_direction_of_rounding(prefix, dtype, mode):
    rule = np.finfo(dtype).nmant + 1, DIRECTIONS[mode]
    for x, y, z in np.random.default_rng(0).normal(size=(20, 3)).astype(dtype):
        a, b, c = (libmp.from_float(float(each)) for each in (x, y, z))
        expected = {
            (f"{prefix}add", x, y): libmp.mpf_add(a, b, *rule),
            (f"{prefix}mul", x, y): libmp.mpf_mul(a, b, *rule),
            (f"{prefix}div", x, y): libmp.mpf_div(a, b, *rule),
            (f"{prefix}sqrt", abs(x)): libmp.mpf_sqrt(libmp.mpf_abs(a), *rule),
            ("fmaf" if prefix == "f" else "fma", x, y, z): libmp.mpf_add(
                libmp.mpf_mul(a, b), c, *rule
            ),
        }
        for (name, *args), exact in expected.items():
            assert call(f"{name}_{mode}", *args) == libmp.to_float(exact)
        half = libmp.to_float(libmp.mpf_pos(libmp.from_float(float(x)), 11, rule[1]))
        assert prefix == "d" or half_function(f"__float2half_{mode}").run(x) == half


def test_the_libraries_in_a_kernel(device):
    @phi.Kernel
    @cuda.jit
    def parts(x, h, out):
        out[0], out[1] = cuda.libdevice.sincospi(x[0])
        out[2], out[3] = (
            cuda.libdevice.umulhi(-1, 5),
            cuda.libdevice.byte_perm(0x0201, 0x04, 0x3140),
        )
        out[4], out[5] = cuda.libdevice.roundf(x[1]), cuda.libdevice.float_as_int(x[0])
        out[6], out[7] = h[0] + h[1] + h[1], cuda.fp16.hfma(h[1], h[1], h[0])
        out[8] = cuda.fp16.hmul(h[0], h[0]) > h[0]
        pair = cuda.float32x2(x[0], 0.1)
        vector = cuda.float4(pair, pair)
        out[9] = vector.z + vector.w

    out = device.put(np.zeros(10))
    parts[1, 1](device.put(np.array([0.5, 2.5])), device.put(np.float16([2048, 1])), out)
    last = np.float32(0.5) + np.float32(0.1)
    assert fetch(out).tolist() == [1, 0, 4, 0x020401, 3, 0x3F000000, 2048, 2048, 1, last]


def test_bfloat16_rounds_at_each_step(device):
    @phi.Kernel
    @cuda.jit
    def add(x, out):
        out[0], out[1] = x[0] + x[1] + x[1], np.float32(x[0]) + x[1] + x[1]

    add[1, 1](device.put(np.array([256, 1], BFLOAT16)), out := device.put(np.zeros(2)))
    assert fetch(out).tolist() == [256, 258]


def _calling_all(library, arguments):
    """Make a kernel that stores each result of each function, for each thread's own arguments."""
    lines, labels = [], []
    for name, (args, results) in arguments.items():
        lines.append(f"    r = cuda.{library}.{name}({', '.join(args)})")
        for k in range(results):
            lines.append(f"    out[t, {len(labels)}] = r{f'[{k}]' * (results > 1)}")
            labels.append(name)
    scope = {"cuda": cuda, "np": np}
    exec("\n".join(["def each(x, out):", "    t = cuda.threadIdx.x", *lines]), scope)
    return phi.Kernel(cuda.jit(scope["each"])), labels


def _arguments_of_libdevice():
    for name in NAMES:
        returned, parameters = libdevicefuncs.functions[f"__nv_{name}"]
        kinds = [x.ty for x in parameters if not x.is_ptr]
        args = [f"np.{x}(x[t, {k}]{' * 9' * ('int' in str(x))})" for k, x in enumerate(kinds)]
        yield name, (args, len(parameters) - len(kinds) + (str(returned) != "none"))


def _arguments_of_fp16():
    counts = {"hfma": 3, **dict.fromkeys(["hadd", "hsub", "hmul", "hdiv", "hmax", "hmin"], 2)}
    counts |= dict.fromkeys(["heq", "hne", "hlt", "hle", "hgt", "hge"], 2)
    for name in filter(lambda x: x[0] == "h" and half_function(x), cuda.fp16.__all__):
        yield name, ([f"np.float16(x[t, {k}])" for k in range(counts.get(name, 1))], 1)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize(("library", "tolerance"), [("libdevice", 1e-5), ("fp16", 2e-3)])
def test_a_gpu_agrees(library, tolerance):
    arguments = _arguments_of_fp16() if library == "fp16" else _arguments_of_libdevice()
    kernel, labels = _calling_all(library, dict(arguments))
    x = np.array([[0.3, 0.7, 1.9], [2.5, 1.25, 0.4], [0.9, 3.3, -1.1]])
    real, simulated = np.zeros((2, len(x), len(labels)))
    kernel[1, len(x)](x, real)
    with phi.testing.simulate():
        kernel[1, len(x)](x, simulated)
    agrees = np.isclose(simulated, real, tolerance, 1e-6, equal_nan=True).all(0)
    assert [name for name, is_same in zip(labels, agrees, strict=True) if not is_same] == []
