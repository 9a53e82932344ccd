"""The examples in docstrings, in the README and in the docs."""

import doctest
from pathlib import Path

import numpy as np
import pytest

import numba_phi as phi

ROOT = Path(__file__).parent.parent
PUBLIC = {name: getattr(module, name) for module in (phi, phi.device) for name in module.__all__}
PUBLIC |= {"polygamma": phi.polygamma, "device.polygamma": phi.device.polygamma}
TEXTS = {name: item.__doc__ for name, item in PUBLIC.items() if name != "device"}
for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
    if ">>>" in (text := page.read_text(encoding="utf-8")):
        TEXTS[page.name] = text.replace("```", "")


@pytest.mark.parametrize("name", TEXTS)
def test_example(device, name):
    test = doctest.DocTestParser().get_doctest(TEXTS[name], {"np": np, "phi": phi}, name, name, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed
