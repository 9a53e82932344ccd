"""Seeded random bodies that are smooth almost everywhere, for their first and second derivatives.

The oracle runs the same source on mpmath's numbers, and takes differences with 60 digits.
"""

import cmath
import math
import random
from types import SimpleNamespace

import mpmath as mp
import numba
import numpy as np

import numba_phi as phi

# Each keeps its arguments inside its domain, for any real values.
FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (1.5 + {} ** 2))", "(-{})"),
    *("({} ** 3)", "((1 + {} ** 2) ** np.tanh({}))", "((2 + abs({})) ** -2)", "({} % 1.7)"),
    *("math.exp(math.sin({}))", "math.log(2 + math.cos({}))", "math.log1p(abs({}))"),
    *("math.sqrt(0.5 + {} ** 2)", "math.atan({})", "math.atan2({}, {})", "math.hypot({}, {})"),
    *("math.erf({})", "math.asinh({})", "math.lgamma(0.3 + abs({}))", "np.logaddexp({}, {})"),
    *("phi.digamma(1 + abs({}))", "np.sinc({})", "max({}, {})", "np.minimum({}, {})"),
    *("np.clip({}, -0.7, 0.9)", "np.where({} > 0.2, {}, {})", "({} if {} < {} else 0.5)"),
    *("(math.floor({}) * {})", "abs(cmath.exp(1j * {}) + {})", "(complex({}, {}) ** 2).imag"),
]
_ELEMENTARY = "exp", "sin", "cos", "log", "log1p", "sqrt", "atan", "atan2", "hypot", "erf", "asinh"
_EXACT = {
    "math": SimpleNamespace(
        **{name: getattr(mp, name) for name in (*_ELEMENTARY, "floor")}, lgamma=mp.loggamma
    ),
    "np": SimpleNamespace(
        tanh=mp.tanh,
        sinc=mp.sincpi,
        minimum=min,
        logaddexp=lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
        clip=lambda x, low, high: min(max(x, low), high),
        where=lambda condition, a, b: a if condition else b,
    ),
    "cmath": mp,
    "complex": mp.mpc,
    "phi": SimpleNamespace(digamma=mp.digamma),
    "numba": SimpleNamespace(njit=lambda function: function),
}


class SmoothBody:
    def __init__(self, seed):
        self.seed, self._rng, self._lines, self._count = seed, random.Random(seed), [], 0
        self.name = self._function("abc", 0)
        self.source = "\n".join(self._lines)

    def _expression(self, names, depth):
        if not depth:
            return self._rng.choice(names)
        form = self._rng.choice(FORMS)
        parts = [self._expression(names, self._rng.randrange(depth)) for _ in form.split("{}")[1:]]
        return form.format(*parts)

    def _function(self, parameters, nesting):
        rng, names, self._count = self._rng, list(parameters), self._count + 1
        name, decorator = f"f{self._count}", "@numba.njit" * (nesting and rng.random() < 0.3)
        lines = [decorator, f"def {name}({', '.join(names)}):"]
        for k in range(rng.randint(1, 3 - nesting)):
            a, b, c = (self._expression(names, rng.randint(1, 2)) for _ in range(3))
            v, old = f"v{k}", rng.choice(names)
            helper = self._function("ab", 1) if not nesting and rng.random() < 0.3 else None
            statements = [
                f"{v} = {a}",
                f"{v}, {old} = {a}, {b}",
                f"if {a} > 0.3:\n        {v} = {b}\n    else:\n        {v} = 1",
                f"if {a} < -0.4:\n        return {b}\n    {v} = {c}",
                f"{v} = 0\n    for j in range(3):\n        {v} = math.sin({v} + j) * {a}",
                f"{v} = 0.0\n    while {v} < 2:\n        {v} += 0.6 + math.sin({v} * {a}) ** 2",
                f"{v} = 0.5\n    for t in ({a}, {old}):\n        {v} = {v} * t + 1",
            ]
            lines.append(
                "    " + (f"{v} = {helper}({a}, b={old})" if helper else rng.choice(statements))
            )
            names.append(v)
        self._lines += [*lines, f"    return {self._expression(names, 2)} * {names[-1]}"]
        return name

    def _defined(self, scope):
        exec(self.source, scope)
        return scope[self.name]

    def _exact(self, point, direction):
        """Return the gradient, and the Hessian times a direction."""
        function, step = self._defined(dict(_EXACT)), mp.mpf(10) ** -20

        def gradient(along):
            at = mp.matrix(list(point)) + mp.matrix(list(direction)) * along
            moves = [mp.eye(3)[:, k] * step for k in range(3)]
            return mp.matrix([function(*at + d) - function(*at - d) for d in moves]) / (2 * step)

        with mp.workdps(60):
            return [
                list(map(float, x))
                for x in (gradient(0), (gradient(step) - gradient(-step)) / (2 * step))
            ]

    def kernel(self):
        scope = {"math": math, "cmath": cmath, "np": np, "phi": phi, "numba": numba}
        return phi.ElementwiseKernel(self._defined(scope))

    def arguments(self):
        return [np.float64] * 3

    def differences(self, backend):
        """Describe each way in which the kernel's derivatives depart from the oracle's."""
        import torch

        points, directions = np.random.default_rng(self.seed).normal(size=(2, 3, 8))
        xs = [torch.tensor(x, requires_grad=True) for x in points]
        with phi.backend(backend):
            first = torch.autograd.grad(self.kernel()(*xs).sum(), xs, create_graph=True)
            second = torch.autograd.grad(first, xs, list(torch.tensor(directions)))
        got = [torch.stack(each).detach().numpy().T for each in (first, second)]
        want = np.swapaxes(list(map(self._exact, points.T, directions.T)), 0, 1)
        return [
            f"seed {self.seed}, {backend}: derivative {order} is {a.tolist()}, not {b.tolist()}"
            for order, a, b in zip((1, 2), got, want, strict=True)
            if not np.allclose(a, b, 1e-9, 1e-11)
        ]
