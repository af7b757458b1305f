"""The Python examples of the README and the API page run as written, with the real model."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_examples_run(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert any("assert " in block for block in blocks)
    exec(compile("\n".join(blocks), page, "exec"), {})
