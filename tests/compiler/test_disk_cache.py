"""The library's kernels are kept between processes, and never go stale."""

import os
import py_compile
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest

import numba_phi as phi
from numba_phi import compiler
from numba_phi.backends.cpu import target as cpu
from numba_phi.backends.gpu import gpu_compiler
from numba_phi.backends.gpu import target as gpu
from numba_phi.compiler import disk_cache
from numba_phi.compiler.jit import jitable
from numba_phi.compiler.launch import Launch
from support import HAS_GPU, run_python

LAUNCH = mock.Mock(Launch, key=lambda: "numba_phi.kernels.flip.body", is_library_code=lambda: True)
LAUNCH.name = "flip"
TALLY = "numba_phi.tally"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_PHI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A tiny package, which the cache takes for ours."""
    for folder in "kernels", "bench", "interop":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "flip.py").write_text("def body(x):\n    return x + 1\n")
    monkeypatch.setattr(compiler, "__file__", str(tmp_path / "compiler" / "__init__.py"))
    for name in "SOURCES_AT_IMPORT", "_SETTINGS_AT_IMPORT", "_build_digest":
        monkeypatch.setattr(disk_cache, name, getattr(disk_cache, name))
    disk_cache._build_digest = disk_cache._build_digest.__wrapped__
    return tmp_path


def name_in_a_new_process(hardware="this one"):
    disk_cache.SOURCES_AT_IMPORT = compiler.source_stamps()
    disk_cache._SETTINGS_AT_IMPORT = disk_cache._settings()
    return disk_cache.entry_name(LAUNCH, hardware)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_only_the_code_of_kernels_changes_a_name(package):
    name = name_in_a_new_process()
    for folder in "bench", "interop":
        edit(package / folder / "flip.py", "+ 1", "+ 2")
        assert disk_cache.entry_name(LAUNCH, "this one") == name
    edit(package / "kernels" / "flip.py", "    return", "    # a comment\n    return")
    assert name_in_a_new_process() == name
    assert name_in_a_new_process("other hardware") not in (name, None)
    edit(package / "kernels" / "flip.py", "+ 1", "+ 1.0")
    assert name_in_a_new_process() not in (name, None)


def test_a_name_follows_the_stale_bytecode_that_an_import_would_take(package):
    source, name = package / "kernels" / "flip.py", name_in_a_new_process()
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = source.stat()
    edit(source, "+ 1", "- 1")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert name_in_a_new_process() == name


@pytest.mark.parametrize("text", ["", "def body(x):\n    return x + 10\n", "def body(", None])
def test_nothing_is_kept_once_a_source_differs_from_what_was_imported(package, text):
    assert name_in_a_new_process()
    source = package / "kernels" / "flip.py"
    source.unlink() if text is None else source.write_text(text)
    assert disk_cache.entry_name(LAUNCH, "this one") is None


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("OPT", 0),
        ("LOOP_VECTORIZE", 0),
        ("BOUNDSCHECK", 1),
        ("DEBUGINFO_DEFAULT", 1),
        ("CUDA_DEBUGINFO_DEFAULT", 1),
        ("FORCE_CUDA_CC", (8, 0)),
    ],
)
def test_a_compilers_setting_changes_a_name(package, monkeypatch, setting, value):
    name = name_in_a_new_process()
    assert getattr(numba.config, setting) != value
    monkeypatch.setattr(numba.config, setting, value)
    assert disk_cache.entry_name(LAUNCH, "this one") is None  # helpers may be compiled already
    assert name_in_a_new_process() not in (name, None)


def test_a_version_changes_a_name_and_the_number_of_threads_does_not(package, monkeypatch):
    name = name_in_a_new_process()
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 77)
    assert name_in_a_new_process() == name
    monkeypatch.setattr(numba, "__version__", numba.__version__ + ".1")
    assert name_in_a_new_process() not in (name, None)


def test_a_body_outside_the_digested_folders_stays_off_the_disk(package, monkeypatch):
    monkeypatch.setattr(LAUNCH, "key", lambda: "numba_phi.bench.flip.body")
    assert name_in_a_new_process() is None


def test_the_entries_unused_for_longest_go_and_other_files_stay(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 7500)
    names = [f"kernel_{k:032x}" for k in range(5)]
    for age, name in enumerate(names[:3]):
        disk_cache.store(name, bytes(1000))
        os.utime(cache / name, (age, age))
    for name in "notes.txt", f"{names[4]}.0123.part":  # the second is from a killed process
        (cache / name).write_bytes(bytes(9000))
        os.utime(cache / name, (0, 0))
    assert disk_cache.load(names[0]) == bytes(1000)
    disk_cache.store(names[3], bytes(1000))
    assert set(os.listdir(cache)) == {names[0], names[2], names[3], "notes.txt", TALLY}


def test_the_folder_is_seldom_listed_and_never_holds_more_than_the_limit(cache, monkeypatch):
    cache.mkdir()
    for k in range(300):  # from a release that kept no tally
        (cache / f"old_{k:032x}").write_bytes(bytes(1000))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 256 << 10)
    with mock.patch.object(disk_cache, "_evict", wraps=disk_cache._evict) as listing:
        for k in range(200):
            disk_cache.store(f"kernel_{k:032x}", bytes(900))
            size = sum(entry.stat().st_size for entry in os.scandir(cache))
            assert 190 << 10 < size <= 256 << 10
    assert listing.call_count == 1 + 199 // 33


def test_a_damaged_or_unwritable_cache_holds_nothing(cache, monkeypatch):
    disk_cache.store("entry", b"machine code")
    (cache / "entry").write_bytes((cache / "entry").read_bytes()[:-1])
    assert disk_cache.load("entry") is None
    monkeypatch.setenv("NUMBA_PHI_CACHE_DIR", str(cache / "entry" / "under a file"))
    disk_cache.store("entry", b"machine code")
    assert disk_cache.load("entry") is None


def test_several_writers_and_readers_see_only_whole_entries(cache):
    def write_and_read(k):
        disk_cache.store("entry", bytes([k]) * 100_000)
        return disk_cache.load("entry")

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(seen)) == 1 for seen in pool.map(write_and_read, range(40)))
    assert set(os.listdir(cache)) == {"entry", TALLY}


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_go_on_the_disk_unless_they_name_what_has_no_digest(backend, cache, monkeypatch):
    target, compiler = (cpu.CPU, cpu) if backend == "cpu" else (gpu.gpu(0), gpu_compiler)
    with phi.backend(backend), mock.patch.object(target, "prepare", wraps=target.prepare) as spy:
        opaque = jitable(lambda x: x + 1)
        assert phi.ElementwiseKernel(lambda x: opaque(x))(1.0) == 2
        assert not cache.exists()
        phi.flip(np.zeros((3, 1, 5, 2, 7), "u2"), [0, 3])
    launch = spy.call_args.args[0]
    target.cache._build(launch)
    assert len({*os.listdir(cache)} - {TALLY}) == 1
    monkeypatch.setattr(compiler, "_entry_point", None)  # so that only loading can work
    assert target.cache._build(launch)


# Prints the result, and how many kernels were compiled for it.
PROGRAM = """
    import pathlib, sys
    sys.path.insert(0, sys.argv[1])
    import numba_phi as phi
    from numba_phi.backends.cpu import target as cpu
    from numba_phi.backends.gpu import gpu_compiler
    compiled = []
    for module in cpu, gpu_compiler:
        module._entry_point = lambda launch, real=module._entry_point: (
            compiled.append(launch) or real(launch)
        )
    source = pathlib.Path(sys.argv[1], "numba_phi", "kernels", "partial_sum.py")
    if sys.argv[2:]:
        source.write_text(source.read_text().replace("operator.add", "operator.__sub__"))
    print(phi.partial_sum([[[1, 2]], [[10, 20]]]).tolist(), len(compiled))
"""


def test_each_process_runs_its_own_code_and_the_next_one_loads_it(cache, tmp_path):
    shutil.copytree(Path(phi.__file__).parent, tmp_path / "numba_phi")
    environment = {"NUMBA_PHI_BACKEND": "cuda" if HAS_GPU else "cpu"}
    printed = [
        run_python(PROGRAM, str(tmp_path), *edits, **environment).strip()
        for edits in (["edit the source after importing it"], [], [])
    ]
    assert printed == ["[[11, 22]] 1", "[[-11, -22]] 1", "[[-11, -22]] 0"]
