"""Imports point one way: from the tools to the planner, and from there to profiling."""

import re
from pathlib import Path

import pytest

import flashmem_tvm

LATER = {"profiling": {"planner", "tools", "cli"}, "planner": {"tools", "cli"}, "tools": {"cli"}}


@pytest.mark.parametrize("folder", LATER)
def test_a_folder_imports_none_that_comes_after_it(folder):
    files = (Path(flashmem_tvm.__file__).parent / folder).rglob("*.py")
    text = "".join(file.read_text() for file in files)
    imported = set(re.findall(r"(?:from|import) flashmem_tvm(?:\.| import )(\w+)", text))
    assert "package" in imported and not imported & LATER[folder]
