"""Seeded random bodies, each beside its value under `documented_rules`.

A `Batch` is one kernel that calls several bodies, since a compile costs more than a body does.
"""

import math
import random
from typing import Any, NamedTuple

import ml_dtypes
import numba
import numpy as np

import documented_rules as rules
import numba_phi as phi
from documented_rules import C8, C16, F4, F8, I8, U8, B, Unspecified, convert, is_whole, join
from numba_phi.compiler.compilers import cuda

HALVES = np.dtype("f2"), np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
DTYPES = [B, *INTEGERS, I8, U8, U8, *HALVES, F4, F4, F8, C8, C16]
INT_LITERALS = (
    0,
    1,
    2,
    3,
    7,
    10,
    -1,
    -3,
    31,
    63,
    64,
    70,
    255,
    2**31,
    2**63 - 1,
    2**63 + 5,
    2**64 - 1,
)
FLOAT_LITERALS = 0.0, -0.0, 0.1, 0.5, -1.5, 3.0, 1e10, 1e-30, 2.0**63
FLOAT_EDGES = (
    *FLOAT_LITERALS,
    1,
    -1,
    2.5,
    math.inf,
    -math.inf,
    math.nan,
    1e-40,
    3e38,
    -1e19,
    256,
    2**31,
)
PARAMETERS = "a", "b", "c"
ROWS = 24


class Node(NamedTuple):
    """An expression."""

    text: str
    dtype: np.dtype
    value: Any  # a function of the variables' values
    is_literal: bool = False
    is_wide: bool = False  # it is a float64 in order to hold both an integer and a float32


def _variable(name, dtype, is_wide=False):
    return Node(name, dtype, lambda env: env[name], False, is_wide)


def _as(node, dtype):
    return node._replace(dtype=dtype, value=lambda env: convert(node.value(env), dtype))


def _returned(node):
    """Python 3.12 copies a short `return` into the branches before it, which then do not join."""
    return node.text if node.is_literal else f"({node.text}, 0, 0, 0)[0]"


def _narrowed(nodes):
    if not any(node.dtype in (F4, C8) for node in nodes):
        return nodes
    return [_as(node, C8 if node.dtype.kind == "c" else F4) for node in nodes]


