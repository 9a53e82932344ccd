"""Plant faults one at a time in a copy of the checkout. The tests must catch each, with no GPU.

Usage: python .ci/faults.py [part of a fault's name]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A fault's module, the text to replace, what replaces it, and the tests that should notice.
FAULTS = {
    "a tail writes one lane too many": (
        "funcs/vectors",
        "at.start + lane < at.space.size",
        "at.start + lane <= at.space.size",
        "poisson",
    ),
    "a pull's tail is one short": (
        "sparse/storage/gather",
        "if at + j <= last:",
        "if at + j < last:",
        "sparse_table",
    ),
    "a divisor's multiplier rounds down": (
        "funcs/indexing",
        "ceil_div(1 << (width - 1 + shift), value)",
        "(1 << (width - 1 + shift)) // value",
        "variants",
    ),
    "32-bit indices go too far": ("funcs/variants", "2**31 - 2**20", "2**32", "variants"),
    "a vector is misaligned": (
        "funcs/variants",
        "if is_dense(lengths, operand) and address % unit == 0:",
        "if is_dense(lengths, operand):",
        "elementwise",
    ),
    "no barrier after sharing a plane": (
        "funcs/access",
        "        i += threads\n    barrier()",
        "        i += threads",
        "detection",
    ),
    "no barrier after stepping rows": (
        "sparse/box/push",
        "        k += threads\n    barrier()",
        "        k += threads",
        "sparse_table",
    ),
    "no barrier after clearing a block's totals": (
        "sparse/keys/distinct",
        "        shared[total] = 0\n    barrier()",
        "        shared[total] = 0",
        "sparse_table",
    ),
    "a constant of Philox": ("device/_philox", "0xBB67AE85", "0xBB67AE87", "generator"),
    "poisson trusts float32 too much": ("device/_poisson", "(3e-6)", "(3e-8)", "poisson"),
    "polygamma drops the far poles too soon": (
        "device/_reflection",
        "COTANGENT_ORDERS = 32",
        "COTANGENT_ORDERS = 16",
        "polygamma",
    ),
    "bfloat16 rounds ties up": (
        "compiler/primitives/conversion",
        "_WORD(0x7FFF)), is_odd)",
        "_WORD(0x7FFF)), _WORD(1))",
        "elementwise",
    ),
    "box corners round ties toward zero": (
        "kernels/_roi_bins",
        ">= like(x, 0.5)",
        "> like(x, 0.5)",
        "detection",
    ),
    "embedx is created late": (
        "sparse/box/optimizers",
        ">= rule.embedx_threshold",
        "> rule.embedx_threshold",
        "sparse_table",
    ),
    "a fork does not wait for a push": (
        "sparse/storage/guard",
        "with self._change_lock:",
        "if True:",
        "sparse_guard",
    ),
    "a save removes a running save's draft": (
        "sparse/files/drafts",
        "fcntl.LOCK_EX)",
        "fcntl.LOCK_SH)",
        "sparse_files",
    ),
    "a delta forgets evictions": (
        "sparse/storage/table",
        "np.concatenate([self._evicted, evicted])",
        "evicted",
        "sparse_table sparse_files",
    ),
    "a row that leaves the device is not written back": (
        "sparse/storage/tiers",
        "store_vector(cold, LANES * vector, going)",
        "pass",
        "sparse_tiers",
    ),
    "id 0 shares the row of id 1": (
        "sparse/keys/hash_index",
        "2 * np.int64(tag) + is_zero",
        "2 * np.int64(tag)",
        "embedding",
    ),
    "a write through out= overlaps its input": (
        "ops/execution",
        "self.op.in_place and distance == 0",
        "distance == 0",
        "operators",
    ),
    "a shift reads beyond its array": ("funcs/windows", "(depth >= 0) & ", "", "shifts"),
    "a sort moves equal digits to one place": (
        "funcs/scatter/sorting",
        "place + turn, word",
        "place, word",
        "indexing",
    ),
    "a recording forgets its guards": (
        "core/symbols",
        "if left is not right:",
        "if False:",
        "plans",
    ),
}


def pytest(copy: Path, *tests: str) -> subprocess.CompletedProcess[str]:
    """Run tests in the copy until one fails. Each is named as it starts."""
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-xv", "--tb=no", *tests]
    return subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)


def is_caught(copy: Path, module: str, right: str, wrong: str, tests: str) -> bool:
    """Tell whether some test fails with the fault, and passes without it."""
    path = copy / "numba_phi" / f"{module}.py"
    source = path.read_text()
    if source.count(right) != 1:
        sys.exit(f"{module} must hold {right!r} once: update this fault")
    path.write_text(source.replace(right, wrong))
    files = [next(copy.glob(f"tests/*/test_{name}.py")) for name in tests.split()]
    faulty = pytest(copy, *(str(file.relative_to(copy)) for file in files))
    path.write_text(source)
    if faulty.returncode not in (1, *range(-64, 0)):  # a failed test, or a crash
        return False
    culprit = re.findall(r"^(tests/\S+::.*?) (?:FAILED|ERROR|$)", faulty.stdout, re.MULTILINE)[-1]
    return pytest(copy, culprit).returncode == 0


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in "numba_phi", "tests":
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name, fault in FAULTS.items():
            if "".join(sys.argv[1:]) in name:
                caught = is_caught(copy, *fault)
                missed += not caught
                print("caught" if caught else "MISSED", name, flush=True)
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
