"""`python -m numba_phi` and its commands."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import numba_phi as phi
from numba_phi.__main__ import main
from numba_phi.bench import machines, runner, sweep, workloads


class SmallMachine(machines.Machine):
    bytes_per_us = 1e4

    def shrunk(self, shape):
        return (2, *(min(length, 12) for length in shape[1:])) if shape[1:] else (64,)


def test_the_tour_checks_every_operator(capsys):
    assert main([]) == 0
    rows = capsys.readouterr().out.splitlines()[3:]
    assert len(rows) >= 17
    assert all(row.endswith(" ok") for row in rows)


def test_the_tour_fails_on_a_wrong_result(capsys):
    with mock.patch.object(phi, "triu", phi.tril):
        assert main([]) == 1
    assert capsys.readouterr().out.count("WRONG") == 1


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert np.__version__ in printed
    assert "compute capability" in printed or "cannot be used: NUMBA_ENABLE_CUDASIM" in printed


def test_bench_writes_json(tmp_path, capsys):
    path = tmp_path / "times.json"
    assert main(["bench", "flip_f16", "call_tril_o", "--peers", "numpy", "--json", str(path)]) == 0
    flip, call = json.loads(path.read_text())["rows"]
    assert (flip["name"], call["name"]) == ("flip_f16_last", "call_tril_out")
    assert min(flip["ours"], flip["floor"], call["ours"]) > 0
    assert "[  2/  2] call_tril" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [["nothing"], ["sweep", "flip"], ["--cases", "0"], ["--json", "no/such/folder"]]
)
def test_bench_refuses_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert "error" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "axpy_f16",
        "tril_f32",
        "reduce_channels_bf16",
        "scan_columns",
        "random_noise",
        "flatten_permuted",
        "partial_sum_ctr",
        "polygamma_f32_n2",
        "poisson_50",
        "box_coder_decode",
        "nms_2000",
        "call_axpy_out",
        "call_reduce_out",
    ],
)
def test_bench_times_a_right_result_and_no_wrong_one(name):
    machine = SmallMachine(())
    case = workloads.WORKLOADS[name](machine)
    with phi.backend("cpu"):
        assert runner.measure(name, case, machine)["ours"] > 0
        with pytest.raises(SystemExit, match="wrong result"):
            runner.measure(name, replace(case, ours=lambda *xs: case.ours(*xs) + 1), machine)


@pytest.mark.parametrize("name", ["foreach_adamw_gpt2", "foreach_adamw_lora"])
def test_bench_checks_one_step_of_an_optimizer(name):
    machine = SmallMachine(())
    case = workloads.WORKLOADS[name](machine)
    with phi.backend("cpu"):
        assert runner.measure(name, case, machine)["ours"] > 0
        with pytest.raises(SystemExit, match="wrong result"):  # since the weights have moved on
            runner.measure(name, case, machine)


def test_the_sweep_is_seeded_and_its_cases_are_right(monkeypatch, capsys, tmp_path):
    assert list(sweep.sweep(1, 200)) == list(sweep.sweep(1, 200)) != list(sweep.sweep(2, 200))
    monkeypatch.setattr(sweep, "_MEGABYTES", (0.01, 0.02))
    with phi.backend("cpu"):
        runner.run(sweep.sweep(1, 20), SmallMachine(["numpy"]), True, tmp_path / "sweep.json")
    assert "median over floor" in capsys.readouterr().out
    report = json.loads((tmp_path / "sweep.json").read_text())
    slow = [row for row in report["rows"][:20] if row["ours"] > 1.5 * row["floor"]]
    assert report["summary"]["cases over 1.5 times floor"] == len(slow)


def test_accuracy_prints_its_tables(capsys):
    assert main(["accuracy", "--quick", "--peers"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "| float" in line]
    assert len(rows) > 30
    assert all(float(ours) <= float(limit) for _, _, _, _, limit, ours, *_ in rows)
