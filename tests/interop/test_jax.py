"""What is particular to JAX: keys, loops, weak types, 32 bits, and several devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numba_phi as phi
from kernel_table import snake
from operator_table import TABLE
from support import HAS_GPU, fetch, gradients, listed, run_python, sample

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.unsanitized
noisy = phi.ElementwiseKernel(lambda x, u: x * u)
running_sums = {x: phi.ScanKernel("sum", out_dtypes=f"{x[0]}8")(lambda x: x) for x in ("i4", "u4")}


@pytest.fixture(params=["own way", "as on a GPU"])
def eager(request, monkeypatch):
    """Eager calls run as they do on this platform, and then through XLA whatever it is."""
    if request.param == "as on a GPU":
        monkeypatch.setattr("numba_phi.interop.jax.jax_eager.PLATFORMS", {"cpu", "gpu"})


@pytest.fixture(autouse=True)
def in_32_bits():
    with phi.backend("cpu"), jax.enable_x64(False):
        yield


def test_a_loop_with_recomputation_has_jaxs_own_hessian():
    xs, a = jnp.asarray(sample((4, 3), "f4", 0, 0.5, 2)), jnp.asarray([0.5, 1.0, 1.5])

    def hessian(f):
        def loss(a):
            step = jax.checkpoint(lambda h, x: (f(h * x, a), None))
            return jax.lax.scan(step, jnp.ones(3), xs)[0].sum()

        return jax.jit(jax.hessian(loss))(a)

    want = hessian(lambda x, a: x + jnp.sin(a * x) ** 2 / a)
    np.testing.assert_allclose(hessian(snake), want, 1e-4, 1e-5)


def test_a_key_is_the_seed_in_a_loop_in_a_batch_and_in_a_gradient():
    rates, seeds = jnp.full((2, 8), 30.0), [3, 2**31 - 1, 9]
    keys = jax.vmap(jax.random.key)(jnp.asarray(seeds))

    def draw(key):
        dropped = jax.grad(lambda x: noisy(x, phi.lazy.normal(generator=key)).sum())(rates)
        return jnp.stack([phi.poisson(rates, generator=key), dropped])

    host = np.asarray(rates)
    want = [
        [
            phi.poisson(host, generator=phi.Generator(k)),
            noisy(host / 30, phi.lazy.normal(generator=phi.Generator(k))),
        ]
        for k in seeds
    ]
    np.testing.assert_array_equal(
        jax.lax.scan(lambda _, key: (None, draw(key)), None, keys)[1], want
    )
    np.testing.assert_array_equal(jax.jit(jax.vmap(draw))(keys), want)
    np.testing.assert_array_equal(draw(jax.random.PRNGKey(3)), want[0])
    with pytest.raises(TypeError, match="must be one JAX key"):
        draw(keys)


def test_a_generator_is_refused_where_its_samples_would_repeat(eager):
    rates = jnp.ones(3)
    for f in (lambda x: noisy(x, phi.lazy.uniform())), (lambda x: x + phi.poisson(rates)):
        assert jax.grad(lambda x, f=f: f(x).sum())(rates).shape == (3,)
        for transform in jax.jit, jax.vmap:
            with pytest.raises(TypeError, match="pass a JAX key"):
                transform(f)(rates)


def test_a_python_number_stays_weak_under_jit():
    x, scaled = jnp.ones(4, jnp.bfloat16), phi.ElementwiseKernel(lambda x, p, n: x * p * n)
    got = jax.jit(lambda *args: scaled(*args))(x, 0.1, 3)
    np.testing.assert_array_equal(got, scaled(x, 0.1, 3), strict=True)
    assert jax.grad(lambda p: scaled(x, p, 3).sum().astype("f4"))(0.1) == 12


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_weak_array_is_weak_with_and_without_jit(eager, dtype):
    x, over = jnp.ones(2, dtype), phi.ElementwiseKernel(lambda x, s: x / s)
    for s in jnp.sqrt(64.0), jnp.full(2, 8.0), jnp.asarray(8):
        for f in over, jax.jit(lambda x, s: over(x, s)), jax.jit(lambda x, _, s=s: over(x, s)):
            np.testing.assert_array_equal(f(x, s), x / s, strict=True)


@pytest.mark.parametrize("op", TABLE, ids=lambda op: op.name)
def test_an_eager_call_through_xla_gives_numpys_result(op, monkeypatch):
    monkeypatch.setattr("numba_phi.interop.jax.jax_eager.PLATFORMS", {"cpu", "gpu"})
    arrays = op.arrays(op.shape, "f4")
    got, want = fetch(op.call(*map(jnp.asarray, arrays))), op.call(*arrays)
    for each, expected in zip(listed(got), listed(want), strict=True):
        np.testing.assert_allclose(each, expected, 1e-5, 1e-6, strict=True)


def test_an_eager_call_reads_todays_values_and_raises_its_own_errors(eager):
    weights, scale = (1.0, 2.0), 1.0
    pick = phi.ElementwiseKernel(lambda k, a: weights[k] * a * scale, out_dtypes="f4")
    for scale, a in (1.0, 3.0), (1.0, 4.0), (5.0, 4.0):
        assert pick(jnp.arange(2), a).tolist() == [a * scale, 2 * a * scale]
        with pytest.raises(IndexError):
            pick(jnp.arange(2) + 1, a)
    x = jnp.arange(3.0)
    assert jax.jit(lambda: phi.flip(x, 0).tolist()[0])() == 2  # at once, though inside a trace
    with ThreadPoolExecutor(4) as threads:
        got = list(threads.map(lambda a: noisy(x, float(a)).tolist(), range(200)))
    assert got == [[0, a, 2 * a] for a in range(200)]


def test_inputs_and_results_may_be_donated_at_once(eager):
    n = 4096 if HAS_GPU else 64
    slow = jax.jit(lambda a, c: jax.lax.fori_loop(0, 20, lambda i, h: h @ a, a) * c)
    negated, eye = jax.jit(lambda x: -x, donate_argnums=0), jnp.eye(n)
    for c in range(1, 6):
        y = noisy(x := slow(eye, float(c)), 2.0)
        address = x.unsafe_buffer_pointer() if c == 5 else None
        z = negated(x)
        assert x.is_deleted() and address in (None, z.unsafe_buffer_pointer())
        assert bool((negated(y) == eye * -2 * c).all())


@pytest.mark.gpu
def test_arrays_may_be_donated_after_a_call_that_xla_cannot_run():
    torch = pytest.importorskip("torch")

    @phi.ForRange
    def copy(i, x, out):
        out[i] = x[i]

    negated, out = jax.jit(lambda x: -x, donate_argnums=0), torch.zeros(1 << 20, device="cuda")
    table = phi.SparseTable(4, device="cuda")
    phi.push_box_sparse(table, [7], gradients(1, 4), batch_size=1)
    with jax.enable_x64():
        ids = jnp.array([7])
    for c in 1, 2, 3:
        x = jnp.ones(len(out)) * c
        torch.cuda._sleep(400_000_000)
        copy(len(out), x, out)
        assert c == 1 or not torch.cuda.current_stream().query()
        negated(x).block_until_ready()
        assert x.is_deleted() and out.unique().tolist() == [c]
        for y in noisy(jnp.ones(len(out)), out), phi.pull_box_sparse(table, ids) * c:
            assert not y.committed and negated(y).ravel()[0] == -c
    assert negated(rows := phi.pull_box_sparse(table, ids))[0, 0] == -1
    assert rows.is_deleted()
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        assert negated(noisy(jnp.ones(4), 3.0)).tolist() == [-3] * 4


def test_jit_takes_static_options_and_keeps_the_closure_that_it_traced():
    scale, x = 2.0, jnp.ones((2, 3))
    total = phi.ReduceKernel("sum")(lambda x: scale * x)
    fast = jax.jit(total, static_argnames="axis")
    assert fast(x, axis=1).tolist() == [6, 6]
    scale = 3.0
    assert total(x, axis=1).tolist() == [9, 9]
    assert fast(x, axis=1).tolist() == [6, 6]


@pytest.mark.filterwarnings("error")
def test_a_position_or_a_count_comes_in_32_bits(eager):
    x = jnp.asarray([[1.0, 5.0, 2.0]])
    top, count = phi.ReduceKernel("argmax")(lambda x: x), phi.ReduceKernel("sum")(lambda x: x > 1)
    for f in (lambda x: top(x, axis=1)), (lambda x: count(x, axis=1) - 1), jax.vmap(top):
        for each in f, jax.jit(f):
            np.testing.assert_array_equal(each(x), np.int32([1]), strict=True)


def test_only_a_result_that_might_not_fit_32_bits_is_waited_for(monkeypatch):
    checked = []
    monkeypatch.setattr(
        "numba_phi.interop.jax.jax_buffers.check_fits", lambda *x: checked.append(x)
    )
    x = jnp.asarray([[1, 5, 2]])
    for f, want, waits in [
        (phi.ReduceKernel("argmax")(lambda x: x), 1, 0),
        (phi.ReduceKernel("sum")(lambda x: x > 1), 2, 0),
        (phi.ScanKernel("sum")(lambda x: x > 1), [[0, 1, 2]], 0),
        (phi.FusedKernel(lambda x: x.argmax() + (x > 1).sum()), 3, 0),
        (phi.ReduceKernel("sum")(lambda x: x), 8, 1),
        (phi.FusedKernel(lambda x: x.sum()), 8, 1),
        (phi.FusedKernel(lambda x: (x > 1).sum() * 2**29), 2**30, 0),
        (phi.FusedKernel(lambda x: (x > 2).sum() * 2**30), 2**30, 1),
    ]:
        checked.clear()
        got = jax.jit(lambda x, f=f: f(x))(x).tolist()
        assert (got, len(checked)) == (want, waits)


@pytest.mark.parametrize("length", [3, 70_000])
@pytest.mark.parametrize(
    ("dtype", "last", "step"), [("i4", 2**31 - 1, 1), ("i4", -(2**31), -1), ("u4", 2**32 - 1, 1)]
)
def test_an_integer_result_fits_32_bits_or_is_refused(eager, length, dtype, last, step):
    x = jnp.zeros(length, dtype).at[-1].set(np.array(last, dtype))
    for f in running_sums[dtype], jax.jit(lambda x: running_sums[dtype](x)):
        np.testing.assert_array_equal(f(x), x, strict=True)
        kinds = (jax.errors.JaxRuntimeError, ValueError) if hasattr(f, "lower") else OverflowError
        with pytest.raises(kinds, match=f"{last + step} does not fit"):
            f(x.at[0].set(step)).block_until_ready()


def test_a_result_of_float64_is_rounded_with_a_warning(eager):
    third = phi.ElementwiseKernel(lambda x: x / 3, out_dtypes="f8")
    for f in third, jax.jit(lambda x: third(x)):
        with pytest.warns(UserWarning, match="float64 is rounded to float32"):
            np.testing.assert_array_equal(f(jnp.ones(1)), np.float32([1 / 3]), strict=True)


def test_a_flattened_array_has_its_own_memory_since_it_may_be_donated():
    x = jnp.arange(64.0).reshape(8, 8)
    flat = phi.flatten(x)
    assert flat.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
    np.testing.assert_array_equal(flat, np.arange(64))


def test_what_writes_is_refused_under_jit():
    loop, table = phi.ForRange(lambda i, x: None), phi.SparseTable(3)
    for f in (
        (lambda x: loop(1, x)),
        (lambda x: phi.flip(x, 0, out=x)),
        (lambda x: phi.pull_box_sparse(table, x)),
    ):
        with pytest.raises(TypeError, match="while JAX traces"):
            jax.jit(f)(jnp.arange(3))


def test_results_stay_on_their_device_and_shards_run_apart():
    run_python(
        """
        import jax, jax.numpy as jnp, numpy as np, numba_phi as phi
        from numba_phi.interop.jax import jax_eager
        x, second = np.arange(8.0, dtype="f4").reshape(4, 2), jax.devices()[1]
        product = phi.ElementwiseKernel(lambda x, a: x * x * a)
        for f in product, jax.jit(lambda *xs: product(*xs)):
            assert f(jax.device_put(x, second), 2.0).device == second
        mesh = jax.sharding.Mesh(jax.devices(), ["rows"])
        total = lambda x, a: jax.lax.psum(product(x, a).sum(), "rows")
        loss = jax.shard_map(total, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P())
        np.testing.assert_array_equal(jax.jit(jax.grad(loss, 1))(x, jnp.ones(2)), (x * x).sum(0))
        sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
        np.testing.assert_array_equal(jax.jit(lambda x: phi.flip(x, 0))(sharded), x[::-1])
        for jax_eager.PLATFORMS in set(), {"cpu"}:
            np.testing.assert_array_equal(phi.flip(jnp.asarray(x), 0) + sharded, x[::-1] + x)
            mixed = product(jnp.asarray(x), jax.device_put(x, second))
            assert (mixed.device, mixed.committed) == (second, True)
        with np.testing.assert_raises_regex(TypeError, "several devices, so call under jax.jit"):
            phi.flip(sharded, 0)
        with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
            sharded, a = jax.device_put(x, jax.P("rows")), jnp.ones(2)
            grads = jax.jit(jax.grad(lambda *xs: product(*xs).sum(), (0, 1)))(sharded, a)
            np.testing.assert_equal(jax.device_get(grads), (2 * x, (x * x).sum(0)))
            pushed = jax.jit(lambda x: jax.jvp(lambda x: product(x, a), [x], [x])[1])(sharded)
            np.testing.assert_array_equal(pushed, 2 * x * x)
        """,
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="2",
        NUMBA_PHI_BACKEND="cpu",
    )
