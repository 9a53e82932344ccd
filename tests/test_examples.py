"""The examples in docstrings, in the README and in the docs. Every public name has one."""

import doctest
import importlib.util
import inspect
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import numba_phi as phi

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = {
    ">>> import torch": "torch",
    ">>> import math, torch": "torch",
    ">>> import numpy as np, torch": "torch",
    ">>> import jax": "jax",
    ">>> import paddle": "paddle",
    ">>> import dask": "dask",
    " in count.ptx": "numba_cuda",
    " in softmax.ptx": "numba_cuda",
    ").ptx(": "numba_cuda",
}
FOR_PYTORCH = (
    "extra_repr",
    "get_extra_state",
    "set_extra_state",
    "add_param_group",
    "profile_hook_step",
    "register_parameter",
    "step",
    "zero_grad",
)


def is_ours(method):
    return (getattr(method, "__module__", None) or "").startswith("numba_phi")


def texts():
    modules = [phi, phi.device, phi.lazy, phi.testing]
    modules += [phi.nn, phi.optim, phi.distributed] if importlib.util.find_spec("torch") else []
    for module in modules:
        for name in module.__all__:
            item = getattr(module, name)
            yield f"{module.__name__}.{name}", item.__doc__
            for member in dir(item) if inspect.isclass(item) else ():
                is_public = not member.startswith("_") and member not in FOR_PYTORCH
                method = getattr(item, member) if is_public else None
                if inspect.isroutine(method) and is_ours(method):
                    yield method.__qualname__, method.__doc__
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("```", "")
        if page.name == "libraries.md":  # each framework's example runs without the others
            start, *sections = text.split("\n## ")
            yield from ((f"{page.name}-{x.split()[0]}", start + x) for x in sections if ">>>" in x)
        elif ">>>" in text:
            yield page.name, text


TEXTS = dict(texts())


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("name", TEXTS)
def test_example(device, name, tmp_path, monkeypatch):
    for sign, library in NEEDS.items():
        if sign in TEXTS[name] and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    if ">>> import paddle" in TEXTS[name]:
        with warnings.catch_warnings(action="ignore"):  # it warns of a missing ccache
            importlib.import_module("paddle")
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(TEXTS[name], {"np": np, "phi": phi}, name, name, 0)
    is_compiled = "= torch.compile(" in TEXTS[name]  # which later removes its own globals
    failed, attempted = doctest.DocTestRunner().run(test, clear_globs=not is_compiled)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert anchor in anchors, path