class Function:
    """A random function of some dtypes: its `lines`, its result's `dtype`, and `run`."""

    def __init__(self, batch, dtypes, narrows, depth=0, are_wide=(False,) * 3):
        self._batch, self._rng, self._narrows, self._depth = batch, batch.rng, narrows, depth
        self.name, self._names = batch.new_name("f"), PARAMETERS[: len(dtypes)]
        self._known = list(map(_variable, self._names, dtypes, are_wide))
        self.lines, self._steps = [f"def {self.name}({', '.join(self._names)}):"], []
        kinds = [self._assignment, self._assignment, self._branch, self._loop, self._hash]
        for _ in range(self._rng.randint(0, 3 - depth)):
            self._rng.choice(kinds)()
        if batch.raises and self._rng.random() < 0.1:
            self._raise()
        self.is_approximate = not depth and self._rng.random() < 0.2
        result = self._operation(rules.APPROXIMATE, 1) if self.is_approximate else self._computed(2)
        if not self.is_approximate and self._rng.random() < 0.3:
            test, early = self._computed(1), self._expression(1)
            self.lines.append(f"    if {test.text}:\n        return {_returned(early)}")
            self._result = self._either(test, early, result)
        else:
            self._result = result
        self.lines.append(f"    return {_returned(result)}")
        self.dtype, self.is_wide = self._result.dtype, self._result.is_wide

    def run(self, *values):
        env = dict(zip(self._names, values, strict=True))
        for step in self._steps:
            step(env)
        return self._result.value(env)

    # ---- Expressions ----

    def _literal(self):
        if self._rng.random() < 0.65:
            number = self._rng.choice(INT_LITERALS)
            return Node(f"({number})", U8 if number >= 2**63 else I8, lambda env: number, True)
        number = self._rng.choice(FLOAT_LITERALS)
        return Node(f"({number})", F8, lambda env: np.float64(number), True)

    def _expression(self, depth):
        return self._literal() if self._rng.random() < 0.3 else self._computed(depth)

    def _computed(self, depth):
        """Return an expression that is no literal, since Python itself computes with those."""
        pick = self._rng.random()
        if not depth or pick < 0.1:
            return self._rng.choice(self._known + self._known[-1:])
        if pick < 0.2:
            test, a, b = self._computed(depth - 1), self._computed(depth - 1), self._expression(0)
            return self._either(test, a, b)._replace(
                text=f"({a.text} if {test.text} else {b.text})"
            )
        if pick < 0.24:
            test, *pair = self._computed(depth - 1), self._computed(depth - 1), self._expression(0)
            a, b = _narrowed(pair) if self._narrows else pair
            node = self._either(test, a, b, joins=False)
            value = lambda env: (a.value(env), b.value(env), node.value(env))[2]  # noqa: E731
            text = f"np.where({test.text}, {a.text}, {b.text})"
            return Node(text, node.dtype, value)
        if pick < 0.3 and self._depth < 2:
            return self._call()
        table = rules.MIXING if pick < 0.65 else rules.PLAIN if pick < 0.9 else self._batch.casts
        return self._operation(table, depth)

    def _operation(self, table, depth):
        while True:
            form = self._rng.choice(list(table))
            nodes = [self._computed(depth - 1)]
            nodes += [self._expression(depth - 1) for _ in range(form.count("{}") - 1)]
            self._rng.shuffle(nodes)
            if form == "({} ** {})" and not self._batch.raises:
                nodes[1] = self._apply("({} & {})", rules.PLAIN, [self._computed(0), _SMALL])
            if form == "int({})" and nodes[0].dtype == U8 and not self._batch.raises:
                nodes[0] = self._apply("({} >> {})", rules.PLAIN, [nodes[0], _SMALL])
            if all(nodes) and (node := self._apply(form, table, nodes)):
                return node

    def _apply(self, form, table, nodes):
        narrows = self._narrows and (table is rules.MIXING or table is rules.APPROXIMATE)
        operands = _narrowed(nodes) if narrows else nodes
        if found := table[form](*(node.dtype for node in operands)):
            text, (dtype, compute) = form.format(*(node.text for node in nodes)), found
            value = lambda env: compute(*(node.value(env) for node in operands))  # noqa: E731
            return Node(text, dtype, value)

    def _either(self, test, a, b, joins=True):
        """Join two paths. A double gives way to a float32, and an integer does not."""
        dtype, is_wide = join(a.dtype, b.dtype), a.is_wide or b.is_wide
        if joins and self._narrows and any(x.dtype in (F4, C8) for x in (a, b)):
            is_wide |= any(x.dtype.kind in "iu" for x in (a, b))
            dtype = dtype if is_wide else C8 if dtype.kind == "c" else F4
        value = lambda env: convert((a if test.value(env) != 0 else b).value(env), dtype)  # noqa: E731
        return Node("", dtype, value, False, is_wide and dtype == F8)

    def _call(self):
        args = [self._computed(0), self._expression(0)]
        decorator = self._rng.choice(["", "", "@numba.njit", "@cuda.jit(device=True)"])
        dtypes, narrows = [x.dtype for x in args], self._narrows and not decorator
        helper = Function(self._batch, dtypes, narrows, self._depth + 1, [x.is_wide for x in args])
        self._batch.lines += [decorator, *helper.lines]
        text = f"{helper.name}({args[0].text}, {self._rng.choice(['', 'b='])}{args[1].text})"
        value = lambda env: helper.run(*(x.value(env) for x in args))  # noqa: E731
        return Node(text, helper.dtype, value, False, helper.is_wide)

    # ---- Statements ----

    def _define(self, name, node):
        self._steps.append(lambda env: env.update({name: node.value(env)}))
        self._known.append(_variable(name, node.dtype, node.is_wide))

    def _assignment(self):
        name, node = self._batch.new_name("v"), self._computed(2)
        self.lines.append(f"    {name} = {node.text}")
        self._define(name, node)

    def _branch(self):
        name, test = self._batch.new_name("v"), self._computed(1)
        a, b = self._computed(1), self._expression(1)
        self.lines.append(f"    if {test.text}:\n        {name} = {a.text}")
        self.lines.append(f"    else:\n        {name} = {b.text}")
        self._define(name, self._either(test, a, b))

    def _loop(self):
        """Add a loop whose variable is cast to one dtype, so that its type is plain."""
        name, counter, first = (
            self._batch.new_name("v"),
            self._batch.new_name("j"),
            self._computed(1),
        )
        count, cast = self._computed(0), f"np.{first.dtype.name}({{}})"
        if cast not in self._batch.casts or count.dtype.kind == "c":
            return
        before, is_while = list(self._known), self._rng.random() < 0.5
        self._known = [*before, _variable(name, first.dtype, first.is_wide)]
        self._known += [_variable(counter, I8)] * is_while
        step = self._apply(cast, rules.CASTS, [self._computed(2)])
        self._known = before
        if not step:
            return
        turns = f"np.int64({count.text}) & 3"
        self.lines.append(f"    {name} = {first.text}")
        if is_while:
            self.lines.append(f"    {counter} = 0\n    while {counter} < {turns}:")
            self.lines.append(f"        {name} = {step.text}\n        {counter} += 1")
        else:
            self.lines.append(f"    for _ in range({turns}):\n        {name} = {step.text}")

        def value(env):
            env[name] = first.value(env)
            for turn in range(convert(count.value(env), I8) & 3):
                env[counter] = turn
                env[name] = step.value(env)
            return env[name]

        self._define(name, first._replace(value=value))

    def _hash(self):
        """Add a loop whose variable starts as a literal, and takes its type from the step."""
        name, key = self._batch.new_name("v"), self._computed(0)
        if is_whole(key.dtype):
            self.lines.append(f"    {name} = 17\n    for _ in range(3):")
            self.lines.append(f"        {name} *= 1000003\n        {name} += {key.text}")
            dtype = rules.arithmetic(key.dtype)
            total = lambda env: 17 * 1000003**3 + key.value(env) * (1000003**2 + 1000004)  # noqa: E731
            self._define(name, _as(key._replace(value=total), dtype))

    def _raise(self):
        test, message = self._computed(1), self._batch.new_name("error ")
        kind = self._rng.choice([AssertionError, KeyError, ZeroDivisionError])
        if kind is AssertionError:
            self.lines.append(f"    assert not {test.text}, {message!r}")
        else:
            self.lines.append(f"    if {test.text}:\n        raise {kind.__name__}({message!r})")

        def step(env):
            if test.value(env) != 0:
                raise kind(message)

        self._steps.append(step)


_SMALL = Node("15", I8, lambda env: 15, True)


def _column(rng, dtype):
    if dtype.kind == "c":
        parts = np.stack([_column(rng, np.finfo(dtype).dtype) for _ in range(2)], 1)
        return parts.view(dtype)[:, 0]
    if is_whole(dtype):
        low, high = (0, 1) if dtype == B else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        edges = [x for x in (*INT_LITERALS, low, low + 1, high) if low <= x <= high]
        draws = [
            rng.choice([*edges, low, high, *[rng.randint(low, high)] * 6]) for _ in range(ROWS)
        ]
    else:
        draws = [rng.choice([rng.choice(FLOAT_EDGES), rng.gauss(0, 3)]) for _ in range(ROWS)]
    return np.array(draws, None if dtype in HALVES else dtype).astype(dtype)


class Batch:
    """One kernel of either kind, its inputs, and what each of its bodies must give."""

    def __init__(self, seed, size):
        self.rng = rng = random.Random(seed)
        self.seed, self.lines, self._count = seed, [], 0
        self.is_for_range, self.raises = rng.random() < 0.35, rng.random() < 0.15
        pool = rng.choice([DTYPES, DTYPES, [B, *INTEGERS, U8, U8], [*HALVES, F4, F4, INTEGERS[1]]])
        dtypes = [rng.choice(pool) for _ in PARAMETERS]
        with np.errstate(all="ignore"):
            self.inputs = [_column(rng, dtype) for dtype in dtypes]
        seen = self._seen(dtypes)
        narrows = not (self.is_for_range or F8 in seen or C16 in seen or rng.random() < 0.2)
        self.casts = {
            k: v for k, v in rules.CASTS.items() if not (narrows and v(B)[0] in (F8, C16))
        }
        self.bodies = [Function(self, seen, narrows) for _ in range(size)]
        self.out_dtypes = [self._stored(body, narrows) for body in self.bodies]
        self.lines += [line for body in self.bodies for line in body.lines]
        if self.is_for_range:
            outs = [f"out{k}" for k in range(size)]
            self.lines.append(f"def kernel(i, a, b, c, {', '.join(outs)}):")
            pairs = zip(outs, self.bodies, strict=True)
            self.lines += [f"    {out}[i] = {f.name}(a[i], b[i], c[i])" for out, f in pairs]
        else:
            self.lines.append("def kernel(a, b, c):" + "\n    np.float64" * (not narrows))
            self.lines.append(f"    return {''.join(f'{f.name}(a, b, c), ' for f in self.bodies)}")
        self.source = "\n".join(self.lines)
        with np.errstate(all="ignore"):
            columns = [x.tolist() if is_whole(x.dtype) else x for x in self.inputs]
            self._rows = [list(map(convert, row, seen)) for row in zip(*columns, strict=True)]

    def new_name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _seen(self, dtypes):
        """Return the dtypes in which the bodies see the inputs, by docs/kernels.md."""
        if self.is_for_range:
            return [F4 if dtype in HALVES else dtype for dtype in dtypes]
        common = np.result_type(*(HALVES[0] if dtype in HALVES else dtype for dtype in dtypes))
        seen = []
        for dtype in dtypes:
            if dtype in HALVES or not is_whole(dtype):
                seen.append(join(np.finfo(common).dtype, C8 if dtype.kind == "c" else F4))
            elif dtype.kind == "u":
                seen.append(U8 if U8 in (common, dtype) else np.dtype(f"i{2 * dtype.itemsize}"))
            else:
                seen.append(dtype)
        return seen

    def _stored(self, body, narrows):
        if body.dtype.kind != "c" and not body.is_approximate and self.rng.random() < 0.2:
            return self.rng.choice([B, *INTEGERS, F4])
        return {F8: F4, C16: C8}.get(body.dtype, body.dtype) if narrows else body.dtype

    def kernel(self):
        scope = {"np": np, "math": math, "numba": numba, "cuda": cuda}
        exec(self.source, scope)
        if self.is_for_range:
            return phi.ForRange(scope["kernel"])
        return phi.ElementwiseKernel(scope["kernel"], out_dtypes=self.out_dtypes)

    def arguments(self, rows=slice(None)):
        inputs = [x[rows] for x in self.inputs]
        if not self.is_for_range:
            return inputs
        return [len(inputs[0]), *inputs, *(np.zeros(len(inputs[0]), x) for x in self.out_dtypes)]

    def _expected(self, row):
        """Return each body's value, with None where the rules leave it open, or else an error."""
        values = []
        for body, dtype in zip(self.bodies, self.out_dtypes, strict=True):
            try:
                values.append(convert(body.run(*row), dtype))
            except Unspecified:
                if self.raises:  # which may decide whether it raises
                    return None
                values.append(None)
            except (
                AssertionError,
                KeyError,
                ZeroDivisionError,
                ValueError,
                OverflowError,
            ) as error:
                return error
        return values

    def differences(self, backend):
        """Run the kernel, and describe each way in which it departs from the rules."""
        with np.errstate(all="ignore"):
            expected = list(map(self._expected, self._rows))
        kernel, found = self.kernel(), []
        errors = {_shown(each) for each in expected if isinstance(each, Exception)}
        with phi.backend(backend):
            if errors:
                try:
                    kernel(*self.arguments([k for k, x in enumerate(expected) if x is not None]))
                    found.append(f"raised nothing, and not one of {errors}")
                except Exception as error:
                    found += [f"raised {error!r}, not one of {errors}"] * (
                        _shown(error) not in errors
                    )
            rows = [k for k, each in enumerate(expected) if isinstance(each, list)]
            args = self.arguments(np.array(rows, int))
            results = kernel(*args) or args[1 + len(PARAMETERS) :]
        for column, (body, got) in enumerate(zip(self.bodies, results, strict=True)):
            for value, k in zip(got, rows, strict=True):
                if not _agrees(value, want := expected[k][column], body):
                    found.append(f"{body.name}{tuple(self._rows[k])} gave {value!r}, not {want!r}")
                    break
        return [f"seed {self.seed}, {backend}: {each}" for each in found]


def _shown(error):
    return "OverflowError" if isinstance(error, OverflowError) else repr(error)


def _agrees(got, want, body):
    if want is None or is_whole(got.dtype):
        return want is None or got.item() == want
    if body.is_approximate and np.isfinite(want):
        info = max(np.finfo(got.dtype), np.finfo(body.dtype), key=lambda each: each.eps)
        return abs(complex(got) - complex(want)) <= 16 * float(info.eps) * abs(
            complex(want)
        ) + float(info.tiny)
    pairs = (got.real, want.real), (got.imag, want.imag)
    return all((a != a and b != b) or a.tobytes() == b.tobytes() for a, b in pairs)
