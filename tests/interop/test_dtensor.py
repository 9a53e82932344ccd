"""`DTensor`s, with a process for each rank, and a decoder that trains with and without them."""

import contextlib
import functools

import pytest

import numba_phi as phi
from ranks import run_ranks

torch = pytest.importorskip("torch")
decoder = pytest.importorskip("tiny_decoder")
run = functools.partial(run_ranks, script="dtensor_ranks.py")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.unsanitized])]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize(
    "compiler",
    [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("aot_eager", "inductor"))],
)
def test_a_decoder_follows_the_plain_models_losses(place, compiler):
    torch.compiler.reset()
    wrap = functools.partial(torch.compile, fullgraph=True, backend=compiler, disable=not compiler)
    model = decoder.Decoder(decoder.OURS, place)
    with phi.backend("cpu") if place == "cpu" else contextlib.nullcontext():
        decoder.check_losses(model, decoder.batch(place), place, wrap)


def test_a_decoder_with_tensor_parallelism_follows_them_too(tmp_path):
    run("tensor_parallel,refusals", tmp_path, 2)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_values_and_gradients_are_those_of_the_whole(tmp_path, ranks):
    """Four ranks are a mesh of two axes."""
    run("values,second_derivatives,placements,noise,outs,lists", tmp_path, ranks)


@pytest.mark.slow
def test_dtensors_under_the_compiler(tmp_path):
    run("compiled", tmp_path, 2)


@pytest.mark.slow
def test_a_decoder_with_fsdp2_around_tensor_parallelism(tmp_path):
    run("fully_sharded", tmp_path, 4)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_dtensors_on_a_gpu(tmp_path):
    run("on_a_gpu", tmp_path, 1)
