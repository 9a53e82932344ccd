"""Tensors that PyTorch's own operators take: lazy views, and 0-d tensors on the host."""

import pytest
from numba import cuda

import numba_phi as phi
from support import run_python

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.unsanitized,
    *(
        pytest.mark.filterwarnings(f"ignore::{category}:torch")
        for category in ("DeprecationWarning", "FutureWarning", "UserWarning")
    ),
]
close = torch.testing.assert_close
product = phi.ElementwiseKernel(lambda x, y: x * y)


@phi.ForRange
def scale(i, x, factor):
    x[i] *= factor[()]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def z(request):
    with phi.backend("cpu"):
        yield torch.tensor([1 + 2j, 3 - 4j], device=request.param)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_conjugate_and_negative_views_are_read(z):
    negative = z.conj().imag
    assert negative.is_neg()
    close(product(z.conj(), z), z.conj() * z)
    close(phi.flip(negative, 0), -z.imag.flip(0))
    close(phi.ReduceKernel("sum")(lambda x: x)(z.conj()), z.sum().conj())
    close(compiled(lambda z: product(z.conj(), z))(z), z.conj() * z)
    close(torch.vmap(product)(z.conj(), z), z.conj() * z)
    z.requires_grad_()
    losses = [f(z.conj(), z * 3j).imag.sum() for f in (product, torch.mul)]
    close(*(torch.autograd.grad(loss, z) for loss in losses))


def test_conjugate_and_negative_views_are_written(z):
    base = torch.zeros_like(z)
    assert product(z, z, out=(out := base.conj())) is out
    close(base, (z * z).conj().resolve_conj())
    base = z.clone()
    scale(2, base.conj(), torch.tensor(1j, device=z.device))
    close(base, z * -1j)


def test_a_plain_kernel_takes_a_negative_view(z):
    @phi.Kernel
    @cuda.jit
    def increment(x):
        x[cuda.grid(1)] += 1

    want = z - 1j
    with phi.backend("cuda"):
        increment[1, 2](z.conj().imag)
    close(z, want)


@pytest.mark.gpu
def test_a_scalar_tensor_on_the_host_goes_beside_tensors_on_a_gpu():
    x = torch.arange(8.0, device="cuda", requires_grad=True)
    step = torch.tensor(4.0, requires_grad=True)
    for f in product, lambda x, step: product(step, x), compiled(lambda *xs: product(*xs)):
        close(y := f(x, step), x * step)
        close(*(torch.autograd.grad(each.sum(), (x, step)) for each in (y, x * step)))
    x, step = x.detach(), step.detach()
    close(product(x, step, out=torch.empty_like(x)), x * 4)
    close(torch.vmap(product, (0, None))(x, step), x * 4)
    scale(8, y := x.clone(), step)
    close(y, x * 4)
    with pytest.raises(ValueError, match="must be on one device"):
        product(x, step[None])


def test_a_pytorch_that_lacks_a_private_name_is_named():
    script = """
        import pytest, torch, numba_phi as phi
        del torch._C._current_graph_task_id
        cause = "does not fit PyTorch .* has no torch._C._current_graph_task_id"
        with pytest.raises(ImportError, match=cause):
            phi.flip(torch.ones(2), 0)
        """
    run_python(script)
